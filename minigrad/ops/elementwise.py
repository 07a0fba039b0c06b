"""Elementwise ops. Operands broadcast, and the result has their common shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import BOOL, FLOAT32, INT64, Array, broadcast_shapes
from minigrad.backends.row_kernels import Value, add_formula
from minigrad.core.convert import beside, check_dtype, promote
from minigrad.core.op import Derivatives, Inferred, Linear, Op, Tensors, Typed, apply
from minigrad.core.tensor import Tensor, TensorLike

Function = Callable[..., Tensor]


class Elementwise(Op):
    """A formula, and for each input a rule `(g, y, *inputs)` that multiplies `g` by the slope of the result `y`. That
    one rule serves for gradients and for tangents."""

    keeps_axes_apart = True

    def __init__(self, name: str, formula: Callable[..., Value], *rules: Function | None) -> None:
        add_formula(name, formula)
        self.name, self.rules = name, rules
        self.linear_inputs: Sequence[set[int]] = ()

    def __repr__(self) -> str:
        return self.name

    def linear_in(self, *groups: set[int]) -> "Elementwise":
        """State the sets of inputs in which it is linear."""
        self.linear_inputs, self.reads_values = groups, set(range(len(self.rules))) not in groups
        return self

    def infer(self, *inputs: Typed) -> Inferred:
        return broadcast_shapes(*(x.shape for x in inputs)), inputs[-1].dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.map(self.name, [out], inputs)

    def vjp(self, g: Tensor, y: Tensor, inputs: Tensors, needs: Sequence[Any]) -> Derivatives:
        return [rule(g, y, *inputs) if need and rule else None for rule, need in zip(self.rules, needs)]

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Tensor | None:
        terms = [rule(t, y, *inputs) for rule, t in zip(self.rules, tangents) if rule and t is not None]
        return reduce(ADD, terms) if terms else None

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        return {i for i, on in enumerate(varying) if on} in self.linear_inputs


class Test(Elementwise):
    """An elementwise op that gives booleans."""

    def infer(self, *inputs: Typed) -> Inferred:
        return super().infer(*inputs)[0], BOOL


def _public(op: Op, doc: str, least: np.dtype = FLOAT32) -> Callable[[TensorLike], Tensor]:
    """The function for an op of one operand, which is raised to at least the dtype `least`."""

    def function(x: TensorLike) -> Tensor:
        return apply(op, (x,) if isinstance(x, Tensor) and x.dtype.kind == "f" else promote(x, least=least))

    function.__name__ = function.__qualname__ = repr(op)
    function.__doc__ = f"{doc}, elementwise: (...) -> (...)."
    return function


def _binary(op: Op, least: np.dtype) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(a: Any, b: Any) -> Tensor:
        is_ready = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype is b.dtype and a.dtype.kind == "f"
        return apply(op, (a, b) if is_ready else promote(a, b, least=least))

    return function


def _same(g: Tensor, *unused: Tensor) -> Tensor:
    return g


def _only(condition: Tensor, g: Tensor) -> Tensor:
    return WHERE(condition, g, g.constant(0))


def _unless(condition: Tensor, g: Tensor) -> Tensor:
    return WHERE(condition, g.constant(0), g)


# Arithmetic

NEGATIVE = Elementwise("negative", lambda x: -x, lambda g, y, x: -g).linear_in({0})
ADD = Elementwise("add", lambda a, b: a + b, _same, _same).linear_in({0, 1})
SUBTRACT = Elementwise("subtract", lambda a, b: a - b, _same, lambda g, y, a, b: -g).linear_in({0, 1})
MULTIPLY = Elementwise("multiply", lambda a, b: a * b, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
MULTIPLY.linear_in({0}, {1})
DIVIDE = Elementwise("divide", lambda a, b: a / b, lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y)
DIVIDE.linear_in({0})
POWER = Elementwise(
    "power",
    lambda a, b: a**b,
    lambda g, y, a, b: g * b * a ** WHERE((b != 0) | (a != 0), b - 1, b),  # 0 ** 0 has slope 0, and not 0 * inf
    lambda g, y, a, b: g * y * log(WHERE(a != 0, a, a.constant(1))),
)
MULTIPLY_ADD = Elementwise("multiply_add", lambda a, b, c: a * b + c)  # made only after differentiation

negative = _public(NEGATIVE, "-x", INT64)
add, subtract, multiply = (_binary(op, INT64) for op in (ADD, SUBTRACT, MULTIPLY))
divide = _binary(DIVIDE, FLOAT32)


def power(a: TensorLike, b: TensorLike) -> Tensor:
    return multiply(a, a) if isinstance(b, int) and b == 2 else apply(POWER, promote(a, b, least=FLOAT32))


# Comparisons and logic

less = _binary(Test("less", lambda a, b: a < b), BOOL)
less_equal = _binary(Test("less_equal", lambda a, b: a <= b), BOOL)
equal = _binary(Test("equal", lambda a, b: a == b), BOOL)
not_equal = _binary(NOT_EQUAL := Test("not_equal", lambda a, b: a != b), BOOL)


def _logical(op: Op) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(a: TensorLike, b: TensorLike) -> Tensor:
        operands = promote(a, b)
        if operands[0].dtype != BOOL:
            raise TypeError(f"&, |, ^ and ~ take bool tensors, not {operands[0].dtype}")
        return apply(op, operands)

    return function


logical_and = _logical(Test("and", lambda a, b: a & b))
logical_or = _logical(Test("or", lambda a, b: a | b))
logical_xor = _logical(NOT_EQUAL)

# Choices

WHERE: Op = Elementwise(
    "where",
    lambda condition, a, b: condition.select(a, b),
    None,
    lambda g, y, condition, a, b: _only(condition, g),
    lambda g, y, condition, a, b: _unless(condition, g),
).linear_in({1, 2})


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where `condition` is true, and `b` elsewhere."""
    a, b = promote(a, b, near=condition.device if isinstance(condition, Tensor) else None)
    return apply(WHERE, (beside(condition, a).astype(BOOL), a, b))


