"""Binds step programs to arrays and runs them, forward and later backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from minigrad import eager
from minigrad.arrays import ROWS, Array
from minigrad.backends import backend
from minigrad.gradients import with_rule
from minigrad.loops.derive import Backward, Derivation
from minigrad.loops.graph import Loop, Term, ancestors
from minigrad.loops.program import StepProgram, saved_homes
from minigrad.loops.rows import sized
from minigrad.loops.schedule import Schedule, schedule
from minigrad.loops.trace import Kind, Structure
from minigrad.ops.elementwise import ADD
from minigrad.tape import mode
from minigrad.tensors import Tensor

# A block of steps should fit the L2 cache, yet have enough rows to repay reading the weights.
BLOCK_BYTES, FEWEST_BLOCK_ROWS = 1 << 19, 240
WORK_PER_THREAD = 1 << 19
CACHED_WEIGHT_BYTES, ROWS_THAT_HIDE_WEIGHTS = 1 << 19, 8


class Plan:
    """The programs for one step structure, each laid out when it is first needed."""

    def __init__(self, structure: Structure, tracked: tuple[bool, ...]) -> None:
        self.step = Derivation(structure, tracked)
        self._homes, self.saved = saved_homes(self.step.saves)
        self.forward, self.backward = cache(self._forward), cache(self._backward)
        groups = self.forward(True, True).groups
        lines = [(group.stepwise, line) for group in groups for line in group.instructions]
        self._work = sum(math.prod(line.dims) // ROWS * (1 if line.kernel == "matmul" else 16) for _, line in lines)
        weights = [line.operands[2] for stepwise, line in lines if stepwise and line.kernel == "matmul"]
        self._weight_bytes = sum(math.prod(b.shape[2:]) * b.dtype.itemsize for b in weights if not b.strides[0])

    def _forward(self, outputs: bool, saves: bool) -> StepProgram:
        if saves and not self.step.saves:
            return self.forward(outputs, False)
        loop = Loop(self.step.carries, self.step.outputs if outputs else (), saves=self.step.saves if saves else ())
        return StepProgram(loop, self._homes)

    def _backward(self, present: tuple[int, ...]) -> tuple[Backward, StepProgram, list[Term]]:
        backward = self.step.backward(present)
        shared = [g for x, g in zip(self.step.inputs, backward.gradients) if g and x.kind is Kind.SHARED]
        totals = set(backward.loop.totals)
        epilogue = [term for term in ancestors(shared, totals) if term.op and term not in totals]
        return backward, StepProgram(backward.loop, self._homes), epilogue

    def threads(self, batch: int, time: int) -> int:
        """How many threads get rows of their own. With few rows and large weights it is better to keep the
        rows together and share out the weights' columns, so that each share stays in its core's cache."""
        count = max(1, min(backend.get_num_threads(), batch, self._work * batch * time // WORK_PER_THREAD))
        is_weight_bound = self._weight_bytes > CACHED_WEIGHT_BYTES and batch < ROWS_THAT_HIDE_WEIGHTS * count
        return 1 if is_weight_bound else count


plan_for = lru_cache(maxsize=512)(Plan)


class Pass:
    """One program bound to its inputs, to be run over one or more ranges of steps."""

    def __init__(self, program: StepProgram, plan: Schedule, values: dict[Term, Array]) -> None:
        self._program, self._schedule, self._values = program, plan, values
        self._packs = [eager.packed(term.literal or values[term], matrix) for term, matrix in program.packs]
        shapes = [((plan.batch, plan.time, *term.shape[1:]), term.dtype) for term in program.loop.outputs]
        self.outputs = [_zeros(*spec) if plan.is_ragged else eager.empty(*spec) for spec in shapes]
        self.sums: dict[Term, Array] = {}

    def run(self, start: int, stop: int, carried: Sequence[Array], saved: Sequence[Any] = ()) -> list[Array]:
        """Run steps `start` to `stop` from the given carries, and return the new ones."""
        results = [eager.empty(x.shape, x.dtype) for x in carried]
        self.bind(start, stop, carried, results, saved)()
        for term, x in self._partial_sums:
            self.sums[term] = eager.evaluate(ADD, (self.sums[term], x)) if term in self.sums else x
        return results

    def bind(
        self, start: int, stop: int, carried: Sequence[Array], results: Sequence[Array], saved: Sequence[Any] = ()
    ) -> Callable[[], None]:
        """A function that runs those steps. It is valid while the arrays live, and until the next `bind`."""
        program, loop, batch = self._program, self._program.loop, self._schedule.batch
        values = self._values | {before: x for (before, _), x in zip(loop.carries, carried)}
        sums = [(term, eager.empty(sized(term.shape, batch), term.dtype)) for term in loop.row_totals]
        arrays = [term.literal or values[term] for term in program.reads]
        common = list(map(backend.address, [*arrays, *self.outputs, *results, *(x for _, x in sums)]))
        packs = [buffer.address for buffer in self._packs]
        wanted_rows = max(FEWEST_BLOCK_ROWS, BLOCK_BYTES // max(program.block.per_row, 1))

        tasks = []
        scratch: list[Any] = []
        for i, share in enumerate(self._schedule.shares):
            first, last = int(share.counts[start]), int(share.counts[stop])
            block_rows = max(share.rows, min(wanted_rows, last - first))
            step = backend.Buffer(program.step.nbytes(share.rows))
            block = backend.Buffer(program.block.nbytes(block_rows))
            totals = [eager.empty(term.shape, term.dtype) for term in loop.totals]
            arenas = [step.address, block.address, saved[i].address if saved else 0]
            bases = [*arenas, share.tokens + 8 * first, share.order, *common, *map(backend.address, totals), *packs]
            steps = max(0, min(stop, share.steps) - start)  # none, if all of the share's rows have ended
            tasks.append(backend.Task(share.starts + 8 * start, steps, share.rows, block_rows, bases))
            scratch += step, block
            sums += zip(loop.totals, totals)
        self._scratch, self._partial_sums = scratch, sums
        return program.native.bind(tasks)


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return eager.evaluate(eager.Zeros(shape, dtype), ())


class Run:
    """One call of `scan`. It keeps what the backward pass needs: either every saved value, or, with
    `checkpoint`, the state at the start of each segment of about sqrt(steps) steps."""

    def __init__(self, plan: Plan, order: Schedule, inputs: Sequence[Tensor], checkpoint: bool) -> None:
        self._plan, self._schedule, self._checkpoint = plan, order, checkpoint
        self._values = {term: eager.contiguous(x.storage) for term, x in zip(plan.step.inputs, inputs)}
        length = math.isqrt(order.steps) + 1 if checkpoint else order.steps
        self._segments = list(pairwise([*range(0, order.steps, length), order.steps]))
        self._kept: list[Any] = []

    def _room_to_save(self, start: int, stop: int) -> list[Any]:
        shares = self._schedule.shares
        return [backend.Buffer(self._plan.saved.nbytes(int(s.counts[stop] - s.counts[start]))) for s in shares]

    def forward(self, is_tracked: bool) -> list[Array]:
        """The outputs, then the final state."""
        saves = is_tracked and not self._checkpoint
        loop = Pass(self._plan.forward(True, saves), self._schedule, self._values)
        state = [self._values[before] for before, _ in self._plan.step.carries]
        for start, stop in self._segments:
            self._kept.append(self._room_to_save(start, stop) if saves else state)
            state = loop.run(start, stop, state, self._kept[-1] if saves else ())
        return [*loop.outputs, *state]

    def backward(self, given: dict[int, Tensor]) -> list[Tensor | None]:
        """The gradient of each input, from those of the outputs and the final state."""
        step, order = self._plan.step, self._schedule
        count = len(step.outputs)
        backward, program, epilogue = self._plan.backward(tuple(sorted(i for i in given if i < count)))
        values = self._values | {seed: eager.contiguous(given[i].storage) for i, seed in backward.seeds.items()}
        carried = [
            eager.contiguous(given[i].storage) if i in given else _zeros(values[before].shape, before.dtype)
            for i, (before, _) in enumerate(step.carries, count)
            if before.dtype.kind == "f"
        ]
        loop = Pass(program, order, values)
        again = Pass(self._plan.forward(False, True), order, values) if self._checkpoint else None
        for start, stop in reversed(self._segments):
            saved = self._kept.pop()
            if again:
                state, saved = saved, self._room_to_save(start, stop)
                again.run(start, stop, state, saved)
            carried = loop.run(start, stop, carried, saved)

        values |= loop.sums
        for term in epilogue:
            values[term] = eager.evaluate(term.op, [x.literal or values[x] for x in term.inputs])  # type: ignore[arg-type]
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
    plan = plan_for(structure, tuple(parent is not None for parent in parents))
    batch, time = inputs[0].shape[:2]
    is_tracked = any(parents)
    run = Run(
        plan,
        schedule(lengths, batch, time, reverse, plan.threads(batch, time)),
        inputs,
        checkpoint and is_tracked,
    )
    return with_rule(run.forward(is_tracked), parents, run.backward)
