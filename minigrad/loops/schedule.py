"""Deals the rows of a batch to threads, and lists each thread's real tokens in the order it visits them.

Rows are sorted by length, so those still running at a step are always the first few. Padding is in no list.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minigrad import eager
from minigrad.arrays import INT64
from minigrad.backends import backend


class Share(NamedTuple):
    """One thread's rows. The last three fields are addresses."""

    rows: int
    steps: int
    counts: np.ndarray
    """For each step, and the end: how many of the share's tokens come before it."""
    starts: int
    order: int
    tokens: int
    """Each token's index in a (batch * time) array."""


class Schedule:
    def __init__(self, lengths: np.ndarray, time: int, reverse: bool, threads: int) -> None:
        self.batch, self.time, self.steps = len(lengths), time, int(lengths.max())
        self.is_ragged = int(lengths.min()) < time
        by_length, steps = np.argsort(-lengths, kind="stable"), np.arange(self.steps)[:, None]
        self._arrays, self.shares = [], []
        for thread in range(threads):
            order = by_length[thread::threads]
            ends = lengths[order]
            running = steps < ends
            tokens = (order * time + ends - 1 - steps if reverse else order * time + steps)[running]
            counts = np.zeros(self.steps + 1, INT64)
            running.sum(axis=1).cumsum(out=counts[1:])
            self._arrays.append(eager.from_numpy(np.concatenate([counts, order, tokens]), INT64))
            starts = backend.address(self._arrays[-1])
            first_row = starts + counts.nbytes
            self.shares.append(Share(len(order), int(ends[0]), counts, starts, first_row, first_row + order.nbytes))


@lru_cache(maxsize=8)
def _remembered(lengths: bytes | int, time: int, reverse: bool, threads: int) -> Schedule:
    values = np.full(lengths, time) if isinstance(lengths, int) else np.frombuffer(lengths, INT64)
    return Schedule(values, time, reverse, threads)


def schedule(lengths: np.ndarray | None, batch: int, time: int, reverse: bool, threads: int) -> Schedule:
    """The schedule of a batch. The layers of a stack share one."""
    return _remembered(batch if lengths is None else lengths.tobytes(), time, reverse, threads)
