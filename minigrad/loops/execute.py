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
from minigrad.loops.program import StepProgram, saved_homes
from minigrad.loops.rows import sized
from minigrad.loops.schedule import Schedule, schedule
from minigrad.loops.trace import Kind, Structure
from minigrad.ops.base import Op
from minigrad.ops.elementwise import ADD
from minigrad.tape import mode
from minigrad.tensors import Tensor

CACHE_BYTES = 1 << 20
MOST_BYTES_OF_TOTALS = 1 << 29
PAGE = 4096


class Plan:
    """The programs for one step structure, each laid out when it is first needed."""

    def __init__(self, structure: Structure, tracked: tuple[bool, ...], device: str) -> None:
        self.step, self.device = Derivation(structure, tracked), device
        self._homes, self.saved = saved_homes(self.step.saves)
        self.forward, self.backward, self.literal = cache(self._forward), cache(self._backward), cache(self._literal)
        # Each task sums the shared inputs' gradients in memory of its own.
        shared = [x for x, is_tracked in zip(self.step.inputs, tracked) if is_tracked and x.kind is Kind.SHARED]
        self._most_tasks = MOST_BYTES_OF_TOTALS // (1 + sum(math.prod(x.shape) * x.dtype.itemsize for x in shared))

    def _literal(self, term: Term) -> Array:
        return eager.from_numpy(eager.to_numpy(term.literal), term.dtype, self.device)  # type: ignore[arg-type]

    def _forward(self, outputs: bool, saves: bool) -> StepProgram:
        if saves and not self.step.saves:
            return self.forward(outputs, False)
        loop = Loop(self.step.carries, self.step.outputs if outputs else (), saves=self.step.saves if saves else ())
        return StepProgram(loop, self._homes, self.device)

    def _backward(self, present: tuple[int, ...]) -> tuple[Backward, StepProgram, list[tuple[Term, Op]]]:
        backward = self.step.backward(present)
        shared = [g for x, g in zip(self.step.inputs, backward.gradients) if g and x.kind is Kind.SHARED]
        totals = set(backward.loop.totals)
        epilogue = [(term, term.op) for term in ancestors(shared, totals) if term.op and term not in totals]
        return backward, StepProgram(backward.loop, self._homes, self.device), epilogue

    def schedule(self, lengths: np.ndarray | None, batch: int, time: int, reverse: bool) -> Schedule:
        tasks = max(1, min(self.forward(True, True).native.task_count(batch, time), self._most_tasks))
        return schedule(lengths, batch, time, reverse, tasks, self.device)


plan_for = lru_cache(maxsize=512)(Plan)


