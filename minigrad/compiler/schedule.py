"""Deals the rows of a batch to tasks, and lists each task's real tokens in the order it visits them.

    lengths [1, 3, 2], one task   ->   rows 1 2 0 | 1 2 | 1

Rows are sorted by length, so those still running at a step are always the first few. Padding is in no list.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.layout import INT64, Array, Layout
from minigrad.core.executable import from_numpy


class TaskRows(NamedTuple):
    """One task's part of a schedule. The last three fields are addresses on the device."""

    rows: int
    steps: int
    counts: np.ndarray
    """For each step, and the end: how many of the task's tokens come before it."""
    starts: int
    """A copy of `counts`."""
    order: int
    """Each row's index in the batch."""
    tokens: int
    """Each token's index in a (batch * time) array."""

    def tokens_in(self, steps: range) -> int:
        return self.counts.item(steps.stop) - self.counts.item(steps.start)


class Schedule:
    def __init__(self, lengths: np.ndarray, time: int, reverse: bool, tasks: int, device: str) -> None:
        self.batch, self.time, self.device = len(lengths), time, device
        self.steps, self.shortest = range(int(lengths.max())), int(lengths.min())
        # Empty rows fill up the last round of the deal, so that all tasks fit one array (tasks, steps, rows).
        lengths = np.concatenate([lengths, np.zeros(-self.batch % tasks, INT64)])
        order = np.argsort(-lengths, kind="stable").reshape(-1, tasks).T
        ends, steps = lengths[order][:, None], np.arange(len(self.steps))[:, None]
        running, firsts = steps < ends, order[:, None] * time
        places = firsts + ends - 1 - steps if reverse else firsts + steps
        earlier = places + (1 if reverse else -1)
        earlier[:, 0] = -1 - order
        tokens = places[running]
        counts = np.zeros((tasks, len(self.steps) + 1), INT64)
        running.sum(axis=2).cumsum(axis=1, out=counts[:, 1:])

        words = from_numpy(np.concatenate([tokens, earlier[running], counts.ravel(), order.ravel()]), INT64, device)
        self.earlier = Array(words.buffer, Layout(tokens.shape, (1,), INT64), tokens.size)
        """For each token, the index of the one that is visited just before it; or for a row's first, -1 - row."""
        self.tasks: list[TaskRows] = []
        first_token, starts = words.address, words.address + 2 * tokens.nbytes
        for task, (longest, own) in enumerate(zip(ends[:, 0, 0].tolist(), counts)):
            addresses = starts + task * own.nbytes, starts + counts.nbytes + task * order[0].nbytes, first_token
            self.tasks.append(TaskRows(len(range(task, self.batch, tasks)), longest, own, *addresses))
            first_token += int(own[-1]) * INT64.itemsize
        self.launches: dict[Any, Any] = {}
        """A cache for `executable`, which lives as long as the schedule."""

    def tokens_in(self, steps: range) -> int:
        return self.earlier.shape[0] if steps == self.steps else sum(task.tokens_in(steps) for task in self.tasks)


@lru_cache(maxsize=8)
def _remembered(lengths: bytes | int, time: int, reverse: bool, tasks: int, device: str) -> Schedule:
    values = np.full(lengths, time) if isinstance(lengths, int) else np.frombuffer(lengths, INT64)
    return Schedule(values, time, reverse, tasks, device)


class Batch(NamedTuple):
    """The tokens that a loop visits. With no `lengths`, every row has `time` of them."""

    size: int
    time: int
    lengths: np.ndarray | None
    reverse: bool
    device: str

    def schedule(self, tasks: int) -> Schedule:
        """The layers of a stack share one."""
        lengths = self.size if self.lengths is None else self.lengths.tobytes()
        return _remembered(lengths, self.time, self.reverse, tasks, self.device)
