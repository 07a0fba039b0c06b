"""The walk through a step program, as plain Python that each backend compiles, or runs, in its own way.

`jit` compiles a function, and `words(address)` gives the int64 values there, for indexing.
"""

from collections.abc import Callable
from typing import Any

from minigrad.backends.encoding import (
    ARENA,
    BACKWARD,
    BASE,
    BASES,
    DIMS,
    FIELDS,
    GROUP_COUNT,
    GROUP_WORDS,
    GROUPS,
    HEADER,
    OFFSET,
    PITCH,
    PLACE,
    ROWS_AXIS,
    SHIFT,
    SIZES,
    STARTS,
    STEPS,
    STEPWISE,
    TABLE,
    WORD,
)
from minigrad.backends.instructions import Arena

STEP, BLOCK = int(Arena.STEP), int(Arena.BLOCK)

Position = tuple[int, int, int]
"""The rows to compute now, and the first of them within the block and within the packed arrays."""


def binders(jit: Callable[..., Any], words: Callable[[int], Any]) -> tuple[Any, Any]:
    """Two functions of a line's address: the length of one of its loops, and the address of one of its operands."""

    @jit
    def length(line: int, axis: int, at: Position) -> int:
        return words(line)[DIMS + axis] * (at[0] if axis == words(line)[ROWS_AXIS] else 1)

    @jit
    def locate(line: int, index: int, job: int, at: Position) -> int:
        operand, own = words(line + (HEADER + index * FIELDS) * WORD), words(job)
        arena = operand[ARENA]
        moving = operand[PLACE] * own[SIZES + arena] + operand[PITCH] * (at[1] if arena == BLOCK else at[2])
        return own[BASES + operand[BASE]] + operand[OFFSET] + moving

    return length, locate


def walker(jit: Callable[..., Any], words: Callable[[int], Any], run_group: Callable[..., None]) -> Any:
    """A function that runs one task: the first group, then the middle ones for each block of steps, then the last.
    It calls `run_group(group, job, position, context)` from one place only, so that code is not inlined thrice."""

    @jit
    def walk(job_address: int, context: Any) -> None:
        job = words(job_address)
        starts, steps, backward = words(job[STARTS]), job[STEPS], job[BACKWARD]
        room, last = job[SIZES + BLOCK], words(job[TABLE])[GROUP_COUNT] - 1
        done = 0
        while True:
            low = steps - done - 1 if backward else done
            high = low + min(steps, 1)
            while backward and low > 0 and starts[high] - starts[low - 1] <= room:
                low -= 1
            while not backward and high < steps and starts[high + 1] - starts[low] <= room:
                high += 1
            group = job[TABLE] + GROUPS * WORD
            for number in range(last + 1):
                span = 1 if words(group)[STEPWISE] else high - low
                if number == 0 or number == last:
                    calls = int(done == 0 if number == 0 else done + high - low == steps)
                else:
                    calls = (high - low) // max(span, 1)
                for i in range(calls):
                    at = job[SIZES + STEP], 0, 0
                    if 0 < number < last:
                        step = high - span - i if backward else low + i
                        at = (
                            starts[step + span] - starts[step],
                            starts[step] - starts[low],
                            starts[step] + job[SHIFT],
                        )
                    run_group(group, job_address, at, context)
                group += words(group)[GROUP_WORDS] * WORD
            done += high - low
            if done == steps:
                return

    return walk
