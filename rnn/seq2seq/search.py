"""Greedy decoding, sampling and beam search, for any model that can take one step."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, tree
from rnn.data.batching import pad

# A call costs about as much as a step on this many rows, and steps past a row's end are wasted.
ROWS_PER_CALL, MOST_STEPS_PER_CALL = 2048, 16


class Decoding(NamedTuple):
    """All that a search knows of a model."""

    step: Callable[[Tensor, tree.Tree, tree.Tree], tuple[Tensor, tree.Tree]]
    """(last tokens (batch,), state, context) -> (logits (batch, vocabulary size), next state)."""
    state: tree.Tree
    """Tensors (batch, ...) that change at each step."""
    start: ArrayLike
    """The first input token: one, or one for each row."""
    end: int | None = None
    max_length: ArrayLike = 100
    """The most tokens to choose, the end token included: one number, or one for each row."""
    context: tree.Tree = None
    """Tensors (batch, ...) that never change, such as attention memory."""
    banned: Sequence[int] = ()
    """Tokens that are never chosen."""
    eager: bool = True
    """False lets `greedy` run the step in `minigrad.scan`, many steps to a call."""
    shares_context: bool = False
    """Whether the step accepts k neighbouring rows of state for each row of context, so a beam need not copy it."""


class Hypothesis(NamedTuple):
    """One result of a search."""

    tokens: list[int]
    """Without the start and end tokens."""
    score: float
    """The model's log-probability of the tokens and the end token, divided by length ** length_penalty."""
    cut_off: bool
    """True if the length limit came before the end token."""


