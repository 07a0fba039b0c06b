"""Runs a lowered loop: gives its slots their addresses, and each task its rows and its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.backends import backend
from minigrad.backends.encoding import WORD, Task
from minigrad.backends.instructions import Arena, Builder
from minigrad.backends.layout import ROWS, Array, Layout, sized
from minigrad.backends.memory import CACHE_LINE, PAGE
from minigrad.compiler.graph import Literal, Node
from minigrad.compiler.loop import Kind, Loop, cached_by_loop
from minigrad.compiler.lower import FIRST_TOTALS, Lowering
from minigrad.compiler.memory import Space, place_temporaries
from minigrad.compiler.schedule import Schedule
from minigrad.core.executable import Executable, empty, evaluate, zeroed
from minigrad.ops.elementwise import ADD

CACHE_BYTES, MOST_BYTES_OF_TOTALS = 1 << 20, 1 << 29


def tokens_per_block(bytes_per_token: int) -> int:
    """A block should leave room in the L2 cache, yet have enough rows to repay reading the weights. If it cannot stay
    in the cache anyway, more rows are better."""
    fitting = CACHE_BYTES // max(bytes_per_token, 1)
    return max(96, fitting // 4) if fitting >= 96 else 256


class Launch:
    """Each task's share of some `steps`, whatever the arrays. Packed arrays hold the tokens of those in `window`."""

    def __init__(self, step: Space, block: Space, schedule: Schedule, steps: range, window: range) -> None:
        largest = schedule.tasks[0]
        block_rows = max(largest.rows, min(tokens_per_block(block.per_row), largest.tokens_in(steps)))
        step_bytes = step.nbytes(largest.rows)
        # Threads that share a page slow each other.
        stride = -(-(step_bytes + block.nbytes(block_rows)) // PAGE) * PAGE + PAGE
        self.scratch_bytes, first = stride * len(schedule.tasks), 0
        self.tasks: list[Task] = []
        self.offsets = []
        for i, own in enumerate(schedule.tasks):
            count = max(0, min(steps.stop, own.steps) - steps.start)  # none, if all of the task's rows have ended
            shift, first = first - own.counts.item(window.start), first + own.tokens_in(window)
            starts = own.counts[steps.start :], own.starts + WORD * steps.start
            self.tasks.append(Task(*starts, count, shift, own.rows, block_rows))
            tokens = own.tokens - WORD * shift
            lists = tokens, tokens + WORD * schedule.earlier.offset, own.order
            self.offsets.append((i * stride, i * stride + step_bytes, lists))


class LoopExecutable(Executable):
    """A loop that is ready to run on a device, with any schedule."""

    def __init__(self, loop: Loop, device: str) -> None:
        self.loop, self.device = loop, device
        self.lowering = lowering = Lowering(loop, device)
        slots = [*(slot for _, slot in lowering.reads), *(out.buffer for out in lowering.writes)]
        super().__init__(lowering.build, slots, first=FIRST_TOTALS + len(lowering.total_sizes))
        self._step, self._block = Space(Arena.STEP, lowering.lasting), Space(Arena.BLOCK)
        place_temporaries(lowering.groups[1:-1], self._step, self._block)
        self._program = backend(device).LoopProgram(lowering.groups, loop.is_backward)
        self._memory = self._step.per_row, self._step.fixed, self._block.per_row, self._block.fixed
        self._reads = [node for node, _ in lowering.reads]
        self._packed_reads = [(node, slot.pitch) for node, slot in lowering.reads if slot.arena is Arena.PACKED]
        written = [j for j, kind in enumerate(loop.result_kinds) if kind is not Kind.SHARED]
        self._writes = {j: out.buffer.pitch for j, out in zip(written, lowering.writes)}
        # Each task sums the gradients of the shared inputs in memory of its own.
        shared = [x for x, kind in zip(loop.graph.inputs, loop.input_kinds) if kind is Kind.SHARED]
        self._shared_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in shared)

    def task_count(self, batch: int, time: int, has_gradient: bool) -> int:
        most = MOST_BYTES_OF_TOTALS // (1 + has_gradient * self._shared_bytes)
        return 1 if batch == 1 else max(1, min(self._program.task_count(batch, time), most))

    def allocate(self, index: int, schedule: Schedule, window: range, is_partial: bool = False) -> Array:
        """Memory for a result that is not shared. What the loop will not write is zero."""
        node, kind = self.loop.graph.results[index], self.loop.result_kinds[index]
        if kind is Kind.PACKED:
            out = _packed_array(node, self._writes[index], schedule.tokens_in(window), self.device, index)
        elif kind is Kind.SEQUENCE:
            out = empty((schedule.batch, schedule.time, *node.shape[1:]), node.dtype, self.device)
            is_partial |= schedule.shortest < schedule.time
        else:
            return empty((node.shape[0] // ROWS * schedule.batch, *node.shape[1:]), node.dtype, self.device)
        return zeroed(out) if is_partial else out

    def values_of(self, inputs: Sequence[Array]) -> dict[Node, Array]:
        """All that the loop reads. Its inputs must be contiguous, unless they are packed."""
        values = dict(zip(self.loop.graph.inputs, inputs))
        self._compute(self.lowering.prologue, values)
        for node, pitch in self._packed_reads:
            x = values[node]
            if x.strides != (pitch // x.dtype.itemsize, 1):
                values[node] = evaluate(_copy_into, [_packed_array(node, pitch, x.shape[0], self.device), x])
        return values

    def _compute(self, nodes: Sequence[Node], values: dict[Node, Array]) -> None:
        for node in nodes:
            if type(node.op) is Literal:
                values[node] = node.op(device=self.device).storage
            elif node not in values:
                values[node] = evaluate(node.op.emit, [values[x] for x in node.inputs])

    def prepare(
        self, schedule: Schedule, values: dict[Node, Array], outs: Sequence[Array], steps: range, window: range
    ) -> Callable[[], list[Array]]:
        """A function that runs some steps, writes the results that are not shared to `outs`, and returns each task's
        totals. It holds all memory that it needs."""
        if (launch := schedule.launches.get(key := (self._memory, steps, window))) is None:
            launch = schedule.launches[key] = Launch(self._step, self._block, schedule, steps, window)
        common, arrays = self.bind([*map(values.__getitem__, self._reads), *outs])
        scratch, count = self.buffer_type(launch.scratch_bytes), len(launch.tasks)
        totals = [empty((count, size), dtype, self.device) for dtype, size in self.lowering.total_sizes.items()]
        bases = []
        for i, (step, block, lists) in enumerate(launch.offsets):
            own = [x.buffer.address + i * x.shape[1] * x.dtype.itemsize for x in totals]
            bases.append([scratch.address + step, scratch.address + block, *lists, *own, *common])
        start = self._program.bind(launch.tasks, bases)

        def run(alive: Any = (arrays, scratch, schedule, self)) -> list[Array]:
            start()
            return totals

        return run

    def run(
        self,
        schedule: Schedule,
        inputs: Sequence[Array],
        steps: range,
        window: range,
        sequences: dict[int, Array] | None = None,
    ) -> list[Array]:
        """The results of some steps. `sequences` may give the memory for some results, by index."""
        loop, lowering, values = self.loop, self.lowering, self.values_of(inputs)
        outs = {
            j: sequences[j] if sequences and j in sequences else self.allocate(j, schedule, window)
            for j in self._writes
        }
        # Python sees Ctrl-C only between calls, so a long loop takes several.
        most = self._program.most_steps(schedule.tasks[0].rows)
        calls = [steps] if len(steps) <= most else [steps[i : i + most] for i in range(0, len(steps), most)]
        totals: list[Array] = []
        for number, own in enumerate(reversed(calls) if loop.is_backward else calls):
            before = outs
            if number:
                values.update((loop.graph.inputs[i], outs[j]) for i, j in loop.carries)
                by_row = (j for j in outs if loop.result_kinds[j] in (Kind.CARRY, Kind.PER_ROW))
                outs = outs | {j: self.allocate(j, schedule, window) for j in by_row}
            found = list(map(_sum_over_tasks, self.prepare(schedule, values, list(outs.values()), own, window)()))
            totals = list(map(add, totals, found)) or found
            if number:
                outs |= {j: add(before[j], outs[j]) for j in outs if loop.result_kinds[j] is Kind.PER_ROW}
        if totals:
            buffers = {x.dtype: x.buffer for x in totals}
            values |= {node: Array(buffers[node.dtype], x.layout, x.offset) for node, x in lowering.totals.items()}
        self._compute(lowering.epilogue, values)
        return [outs[j] if j in outs else values[node] for j, node in enumerate(lowering.results)]


executables = cached_by_loop(LoopExecutable)


def add(a: Array, b: Array) -> Array:
    return evaluate(ADD.emit, (a, b))


def _packed_array(node: Node, pitch: int, tokens: int, device: str, number: int = 0) -> Array:
    """(tokens, width), with rows `pitch` bytes apart. A loop's arrays start in different cache sets, by `number`."""
    size, skipped = node.dtype.itemsize, number * 5 * CACHE_LINE % PAGE
    layout = Layout((tokens, math.prod(sized(node.shape, 1))), (pitch // size, 1), node.dtype)
    return Array(backend(device).Buffer(skipped + tokens * pitch), layout, skipped // size)


def _copy_into(build: Builder, out: Array, x: Array) -> Array:
    build.copy(out, x)
    return out


def _sum_over_tasks(totals: Array) -> Array:
    return totals.restrided(totals.shape[1:], (1,)) if totals.shape[0] == 1 else evaluate(_add_rows, [totals])


def _add_rows(build: Builder, x: Array) -> Array:
    out, count = build.new(x.shape[1:], x.dtype), x.shape[0]
    build.map("add", [out], [x.restrided(out.shape, x.strides[1:], i * x.strides[0]) for i in range(2)])
    build.add_up(out, x.restrided((count - 2, *out.shape), x.strides, 2 * x.strides[0]))
    return out
