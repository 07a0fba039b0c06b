"""The plain Python loop: the definition of what `scan` computes."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.backends.layout import ROWS, Spec, rows_axis
from minigrad.compiler.rows import separate
from minigrad.compiler.schedule import Batch
from minigrad.core.cache import Cache
from minigrad.core.convert import tensor
from minigrad.core.executable import evaluate
from minigrad.core.mode import NOT_RECORDING, Setting, mode
from minigrad.core.op import Derivatives, Op, Tensors, record
from minigrad.core.tensor import Tensor
from minigrad.derivatives.custom import CustomRule
from minigrad.ops.creation import zeros
from minigrad.ops.elementwise import where
from minigrad.ops.random import StepNoise, source
from minigrad.ops.shapes import flip, stack

Step = Callable[[tree.Tree, tree.Tree], tuple[tree.Tree, tree.Tree]]


def _spec(x: Tensor) -> list[object]:
    return [x.shape, x.dtype]


def call_step(step: Step, x: tree.Tree, state: tree.Tree, batch: int) -> tuple[tree.Tree, tree.Tree]:
    """Call the step, and check what it returns. The new state's dicts are put in the order of the old one's."""
    result = step(x, state)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a step must return (output, state), not {type(result).__name__}")
    for y in tree.leaves(result):
        if not isinstance(y, Tensor):
            raise TypeError(f"a step must return tensors, or tuples, lists or dicts of them, not {type(y).__name__}")
        if y.shape[:1] != (batch,):
            raise ValueError(f"a step returned shape {y.shape}, but its first axis must be the batch of {batch}")
    if tree.map(_spec, state) != tree.map(_spec, result[1]):
        given, returned = (tree.map(lambda t: f"{t.dtype}{list(t.shape)}", s) for s in (state, result[1]))
        raise ValueError(f"a step must return a state like the one it got: it got {given} and returned {returned}")
    return result[0], tree.map(lambda old, new: new, state, result[1])


def noise_keys(first: int, batch: int, times: np.ndarray | None, device: str) -> Tensor:
    """Random keys (batch, 1) for whole sequences, or (batch, n, 1) for the steps at `times` (batch or 1, n)."""
    rows = first + np.arange(batch)[:, None]
    return tensor(rows if times is None else (rows + (times + 1) * batch)[..., None], device=device)


def _by_row(condition: np.ndarray, a: Tensor, b: Tensor) -> Tensor:
    return a if condition.all() else where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def plain_loop(step: Step, xs: tree.Tree, state: tree.Tree, batch: Batch) -> tuple[tree.Tree, tree.Tree]:
    """A row that has ended repeats its last real step, and its results are dropped. Feeding it padding and
    masking afterwards would put 0 * NaN into the gradients."""
    size, total, lengths, reverse, device = batch
    ends = (np.full(size, total) if lengths is None else lengths)[:, None]
    first_key = cache(source.key)

    def call(x: tree.Tree, state: tree.Tree, times: np.ndarray, tracer: Any) -> tuple[tree.Tree, tree.Tree]:
        def keys(per_sequence: bool) -> Tensor:
            return noise_keys(first_key(), size, None if per_sequence else times[:, None], device).reshape(size, 1)

        inside = Setting(noise=StepNoise(size, keys, itertools.count()), device=device, tracer=tracer)
        return inside.run(call_step, step, x, state, size)

    if not ends.any():  # the step is called only to learn the outputs' shapes
        blank = tree.map(lambda x: zeros((size, *x.shape[2:]), x.dtype, device), xs)
        y, _ = NOT_RECORDING.run(call, blank, state, ends[:, 0], mode.tracer)
        return tree.map(lambda t: zeros((size, total, *t.shape[1:]), t.dtype, device), y), state

    def times_of(steps: np.ndarray) -> np.ndarray:
        """The time (batch, n) that each row reads at these steps. It also maps times back to steps."""
        reached = np.maximum(np.minimum(steps, ends - 1), 0)
        return np.maximum(ends - 1 - reached, 0) if reverse else reached

    def pick(x: Tensor, rows: np.ndarray, times: np.ndarray) -> Tensor:
        return x[rows, times] if lengths is not None else flip(x, 1) if reverse else x

    rows, times = np.arange(size)[:, None], times_of(np.arange(ends.max()))
    donors = np.where(ends > 0, rows, ends.argmax())  # an empty row borrows real inputs
    ordered = tree.map(lambda x: pick(x, donors, times), xs)
    outputs, fed = [], state
    for i in range(times.shape[1]):
        running = ends[:, 0] > i
        choose = partial(_by_row, running)
        x = tree.map(lambda x, i=i: x[:, i], ordered)
        fed = state if running.all() else tree.map(choose, state, tree.map(Tensor.detach, fed))
        tracer = mode.tracer if running.all() or not mode.recording else _RowMasker(running, tree.leaves((x, fed)))
        y, following = call(x, fed, times[:, i], tracer)
        outputs.append(y)
        state = tree.map(choose, following, state)

    def in_time_order(*ys: Tensor) -> Tensor:
        y = pick(stack(ys, axis=1), rows, times_of(np.arange(total)))
        return _by_row(np.arange(total) < ends, y, y.constant(0))

    return tree.map(in_time_order, *outputs), state


_separated = Cache(separate, nbytes=lambda op, inputs, batch: 500 * len(inputs))


class _RowMasker:
    """Follows the batch axis through a step in which some rows have ended. No gradient reaches those rows, but a
    hand-written rule might still give them one, so its results are set to zero there."""

    def __init__(self, running: np.ndarray, arguments: Tensors) -> None:
        self._running = running
        self._specs = {x.storage: Spec((ROWS, *x.shape[1:]), x.dtype) for x in arguments}

    def apply(self, op: Op, inputs: Tensors) -> Tensor:
        values = [x.storage for x in inputs]
        y = record(op, evaluate(op, values), values, inputs)
        if any(x in self._specs for x in values):
            specs = tuple(self._specs.get(x) or Spec(x.shape, x.dtype) for x in values)
            if found := _separated[op, specs, len(self._running)]:
                self._specs[y.storage] = found[-1]
        return y

    def with_rule(self, results: Tensors, inputs: Tensors, rule: CustomRule) -> tuple[list[Any], CustomRule]:
        specs = [self._specs.get(y.storage) for y in results]

        def masked(arriving: Tensors) -> Derivatives:
            self._specs |= {g.storage: spec for g, spec in zip(arriving, specs) if spec}
            return list(map(self._masked, Setting(tracer=self).run(rule, arriving)))

        return [y.storage for y in results], masked

    def _masked(self, g: Tensor | None) -> Tensor | None:
        if g is None or (spec := self._specs.get(g.storage)) is None:
            return g
        axis = rows_axis(spec.shape) or 0
        running = self._running.repeat(spec.shape[axis] // ROWS)
        return where(running.reshape(-1, *[1] * (g.ndim - 1 - axis)), g, 0)

    def read(self, x: Tensor) -> None:
        """Real tensors may be read."""

    def refuse(self, reason: str) -> None:
        """And anything else is allowed too."""
