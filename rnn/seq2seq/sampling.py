"""Greedy decoding and sampling, which follow one path for each row."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

import minigrad as mg
from rnn.data.batching import pad
from rnn.seq2seq.decoding import Decoding, Hypothesis, Rows, best_columns

Prefix = Sequence[int] | Sequence[Sequence[int]]


def _likeliest(scores: np.ndarray) -> np.ndarray:
    return scores.argmax(axis=1)


def _one_path(decoding: Decoding, choose: Callable[[np.ndarray], np.ndarray], prefix: Prefix) -> list[Hypothesis]:
    rows = Rows(decoding)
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
        order = None if top_k is None and top_p == 1 else best_columns(scores, top_k or scores.shape[1])
        kept = (scores if order is None else np.take_along_axis(scores, order, 1)).astype(np.float64)
        mass = np.exp((kept - kept.max(axis=1, keepdims=True)) / temperature).cumsum(axis=1)
        nucleus = np.take_along_axis(mass, (mass < top_p * mass[:, -1:]).sum(axis=1, keepdims=True), 1)
        picks = (mass <= mg.rand((len(mass), 1), mg.float64).numpy() * nucleus).sum(axis=1)
        return picks if order is None else order[np.arange(len(order)), picks]

    return _one_path(decoding, choose, prefix) if temperature else greedy(decoding, prefix=prefix)
