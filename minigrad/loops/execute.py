"""Runs a traced step along its sequences, forward and later backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from minigrad import eager
from minigrad.arrays import Array
from minigrad.backends import backend
from minigrad.gradients import with_rule
from minigrad.loops.binding import Pass
from minigrad.loops.plan import Plan, plan_for
from minigrad.loops.schedule import Schedule
from minigrad.loops.trace import Kind, Structure
from minigrad.tape import mode
from minigrad.tensors import Tensor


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
