"""Deals the rows of a batch to tasks, and lists each task's real tokens in the order it visits them.

Rows are sorted by length, so those still running at a step are always the first few. Padding is in no list.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minigrad import eager
from minigrad.arrays import INT64


class Share(NamedTuple):
    """One task's rows. The last four fields are addresses on the device."""

    rows: int
    steps: int
    counts: np.ndarray
    """For each step, and the end: how many of the share's tokens come before it."""
    starts: int
    order: int
    tokens: int
    """Each token's index in a (batch * time) array."""
    earlier: int
    """The index of the token that is visited just before each, or for a row's first, -1 - row."""

    def tokens_between(self, start: int, stop: int) -> int:
        return self.counts.item(stop) - self.counts.item(start)


class Schedule:
    def __init__(self, lengths: np.ndarray, time: int, reverse: bool, tasks: int, device: str) -> None:
        self.batch, self.time, self.steps, self.device = len(lengths), time, int(lengths.max()), device
        self.is_ragged = int(lengths.min()) < time
        # Empty rows fill up the last round of the deal, so that all tasks fit one array (tasks, steps, rows).
        lengths = np.concatenate([lengths, np.zeros(-self.batch % tasks, INT64)])
        order = np.argsort(-lengths, kind="stable").reshape(-1, tasks).T
        ends, steps = lengths[order][:, None], np.arange(self.steps)[:, None]
        running, firsts = steps < ends, order[:, None] * time
        places = firsts + ends - 1 - steps if reverse else firsts + steps
        earlier = places + (1 if reverse else -1)
        earlier[:, 0] = -1 - order
        tokens = places[running]
        counts = np.zeros((tasks, self.steps + 1), INT64)
        running.sum(axis=2).cumsum(axis=1, out=counts[:, 1:])

        words = np.concatenate([counts.ravel(), order.ravel(), tokens, earlier[running]])
        self._words = eager.from_numpy(words, INT64, device)
        starts = self._words.address
        rows, first_token = starts + counts.nbytes, starts + counts.nbytes + order.nbytes
        self.shares = []
        self.spans: dict[Any, Any] = {}
        """For those who run on this schedule: what they have worked out from it."""
        for task, (longest, own) in enumerate(zip(ends[:, 0, 0].tolist(), counts)):
            addresses = (
                starts + task * own.nbytes,
                rows + task * order[0].nbytes,
                first_token,
                first_token + tokens.nbytes,
            )
            self.shares.append(Share(len(range(task, self.batch, tasks)), longest, own, *addresses))
            first_token += int(own[-1]) * INT64.itemsize


@lru_cache(maxsize=8)
def _remembered(lengths: bytes | int, time: int, reverse: bool, tasks: int, device: str) -> Schedule:
    values = np.full(lengths, time) if isinstance(lengths, int) else np.frombuffer(lengths, INT64)
    return Schedule(values, time, reverse, tasks, device)


def schedule(lengths: np.ndarray | None, batch: int, time: int, reverse: bool, tasks: int, device: str) -> Schedule:
    """The schedule of a batch. The layers of a stack share one."""
    return _remembered(batch if lengths is None else lengths.tobytes(), time, reverse, tasks, device)
