"""Checks gradients against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import FLOAT64
from minigrad.gradients import no_grad, recording
from minigrad.nn.module import Module, Parameter
from minigrad.tape import backpropagate
from minigrad.tensors import Tensor, tensor


def check_gradients(
    f: Callable[..., Any], *args: Any, step: float = 1e-6, rtol: float = 1e-5, atol: float = 1e-7
) -> bool:
    """Return True, or raise AssertionError if the gradients of `f(*args)` differ from central differences in float64.

    Float tensors, arrays and lists among `args` are checked as float64 copies. Parameters and modules among
    them are checked in place and must be float64 already. Other arguments pass through. `f` returns a tensor or
    nested tuples of tensors, and must give the same result each time. Each input is moved along two random
    directions, so the cost does not grow with its size.
    """
    rng = np.random.default_rng(0)
    leaves = [_checked_copy(x) for x in tree.leaves(args)]
    args = tree.unflatten(args, leaves)
    checked: dict[str, Parameter] = {}
    for i, x in enumerate(leaves):
        if isinstance(x, Module):
            checked |= {f"{name} of input {i}": p for name, p in x.named_parameters() if p.requires_grad}
        elif isinstance(x, Parameter):
            checked[f"input {i}"] = x
    if not checked:
        raise ValueError("none of the arguments holds floats, so there is no gradient to check")
    if any(p.dtype != FLOAT64 for p in checked.values()):
        raise TypeError("finite differences need float64 parameters: call astype('float64') on the module")

    def outputs() -> list[Tensor]:
        return [y for y in tree.leaves(f(*args)) if y.dtype.kind == "f"]

    with recording(True):
        ys = outputs()
    weights = [rng.normal(size=y.shape) for y in ys]
    found = backpropagate([(y.node, tensor(w, y.dtype, y.device)) for y, w in zip(ys, weights) if y.node])

    def score(p: Parameter, value: np.ndarray) -> float:
        p.assign(value)
        with no_grad():
            return sum(float((y.numpy() * w).sum()) for y, w in zip(outputs(), weights))

    for name, p in checked.items():
        start = p.numpy()
        for direction in rng.normal(size=(2, *p.shape)):
            try:
                measured = (score(p, start + step * direction) - score(p, start - step * direction)) / (2 * step)
            finally:
                p.assign(start)
            claimed = float((found[p.node].numpy() * direction).sum()) if p.node in found else 0.0
            if not abs(claimed - measured) <= atol + rtol * abs(measured):
                raise AssertionError(
                    f"the gradient of {name} is wrong: along a random direction it gives {claimed:.9g}, "
                    f"and finite differences give {measured:.9g}"
                )
    return True


def _checked_copy(x: Any) -> Any:
    is_data = isinstance(x, Tensor | np.ndarray | list | float) and not isinstance(x, Parameter)
    return Parameter(x, FLOAT64) if is_data and np.asarray(x).dtype.kind == "f" else x