def larger(a: Value, b: Value) -> Value:
    return ((a > b) | (a != a)).select(a, b)


def smaller(a: Value, b: Value) -> Value:
    return ((a < b) | (a != a)).select(a, b)


def _share(g: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return WHERE(high == low, g * 0.5, _only(high > low, g))


MAXIMUM = Elementwise("maximum", larger, lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a))
MINIMUM = Elementwise("minimum", smaller, lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b))
# The same kernels, for `clip`: at a tie, the first input gets the whole gradient.
AT_LEAST = Elementwise("maximum", larger, lambda g, y, a, b: _unless(a < b, g), lambda g, y, a, b: _only(a < b, g))
AT_MOST = Elementwise("minimum", smaller, lambda g, y, a, b: _unless(a > b, g), lambda g, y, a, b: _only(a > b, g))

FINITE = Elementwise("finite", lambda x: (x - x == 0).select(x, 0), _same)


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of `a` and `b`, or NaN if either is. A tie shares the gradient."""
    return apply(MAXIMUM, promote(a, b))


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of `a` and `b`, or NaN if either is. A tie shares the gradient."""
    return apply(MINIMUM, promote(a, b))


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` limited to [min, max], or NaN if any of them is. Its gradient passes inside that range, ends included."""
    x = promote(x)[0] if min is None else apply(AT_LEAST, promote(x, min))
    return x if max is None else apply(AT_MOST, promote(x, max))


# Functions of one value


def _tanh(x: Value) -> Value:
    e = (2 * x.clamp(-20, 20)).expm1()
    return e / (e + 2)


def _softplus(x: Value) -> Value:
    small = (-x.__abs__()).exp()
    rounded = 1 + small
    return larger(x, 0) + (rounded.log() + (small - (rounded - 1)) / rounded)


# The commonest activations have a kernel for their rule, which needs only their result.
TANH_GRADIENT: Op = Elementwise(
    "tanh_gradient",
    lambda g, y: g * (1 - y * y),
    lambda t, _, g, y: TANH_GRADIENT(t, y),
    lambda t, _, g, y: t * (g * y * -2),
)
SIGMOID_GRADIENT: Op = Elementwise(
    "sigmoid_gradient",
    lambda g, y: g * y * (1 - y),
    lambda t, _, g, y: SIGMOID_GRADIENT(t, y),
    lambda t, _, g, y: t * (g * (y * -2 + 1)),
)
RELU_GRADIENT: Op = Elementwise(
    "relu_gradient", lambda g, y: (y > 0).select(g, 0), lambda t, _, g, y: RELU_GRADIENT(t, y), None
)

TANH = Elementwise("tanh", _tanh, lambda g, y, x: TANH_GRADIENT(g, y))
SIGMOID = Elementwise("sigmoid", lambda x: 1 / (1 + (-x).exp()), lambda g, y, x: SIGMOID_GRADIENT(g, y))
RELU = Elementwise("relu", lambda x: (x < 0).select(0, x), lambda g, y, x: RELU_GRADIENT(g, y))
ABS = Elementwise("abs", lambda x: x.__abs__(), lambda g, y, x: WHERE(x < 0, -g, _only(x > 0, g)))

tanh = _public(TANH, "The hyperbolic tangent")
sigmoid = _public(SIGMOID, "1 / (1 + exp(-x))")
relu = _public(RELU, "max(x, 0)")
abs = _public(ABS, "The absolute value, whose gradient at 0 is 0", INT64)
softplus = _public(Elementwise("softplus", _softplus, lambda g, y, x: g * sigmoid(x)), "log(1 + exp(x))")
exp = _public(Elementwise("exp", lambda x: x.exp(), lambda g, y, x: g * y), "The exponential")
log: Function = _public(Elementwise("log", lambda x: x.log(), lambda g, y, x: g / x), "The natural logarithm")
sqrt = _public(Elementwise("sqrt", lambda x: x.sqrt(), lambda g, y, x: g / (y + y)), "The square root")
sin: Function = _public(Elementwise("sin", lambda x: x.sin(), lambda g, y, x: g * cos(x)), "The sine")
cos: Function = _public(Elementwise("cos", lambda x: x.cos(), lambda g, y, x: -g * sin(x)), "The cosine")

DROPOUT: Op = Elementwise(
    "dropout",
    lambda x, noise, rate: (noise >= rate).select(x / (1 - rate), 0),
    lambda g, y, x, noise, rate: DROPOUT(g, noise, rate),
    None,
    None,
)


@dataclass(frozen=True, eq=False)
class Cast(Linear):
    dtype: np.dtype
    keeps_axes_apart = True

    def infer(self, *inputs: Typed) -> Inferred:
        return inputs[0].shape, self.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.map("copy", [out], inputs)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return Cast(inputs[0].dtype)(g)

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        return self.dtype.kind == "f"


def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    dtype = check_dtype(dtype)
    return x if dtype == x.dtype else Cast(dtype)(x)
