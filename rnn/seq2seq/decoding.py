"""What every search shares: its view of a model, its results, and the rows that it is still decoding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, tree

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


class Rows:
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


def best_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` highest scores, highest first."""
    if count >= scores.shape[1]:
        return np.argsort(-scores, axis=1, kind="stable")
    columns = np.sort(np.argpartition(scores, -count, axis=1)[:, -count:], axis=1)
    return np.take_along_axis(columns, best_columns(np.take_along_axis(scores, columns, 1), count), 1)
