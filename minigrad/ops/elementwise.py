"""Elementwise ops. Each names a formula of `backends/formulas.py` and has a gradient rule for each input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from minigrad.arrays import BOOL, Array, broadcast_shapes
from minigrad.instructions import Builder
from minigrad.ops.base import Inferred, Op, Typed

if TYPE_CHECKING:
    from minigrad.tensors import Tensor


class Elementwise(Op):
    """A formula over broadcast inputs. A rule takes the result's gradient, the result, and the inputs."""

    def __init__(
        self,
        formula: str,
        *rules: Callable[..., Tensor] | None,
        is_test: bool = False,
        reads_values: bool = True,
    ) -> None:
        self.formula, self.rules, self.is_test, self.reads_values = formula, rules, is_test, reads_values

    def __repr__(self) -> str:
        return self.formula

    def infer(self, *inputs: Typed) -> Inferred:
        return broadcast_shapes(*(x.shape for x in inputs)), BOOL if self.is_test else inputs[-1].dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.map(self.formula, [out], inputs)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
        rule = self.rules[index]
        return rule(g, y, *inputs) if rule else None


@dataclass(frozen=True, eq=False)
class Cast(Op):
    dtype: np.dtype
    reads_values = False

    def infer(self, *inputs: Typed) -> Inferred:
        return inputs[0].shape, self.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.map("copy", [out], inputs)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return Cast(inputs[0].dtype)(g)


@dataclass(frozen=True, eq=False)
class Uniform(Op):
    """Keys (..., 1) -> `width` random numbers in [0, 1) for each. The same key and salt give the same row."""

    width: int
    dtype: np.dtype
    salt: int

    def infer(self, *inputs: Typed) -> Inferred:
        return (*inputs[0].shape[:-1], self.width), self.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.rows("uniform", out, *inputs, params=(self.salt, 0))


def _same(g: Tensor, *unused: Tensor) -> Tensor:
    return g


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return WHERE(ties, g * 0.5, _only(wins, g))


def _only(condition: Tensor, g: Tensor) -> Tensor:
    return WHERE(condition, g, g.constant(0))


NEGATIVE = Elementwise("negative", lambda g, y, x: -g, reads_values=False)
ADD = Elementwise("add", _same, _same, reads_values=False)
SUBTRACT = Elementwise("subtract", _same, lambda g, y, a, b: -g, reads_values=False)
MULTIPLY = Elementwise("multiply", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
DIVIDE = Elementwise("divide", lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y)
POWER = Elementwise(
    "power",
    lambda g, y, a, b: _only(b != 0, g * b * a ** (b - 1)),
    lambda g, y, a, b: _only(a != 0, g * y * LOG(a)),
)
ABS = Elementwise("abs", lambda g, y, x: WHERE(x < 0, -g, _only(x > 0, g)))
EXP = Elementwise("exp", lambda g, y, x: g * y)
LOG: Op = Elementwise("log", lambda g, y, x: g / x)
SQRT = Elementwise("sqrt", lambda g, y, x: g / (y + y))
SIN = Elementwise("sin", lambda g, y, x: g * COS(x))
COS: Op = Elementwise("cos", lambda g, y, x: -g * SIN(x))
TANH = Elementwise("tanh", lambda g, y, x: TANH_GRADIENT(g, y))
SIGMOID = Elementwise("sigmoid", lambda g, y, x: SIGMOID_GRADIENT(g, y))
RELU = Elementwise("relu", lambda g, y, x: RELU_GRADIENT(g, y))
SOFTPLUS = Elementwise("softplus", lambda g, y, x: g * SIGMOID(x))
MAXIMUM = Elementwise(
    "maximum", lambda g, y, a, b: _share(g, a > b, a == b), lambda g, y, a, b: _share(g, b > a, a == b)
)
MINIMUM = Elementwise(
    "minimum", lambda g, y, a, b: _share(g, a < b, a == b), lambda g, y, a, b: _share(g, b < a, a == b)
)
WHERE: Op = Elementwise(
    "where", None, lambda g, y, c, a, b: _only(c, g), lambda g, y, c, a, b: WHERE(c, g.constant(0), g)
)
DROPOUT: Op = Elementwise("dropout", lambda g, y, x, noise, rate: DROPOUT(g, noise, rate), None, None)

LESS = Elementwise("less", is_test=True)
LESS_EQUAL = Elementwise("less_equal", is_test=True)
EQUAL = Elementwise("equal", is_test=True)
NOT_EQUAL = Elementwise("not_equal", is_test=True)
AND = Elementwise("and", is_test=True)
OR = Elementwise("or", is_test=True)

# These appear only in gradients and in finished plans, so they need no rules.
TANH_GRADIENT: Op = Elementwise("tanh_gradient")
SIGMOID_GRADIENT: Op = Elementwise("sigmoid_gradient")
RELU_GRADIENT: Op = Elementwise("relu_gradient")
MULTIPLY_ADD = Elementwise("multiply_add")
