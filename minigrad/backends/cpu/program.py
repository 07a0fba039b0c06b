"""Launches programs, and decides how their work is shared among threads."""

import ctypes
import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import Any

from minigrad.backends.cpu import runner
from minigrad.backends.cpu.compiling import native
from minigrad.backends.cpu.kernels import kernel_address
from minigrad.backends.cpu.matmul import TILE_ROWS, panel_width
from minigrad.backends.cpu.threads import pool
from minigrad.backends.encoding import BASES, TASKS, WORD, Task, encode_jobs, encode_table, raise_reported
from minigrad.backends.instructions import LOOPS, PRODUCTS, Group, Instruction, recurrent_weight_bytes
from minigrad.backends.layout import ROWS

# Below this much work, handing a share to another thread costs more than it saves.
PRODUCTS_PER_THREAD = 1 << 16
ELEMENTS_PER_THREAD = 1 << 14
PRODUCTS_PER_TASK = 1 << 19
CACHED_WEIGHT_BYTES, ROWS_THAT_HIDE_WEIGHTS = 1 << 19, 8
# A thread does this much in a fraction of a second. Python sees Ctrl-C only between calls.
PRODUCTS_PER_CALL, LEAST_PRODUCTS_PER_STEP = 1 << 31, 1 << 14
NEVER = 1 << 61


@cache
def _launcher() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(native(runner.launch))


def _split(instruction: Instruction, stepwise: bool = False) -> tuple[int, int, int]:
    """The loop to share among threads, the multiple in which to cut it, and the least work for a thread."""
    dims, parallel = instruction.dims, instruction.parallel
    if not parallel:
        return 0, 1, NEVER
    if instruction.kernel in PRODUCTS:
        batch, rows, columns, _ = dims
        panel = panel_width(instruction.operands[0].dtype)
        # A loop has few rows. Cutting columns keeps each thread's share of the weights in its own cache.
        by_columns = columns > panel and (rows >= ROWS or rows < columns)
        axis, grain = (0, 1) if batch >= 8 else (2, panel) if by_columns else (1, TILE_ROWS)
        # With many rows, most of the cost of sharing is moving them between the cores' caches.
        return axis, grain, PRODUCTS_PER_THREAD * (1 if stepwise or rows < 16 else 16)
    axis = next((axis for axis in parallel if dims[axis] >= 16), max(parallel, key=dims.__getitem__))
    in_vectors = axis == LOOPS - 1 or (instruction.kernel == "transpose" and axis == LOOPS - 2)
    return axis, 64 if in_vectors else 1, ELEMENTS_PER_THREAD


def _table(groups: Sequence[Group], run_task: int) -> array:
    functions = native(runner.run_group), native(runner.run_part), run_task
    return encode_table(
        groups, functions, lambda line, group: (kernel_address(*line.signature), *_split(line, group.stepwise))
    )


def _check(report: array) -> None:
    if report[0]:
        report[0] = 0
        raise_reported(report[1], report[2])


class Program:
    """Instructions that run once, on `bases` arrays."""

    def __init__(self, instructions: list[Instruction], bases: int) -> None:
        self._table = _table([Group(False, instructions)], run_task=0)
        self._address, self._launch = self._table.buffer_info()[0], _launcher()
        self._checks = any(line.checks_ids for line in instructions)
        self._is_large = any(math.prod(line.dims) >= 2 * _split(line)[2] for line in instructions)
        self._pack = Struct(f"{TASKS}q{(BASES - TASKS) * WORD}x{bases}q").pack

    def run(self, bases: Sequence[int]) -> None:
        threads = pool.ready() if self._is_large else 1
        if self._checks:
            report = array("q", (0, 0, 0))
            self._launch(self._pack(self._address, report.buffer_info()[0], pool.board, threads, *bases))
            _check(report)
        else:
            self._launch(self._pack(self._address, 0, pool.board, threads, *bases))


class LoopProgram:
    """A step program. The first group runs before the steps, the last one after them."""

    def __init__(self, groups: Sequence[Group], backward: bool) -> None:
        self._table, self._backward = _table(groups, native(runner.run_task)), backward
        lines = [line for group in groups[1:-1] for line in group.instructions]
        self._work = sum(math.prod(line.dims) // ROWS * (1 if line.kernel in PRODUCTS else 16) for line in lines)
        self._has_large_weights = recurrent_weight_bytes(groups) > CACHED_WEIGHT_BYTES

    def task_count(self, batch: int, time: int) -> int:
        """How many threads get rows of their own. With few rows and large weights it is better to keep the rows
        together and share out the weights' columns, so that each share stays in its core's cache."""
        count = max(1, min(pool.threads, batch, self._work * batch * time // PRODUCTS_PER_TASK))
        return 1 if self._has_large_weights and batch < ROWS_THAT_HIDE_WEIGHTS * count else count

    def most_steps(self, rows: int) -> int:
        """How many steps one call should run, for tasks with this many rows."""
        work = self._work * max(rows, ROWS_THAT_HIDE_WEIGHTS) + LEAST_PRODUCTS_PER_STEP
        return PRODUCTS_PER_CALL // work + 1

    def bind(self, tasks: Sequence[Task], bases: Sequence[Sequence[int]]) -> Callable[[], None]:
        """A function that runs the tasks side by side. A lone task shares its large instructions among the threads
        instead."""
        threads, report, launch = pool.ready(), array("q", (0, 0, 0)), _launcher()
        head = self._table.buffer_info()[0], report.buffer_info()[0], pool.board, threads if len(tasks) == 1 else 1
        jobs = encode_jobs(tasks, bases, head, self._backward)

        def run() -> None:
            launch(jobs)
            _check(report)

        return run