class _Rows:
    """The rows of a batch that are still being decoded, each with `width` hypotheses."""

    def __init__(self, decoding: Decoding, width: int = 1) -> None:
        self._decoding, self._width = decoding, width
        leaves = tree.leaves((decoding.state, decoding.context))
        self.ids = np.arange(len(leaves[0]) if leaves else np.size(decoding.start))
        self._device = leaves[0].device if leaves else None
        self.limits = np.broadcast_to(decoding.max_length, self.ids.shape)
        if self.limits.dtype.kind not in "iu" or (self.limits < 0).any():
            raise ValueError(f"max_length must be whole numbers, 0 or more, not {decoding.max_length}")
        self.first_tokens = np.broadcast_to(decoding.start, self.ids.shape).repeat(width)
        self._state, self._context = decoding.state, decoding.context
        if width > 1:
            self._state = _take(self._state, self.ids.repeat(width))
            self._context = self._context if decoding.shares_context else _take(self._context, self.ids.repeat(width))

    def _scores(self, tokens: Tensor, state: tree.Tree) -> tuple[Tensor, tree.Tree]:
        logits, state = self._decoding.step(tokens, state, self._context)
        bans = np.zeros(logits.shape[-1], np.float32)
        bans[list(self._decoding.banned)] = -np.inf
        return mg.log_softmax(logits) + bans, state

    def log_probabilities(self, tokens: np.ndarray) -> np.ndarray:
        """Take a step, and return (rows * width, vocabulary size), with -inf for banned tokens."""
        scores, self._state = self._scores(mg.tensor(tokens, device=self._device), self._state)
        values = scores.numpy()
        _check_scores(values[:, 0])
        return values

    def greedy_steps(self, tokens: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Take up to `most` steps in one call, and return the best tokens and their scores, each (steps, rows)."""

        def step(_: Tensor, carried: tree.Tree) -> tuple[tree.Tree, tree.Tree]:
            scores, state = self._scores(*carried)
            best = mg.argmax(scores, axis=-1)
            return (best, scores.max(axis=-1)), (best, state)

        count = min(most, MOST_STEPS_PER_CALL, ROWS_PER_CALL // len(tokens) + 1)
        steps = mg.zeros((len(tokens), count), device=self._device)
        (best, scores), (_, self._state) = mg.scan(step, steps, (tokens, self._state))
        return best.numpy().T, _check_scores(scores.numpy().T)

    def keep(self, running: np.ndarray, parents: np.ndarray | None = None) -> np.ndarray | slice:
        """Drop finished rows, and let each hypothesis continue from its parent. Returns the rows kept."""
        # Sizes are rounded up to a few distinct ones, so that each op's program is found in the cache.
        count = int(running.sum())
        grain = 1 << max(count.bit_length() - 3, 0)
        size = -(-count // grain) * grain
        if size >= len(running):
            self._state = self._state if parents is None else _take(self._state, parents.ravel())
            return slice(None)
        kept = np.argsort(~running, kind="stable")[:size]
        own = (kept[:, None] * self._width + np.arange(self._width)).ravel()
        self._state = _take(self._state, own if parents is None else parents[kept].ravel())
        self._context = _take(self._context, kept if self._decoding.shares_context else own)
        self.ids, self.limits = self.ids[kept], self.limits[kept]
        return kept


def _check_scores(scores: np.ndarray) -> np.ndarray:
    if np.isnan(scores).any():
        raise FloatingPointError("the model's logits hold NaN or infinity, so there is no best token")
    return scores


def _take(tensors: tree.Tree, rows: np.ndarray) -> tree.Tree:
    return tree.map(lambda t: t[rows], tensors)


Prefix = Sequence[int] | Sequence[Sequence[int]]


def _likeliest(scores: np.ndarray) -> np.ndarray:
    return scores.argmax(axis=1)


def _one_path(decoding: Decoding, choose: Callable[[np.ndarray], np.ndarray], prefix: Prefix) -> list[Hypothesis]:
    rows = _Rows(decoding)
    batch = len(rows.ids)
    prefixes = list(prefix) if len(prefix) and np.ndim(prefix[0]) else [prefix] * batch  # type: ignore[list-item]
    if len(prefixes) != batch:
        raise ValueError(f"there are {len(prefixes)} prefixes for a batch of {batch}")
    forced, given = pad(prefixes)
    rows.limits = rows.limits + given
    history: list[tuple[np.ndarray, np.ndarray]] = []
    totals, ended = np.zeros(batch), np.zeros(batch, bool)
    tokens, running = rows.first_tokens, rows.limits > 0
    with mg.nn.inference():
        while running.any():
            time = len(history)
            is_forced = time < given[rows.ids]
            if choose is _likeliest and not decoding.eager and not is_forced.any():
                steps = zip(*rows.greedy_steps(tokens, int(rows.limits.max()) - time))
            else:
                scores = rows.log_probabilities(tokens)
                tokens = (
                    np.where(is_forced, forced[rows.ids, time], choose(scores)) if is_forced.any() else choose(scores)
                )
                steps = zip([tokens], [scores[np.arange(len(tokens)), np.where(is_forced, 0, tokens)]])
            for tokens, gains in steps:
                chosen = running & ~is_forced
                totals[rows.ids[chosen]] += gains[chosen]
                stops = chosen & (tokens == decoding.end)
                ended[rows.ids[stops]] = True
                running &= ~stops
                history.append((rows.ids[running], tokens[running]))
                running &= rows.limits > len(history)
                if not running.any():
                    break
            kept = rows.keep(running)
            tokens, running = tokens[kept], running[kept]
    owners, picks = map(np.concatenate, zip(*history, [np.zeros(0, np.int64)] * 2))
    flat, ends = (
        picks[np.argsort(owners, kind="stable")].tolist(),
        np.bincount(owners, minlength=batch).cumsum().tolist(),
    )
    paths = [flat[start:stop] for start, stop in pairwise([0, *ends])]
    return list(map(Hypothesis, paths, totals.tolist(), (~ended).tolist()))


def greedy(decoding: Decoding, *, prefix: Prefix = ()) -> list[Hypothesis]:
    """For each row, the likeliest token at every step.

    `prefix` is tokens that every row starts with, or a list of them for each row. They are part of the result,
    and count toward neither its score nor its length limit.
    """
    return _one_path(decoding, _likeliest, prefix)


def sample(
    decoding: Decoding,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    prefix: Prefix = (),
) -> list[Hypothesis]:
    """For each row, a random token at every step; `minigrad.seed` repeats them.

    Log-probabilities are divided by `temperature` (0 is greedy). Only the `top_k` likeliest tokens stay, and of
    those the fewest that hold the share `top_p` of their probability. `prefix` is as in `greedy`.
    """
    if not temperature >= 0 or not 0 < top_p <= 1 or (top_k is not None and top_k < 1):
        raise ValueError(f"need temperature >= 0, top_k >= 1 and 0 < top_p <= 1, not {temperature, top_k, top_p}")

    def choose(scores: np.ndarray) -> np.ndarray:
        order = None if top_k is None and top_p == 1 else _best(scores, top_k or scores.shape[1])
        kept = (scores if order is None else np.take_along_axis(scores, order, 1)).astype(np.float64)
        mass = np.exp((kept - kept.max(axis=1, keepdims=True)) / temperature).cumsum(axis=1)
        nucleus = np.take_along_axis(mass, (mass < top_p * mass[:, -1:]).sum(axis=1, keepdims=True), 1)
        picks = (mass <= mg.rand((len(mass), 1), mg.float64).numpy() * nucleus).sum(axis=1)
        return picks if order is None else order[np.arange(len(order)), picks]

    return _one_path(decoding, choose, prefix) if temperature else greedy(decoding, prefix=prefix)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` highest scores, highest first."""
    if count >= scores.shape[1]:
        return np.argsort(-scores, axis=1, kind="stable")
    columns = np.sort(np.argpartition(scores, -count, axis=1)[:, -count:], axis=1)
    return np.take_along_axis(columns, _best(np.take_along_axis(scores, columns, 1), count), 1)


def beam_search(
    decoding: Decoding, beam_size: int = 5, *, nbest: int = 1, length_penalty: float = 0.0
) -> list[list[Hypothesis]]:
    """For each row, up to `nbest` distinct hypotheses, best first.

    Each step keeps the `beam_size` likeliest continuations; those that end leave the beam. A hypothesis scores
    its log-probability divided by length ** `length_penalty`, where the length counts the end token. A row
    stops when no open hypothesis can still beat its `nbest` finished ones.
    """
    mg.nn.check_sizes(beam_size=beam_size, nbest=nbest)
    if nbest > beam_size or not length_penalty >= 0:
        raise ValueError(f"need nbest <= beam_size and length_penalty >= 0, not {nbest, beam_size, length_penalty}")
    rows = _Rows(decoding, beam_size)
    found = [[] if limit else [Hypothesis([], 0.0, True)] for limit in rows.limits]
    to_beat = np.full(len(found), -np.inf)
    totals = np.full((len(found), beam_size), -np.inf)
    totals[rows.limits > 0, 0] = 0
    paths, tokens = np.empty((*totals.shape, 0), np.int64), rows.first_tokens
    with mg.nn.inference():
        while np.isfinite(totals).any():
            scores = rows.log_probabilities(tokens.ravel()).reshape(*totals.shape, -1)
            candidates = (totals[..., None].astype(scores.dtype) + scores).reshape(len(totals), -1)
            best, here = _best(candidates, beam_size), np.arange(len(totals))[:, None]
            parents, tokens = np.divmod(best, scores.shape[-1])
            totals = totals[here, parents] + scores[here, parents, tokens]
            paths = np.concatenate([paths[here, parents], tokens[..., None]], axis=2)

            length, ends = paths.shape[2], tokens == decoding.end
            stops = ends | (rows.limits[:, None] <= length)
            final = totals / length**length_penalty
            for i, j in zip(*np.nonzero(stops & (final > to_beat[rows.ids, None]))):
                row, path = rows.ids[i], paths[i, j, : length - ends[i, j]].tolist()
                found[row].append(Hypothesis(path, float(final[i, j]), not ends[i, j]))
                found[row] = sorted(found[row], key=lambda hypothesis: -hypothesis.score)[:nbest]
                to_beat[row] = found[row][-1].score if len(found[row]) == nbest else -np.inf
            totals[stops] = -np.inf
            # Log-probabilities only fall, so the longest length gives the highest score still possible.
            running = totals.max(axis=1) / np.maximum(rows.limits, 1) ** length_penalty > to_beat[rows.ids]
            totals[~running] = -np.inf
            kept = rows.keep(running, here * beam_size + parents)
            totals, paths, tokens = totals[kept], paths[kept], tokens[kept]
    return found
