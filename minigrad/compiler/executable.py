"""Runs a lowered loop: gives its slots their addresses, and each task its rows and its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from minigrad.backends import backend
from minigrad.backends.encoding import WORD, Task
from minigrad.backends.instructions import Arena, Builder
from minigrad.backends.layout import ROWS, Array, Layout
from minigrad.backends.memory import CACHE_LINE, PAGE
from minigrad.compiler.graph import Literal, Node
from minigrad.compiler.loop import PACKED, PER_ROW, SEQUENCE, SHARED, Loop, cached_by_loop
from minigrad.compiler.lower import FIRST_TOTALS, Lowering
from minigrad.compiler.memory import Space, place_temporaries
from minigrad.compiler.schedule import Schedule
from minigrad.core.executable import Executable, dense_layout, evaluate, zeroed
from minigrad.ops.elementwise import ADD

CACHE_BYTES, MOST_BYTES_OF_TOTALS, MOST_SHARED_BYTES = 1 << 20, 1 << 29, 16 << 20

Results = dict[int, Array]
"""Some of a loop's results, by index."""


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
        self._packed_reads = [(x, slot.pitch // x.dtype.itemsize) for x, slot in lowering.reads if slot.arena]
        written = [j for j, kind in enumerate(loop.result_kinds) if kind is not SHARED]
        self._writes = [
            (j, loop.graph.results[j], loop.result_kinds[j], x.buffer.pitch) for j, x in zip(written, lowering.writes)
        ]
        # Each task sums the gradients of the shared inputs in memory of its own.
        shared = [x for x, kind in zip(loop.graph.inputs, loop.input_kinds) if kind is SHARED]
        self._shared_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in shared)
        self._places = lru_cache(maxsize=16)(self._place_results)

    def task_count(self, batch: int, time: int, has_gradient: bool) -> int:
        most = MOST_BYTES_OF_TOTALS // (1 + has_gradient * self._shared_bytes)
        return 1 if batch == 1 else max(1, min(self._program.task_count(batch, time), most))

    def _place_results(self, batch: int, time: int, tokens: int, skipped: tuple[int, ...]) -> tuple[list[int], Any]:
        """The sizes of some buffers, and for each result that is not shared: its index, buffer, layout and offset."""
        sizes: list[int] = []
        places: list[Any] = []
        has_room = False
        for j, node, kind, pitch in self._writes:
            if j in skipped:
                places.append((j, None, None, 0))
            elif kind is PACKED:  # small ones share a buffer, and start in different cache sets
                sizes += [] if has_room else [j * 5 * CACHE_LINE % PAGE]
                size = node.dtype.itemsize
                layout = Layout((tokens, math.prod(node.shape) // ROWS), (pitch // size, 1), node.dtype)
                places.append((j, len(sizes) - 1, layout, sizes[-1] // size))
                sizes[-1] += -(-tokens * pitch // PAGE) * PAGE + 5 * CACHE_LINE
                has_room = sizes[-1] < MOST_SHARED_BYTES
            else:
                rows = (batch, time) if kind is SEQUENCE else (node.shape[0] // ROWS * batch,)
                layout, nbytes = dense_layout(rows + node.shape[1:], node.dtype)
                places.append((j, len(sizes), layout, 0))
                sizes, has_room = [*sizes, nbytes], False
        return sizes, places

    def allocate(self, schedule: Schedule, window: range, given: Results, is_partial: bool = False) -> Results:
        """Memory for each result that is not shared, or what is `given`. What the loop will not write is zero."""
        sizes, places = self._places(schedule.batch, schedule.time, schedule.tokens_in(window), tuple(given))
        buffers = list(map(self.buffer_type, sizes))
        outs = {j: Array(buffers[own], layout, offset) if layout else given[j] for j, own, layout, offset in places}
        if is_partial or schedule.shortest < schedule.time:
            for j, _, kind, _ in self._writes:
                if j not in given and (kind is SEQUENCE or (is_partial and kind is PACKED)):
                    zeroed(outs[j])
        return outs

    def values_of(self, inputs: Sequence[Array]) -> dict[Node, Array]:
        """All that the loop reads. Its inputs must be contiguous, unless they are packed."""
        values = dict(zip(self.loop.graph.inputs, inputs))
        self._compute(self.lowering.prologue, values)
        for node, pitch in self._packed_reads:
            if (x := values[node]).layout.strides != (pitch, 1):
                buffer = self.buffer_type(x.shape[0] * pitch * x.dtype.itemsize)
                values[node] = evaluate(_copy_into, [Array(buffer, x.layout._replace(strides=(pitch, 1))), x])
        return values

    def _compute(self, nodes: Sequence[Node], values: dict[Node, Array]) -> None:
        for node in nodes:
            if type(node.op) is Literal:
                values[node] = node.op(device=self.device).storage
            elif node not in values:
                values[node] = evaluate(node.op, [values[x] for x in node.inputs])

    def prepare(
        self, schedule: Schedule, values: dict[Node, Array], outs: Results, steps: range, window: range
    ) -> tuple[Callable[[], None], list[Any], Any]:
        """A function that runs some steps and writes to `outs`; the buffers in which it leaves the tasks' totals; and
        all other memory that must live for as long as it is used."""
        if (launch := schedule.launches.get(key := (self._memory, steps, window))) is None:
            launch = schedule.launches[key] = Launch(self._step, self._block, schedule, steps, window)
        common, arrays = self.bind([*map(values.__getitem__, self._reads), *outs.values()])
        scratch, totals = self.buffer_type(launch.scratch_bytes), []
        first = scratch.address
        bases = [[first + step, first + block, *lists] for step, block, lists in launch.offsets]
        for dtype, size in self.lowering.total_sizes.items():
            totals.append(self.buffer_type(len(bases) * size * dtype.itemsize))
            for i, own in enumerate(bases):
                own.append(totals[-1].address + i * size * dtype.itemsize)
        for own in bases:
            own += common
        return self._program.bind(launch.tasks, bases), totals, (arrays, scratch, schedule, self)

    def run(
        self, schedule: Schedule, inputs: Sequence[Array], steps: range, window: range, earlier: Results
    ) -> Results:
        """The results of some steps. Given those of `earlier` steps, it goes on from them: it starts from their
        carries, writes into their sequences, and adds to their sums."""
        values, most = self.values_of(inputs), self._program.most_steps(schedule.tasks[0].rows)
        # Python sees Ctrl-C only between calls, so a long loop takes several.
        calls = [steps] if len(steps) <= most else [steps[i : i + most] for i in range(0, len(steps), most)]
        for own in reversed(calls) if self.loop.is_backward else calls:
            earlier = self._call(schedule, values.copy() if len(calls) > 1 else values, own, window, earlier)
        return earlier

    def _call(
        self, schedule: Schedule, values: dict[Node, Array], steps: range, window: range, earlier: Results
    ) -> Results:
        loop, lowering, sequences = self.loop, self.lowering, earlier
        if earlier:
            values |= {loop.graph.inputs[i]: earlier[j] for i, j in loop.carries if j in earlier}
            sequences = {j: x for j, x in earlier.items() if loop.result_kinds[j] in (SEQUENCE, PACKED)}
        outs = self.allocate(schedule, window, sequences)
        start, totals, _alive = self.prepare(schedule, values, outs, steps, window)
        start()
        if totals:
            summed = {}
            for (dtype, size), buffer in zip(lowering.total_sizes.items(), totals):
                if (count := len(schedule.tasks)) > 1:
                    buffer = evaluate(_add_rows, [Array(buffer, Layout((count, size), (size, 1), dtype))]).buffer
                summed[dtype] = buffer
            for node, x in lowering.totals.items():
                values[node] = Array(summed[node.dtype], x.layout, x.offset)
        self._compute(lowering.epilogue, values)
        results = {j: outs[j] if j in outs else values[node] for j, node in enumerate(lowering.results)}
        for j, x in earlier.items():
            if loop.result_kinds[j] in (PER_ROW, SHARED):
                results[j] = evaluate(ADD, (x, results[j]))
        return results


executables = cached_by_loop(LoopExecutable)


def _copy_into(build: Builder, out: Array, x: Array) -> Array:
    build.copy(out, x)
    return out


def _add_rows(build: Builder, x: Array) -> Array:
    out, count = build.new(x.shape[1:], x.dtype), x.shape[0]
    build.map("add", [out], [x.restrided(out.shape, x.strides[1:], i * x.strides[0]) for i in range(2)])
    build.add_up(out, x.restrided((count - 2, *out.shape), x.strides, 2 * x.strides[0]))
    return out
