"""One step at a time, with everything but the kernel call done in advance."""

from typing import Any

import numpy as np

from minigrad import tree
from minigrad.compiler.executable import executables
from minigrad.core.convert import tensor
from minigrad.core.executable import contiguous, copy
from minigrad.core.tensor import Tensor
from minigrad.loops.plain import Step
from minigrad.loops.scan import checked_arguments, scan, traced
from minigrad.loops.snapshot import Snapshot
from minigrad.nn.module import inference


class Stepper:
    """Runs `step(x, state) -> (y, state)` on one NumPy input (batch, ...) after another, and keeps the state.

    The step is traced under `nn.inference`, for inputs with the shapes and dtypes of `x`, and again whenever a
    parameter or other data that it uses has changed. On a GPU, or if the step is random, it is traced at every call. A
    call that raises leaves the state as it was. It is not for use from two threads at once.
    """

    def __init__(self, step: Step, x: tree.Tree, state: tree.Tree) -> None:
        xs, state, self._batch = checked_arguments(
            tree.map(lambda t: t[:, None] if isinstance(t, Tensor) else np.asarray(t, tensor(t).dtype)[:, None], x),
            state,
        )
        self._step, self._xs = step, tree.map(lambda t: tensor(t, device="cpu"), xs)
        self._inputs = [t.storage.buffer.view(t.storage)[:, 0] for t in tree.leaves(self._xs)]
        # A step reads one of these and writes the other. They change places only once it has succeeded.
        self._states = [tree.map(lambda t: Tensor(copy(t.storage)), state) for _ in range(2)]
        self._turn = 0
        self._snapshot: Any = None
        self._bind()

    def _bind(self) -> None:
        before, batch = Snapshot(self._step, self._snapshot and self._snapshot.code), self._batch
        runs: Any = None
        trace, is_plain = None, False
        if batch.device == "cpu" and batch.size:
            trace = inference().run(traced, self._step, self._xs, self._states[0], batch, False, None)
            is_plain = trace is None
        captured = trace.captured if trace else []
        is_current, storages = before.quick_check(captured), [x.storage for x in captured]
        is_stale = bool(before.changes())  # another thread made a change while the step was traced
        if trace is not None and not trace.keys:
            executable, schedule = executables[trace.loop, "cpu"], batch.schedule(1)
            outs, runs, count = executable.allocate(schedule, schedule.steps, {}), [], len(tree.leaves(trace.outputs))
            for old, new in self._states, self._states[::-1]:
                inputs = inference().run(trace.loop_inputs, tree.leaves((self._xs, old)))
                values = executable.values_of([contiguous(x.storage) for x in inputs])
                outs = outs | {j: x.storage for j, x in enumerate(tree.leaves(new), count)}
                runs.append(executable.prepare(schedule, values, outs, schedule.steps, schedule.steps))
            self._nesting, self._outputs = trace.outputs, [outs[j].buffer.view(outs[j])[:, 0] for j in range(count)]
        self._runs, self._is_plain, self._snapshot = runs, is_plain, before
        self._captured, self._storages = captured, None if is_stale else storages
        self._is_current = (lambda: False) if is_stale else is_current

    def _refresh(self) -> None:
        """Bind again, unless all that has changed is attributes that the step does not use."""
        storages, self._storages = self._storages, None  # so that a failure here is followed by a new attempt
        is_current = self._snapshot.quick_check(self._captured)
        if self._snapshot.changes(only_used=True) or storages != [x.storage for x in self._captured]:
            self._bind()
        else:
            self._storages, self._is_current = storages, is_current

    def _run_unbound(self) -> None:
        """For a step whose call cannot be prepared once and for all."""
        xs = tree.map(lambda x: tensor(x, device=self._batch.device), self._xs)
        ys, state = inference().run(scan, self._step, xs, self._states[self._turn], eager=self._is_plain)
        self._nesting, self._outputs = tree.structure(ys), [y.numpy()[:, 0] for y in tree.leaves(ys)]
        self._states[1 - self._turn] = tree.map(lambda t: Tensor(copy(t.storage)), state)

    @property
    def state(self) -> tree.Tree:
        """A copy of the current state."""
        return tree.map(tensor, self._states[self._turn])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is bound afresh, since this one holds addresses."""
        return Stepper, (self._step, tree.map(lambda x: x[:, 0].to(self._batch.device), self._xs), self.state)

    def __call__(self, x: tree.Tree) -> tree.Tree:
        """Take a step, and return its output as NumPy arrays (batch, ...)."""
        if not self._is_current():
            self._refresh()
        if type(x) is np.ndarray and len(self._inputs) == 1:
            _write(self._inputs[0], x)
        else:
            targets = iter(self._inputs)
            tree.map(lambda _, own: _write(next(targets), np.asarray(own)), self._xs, x)
        if self._runs is None:
            self._run_unbound()
        else:
            self._runs[self._turn][0]()
        self._turn = 1 - self._turn
        if self._nesting is ...:
            return self._outputs[0].copy()
        return tree.unflatten(self._nesting, map(np.copy, self._outputs))


def _write(target: np.ndarray, value: np.ndarray) -> None:
    if value.shape != target.shape:
        raise ValueError(f"the input has shape {value.shape}, but the earlier ones had {target.shape}")
    target[...] = value if value.dtype is target.dtype else value.astype(target.dtype, casting="same_kind")
