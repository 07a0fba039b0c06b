"""A compiled loop as an op with several results. Its gradient and its tangent are such ops too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from minigrad.backends.layout import Array
from minigrad.compiler.differentiate import Gradient, closure, gradient, reach, tangent
from minigrad.compiler.executable import add, executables
from minigrad.compiler.loop import Kind, Loop, cached_by_loop
from minigrad.compiler.residuals import only_residuals, with_residuals
from minigrad.compiler.schedule import Batch, Schedule
from minigrad.core.autodiff import defined_by
from minigrad.core.executable import contiguous, filled
from minigrad.core.mode import NOT_RECORDING, mode
from minigrad.core.op import Derivatives, MultipleResults, Tensors
from minigrad.core.tensor import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.shapes import concat, flip


def apply_loop(loop: Loop, inputs: Tensors, over: Batch | Schedule, checkpoint: bool = False) -> list[Tensor]:
    """Run a loop, and put it on the tape. With `checkpoint`, it keeps only its carries, every sqrt(time) steps."""
    inputs, count = _contiguous(inputs, loop.input_kinds), len(loop.result_kinds)
    needs = tuple([x.node is not None for x in inputs])
    is_tracked = mode.recording and any(needs)
    if is_tracked and not checkpoint:
        loop = with_residuals[loop, needs, None, True]
    executable, arrays = executables[loop, over.device], [x.storage for x in inputs]
    schedule = over if isinstance(over, Schedule) else over.schedule(executable.task_count(*over[:2], is_tracked))
    op = Scan(loop, schedule)
    if not (is_tracked and checkpoint):
        return op.record(executable.run(schedule, arrays, schedule.steps, schedule.steps), inputs, loop.kept)[:count]

    size = math.isqrt(len(schedule.steps)) + 1
    outputs: dict[int, Array] = {}
    for segment in (schedule.steps[start : start + size] for start in schedule.steps[::size]):
        op.checkpoints.append((segment, arrays))
        results = executable.run(schedule, arrays, segment, segment, outputs)
        outputs = {j: y for j, y in enumerate(results) if loop.result_kinds[j] is Kind.SEQUENCE}
        arrays = arrays.copy()
        for i, j in loop.carries:
            arrays[i] = results[j]
    return op.record(results, inputs)


def _contiguous(tensors: Tensors, kinds: Sequence[Kind]) -> list[Tensor]:
    return [
        x if kind is Kind.PACKED or (dense := contiguous(x.storage)) is x.storage else Tensor(dense, x.node)
        for x, kind in zip(tensors, kinds)
    ]


class Scan(MultipleResults):
    """One run of a loop."""

    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        self.loop, self.schedule = loop, schedule
        self.checkpoints: list[tuple[range, list[Array]]] = []
        """Segments of steps, each with the inputs that compute it again."""

    def jvp(self, tangents: Derivatives, y: list[Tensor], inputs: Tensors, wanted: Sequence[int]) -> Derivatives:
        carries = dict(pair for pair in self.loop.carries if inputs[pair[0]].dtype.kind == "f")
        moving = {
            i: zeros_like(inputs[i]) if t is None else t
            for i, t in enumerate(tangents)
            if t is not None or i in carries
        }
        computed = tuple(sorted({*wanted, *carries.values()}))
        loop = tangent[self.loop, tuple(moving), computed]
        found = dict(zip(computed, apply_loop(loop, [*moving.values(), *inputs], self.schedule)))
        return [found[j] for j in wanted]

    def vjp(self, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors, needs: Sequence[Any]) -> Derivatives:
        loop, needs, seeded = self.loop, tuple(map(bool, needs)), tuple(sorted(g))
        if self.checkpoints and mode.recording:
            return self._recorded_lazily(g, y, inputs, needs)
        if self.checkpoints or gradient[loop, needs, seeded, None, mode.recording] is None:
            loop = with_residuals[loop, needs, seeded, False]
            if not self.checkpoints:  # a gradient loop keeps nothing, since few are ever differentiated
                y = [*y, *apply_loop(only_residuals[(loop,)], inputs, self.schedule)[len(loop.carries) :]]

        widest: Gradient = gradient[loop, needs, seeded, None, mode.recording]
        if not widest.targets:
            return [None] * len(inputs)
        sources = [source for source in widest.sources if not (self.checkpoints and source.role == "result")]
        given = {source: self._source(*source, g, y, inputs) for source in sources}
        found = self._backward(loop, needs, seeded, {source: x.storage for source, x in given.items()}, widest)
        # What no step has reached has no gradient, rather than zeros. Nor has a first carry that is never read.
        unread = {
            i for i, j in loop.carries if self.schedule.shortest and j not in reach[loop, closure[loop, seeded]][1]
        }
        results = [found.get(i, inputs[i].storage) for i in widest.targets]
        gradients = dict(zip(widest.targets, Scan(widest.loop, self.schedule).record(results, list(given.values()))))
        return [gradients[i] if i in found and i not in unread else None for i in range(len(inputs))]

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

    def _source(self, role: str, number: Any, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors) -> Tensor:
        if role == "input":
            return inputs[number]
        if role == "result":
            return y[number]
        if role == "state":
            outputs, initial = y[number[0]], inputs[number[1]]
            width = math.prod(initial.shape[1:])
            # The schedule counts initial states from the end.
            table = concat(
                [
                    outputs.reshape(len(initial) * self.schedule.time, width),
                    flip(initial.reshape(len(initial), width), 0),
                ]
            )
            return table[Tensor(self.schedule.earlier)]
        if number not in g:  # a final carry that has no gradient
            return Tensor(contiguous(filled(y[number].shape, 0, y[number].dtype, self.schedule.device)))
        return _contiguous([g[number]], [self.loop.result_kinds[number]])[0]

    def _backward(
        self, loop: Loop, needs: Any, seeded: tuple[int, ...], arrays: dict[Any, Array], widest: Gradient
    ) -> dict[int, Array]:
        """Run the gradient loop, and return the gradients by input."""
        schedule, device = self.schedule, self.schedule.device
        stretches = list(_stretches(loop, seeded, schedule))
        if not self.checkpoints and len(stretches) == 1 and stretches[0][1] is None:
            inputs = [arrays[source] for source in widest.sources]
            results = executables[widest.loop, device].run(schedule, inputs, schedule.steps, schedule.steps)
            return dict(zip(widest.targets, results))

        found: dict[int, Array] = {}
        for index, (i, kind) in enumerate(zip(widest.targets, widest.loop.result_kinds)):
            if kind in (Kind.SEQUENCE, Kind.PACKED):
                is_partial = any(live is not None for _, live in stretches)
                found[i] = executables[widest.loop, device].allocate(index, schedule, schedule.steps, is_partial)
        for window, inputs in reversed(self.checkpoints or [(schedule.steps, [])]):
            if inputs:
                residuals = executables[only_residuals[(loop,)], device].run(schedule, inputs, window, window)
                arrays |= {("result", j): x for j, x in zip(loop.kept, residuals[len(loop.carries) :])}
            for stretch, live in stretches:
                if steps := range(max(stretch.start, window.start), min(stretch.stop, window.stop)):
                    own: Gradient = gradient[loop, needs, seeded, live, mode.recording]
                    self._continue(own, steps, window, arrays, found)
        return found

    def _continue(
        self, own: Gradient, steps: range, window: range, arrays: dict[Any, Array], found: dict[int, Array]
    ) -> None:
        """Run a gradient loop over some more steps. The carried gradients in `arrays` move on, and `found` grows."""
        kinds = own.loop.result_kinds
        sequences = {j: found[i] for j, i in enumerate(own.targets) if kinds[j] in (Kind.SEQUENCE, Kind.PACKED)}
        inputs = [arrays[source] for source in own.sources]
        results = executables[own.loop, self.schedule.device].run(self.schedule, inputs, steps, window, sequences)
        for i, j in own.loop.carries:
            arrays[own.sources[i]] = results[j]
        for i, kind, result in zip(own.targets, kinds, results):
            found[i] = add(found[i], result) if i in found and kind in (Kind.PER_ROW, Kind.SHARED) else result


def _stretches(loop: Loop, seeded: tuple[int, ...], schedule: Schedule) -> Iterator[tuple[range, Any]]:
    """Ranges of steps, from the last, each with the results that have a gradient there; or None, for all that ever do.

    The plain loop sends nothing through a carry that the loss does not depend on. Sending zeros is not the same: the
    slope of sqrt(0) would make NaN of them.
    """
    if loop.is_backward or _is_steady[loop, seeded]:
        yield schedule.steps, None
        return
    lives, live = [], seeded
    for step in reversed(schedule.steps):
        lives.append(None if reach[loop, live][0] == reach[loop, closure[loop, seeded]][0] else live)
        live = _live_before(loop, live, some_rows_wait=step >= schedule.shortest)
    stop = len(lives)
    for own, run in groupby(lives):
        start = stop - len(list(run))
        yield range(start, stop), own
        stop = start


def _live_before(loop: Loop, live: tuple[int, ...], some_rows_wait: bool) -> tuple[int, ...]:
    """The results that have a gradient at the step before. A row that has not begun passes its own on unchanged."""
    staying = (j for j in live if some_rows_wait or loop.result_kinds[j] is not Kind.CARRY)
    return tuple(sorted({*staying, *reach[loop, live][1]}))


@cached_by_loop
def _is_steady(loop: Loop, seeded: tuple[int, ...]) -> bool:
    """Whether gradients reach the same ops at every step, as they do in most cells."""
    found = [seeded]
    for live in found:
        if reach[loop, live][0] != reach[loop, closure[loop, seeded]][0]:
            return False
        found += {_live_before(loop, live, waits) for waits in (False, True)}.difference(found)
    return True
