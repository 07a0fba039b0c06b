"""Derivatives as return values. They change no `grad` attribute, and can be differentiated again.

An argument may be a tensor, data for one, a nested structure or a module. A module's derivatives are a dict, by the
names of those of its parameters that are not frozen.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.backends.layout import FLOAT32
from minigrad.core.autodiff import Tape
from minigrad.core.convert import promote, tensor
from minigrad.core.op import Derivatives, Tensors
from minigrad.core.tensor import Tensor
from minigrad.derivatives.forward import push_forward
from minigrad.nn.module import Module, Parameter
from minigrad.ops.creation import full, zeros_like
from minigrad.ops.shapes import stack


def _variables_of(x: Any, taken: set[Parameter]) -> tree.Tree:
    """A parameter that several modules share counts once, for the first."""
    if not isinstance(x, Module):
        return promote(x, least=FLOAT32)[0]
    own = {name: p for name, p in x.named_parameters() if p.requires_grad and p not in taken}
    taken.update(own.values())
    return own


class _Call:
    """A call of `f` on a tape, whose variables are in the arguments at `argnums`."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: Any, argnums: int | Sequence[int]) -> None:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        chosen = tuple(args[i] for i in positions)
        if len({i % len(args) for i in positions}) < len(positions):
            raise ValueError(f"argnums {argnums} names an argument twice")
        leaves = tree.leaves(chosen)
        taken: set[Parameter] = set()
        found = [_variables_of(x, taken) for x in leaves]
        inputs = [own for x, own in zip(leaves, found) if not isinstance(x, Module)]
        parameters: list[Parameter] = [p for own in found if isinstance(own, dict) for p in own.values()]

        def flat(*inputs: Tensor) -> Tensors:
            replaced, remaining = list(args), iter(inputs)
            for i, x in zip(positions, tree.map(lambda x: x if isinstance(x, Module) else next(remaining), chosen)):
                replaced[i] = x
            self._value = f(*replaced, **kwargs)
            if not all(isinstance(y, Tensor) for y in tree.leaves(self._value)):
                raise TypeError(f"the function must return tensors, not {self._value!r}")
            return tree.leaves(self._value)

        self.tape = Tape(flat, inputs, parameters=parameters)
        nested = tree.unflatten(chosen, found)
        self.variables = nested[0] if isinstance(argnums, int) else nested
        # The tape lists the inputs first, and then the parameters.
        is_parameter = [isinstance(own, dict) for own in found for _ in tree.leaves(own)]
        self._order = sorted(range(len(is_parameter)), key=is_parameter.__getitem__)

    @property
    def value(self) -> tree.Tree:
        return self._value if self.tape.is_tracked else tree.map(Tensor.detach, self._value)

    def vjp(self, cotangents: Derivatives, retain_graph: bool = False) -> list[Tensor]:
        """A gradient for each leaf of `variables`."""
        found = dict(zip(self._order, self.tape.vjp(cotangents, retain_graph)))
        return _or_zeros([found[i] for i in range(len(found))], tree.leaves(self.variables))

    def jvp(self, tangents: Tensors) -> list[Tensor]:
        """A tangent for each leaf of `value`."""
        return _or_zeros(push_forward(self.tape, [tangents[i] for i in self._order]), self.tape.results)


def _or_zeros(derivatives: Derivatives, tensors: Tensors) -> list[Tensor]:
    return [zeros_like(x) if d is None else d for d, x in zip(derivatives, tensors)]


def value_and_grad(f: Callable[..., Tensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that returns `f`'s single number and its gradient with respect to argument `argnums` (a tuple of
    gradients if that is a sequence). An argument may be nested, or a module, whose gradient is a dict by parameter
    name. No `grad` is changed, and both results can be differentiated again."""

    @wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        call = _Call(f, args, kwargs, argnums)
        if not isinstance(value := call.value, Tensor) or value.size != 1:
            raise ValueError(f"the function must return a tensor with one element, not {value!r}")
        gradients = call.vjp([full(value.shape, 1, value.dtype, value.device)])
        call.tape.forget_variables()
        return value, tree.unflatten(call.variables, gradients)

    return wrapped


def grad(f: Callable[..., Tensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `value_and_grad`, but the function returns only the gradient."""
    both = value_and_grad(f, argnums)
    return wraps(f)(lambda *args, **kwargs: both(*args, **kwargs)[1])


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction `tangents`, by forward mode. Both arguments are tuples, and
    each tangent has the nesting and the shapes of its primal's gradient."""
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple) or len(primals) != len(tangents):
        raise TypeError("jvp takes a tuple of primals, and a tuple of as many tangents")
    call = _Call(f, primals, {}, range(len(primals)))

    def checked(x: Tensor, tangent: Any) -> Tensor:
        if (t := promote(x, tangent)[1]).shape != x.shape:
            raise ValueError(f"a primal of shape {x.shape} has a tangent of shape {t.shape}")
        return t

    value = call.value
    return value, tree.unflatten(value, call.jvp(tree.leaves(tree.map(checked, call.variables, tangents))))


def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the derivative of each element of `f`'s result by each element of argument `argnums`, with
    shape `output.shape + input.shape`. It calls `f` once, and takes one backward pass for each element of the result.
    For a nested result, each of its tensors is replaced by that tensor's Jacobians."""

    @wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, args, kwargs, argnums)
        results, variables = call.tape.results, tree.leaves(call.variables)

        def of_result(index: int) -> tree.Tree:
            y, rows = results[index], []
            for element in range(y.size):
                unit = tensor((np.arange(y.size) == element).reshape(y.shape), y.dtype, y.device)
                rows.append(call.vjp([unit if i == index else None for i in range(len(results))], retain_graph=True))
            stacked = [stack(own) for own in zip(*rows)] or [full(0, 0, x.dtype, x.device) for x in variables]
            return tree.unflatten(call.variables, [j.reshape(y.shape + x.shape) for j, x in zip(stacked, variables)])

        return tree.unflatten(call.value, map(of_result, range(len(results))))

    return wrapped
