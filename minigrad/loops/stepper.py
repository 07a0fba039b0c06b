"""One step at a time, with everything but the kernel call done in advance."""

from typing import Any

import numpy as np

from minigrad import eager, tree
from minigrad.loops.binding import Pass
from minigrad.loops.plain import Step
from minigrad.loops.plan import plan_for
from minigrad.loops.scan import checked_arguments, scan
from minigrad.loops.trace import Replay
from minigrad.loops.vetting import checked_trace
from minigrad.nn.module import inference
from minigrad.tensors import Tensor, tensor


class Stepper:
    """Runs `step(x, state) -> (y, state)` on one NumPy input (batch, ...) after another, and keeps the state.

    The step is traced once, under `nn.inference`, for inputs with the shapes and dtypes of `x`. Parameters that
    change are seen at the next call. On a GPU, or if the step is random or reads a captured tensor's values, it is
    traced at every call. It is not for use from two threads at once.
    """

    def __init__(self, step: Step, x: tree.Tree, state: tree.Tree) -> None:
        xs, state, _, self._batch, _ = checked_arguments(
            tree.map(lambda t: t[:, None] if isinstance(t, Tensor) else np.asarray(t, tensor(t).dtype)[:, None], x),
            state,
        )
        self._step, self._xs = step, tree.map(lambda t: tensor(t, device="cpu"), xs)
        self._device = tree.leaves(xs)[0].device
        self._state = tree.map(lambda t: Tensor(eager.copy(t.storage)), state)
        self._inputs = [t.storage.buffer.view(t.storage)[:, 0] for t in tree.leaves(self._xs)]
        self._bind()

    def _bind(self) -> None:
        self._watched: list[tuple[Tensor, Any]] = []
        self._run, self._is_plain = self._run_unbound, False
        if self._device != "cpu" or not self._batch:
            return
        with inference():
            traced = checked_trace(self._step, self._xs, self._state, self._batch, self._batch)
        self._is_plain = traced is None
        if traced is None or traced[1].is_random or traced[0].has_read_values:
            return
        tracer, trace = traced
        self._watched = [(x, x.storage) for x in Replay(tracer, trace).sources() if type(x) is not Tensor]
        given: list[Any] = [*tree.leaves((self._xs, self._state)), *trace.captured]
        plan = plan_for(trace.structure, (False,) * len(given), "cpu", False)
        if others := {x.device for x in given} - {"cpu"}:
            raise eager.mixed_devices(others.pop(), "cpu")
        values = {term: eager.contiguous(x.storage) for term, x in zip(plan.step.inputs, given)}
        self._pass = Pass(plan, plan.forward(True, False), plan.schedule(None, self._batch, 1, False), values)
        state = [x.storage for x in tree.leaves(self._state)]
        self._run = self._pass.bind(self._pass.span(0, 1), state, state)  # type: ignore[assignment]
        self._outputs = tree.unflatten(trace.output_tree, [y.buffer.view(y)[:, 0] for y in self._pass.outputs])

    def _run_unbound(self) -> None:
        """For a step whose call cannot be prepared once and for all."""
        xs = tree.map(lambda x: tensor(x, device=self._device), self._xs)
        with inference():
            ys, self._state = scan(self._step, xs, self._state, eager=self._is_plain)
        self._outputs = tree.map(lambda y: y.numpy()[:, 0], ys)

    @property
    def state(self) -> tree.Tree:
        """A copy of the current state."""
        return tree.map(tensor, self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is bound afresh, since this one holds addresses."""
        return Stepper, (self._step, tree.map(lambda x: x[:, 0].to(self._device), self._xs), self.state)

    def __call__(self, x: tree.Tree) -> tree.Tree:
        """Take a step, and return its output as NumPy arrays (batch, ...)."""
        for parameter, storage in self._watched:
            if parameter.storage is not storage:
                self._bind()
                break
        for target, value in zip(self._inputs, (x,) if type(x) is np.ndarray else tree.leaves(x), strict=True):
            if type(value) is not np.ndarray or value.dtype is not target.dtype:
                value = np.asarray(value).astype(target.dtype, casting="same_kind")
            if value.shape != target.shape:
                raise ValueError(f"the input has shape {value.shape}, but the earlier ones had {target.shape}")
            target[...] = value
        self._run()
        outputs = self._outputs
        return outputs.copy() if type(outputs) is np.ndarray else tree.map(np.copy, outputs)
