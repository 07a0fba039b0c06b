"""Encodes instructions as a table, and launches the runner on it."""

import ctypes
import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import Any, NamedTuple, NoReturn

from minigrad.arrays import ROWS, rows_axis
from minigrad.backends.cpu import runner
from minigrad.backends.cpu.compiling import native
from minigrad.backends.cpu.kernels import CHECKS_INDICES, kernel_address
from minigrad.backends.cpu.matmul import TILE_ROWS, panel_width
from minigrad.backends.cpu.threads import pool
from minigrad.instructions import LOOPS, Arena, Group, Instruction

# Below this much work, handing a share to another thread costs more than it saves.
PRODUCTS_PER_THREAD = 1 << 16
ELEMENTS_PER_THREAD = 1 << 14
NEVER = 1 << 61


@cache
def _launcher() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(native(runner.launch))


def _split(instruction: Instruction) -> tuple[int, int, int]:
    """The loop to share among threads, the multiple in which to cut it, and the least work for a thread."""
    dims, parallel = instruction.dims, instruction.parallel
    if not parallel:
        return 0, 1, NEVER
    if instruction.kernel == "matmul":
        batch, rows, columns, _ = dims
        panel = panel_width(instruction.operands[0].dtype)
        # A loop has few rows. Cutting columns keeps each thread's share of the weights in its own cache.
        by_columns = columns > panel and (rows >= ROWS or rows < columns)
        axis, grain = (0, 1) if batch >= 8 else (2, panel) if by_columns else (1, TILE_ROWS)
        return axis, grain, PRODUCTS_PER_THREAD if rows >= ROWS or rows < 16 else 8 * PRODUCTS_PER_THREAD
    axis = next((axis for axis in parallel if dims[axis] >= 16), max(parallel, key=dims.__getitem__))
    in_vectors = axis == LOOPS - 1 or (instruction.kernel == "transpose" and axis == LOOPS - 2)
    return axis, 64 if in_vectors else 1, ELEMENTS_PER_THREAD


def _encode(instruction: Instruction) -> list[int]:
    kernel, dims, operands, _, params = instruction
    batch = rows_axis(dims)
    line = [kernel_address(kernel, tuple(x.dtype for x in operands)), len(operands)]
    line += [-1 if batch is None else batch, *_split(instruction), *params]
    line += [size // ROWS if axis == batch else size for axis, size in enumerate(dims)]
    for x in operands:
        slot, size = x.buffer, x.dtype.itemsize
        line += [stride * size for stride in x.strides]
        pitch = slot.pitch if slot.arena in (Arena.BLOCK, Arena.SEQUENCE) else 0
        line += [slot.base, slot.offset + x.offset * size, slot.arena, slot.place, pitch]
    return line


class _Table:
    def __init__(self, groups: Sequence[Group], run_task: int) -> None:
        self._words = array("q", [native(runner.run_group), native(runner.run_part), run_task, len(groups)])
        instructions = []
        for group in groups:
            lines = [word for instruction in group.instructions for word in _encode(instruction)]
            self._words.extend([group.stepwise, runner.LINES + len(lines), *lines])
            instructions += group.instructions
        self._address, self._launch = self._words.buffer_info()[0], _launcher()
        self._checks = any(instruction.kernel in CHECKS_INDICES for instruction in instructions)
        self._is_large = any(math.prod(i.dims) >= 2 * _split(i)[2] for i in instructions)


def _raise_reported(report: array) -> NoReturn:
    report[0], index, count = 0, *report[1:]
    raise IndexError(f"index {index} is out of range: it must be at least 0 and below {count}")


class Program(_Table):
    """Instructions that run once, on `bases` arrays."""

    def __init__(self, instructions: list[Instruction], bases: int) -> None:
        super().__init__([Group(False, instructions)], run_task=0)
        self._pack = Struct(f"4q{8 * (runner.BASES - 4)}x{bases}q").pack

    def run(self, bases: Sequence[int]) -> None:
        threads = pool.ready() if self._is_large else 1
        if self._checks:
            report = array("q", (0, 0, 0))
            self._launch(self._pack(self._address, pool.board, threads, report.buffer_info()[0], *bases))
            if report[0]:
                _raise_reported(report)
        else:
            self._launch(self._pack(self._address, pool.board, threads, 0, *bases))


class Task(NamedTuple):
    """One thread's share of a loop: some sequences of the batch, over a range of steps."""

    starts: int
    """The address of `steps + 1` running totals of its tokens."""
    steps: int
    sequences: int
    block_rows: int
    bases: list[int]


class LoopProgram(_Table):
    """A step program. The first group runs before the steps, the last one after them."""

    def __init__(self, groups: Sequence[Group], backward: bool) -> None:
        super().__init__(groups, native(runner.run_task))
        self._backward = backward

    def bind(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """A function that runs the tasks side by side. A lone task shares its large instructions among the threads
        instead."""
        threads, report = pool.ready(), array("q", (0, 0, 0))
        shared = [self._address, pool.board, threads if len(tasks) == 1 else 1, report.buffer_info()[0]]
        shared += [len(tasks), runner.BASES + len(tasks[0].bases)]
        words = []
        for starts, steps, sequences, block_rows, bases in tasks:
            words += [*shared, starts, steps, self._backward, sequences, block_rows, *bases]
        jobs = array("q", words).tobytes()

        def run() -> None:
            self._launch(jobs)
            if report[0]:
                _raise_reported(report)

        return run
