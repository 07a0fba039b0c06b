"""Padding, and batches of sequences that have similar lengths."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg


class _Column:
    """Sequences of unequal lengths, end to end in one array."""

    def __init__(self, sequences: Sequence[Any]) -> None:
        self.lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        self._starts = self.lengths.cumsum() - self.lengths
        if not self.lengths.any():
            self._steps = np.zeros((0, *(np.shape(sequences[0])[1:] if len(sequences) else ())), np.int64)
        elif isinstance(sequences[0], list | tuple):
            self._steps = np.array(list(chain.from_iterable(sequences)))
        else:
            self._steps = np.concatenate([s for s in sequences if len(s)])
        if self._steps.dtype.kind not in "fiub":
            raise TypeError(f"sequences must hold numbers, not {self._steps.dtype}; encode text with a Vocabulary")

    def padded(self, rows: np.ndarray, value: float = 0) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.lengths[rows]
        times = np.arange(lengths.max(initial=0))
        real = times < lengths[:, None]
        out = np.full((*real.shape, *self._steps.shape[1:]), value, np.result_type(self._steps, value))
        out[real] = self._steps[(self._starts[rows, None] + times)[real]]
        return out, lengths


def pad(sequences: Sequence[Any], value: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Sequences (length, ...) -> one array (batch, longest, ...) filled out with `value`, and lengths (batch,)."""
    return _Column(sequences).padded(np.arange(len(sequences)), value)


def lengths_of(ids: np.ndarray, lengths: ArrayLike | None) -> np.ndarray:
    """The checked lengths (batch,) of token ids (batch, time). None means that there is no padding."""
    if ids.ndim != 2:
        raise ValueError(f"token ids must have shape (batch, time), not {ids.shape}")
    return np.full(len(ids), ids.shape[1]) if lengths is None else mg.check_lengths(lengths, *ids.shape)


def without_padding(tokens: mg.TensorLike, lengths: ArrayLike | None) -> np.ndarray:
    """The ids with 0 for their padding, which may hold anything."""
    ids = np.asarray(tokens)
    return np.where(lengths_of(ids, lengths)[:, None] > np.arange(ids.shape[-1]), ids, 0)


def batch_edges(lengths: np.ndarray, batch_size: int, max_tokens: int | None) -> list[int]:
    """Where to cut rows, in their order, into batches of at most `max_tokens` when padded."""
    edges = [0]
    while edges[-1] < len(lengths):
        longest = np.maximum.accumulate(lengths[edges[-1] : edges[-1] + batch_size])
        fits = longest * np.arange(1, len(longest) + 1) <= (max_tokens or np.inf)
        edges.append(edges[-1] + max(int(fits.sum()), 1))
    return edges


class Batches:
    """Batches of examples with similar lengths, shuffled anew on each pass.

    An example is a tuple of fields. In a batch, each sequence field becomes two arrays, as from `pad`, and each
    number field becomes one. So (source, target) examples give (source, lengths, target, lengths). A batch has
    `batch_size` rows, or fewer if it would exceed `max_tokens` with its padding. Where no field needs padding,
    `with_lengths=False` leaves the lengths out.
    """

    def __init__(
        self,
        examples: Sequence[Sequence[Any]],
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        max_tokens: int | None = None,
        with_lengths: bool = True,
    ) -> None:
        mg.nn.check_sizes(batch_size=batch_size)
        if not len(examples) or len(set(map(len, examples))) != 1:
            raise ValueError("there must be one or more examples, each with the same number of fields")
        self._fields = [
            _Column(field) if with_lengths and np.ndim(field[0]) else np.array(field) for field in zip(*examples)
        ]
        self._count, self._shuffle = len(examples), shuffle
        self._keys = [field.lengths for field in reversed(self._fields) if isinstance(field, _Column)]
        longest = np.max([np.ones(self._count, np.int64), *self._keys], axis=0)
        self._edges = batch_edges(longest[self._sorted(np.arange(self._count))], batch_size, max_tokens)

    def _sorted(self, ties: np.ndarray) -> np.ndarray:
        return np.lexsort([ties, *self._keys])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        spans, ties = np.array(list(pairwise(self._edges))), np.arange(self._count)
        if self._shuffle:
            rng = np.random.default_rng((mg.rand(4).numpy() * 2**24).astype(np.int64))
            spans, ties = rng.permutation(spans), rng.permutation(ties)
        order = self._sorted(ties)
        for start, stop in spans:
            rows = order[start:stop]
            parts = (field.padded(rows) if isinstance(field, _Column) else [field[rows]] for field in self._fields)
            yield tuple(chain.from_iterable(parts))
