"""A compiled loop as an op with several results. Its gradient is such an op too, and the gradient of that gives its
tangent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minigrad.backends.layout import Array
from minigrad.compiler.differentiate import Gradient, gradient
from minigrad.compiler.executable import Results, executables
from minigrad.compiler.liveness import stretches
from minigrad.compiler.loop import PACKED, SEQUENCE, SHARED, Kind, Loop
from minigrad.compiler.residuals import only_residuals, with_residuals
from minigrad.compiler.schedule import Batch, Schedule
from minigrad.core.autodiff import defined_by
from minigrad.core.executable import contiguous, filled
from minigrad.core.mode import NOT_RECORDING, mode
from minigrad.core.op import Derivatives, MultipleResults, Tensors
from minigrad.core.tensor import Tensor
from minigrad.ops.indexing import GATHER
from minigrad.ops.shapes import concat, flip


def apply_loop(loop: Loop, inputs: Tensors, over: Batch | Schedule, checkpoint: bool = False) -> list[Tensor]:
    """Run a loop, and put it on the tape. With `checkpoint`, it keeps only its carries, every sqrt(time) steps."""
    inputs, count = list(map(_laid_out, inputs, loop.input_kinds)), len(loop.result_kinds)
    needs = tuple([x.node is not None for x in inputs])
    is_tracked = mode.recording and any(needs)
    if is_tracked and not checkpoint:
        loop = with_residuals[loop, needs, None, True]
    executable, arrays = executables[loop, over.device], [x.storage for x in inputs]
    schedule = over if isinstance(over, Schedule) else over.schedule(executable.task_count(*over[:2], is_tracked))
    op, steps = Scan(loop, schedule), schedule.steps
    if not (is_tracked and checkpoint):
        return op.record([*executable.run(schedule, arrays, steps, steps, {}).values()], inputs, loop.kept, count)

    size = math.isqrt(len(steps)) + 1
    results: Results = {}
    for segment in (steps[start : start + size] for start in steps[::size]):
        carries = {i: results[j] for i, j in loop.carries if results}
        op.checkpoints.append((segment, [carries.get(i, x) for i, x in enumerate(arrays)]))
        results = executable.run(schedule, arrays, segment, segment, results)
    return op.record([*results.values()], inputs)


def _laid_out(x: Tensor, kind: Kind) -> Tensor:
    return x if kind is PACKED or (dense := contiguous(x.storage)) is x.storage else Tensor(dense, x.node)


class Scan(MultipleResults):
    """One run of a loop."""

    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        self.loop, self.schedule = loop, schedule
        self.checkpoints: list[tuple[range, list[Array]]] = []
        """Segments of steps, each with the inputs that compute it again."""

    def vjp(self, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors, needs: Sequence[Any]) -> Derivatives:
        loop, schedule, needs, seeded = self.loop, self.schedule, tuple(map(bool, needs)), tuple(sorted(g))
        if self.checkpoints and mode.recording:
            return self._recorded_lazily(g, y, inputs, needs)
        whole: Gradient = gradient[loop, needs, seeded, None, mode.recording]
        if whole is None or self.checkpoints:  # the residuals were not kept, and must be computed again
            loop = with_residuals[loop, needs, seeded, False]
            whole = gradient[loop, needs, seeded, None, mode.recording]
            if not self.checkpoints:
                y = [*y, *apply_loop(only_residuals[(loop,)], inputs, schedule)[len(loop.carries) :]]

        given: list[Any] = [self._source(role, number, g, y, inputs) for role, number in whole.sources]
        steps, parts = schedule.steps, stretches(loop, seeded, schedule)
        if not whole.targets:
            gradients = {}
        elif self.checkpoints or parts != [(steps, None)]:
            own = [(steps, gradient[loop, needs, seeded, live, mode.recording]) for steps, live in parts]
            gradients = self._in_parts(loop, whole, own, given)
        elif mode.recording and SHARED not in whole.loop.result_kinds:
            gradients = dict(zip(whole.targets, apply_loop(whole.loop, given, schedule)))
        else:  # the gradients of weights are seldom differentiated, so this keeps no residuals for that
            arrays = [x.storage for x in given]
            results = executables[whole.loop, schedule.device].run(schedule, arrays, steps, steps, {})
            gradients = dict(zip(whole.targets, Scan(whole.loop, schedule).record([*results.values()], given)))
        for i in whole.unread if schedule.shortest else ():
            gradients.pop(i, None)
        return list(map(gradients.get, range(len(inputs))))

    def _recorded_lazily(self, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors, needs: Any) -> Derivatives:
        """The gradients of a checkpointed loop. Only if they are differentiated are all residuals held at once."""
        found = NOT_RECORDING.run(self.vjp, g, y, inputs, needs)
        present = {i: own for i, own in enumerate(found) if own is not None}

        def definition(*tensors: Tensor) -> Tensors:
            seeds = dict(zip(g, tensors[len(inputs) :]))
            gradients: Any = Scan(self.loop, self.schedule).vjp(seeds, y, tensors[: len(inputs)], needs)
            return [gradients[i] for i in present]

        recorded = defined_by(definition).record([own.storage for own in present.values()], [*inputs, *g.values()])
        return list(map(dict(zip(present, recorded)).get, range(len(inputs))))

    def _source(self, role: str, number: Any, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors) -> Tensor | None:
        """An input of the gradient loop. A checkpointed loop has no residuals yet."""
        if role == "input":
            return inputs[number]
        if role == "result":
            return None if self.checkpoints else y[number]
        if role == "state":
            outputs, initial = y[number[0]], inputs[number[1]]
            (batch, time), width = outputs.shape[:2], math.prod(outputs.shape[2:])
            table = concat([flip(initial.reshape(batch, width), 0), outputs.reshape(batch * time, width)])
            return GATHER(table, Tensor(self.schedule.earlier).reshape(-1, 1) + batch)
        if number not in g:  # a final carry that has no gradient
            return Tensor(contiguous(filled(y[number].shape, 0, y[number].dtype, self.schedule.device)))
        return _laid_out(g[number], self.loop.result_kinds[number])

    def _in_parts(self, loop: Loop, whole: Gradient, parts: list[Any], given: list[Any]) -> dict[int, Tensor]:
        """The gradients, by input, where checkpoints or `stretches` cut the steps into parts."""
        schedule, device = self.schedule, self.schedule.device
        arrays: dict[Any, Array] = {source: x.storage for source, x in zip(whole.sources, given) if x is not None}
        is_partial = any(own is not whole for _, own in parts)
        outs = executables[whole.loop, device].allocate(schedule, schedule.steps, {}, is_partial)
        found = {whole.targets[j]: x for j, x in outs.items() if whole.loop.result_kinds[j] in (SEQUENCE, PACKED)}
        for window, inputs in reversed(self.checkpoints or [(schedule.steps, [])]):
            if inputs:
                residuals = executables[only_residuals[(loop,)], device].run(schedule, inputs, window, window, {})
                arrays |= {("result", j): residuals[k] for k, j in enumerate(loop.kept, len(loop.carries))}
            for steps, (own, sources, targets, _) in parts:
                if steps := range(max(steps.start, window.start), min(steps.stop, window.stop)):
                    earlier = {j: found[i] for j, i in enumerate(targets) if i in found}
                    results = executables[own, device].run(
                        schedule, [arrays[x] for x in sources], steps, window, earlier
                    )
                    found.update(zip(targets, results.values()))
        if not mode.recording:
            return {i: Tensor(x) for i, x in found.items()}
        # A gradient that no step reached stays None. On the tape, any float array can hold its place.
        values = [found.get(i, given[0].storage) for i in whole.targets]
        return {i: x for i, x in zip(whole.targets, Scan(whole.loop, schedule).record(values, given)) if i in found}
