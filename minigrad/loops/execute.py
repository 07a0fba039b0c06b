"""Binds step programs to arrays and runs them, forward and later backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from minigrad import eager
from minigrad.arrays import Array
from minigrad.backends import backend
from minigrad.backends.encoding import WORD, Task
from minigrad.gradients import with_rule
from minigrad.instructions import Builder
from minigrad.loops.derive import Backward, Derivation
from minigrad.loops.graph import Loop, Term, ancestors
from minigrad.loops.placement import Space
from minigrad.loops.program import StepProgram, saved_homes
from minigrad.loops.rows import sized
from minigrad.loops.schedule import Schedule, schedule
from minigrad.loops.trace import Kind, Structure
from minigrad.ops.elementwise import ADD
from minigrad.tape import mode
from minigrad.tensors import Tensor

CACHE_BYTES = 1 << 20
MOST_BYTES_OF_TOTALS = 1 << 29
PAGE = 4096


class Plan:
    """The programs for one step structure, each laid out when it is first needed."""

    def __init__(self, structure: Structure, tracked: tuple[bool, ...], device: str, checkpoint: bool) -> None:
        self.step, self.device, self.checkpoint = Derivation(structure, tracked, not checkpoint), device, checkpoint
        self._homes, self.saved = saved_homes(self.step.saves)
        self.forward, self.backward, self.literal = cache(self._forward), cache(self._backward), cache(self._literal)
        # Each task sums the shared inputs' gradients in memory of its own.
        shared = [x for x, is_tracked in zip(self.step.inputs, tracked) if is_tracked and x.kind is Kind.SHARED]
        self._most_tasks = MOST_BYTES_OF_TOTALS // (1 + sum(math.prod(x.shape) * x.dtype.itemsize for x in shared))

    def _literal(self, term: Term) -> Array:
        return eager.from_numpy(eager.to_numpy(term.literal), term.dtype, self.device)  # type: ignore[arg-type]

    def evaluate(self, terms: Sequence[Term], values: dict[Term, Array]) -> None:
        """Add terms that are computed outside the loop to `values`, in order."""
        for term in terms:
            values[term] = eager.evaluate(term.op, [values[x] for x in term.inputs]) if term.op else self.literal(term)

    def _forward(self, outputs: bool, saves: bool) -> StepProgram:
        if saves and not self.step.saves:
            return self.forward(outputs, False)
        loop = Loop(self.step.carries, self.step.outputs if outputs else (), saves=self.step.saves if saves else ())
        return StepProgram(loop, self._homes, self.device)

    def _backward(self, present: tuple[int, ...]) -> tuple[Backward, StepProgram, list[Term]]:
        backward = self.step.backward(present)
        shared = [g for x, g in zip(self.step.inputs, backward.gradients) if g and x.kind is Kind.SHARED]
        totals = set(backward.loop.totals)
        epilogue = [term for term in ancestors(shared, totals) if (term.op or term.literal) and term not in totals]
        return backward, StepProgram(backward.loop, self._homes, self.device), epilogue

    def schedule(self, lengths: np.ndarray | None, batch: int, time: int, reverse: bool) -> Schedule:
        tasks = (
            1 if batch == 1 else max(1, min(self.forward(True, True).native.task_count(batch, time), self._most_tasks))
        )
        return schedule(lengths, batch, time, reverse, tasks, self.device)


plan_for = lru_cache(maxsize=512)(Plan)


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


class Run:
    """One call of `scan`. It keeps what the backward pass needs: either every saved value and the outputs, or, with
    `checkpoint`, the state at the start of each segment of about sqrt(steps) steps."""

    def __init__(self, plan: Plan, order: Schedule, inputs: Sequence[Tensor]) -> None:
        self._plan, self._schedule = plan, order
        self._values = {term: eager.contiguous(x.storage) for term, x in zip(plan.step.inputs, inputs)}
        self._kept: list[Any] = []

    def forward(self, is_tracked: bool) -> list[Array]:
        """The outputs, then the final state."""
        plan, saves = self._plan, is_tracked and not self._plan.checkpoint
        program = plan.forward(True, saves)
        loop, state = Pass(plan, program, self._schedule, self._values), [self._values[x] for x in program.befores]
        steps, most = self._schedule.steps, program.native.most_steps(self._schedule.shares[0].rows)
        most = math.isqrt(steps) + 1 if plan.checkpoint else most
        self._segments = [(0, steps)] if steps <= most else list(pairwise([*range(0, steps, most), steps]))
        for start, stop in self._segments:
            span = loop.span(start, stop)
            self._kept.append(backend(plan.device).Buffer(span.saved_bytes) if saves else state)
            state = loop.run(span, state, self._kept[-1].address if saves else 0)
        if plan.step.recalls:
            self._values.update(zip(plan.step.output_arrays, loop.outputs))
        return loop.outputs + state

    def backward(self, given: dict[int, Tensor]) -> list[Tensor | None]:
        """The gradient of each input, from those of the outputs and the final state."""
        plan, step, order, values = self._plan, self._plan.step, self._schedule, self._values
        count = len(step.outputs)
        backward, program, epilogue = plan.backward(tuple(filter(given.__contains__, range(count))))
        for i, seed in backward.seeds.items():
            values[seed] = eager.contiguous(given[i].storage)
        carried = [
            eager.contiguous(given[i].storage if i in given else eager.filled(values[x].shape, 0, x.dtype, plan.device))
            for i, (x, _) in enumerate(step.carries, count)
            if x.dtype.kind == "f"
        ]
        loop = Pass(plan, program, order, values)
        again = Pass(plan, plan.forward(False, True), order, values) if plan.checkpoint else None
        for start, stop in reversed(self._segments):
            saved, span = self._kept.pop(), loop.span(start, stop)
            if again:
                state, saved = saved, backend(plan.device).Buffer(span.saved_bytes)
                again.run(again.span(start, stop), state, saved.address)
            carried = loop.run(span, carried, saved.address)

        values |= loop.sums
        plan.evaluate(epilogue, values)
        values.update(zip(program.befores, carried))
        sequences = dict(zip(program.loop.outputs, loop.outputs))
        return [
            None if g is None else Tensor((sequences if x.kind is Kind.SEQUENCE else values)[g])
            for x, g in zip(step.inputs, backward.gradients)
        ]


def execute(
    structure: Structure,
    inputs: Sequence[Tensor],
    lengths: np.ndarray | None,
    reverse: bool,
    checkpoint: bool,
) -> list[Tensor]:
    """Run a traced step on its inputs, the first of which is a sequence. Returns outputs, then states."""
    parents = [x.node for x in inputs] if mode.recording else [None] * len(inputs)
    first, is_tracked = inputs[0], any(parents)
    kind = type(first.storage.buffer)
    for x in inputs:
        if type(x.storage.buffer) is not kind:
            raise eager.mixed_devices(first.device, x.device)
    plan = plan_for(structure, tuple(map(bool, parents)), kind.device, checkpoint and is_tracked)
    run = Run(plan, plan.schedule(lengths, first.shape[0], first.shape[1], reverse), inputs)
    return with_rule(run.forward(is_tracked), parents, run.backward)
