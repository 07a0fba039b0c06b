"""Programs and their arguments as int64 words, which every backend's runner reads. Names here are word indices."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import NamedTuple, NoReturn

import numpy as np

from minigrad.backends.instructions import LOOPS, Arena, Group, Instruction
from minigrad.backends.layout import ROWS, rows_axis

WORD = 8

# A table: three words for the backend, the number of groups, then the groups. A group: this header, then its lines.
GROUP_COUNT, GROUPS = 3, 4
STEPWISE, GROUP_WORDS, LINES = range(3)

# A line: four words for the backend, the rest of this header, then the fields of each operand.
KERNEL, OPERAND_COUNT, ROWS_AXIS, PARAMS = 0, 4, 5, 6
DIMS = PARAMS + 2
HEADER = DIMS + LOOPS

# An operand: its strides in bytes, then the terms of its address (see `Slot`).
BASE, OFFSET, ARENA, PLACE, PITCH, FIELDS = range(LOOPS, LOOPS + 6)

# Where a matmul line's operands start.
OUT, A, B, ADDEND = (HEADER + operand * FIELDS for operand in range(4))

# A job, one for each launch or task: this header, the rows in each arena, then the bases of the program's slots.
# REPORT is the address of three words for an index that is out of range: a flag, the index and its limit.
TABLE, REPORT, BOARD, THREADS, TASKS, JOB_WORDS, BACKWARD, STARTS, STEPS, SHIFT, SIZES = range(11)
BASES = SIZES + len(Arena)


def encode_table(
    groups: Sequence[Group], head: Sequence[int], line_head: Callable[[Instruction, Group], Sequence[int]]
) -> array:
    """`head` and `line_head` give the backend's own words."""
    words = array("q", [*head, len(groups)])
    for group in groups:
        lines = [word for line in group.instructions for word in (*line_head(line, group), *_encode(line))]
        words.extend([group.stepwise, LINES + len(lines), *lines])
    return words


def _encode(instruction: Instruction) -> list[int]:
    _, dims, operands, _, params = instruction
    batch = rows_axis(dims)
    line = [len(operands), -1 if batch is None else batch, *params]
    line += [size // ROWS if axis == batch else size for axis, size in enumerate(dims)]
    for x in operands:
        slot, size = x.buffer, x.dtype.itemsize
        line += [stride * size for stride in x.strides]
        pitch = slot.pitch if slot.arena in (Arena.BLOCK, Arena.PACKED) else 0
        line += [slot.base, slot.offset + x.offset * size, slot.arena, slot.place, pitch]
    return line


class Task(NamedTuple):
    """One share of a loop: some sequences of the batch, over a range of steps."""

    counts: np.ndarray
    """For each step, and the end: how many of the share's tokens come before it."""
    starts: int
    """The address of `counts` on the device."""
    steps: int
    shift: int
    """What to add to a token's number within the share, to get its row in a packed array."""
    rows: int
    block_rows: int


def encode_jobs(tasks: Sequence[Task], bases: Sequence[Sequence[int]], head: Sequence[int], backward: bool) -> bytes:
    """`bases` has a list for each task, and `head` is the words before TASKS."""
    count, size, jobs = len(tasks), BASES + len(bases[0]), []
    pack = _packer(size)
    for (_, starts, steps, shift, rows, block_rows), own in zip(tasks, bases):
        jobs.append(pack(*head, count, size, backward, starts, steps, shift, 0, rows, block_rows, 0, *own))
    return b"".join(jobs)


_packer = cache(lambda words: Struct(f"{words}q").pack)


def raise_reported(index: int, count: int) -> NoReturn:
    raise IndexError(f"index {index} is out of range: it must be at least 0 and below {count}")
