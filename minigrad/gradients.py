"""Gradients of functions, gradients written by hand, and turning gradients off."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from minigrad import tree
from minigrad.arrays import FLOAT32
from minigrad.functions.creation import zeros_like
from minigrad.tape import Hub, HubOutput, Node, Rule, Setting, backpropagate, clock, mode
from minigrad.tensors import Tensor, promote


def no_grad() -> Any:
    """A context, or decorator, in which this thread records nothing on the tape."""
    return recording(False)


def recording(on: bool) -> Any:
    return Setting("recording", on)


def with_rule(outputs: Sequence[Any], parents: Sequence[Node | None], rule: Rule) -> list[Tensor]:
    """Tensors for the storage in `outputs`, whose gradients reach `parents` through `rule`."""
    if not (mode.recording and any(parents)):
        return [Tensor(x) for x in outputs]
    hub = Hub(rule, parents)
    return [Tensor(x, HubOutput(hub, i, x.shape) if x.dtype.kind == "f" else None) for i, x in enumerate(outputs)]


def _refuse_second_derivative(gradients: dict[int, Tensor]) -> Sequence[Any]:
    raise NotImplementedError("minigrad does not take gradients of gradients; detach() the inner gradient")


def value_and_grad(f: Callable[..., Tensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that returns `f`'s single number and its gradient with respect to argument `argnums` (a
    tuple of gradients if that is a sequence). An argument may be nested tuples. No `grad` is changed."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if mode.tracer is not None:
            mode.tracer.refuse("takes a gradient")
        chosen = tuple(args[i] for i in positions)
        given = [promote(x, least=FLOAT32)[0] for x in tree.leaves(chosen)]
        since = next(clock)
        nodes = [Node(x.shape) for x in given]
        replaced = list(args)
        for i, argument in zip(positions, tree.unflatten(chosen, map(Tensor, [x.storage for x in given], nodes))):
            replaced[i] = argument
        with recording(True):
            value = f(*replaced, **kwargs)
        if not isinstance(value, Tensor) or value.size != 1:
            raise ValueError(f"the function must return a tensor with one element, not {value!r}")
        found = backpropagate([(value.node, zeros_like(value) + 1)] if value.node else [], since)
        gradients = [found.pop(node) if node in found else zeros_like(x) for node, x in zip(nodes, given)]

        # Whatever tracked tensors the results depend on, a later backward() must not miss them silently.
        outer = [*(x.node for x in given), *(node for node in found if -node.order < since)]
        value, *gradients = with_rule([x.storage for x in (value, *gradients)], outer, _refuse_second_derivative)
        nested = tree.unflatten(chosen, gradients)
        return value, nested[0] if isinstance(argnums, int) else nested

    return wrapped


def grad(f: Callable[..., Tensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `value_and_grad`, but the function returns only the gradient."""
    both = value_and_grad(f, argnums)
    return wraps(f)(lambda *args, **kwargs: both(*args, **kwargs)[1])


def custom_gradient(f: Callable[..., tuple[Tensor, Callable[[Tensor], Any]]]) -> Callable[..., Tensor]:
    """Decorates `f(*tensors) -> (y, rule)`, where `rule(g)` maps the gradient of `y` to a gradient, or None,
    for each positional argument. Gradients reach only those arguments; keyword arguments are settings."""

    @wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        device = next((x.device for x in args if isinstance(x, Tensor)), None)
        inputs = [promote(x, near=device)[0] for x in args]
        with no_grad():
            y, rule = f(*[x.detach() for x in inputs], **kwargs)

        def backward(arriving: Tensor) -> list[Tensor | None]:
            given = rule(arriving)
            given = given if isinstance(given, tuple | list) else [given]
            if len(given) != len(inputs):
                raise ValueError(f"{f.__name__} has {len(inputs)} inputs, but its rule gave {len(given)} gradients")
            results = [None if g is None else promote(x, g)[1] for x, g in zip(inputs, given)]
            for x, g in zip(inputs, results):
                if g is not None and (
                    g.ndim < x.ndim or any(a not in (1, b) for a, b in zip(x.shape[::-1], g.shape[::-1]))
                ):
                    raise ValueError(f"{f.__name__}'s rule gave shape {g.shape} for an input of shape {x.shape}")
            return results

        (y,) = promote(y)
        if not mode.recording:
            return y.detach()
        if mode.tracer is not None and (traced := mode.tracer.attach_rule(y, inputs, backward)) is not None:
            return traced
        return with_rule([y.storage], [x.node for x in inputs], lambda arriving: backward(arriving[0]))[0]

    return wrapped
