"""Binds a step program to arrays and scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from minigrad import eager
from minigrad.arrays import Array
from minigrad.backends import backend
from minigrad.backends.encoding import WORD, Task
from minigrad.instructions import Builder
from minigrad.loops.graph import Term
from minigrad.loops.placement import Space
from minigrad.loops.plan import Plan
from minigrad.loops.program import StepProgram
from minigrad.loops.rows import sized
from minigrad.loops.schedule import Schedule
from minigrad.ops.elementwise import ADD

CACHE_BYTES = 1 << 20
PAGE = 4096


def tokens_per_block(bytes_per_token: int) -> int:
    """A block should leave room in the L2 cache, yet have enough rows to repay reading the weights. If it cannot stay
    in the cache anyway, more rows are better."""
    fitting = CACHE_BYTES // max(bytes_per_token, 1)
    return max(96, fitting // 4) if fitting >= 96 else 256


def _apart(nbytes: int) -> int:
    """The distance between tasks' copies of some memory. Threads that share a page slow each other."""
    return -(-nbytes // PAGE) * PAGE + PAGE


class Span:
    """What it takes to run a program over some steps of a schedule, whatever the arrays."""

    def __init__(self, program: StepProgram, saved: Space, order: Schedule, start: int, stop: int) -> None:
        largest, count = order.shares[0], len(order.shares)
        tokens = largest.tokens_between(start, stop)
        block_rows = max(largest.rows, min(tokens_per_block(program.block.per_row), tokens))
        step_bytes = program.step.nbytes(largest.rows)
        scratch_stride, saved_stride = (
            _apart(step_bytes + program.block.nbytes(block_rows)),
            _apart(saved.nbytes(tokens)),
        )
        self.scratch_bytes, self.saved_bytes = count * scratch_stride, count * saved_stride - PAGE
        self.totals = [((count, size), dtype) for dtype, size in program.total_sizes.items()]
        self.tasks: list[Task] = []
        self.offsets = []
        for i, share in enumerate(order.shares):
            steps = max(0, min(stop, share.steps) - start)  # none, if all of the share's rows have ended
            sizes, skipped = (share.rows, block_rows, share.tokens_between(start, stop)), share.tokens_between(0, start)
            self.tasks.append(Task(share.counts[start:], share.starts + WORD * start, steps, sizes))
            lists = share.tokens + WORD * skipped, share.earlier + WORD * skipped, share.order
            self.offsets.append((i * scratch_stride, i * scratch_stride + step_bytes, i * saved_stride, lists))


class Pass:
    """One program bound to its inputs, to be run over one or more ranges of steps."""

    def __init__(self, plan: Plan, program: StepProgram, order: Schedule, values: dict[Term, Array]) -> None:
        self._plan, self._program, self._schedule, self._values = plan, program, order, values.copy()
        self.outputs, self._packs = [], []
        self.sums: dict[Term, Array] = {}
        plan.evaluate(program.prologue, self._values)
        for term, matrix, pack in program.packs:
            self._packs.append(eager.packed(self._values[term], matrix, pack))
        new = eager.zeros if order.is_ragged else eager.empty
        for y in program.loop.outputs:
            self.outputs.append(new((order.batch, order.time, *y.shape[1:]), y.dtype, order.device))

    def span(self, start: int, stop: int) -> Span:
        known, key = self._schedule.spans, (self._program, start, stop)
        if key not in known:
            known[key] = Span(self._program, self._plan.saved, self._schedule, start, stop)
        return known[key]

    def run(self, span: Span, carried: Sequence[Array], saved: int = 0) -> list[Array]:
        """Run some steps from the given carries, and return the new ones. `saved` is the address of saved values."""
        results = [eager.empty(x.shape, x.dtype, self._plan.device) for x in carried]
        self.bind(span, carried, results, saved)()
        sums, totals = self._row_totals, {x.dtype: _sum_tasks(x) for x in self._totals}
        for term, place in self._program.totals.items():
            sums[term] = Array(totals[term.dtype].buffer, place.layout, place.offset)
        self.sums = {term: eager.evaluate(ADD, (x, sums[term])) for term, x in self.sums.items()} or sums
        return results

    def bind(
        self, span: Span, carried: Sequence[Array], results: Sequence[Array], saved: int = 0
    ) -> Callable[[], None]:
        """A function that runs those steps. It is valid while the arrays live, and until the next `bind`."""
        program, order, values = self._program, self._schedule, self._values
        values.update(zip(program.befores, carried))
        # The tasks hold only addresses, so these attributes keep the memory out of the pool.
        self._scratch = backend(order.device).Buffer(span.scratch_bytes)
        self._row_totals, self._totals = {}, []
        for term in program.loop.row_totals:
            self._row_totals[term] = eager.empty(sized(term.shape, order.batch), term.dtype, order.device)
        for shape, dtype in span.totals:
            self._totals.append(eager.empty(shape, dtype, order.device))
        arrays = (
            *map(values.__getitem__, program.reads),
            *self._packs,
            *self.outputs,
            *results,
            *self._row_totals.values(),
        )
        common, scratch = [x.buffer.address + x.offset * x.dtype.itemsize for x in arrays], self._scratch.address
        bases = []
        for i, (step, block, own_saved, lists) in enumerate(span.offsets):
            totals = [x.buffer.address + i * x.shape[1] * x.dtype.itemsize for x in self._totals]
            bases.append([scratch + step, scratch + block, saved + own_saved, *lists, *totals, *common])
        return program.native.bind(span.tasks, bases)


def _sum_tasks(totals: Array) -> Array:
    return totals if totals.shape[0] == 1 else eager.evaluate(_add_along_first_axis, [totals])


def _add_along_first_axis(build: Builder, x: Array) -> Array:
    out, count = build.new(x.shape[1:], x.dtype), x.shape[0]
    build.map("add", [out], [x.restrided(out.shape, x.strides[1:], i * x.strides[0]) for i in range(2)])
    build.add_up(out, x.restrided((count - 2, *out.shape), x.strides, 2 * x.strides[0]))
    return out
