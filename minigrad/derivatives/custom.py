"""Gradient rules written by hand."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from minigrad import tree
from minigrad.core.autodiff import Rule
from minigrad.core.convert import promote
from minigrad.core.mode import Setting, mode
from minigrad.core.op import Derivatives, Tensors
from minigrad.core.tensor import Tensor
from minigrad.ops.creation import zeros

CustomRule = Callable[[Tensors], Derivatives]
"""From the gradients of some results to those of some inputs."""

_MAY_ESCAPE = Setting(may_escape=True)


class LeftTheTape(NotImplementedError):
    """A hand-written rule was computed outside minigrad, so it cannot be differentiated."""


def with_rule(results: Tensors, inputs: Tensors, rule: CustomRule) -> list[Tensor]:
    """`results`, with gradients that reach `inputs` only by `rule`."""
    storage, like = [y.storage for y in results], [(y.shape, y.dtype, y.device) for y in results]
    if mode.tracer is not None:
        storage, rule = mode.tracer.with_rule(results, inputs, rule)

    def vjp(gradients: Derivatives, *unused: Any) -> Derivatives:
        return rule([zeros(*spec) if g is None else g for g, spec in zip(gradients, like)])

    return Rule(vjp).record(storage, inputs)


def custom_gradient(f: Callable[..., tuple[tree.Tree, Callable[[tree.Tree], Any]]]) -> Callable[..., Any]:
    """Decorates `f(*tensors) -> (y, rule)`, where `rule(g)` maps the gradient of `y` to a gradient, or None,
    for each positional argument. `y` may be several tensors, and `g` then nests like it. Gradients reach only those
    arguments; keyword arguments are settings. Forward mode and higher orders differentiate the rule."""

    def refuse(*unused: Any) -> Derivatives:
        raise LeftTheTape(
            f"{f.__name__} or its rule reads tensors into NumPy, so it has only a first derivative in reverse mode"
        )

    @wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> tree.Tree:
        device = next((x.device for x in args if isinstance(x, Tensor)), None)
        # A view keeps the values that a parameter has now, for a rule that runs after an update.
        inputs = [x.reshape(x.shape) for x in (promote(arg, near=device)[0] for arg in args)]
        escapes = mode.escapes
        y, rule = _MAY_ESCAPE.run(f, *inputs, **kwargs)
        y, has_escaped = tree.map(lambda result: promote(result, near=device)[0], y), mode.escapes != escapes
        nesting = tree.structure(y)

        def checked_rule(arriving: Tensors) -> Derivatives:
            escapes = mode.escapes
            gradients = _MAY_ESCAPE.run(lambda: _checked(rule(tree.unflatten(nesting, arriving)), inputs, f.__name__))
            if mode.recording and (has_escaped or mode.escapes != escapes):
                sources = [*arriving, *inputs]
                return [None if g is None else Rule(refuse).record([g.storage], sources)[0] for g in gradients]
            return gradients

        if not mode.recording:
            return tree.map(Tensor.detach, y)
        return tree.unflatten(nesting, with_rule(tree.leaves(y), inputs, checked_rule))

    return wrapped


def _checked(given: Any, inputs: Tensors, name: str) -> Derivatives:
    given = given if isinstance(given, tuple | list) else [given]
    if len(given) != len(inputs):
        raise ValueError(f"{name} has {len(inputs)} inputs, but its rule gave {len(given)} gradients")
    gradients = [None if g is None or x.dtype.kind != "f" else promote(x, g)[1] for x, g in zip(inputs, given)]
    for x, g in zip(inputs, gradients):
        if g is not None and (g.ndim < x.ndim or any(a not in (1, b) for a, b in zip(x.shape[::-1], g.shape[::-1]))):
            raise ValueError(f"{name}'s rule gave shape {g.shape} for an input of shape {x.shape}")
    return gradients
