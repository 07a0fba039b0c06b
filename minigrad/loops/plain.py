"""The plain Python loop: the definition of what `scan` computes."""

import itertools
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from minigrad import tree
from minigrad.functions.creation import zeros
from minigrad.functions.elementwise import where
from minigrad.functions.shapes import stack
from minigrad.gradients import no_grad
from minigrad.random import StepNoise, source
from minigrad.tape import Setting, on_device
from minigrad.tensors import Tensor, tensor

Step = Callable[[tree.Tree, tree.Tree], tuple[tree.Tree, tree.Tree]]


def _spec(x: Tensor) -> list[object]:
    return [x.shape, x.dtype]


def call_step(step: Step, x: tree.Tree, state: tree.Tree, batch: int) -> tuple[tree.Tree, tree.Tree]:
    """Call the step, and check what it returns."""
    with on_device(tree.leaves(x)[0].device):
        result = step(x, state)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a step must return (output, state), not {type(result).__name__}")
    for y in tree.leaves(result):
        if not isinstance(y, Tensor):
            raise TypeError(f"a step must return tensors or nested tuples of them, not {type(y).__name__}")
        if y.shape[:1] != (batch,):
            raise ValueError(f"a step returned shape {y.shape}, but its first axis must be the batch of {batch}")
    if tree.map(_spec, state) != tree.map(_spec, result[1]):
        given, returned = (tree.map(lambda t: f"{t.dtype}{list(t.shape)}", s) for s in (state, result[1]))
        raise ValueError(f"a step must return a state like the one it got: it got {given} and returned {returned}")
    return result


def noise_keys(first: int, batch: int, times: np.ndarray | None, device: str) -> Tensor:
    """Random keys (batch, 1) for whole sequences, or (batch, n, 1) for the steps at `times` (batch or 1, n)."""
    rows = first + np.arange(batch)[:, None]
    return tensor(rows if times is None else (rows + (times + 1) * batch)[..., None], device=device)


def _by_row(condition: np.ndarray, a: Tensor, b: Tensor) -> Tensor:
    return a if condition.all() else where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def plain_loop(
    step: Step, xs: tree.Tree, state: tree.Tree, lengths: np.ndarray | None, reverse: bool
) -> tuple[tree.Tree, tree.Tree]:
    """A row that has ended repeats its last real step, and its results are dropped. Feeding it padding and
    masking afterwards would put 0 * NaN into the gradients."""
    (batch, total), device = tree.leaves(xs)[0].shape[:2], tree.leaves(xs)[0].device
    ends = (np.full(batch, total) if lengths is None else lengths)[:, None]
    first_key = cache(source.key)

    def call(x: tree.Tree, state: tree.Tree, times: np.ndarray) -> tuple[tree.Tree, tree.Tree]:
        def keys(per_sequence: bool) -> Tensor:
            return noise_keys(first_key(), batch, None if per_sequence else times[:, None], device).reshape(batch, 1)

        with Setting("noise", StepNoise(batch, keys, itertools.count())):
            return call_step(step, x, state, batch)

    if not ends.any():
        with no_grad():  # only to learn the outputs' shapes
            y, _ = call(tree.map(lambda x: zeros((batch, *x.shape[2:]), x.dtype, device), xs), state, ends[:, 0])
        return tree.map(lambda t: zeros((batch, total, *t.shape[1:]), t.dtype, device), y), state

    def times_of(steps: np.ndarray) -> np.ndarray:
        """The time (batch, n) that each row reads at these steps. It also maps times back to steps."""
        reached = np.maximum(np.minimum(steps, ends - 1), 0)
        return np.maximum(ends - 1 - reached, 0) if reverse else reached

    rows, times = np.arange(batch)[:, None], times_of(np.arange(ends.max()))
    donors = np.where(ends > 0, rows, ends.argmax())  # an empty row borrows real inputs
    ordered = tree.map(lambda x: x[donors, times], xs)
    outputs, fed = [], state
    for i in range(times.shape[1]):
        choose = partial(_by_row, ends[:, 0] > i)
        fed = tree.map(choose, state, fed)
        y, following = call(tree.map(lambda x, i=i: x[:, i], ordered), fed, times[:, i])
        outputs.append(y)
        state = tree.map(choose, following, state)

    def in_time_order(*ys: Tensor) -> Tensor:
        y = stack(ys, axis=1)[rows, times_of(np.arange(total))]
        return _by_row(np.arange(total) < ends, y, y.constant(0))

    return tree.map(in_time_order, *outputs), state
