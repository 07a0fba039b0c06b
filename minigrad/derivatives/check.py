"""Checks derivatives against finite differences."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.backends.layout import FLOAT64
from minigrad.core.autodiff import Tape
from minigrad.core.convert import tensor
from minigrad.core.mode import NOT_RECORDING, RECORDING
from minigrad.core.op import Derivatives
from minigrad.core.tensor import Tensor
from minigrad.derivatives.custom import LeftTheTape
from minigrad.derivatives.forward import push_forward
from minigrad.nn.module import Module, Parameter


def check_gradients(
    f: Callable[..., Any], *args: Any, order: int = 1, step: float = 1e-6, rtol: float = 1e-5, atol: float = 1e-7
) -> bool:
    """Return True, or raise AssertionError if the derivatives of `f(*args)`, in reverse or in forward mode, differ from
    central differences in float64. With `order=2`, the results of both modes are checked in the same way.

    Float tensors, arrays and lists among `args` are checked as float64 copies. Parameters and modules among
    them are checked in place and must be float64 already. Other arguments pass through. `f` returns a tensor or
    nested tensors, and must give the same result each time. Each input is moved along two random
    directions, so the cost does not grow with its size.
    """
    if order < 1:
        raise ValueError(f"order must be 1 or more, not {order}")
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
    checked = {name: p for p, name in {p: name for name, p in reversed(checked.items())}.items()}  # shared ones once
    rng, parameters = np.random.default_rng(0), list(checked.values())

    def random_like(x: Tensor) -> Tensor:
        return tensor(rng.normal(size=x.shape), x.dtype, x.device)

    def check(outputs: Callable[[], Derivatives], order: int, prefix: str) -> None:
        def record() -> Tape:
            return Tape(lambda: [y for y in outputs() if y is not None and y.dtype.kind == "f"], [], (), parameters)

        tape = NOT_RECORDING.run(record)
        weights = list(map(random_like, tape.results))
        gradients = NOT_RECORDING.run(tape.vjp, weights, retain_graph=True)

        def score(p: Parameter, value: np.ndarray) -> float:
            p.assign(value)
            return _dot(NOT_RECORDING.run(record).results, weights)

        for (name, p), g in zip(checked.items(), gradients):
            for direction in random_like(p), random_like(p):
                start, move = p.numpy(), step * direction.numpy()
                try:
                    measured = (score(p, start + move) - score(p, start - move)) / (2 * step)
                finally:
                    p.assign(start)
                claims = {"gradient": _dot([g], [direction])}
                with suppress(LeftTheTape):  # such a rule serves only reverse mode
                    tangents = [direction if own is p else None for own in parameters]
                    claims["tangent"] = _dot(NOT_RECORDING.run(push_forward, tape, tangents), weights)
                for kind, claimed in claims.items():
                    if not abs(claimed - measured) <= atol + rtol * abs(measured):
                        raise AssertionError(
                            f"the {prefix}{kind} of {name} is wrong: along a random direction it gives {claimed:.9g}, "
                            f"and finite differences give {measured:.9g}"
                        )
        if order > 1:
            directions = list(map(random_like, parameters))
            check(lambda: record().vjp(weights), order - 1, f"{prefix}gradient's ")
            check(lambda: push_forward(record(), directions), order - 1, f"{prefix}tangent's ")

    RECORDING.run(check, lambda: tree.leaves(f(*args)), order, "")
    return True


def _dot(a: Derivatives, b: list[Tensor]) -> float:
    return sum(float((x.numpy() * y.numpy()).sum()) for x, y in zip(a, b) if x is not None)


def _checked_copy(x: Any) -> Any:
    is_data = isinstance(x, Tensor | np.ndarray | list | float) and not isinstance(x, Parameter)
    return Parameter(x, FLOAT64) if is_data and np.asarray(x).dtype.kind == "f" else x