def tokens_per_block(bytes_per_token: int) -> int:
    """A block should leave room in the L2 cache, yet have enough rows to repay reading the weights. If it cannot stay
    in the cache anyway, more rows are better."""
    fitting = CACHE_BYTES // max(bytes_per_token, 1)
    return max(96, fitting // 4) if fitting >= 96 else 256


def _buffer_per_task(order: Schedule, nbytes: int) -> tuple[Any, range]:
    """A buffer with `nbytes` for each task, and each task's address. Threads that share a page slow each other."""
    stride = -(-nbytes // PAGE) * PAGE + PAGE
    buffer = backend(order.device).Buffer(stride * (len(order.shares) - 1) + nbytes)
    return buffer, range(buffer.address, buffer.address + stride * len(order.shares), stride)


class Pass:
    """One program bound to its inputs, to be run over one or more ranges of steps."""

    def __init__(self, plan: Plan, program: StepProgram, order: Schedule, values: dict[Term, Array]) -> None:
        self._program, self._schedule = program, order
        self._values = values | {term: plan.literal(term) for term in program.reads if term.literal}
        self._packs = [eager.packed(self._values[term], matrix) for term, matrix in program.packs]
        new = eager.zeros if order.is_ragged else eager.empty
        self.outputs = [
            new((order.batch, order.time, *y.shape[1:]), y.dtype, order.device) for y in program.loop.outputs
        ]
        self.sums: dict[Term, Array] = {}

    def run(self, start: int, stop: int, carried: Sequence[Array], saved: Sequence[int] = ()) -> list[Array]:
        """Run steps `start` to `stop` from the given carries, and return the new ones. `saved` has each task's address
        for saved values."""
        results = [eager.empty(x.shape, x.dtype, x.device) for x in carried]
        self.bind(start, stop, carried, results, saved)()
        for term, x in [*self._row_totals, *((term, _sum_tasks(x)) for term, x in self._totals)]:
            self.sums[term] = eager.evaluate(ADD, (self.sums[term], x)) if term in self.sums else x
        return results

    def bind(
        self, start: int, stop: int, carried: Sequence[Array], results: Sequence[Array], saved: Sequence[int] = ()
    ) -> Callable[[], None]:
        """A function that runs those steps. It is valid while the arrays live, and until the next `bind`."""
        program, loop, order, shares = self._program, self._program.loop, self._schedule, self._schedule.shares
        values = self._values | {before: x for (before, _), x in zip(loop.carries, carried)}
        self._row_totals = [
            (t, eager.empty(sized(t.shape, order.batch), t.dtype, order.device)) for t in loop.row_totals
        ]
        self._totals = [(t, eager.empty((len(shares), *t.shape), t.dtype, order.device)) for t in loop.totals]
        arrays = [*map(values.__getitem__, program.reads), *self.outputs, *results, *(x for _, x in self._row_totals)]
        common, packs = [x.address for x in arrays], [buffer.address for buffer in self._packs]
        totals = [(x.address, x.strides[0] * x.dtype.itemsize) for _, x in self._totals]

        # The first share is the largest.
        wanted_rows = tokens_per_block(program.block.per_row)
        block_rows = max(shares[0].rows, min(wanted_rows, shares[0].tokens_between(start, stop)))
        # The tasks hold only addresses, so these attributes keep the memory out of the pool.
        self._step_memory, step_bases = _buffer_per_task(order, program.step.nbytes(shares[0].rows))
        self._block_memory, block_bases = _buffer_per_task(order, program.block.nbytes(block_rows))
        tasks = []
        for i, share in enumerate(shares):
            arenas = step_bases[i], block_bases[i], saved[i] if saved else 0
            lists = share.tokens + WORD * share.tokens_between(0, start), share.order
            bases = [*arenas, *lists, *common, *[address + i * stride for address, stride in totals], *packs]
            steps = max(0, min(stop, share.steps) - start)  # none, if all of the share's rows have ended
            sizes = share.rows, block_rows, share.tokens_between(start, stop)
            tasks.append(Task(share.counts[start:], share.starts + WORD * start, steps, sizes, bases))
        return program.native.bind(tasks)


def _sum_tasks(totals: Array) -> Array:
    if totals.shape[0] == 1:
        return totals.restrided(totals.shape[1:], totals.strides[1:])
    return eager.evaluate(_add_along_first_axis, [totals])


def _add_along_first_axis(build: Builder, x: Array) -> Array:
    out, count = build.new(x.shape[1:], x.dtype), x.shape[0]
    build.map("add", [out], [x.restrided(out.shape, x.strides[1:], i * x.strides[0]) for i in range(2)])
    build.add_up(out, x.restrided((count - 2, *out.shape), x.strides, 2 * x.strides[0]))
    return out


class Run:
    """One call of `scan`. It keeps what the backward pass needs: either every saved value, or, with
    `checkpoint`, the state at the start of each segment of about sqrt(steps) steps."""

    def __init__(self, plan: Plan, order: Schedule, inputs: Sequence[Tensor], checkpoint: bool) -> None:
        self._plan, self._schedule, self._checkpoint = plan, order, checkpoint
        self._values = {term: eager.contiguous(x.storage) for term, x in zip(plan.step.inputs, inputs)}
        length = math.isqrt(order.steps) + 1 if checkpoint else order.steps
        self._segments = list(pairwise([*range(0, order.steps, length), order.steps]))
        self._kept: list[Any] = []

    def _room_to_save(self, start: int, stop: int) -> tuple[Any, range]:
        tokens = self._schedule.shares[0].tokens_between(start, stop)
        return _buffer_per_task(self._schedule, self._plan.saved.nbytes(tokens))

    def forward(self, is_tracked: bool) -> list[Array]:
        """The outputs, then the final state."""
        saves = is_tracked and not self._checkpoint
        loop = Pass(self._plan, self._plan.forward(True, saves), self._schedule, self._values)
        state = [self._values[before] for before, _ in self._plan.step.carries]
        for start, stop in self._segments:
            self._kept.append(self._room_to_save(start, stop) if saves else state)
            state = loop.run(start, stop, state, self._kept[-1][1] if saves else ())
        return [*loop.outputs, *state]

    def backward(self, given: dict[int, Tensor]) -> list[Tensor | None]:
        """The gradient of each input, from those of the outputs and the final state."""
        step, order = self._plan.step, self._schedule
        count = len(step.outputs)
        backward, program, epilogue = self._plan.backward(tuple(sorted(i for i in given if i < count)))
        values = self._values | {seed: eager.contiguous(given[i].storage) for i, seed in backward.seeds.items()}
        carried = [
            eager.contiguous(given[i].storage)
            if i in given
            else eager.zeros(values[before].shape, before.dtype, order.device)
            for i, (before, _) in enumerate(step.carries, count)
            if before.dtype.kind == "f"
        ]
        loop = Pass(self._plan, program, order, values)
        again = Pass(self._plan, self._plan.forward(False, True), order, values) if self._checkpoint else None
        for start, stop in reversed(self._segments):
            saved = self._kept.pop()
            if again:
                state, saved = saved, self._room_to_save(start, stop)
                again.run(start, stop, state, saved[1])
            carried = loop.run(start, stop, carried, saved[1])

        values |= loop.sums
        for term, op in epilogue:
            values[term] = eager.evaluate(op, [self._plan.literal(x) if x.literal else values[x] for x in term.inputs])
        values.update(zip([before for before, _ in program.loop.carries], carried))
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
    parents = [x.node if mode.recording else None for x in inputs]
    device, is_tracked = inputs[0].device, any(parents)
    for x in inputs:
        if x.device != device:
            raise eager.mixed_devices(device, x.device)
    plan = plan_for(structure, tuple(parent is not None for parent in parents), device)
    order = plan.schedule(lengths, inputs[0].shape[0], inputs[0].shape[1], reverse)
    run = Run(plan, order, inputs, checkpoint and is_tracked)
    return with_rule(run.forward(is_tracked), parents, run.backward)
