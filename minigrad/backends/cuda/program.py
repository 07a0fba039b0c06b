"""Launches programs on the GPU."""

import ctypes
import math
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minigrad.backends.cuda import device, matmul, rowwise
from minigrad.backends.cuda.kernels import eager_kernel, interpreter, repertoire, signature_of
from minigrad.backends.cuda.memory import report, upload
from minigrad.backends.encoding import (
    BASES,
    FIELDS,
    GROUPS,
    HEADER,
    LINES,
    WORD,
    Task,
    encode_jobs,
    encode_table,
)
from minigrad.backends.instructions import LOOPS, Group, Instruction, recurrent_weight_bytes
from minigrad.backends.walking import Position, binders, walker

# A block reads all recurrent weights at every step. Past this size it is better to spread each product over the GPU.
WEIGHT_BYTES_FOR_ONE_BLOCK = 1 << 19

_host_words = (ctypes.c_int64 * (1 << 40)).from_address
_length, _locate = binders(lambda function: function, _host_words)


def _launch_line(instruction: Instruction, line: int, dims: tuple[int, ...], addresses: tuple[int, ...]) -> None:
    """Spread one instruction over the whole GPU."""
    kernel, faults = eager_kernel(signature_of(instruction)), report().buffer.address
    scratch = (matmul if instruction.kernel == "matmul" else rowwise).SCRATCH_BYTES
    if instruction.kernel != "matmul":
        rows, per_block = math.prod(dims[:3]), device.THREADS * rowwise.COLUMNS_PER_THREAD
        blocks = device.grid_size(-(-rows * min(dims[3], device.THREADS) // device.THREADS) * -(-dims[3] // per_block))
    elif dims[1] <= matmul.FEW_ROWS:
        blocks = device.grid_size(-(-dims[0] * dims[2] // device.THREADS))
    else:
        blocks = device.grid_size(max(matmul.tile_count(dims), 2 * device.processor_count()))
        if matmul.depth_splits(matmul.tile_count(dims), dims[1], dims[3], blocks) > 1:
            device.launch(kernel, blocks, scratch, line, faults, (*dims[:3], 0), addresses)
    device.launch(kernel, blocks, scratch, line, faults, dims, addresses)


class _Table:
    """A table, on the host and on the device."""

    def __init__(self, groups: Sequence[Group], number: Callable[[Instruction], int]) -> None:
        self._words = encode_table(groups, (0, 0, 0), lambda line, _: (number(line), 0, 0, 0))
        self.on_host, self.on_device = self._words.buffer_info()[0], upload(self._words)
        self.checks = any(line.checks_ids for group in groups for line in group.instructions)
        self._lines: dict[int, list[tuple[Instruction, int]]] = {}
        offset = GROUPS * WORD
        for group in groups:
            self._lines[self.on_host + offset] = lines = []
            offset += LINES * WORD
            for instruction in group.instructions:
                lines.append((instruction, offset))
                offset += (HEADER + len(instruction.operands) * FIELDS) * WORD

    def launch_group(self, group: int, job: int, at: Position, unused: Any = None) -> None:
        """One launch for each line. `group` and `job` are addresses on the host."""
        for instruction, offset in self._lines[group]:
            line = self.on_host + offset
            dims = tuple(_length(line, axis, at) for axis in range(LOOPS))
            addresses = tuple(_locate(line, i, job, at) for i in range(len(instruction.operands)))
            _launch_line(instruction, self.on_device.address + offset, dims, addresses)


class Program:
    """Instructions that run once, on `bases` arrays."""

    def __init__(self, instructions: list[Instruction], bases: int) -> None:
        self._table = _Table([Group(False, instructions)], lambda line: 0) if instructions else None

    def run(self, bases: Sequence[int]) -> None:
        if (table := self._table) is None:
            return
        job = array("q", [*[0] * BASES, *bases])
        table.launch_group(table.on_host + GROUPS * WORD, job.buffer_info()[0], (0, 0, 0))
        report().is_unread |= table.checks


class LoopProgram:
    """A step program. Each block takes some rows for the whole sequence, so blocks never wait for each other. With
    large weights the host walks the steps instead, and launches each line."""

    def __init__(self, groups: Sequence[Group], backward: bool) -> None:
        self._signatures = repertoire({signature_of(line) for group in groups for line in group.instructions})
        self._table = _Table(groups, lambda line: self._signatures.index(signature_of(line)))
        self._backward, self._is_one_launch = backward, recurrent_weight_bytes(groups) <= WEIGHT_BYTES_FOR_ONE_BLOCK

    def task_count(self, batch: int, time: int) -> int:
        return min(batch, device.processor_count()) if self._is_one_launch else 1

    def most_steps(self, rows: int) -> int:
        return sys.maxsize  # a launch does not block Python

    def bind(self, tasks: Sequence[Task], bases: Sequence[Sequence[int]]) -> Callable[[], None]:
        return partial(self._run, tasks, bases)

    def _run(self, tasks: Sequence[Task], bases: Sequence[Sequence[int]]) -> None:
        if self._is_one_launch:
            jobs = upload(
                array("q", encode_jobs(tasks, bases, (self._table.on_device.address, 0, 0, 0), self._backward))
            )
            blocks = max(len(tasks), device.FEWEST_BLOCKS)
            scratch = max(matmul.SCRATCH_BYTES, rowwise.SCRATCH_BYTES)
            device.launch(
                interpreter(self._signatures), blocks, scratch, jobs.address, report().buffer.address, (0,), (0,)
            )
        else:
            walk = walker(lambda function: function, _host_words, self._table.launch_group)
            for task, own in zip(tasks, bases):
                on_host = task._replace(starts=task.counts.ctypes.data)
                job = array("q", encode_jobs([on_host], [own], (self._table.on_host, 0, 0, 0), self._backward))
                walk(job.buffer_info()[0], None)
        report().is_unread |= self._table.checks
