"""Ops that combine elements along axes. Reduced axes stay, with size 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from minigrad.arrays import INT64, Array, Shape
from minigrad.instructions import Builder
from minigrad.ops.base import Inferred, Op, Summation, Typed
from minigrad.ops.elementwise import EXP
from minigrad.ops.shapes import Broadcast, Reshape

if TYPE_CHECKING:
    from minigrad.tensors import Tensor


def _reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@dataclass(frozen=True, eq=False)
class Sum(Summation):
    axes: tuple[int, ...]
    reads_values = False

    def infer(self, *inputs: Typed) -> Inferred:
        return _reduced(inputs[0].shape, self.axes), inputs[0].dtype

    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.add_up(out, inputs[0])

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return Broadcast(inputs[0].shape)(g)


def sum_to(g: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting: sum `g` down to `shape`."""
    padded = (1,) * (len(g.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    g = Sum(axes)(g) if axes else g
    return g if g.shape == shape else Reshape(shape)(g)


@dataclass(frozen=True, eq=False)
class Extreme(Op):
    """The "maximum" or "minimum". Ties share the gradient."""

    formula: str
    axes: tuple[int, ...]

    def infer(self, *inputs: Typed) -> Inferred:
        (x,) = inputs
        if any(x.shape[axis] == 0 for axis in self.axes):
            raise ValueError(f"cannot take the {self.formula} along an empty axis of shape {x.shape}")
        return _reduced(x.shape, self.axes), x.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        (x,) = inputs
        kept = [axis for axis in range(len(x.shape)) if axis not in self.axes]
        shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in self.axes))
        rows = Reshape(shape).view(build, x.transposed([*kept, *self.axes]))
        build.rows(f"row_{self.formula}", out.restrided((*shape[:-1], 1), [*(out.strides[i] for i in kept), 0]), rows)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        hits = (inputs[0] == y).astype(g.dtype)
        return hits * (g / Sum(self.axes)(hits))


class AlongLastAxis(Op):
    """An op whose kernel takes whole rows: its first input is (..., n), and the result (..., n or 1)."""

    kernel: str
    keeps_width = False

    def __repr__(self) -> str:
        return self.kernel

    def infer(self, *inputs: Typed) -> Inferred:
        x = inputs[0]
        if self.keeps_width:
            return x.shape, x.dtype
        if x.shape[-1] == 0:
            raise ValueError(f"{self.kernel} needs at least one element along its axis")
        return (*x.shape[:-1], 1), x.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.rows(self.kernel, out, *inputs)


def _row_sum(x: Tensor) -> Tensor:
    return Sum((len(x.shape) - 1,))(x)


class Softmax(AlongLastAxis):
    kernel, keeps_width = "softmax", True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return y * (g - _row_sum(g * y))


class LogSoftmax(AlongLastAxis):
    kernel, keeps_width = "log_softmax", True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return g - EXP(y) * _row_sum(g)


class LogSumExp(AlongLastAxis):
    kernel = "logsumexp"

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return g * SOFTMAX(inputs[0])


class ArgMax(AlongLastAxis):
    kernel = "argmax"

    def infer(self, *inputs: Typed) -> Inferred:
        return super().infer(*inputs)[0], INT64


class InverseDeviation(AlongLastAxis):
    """Rows (..., n) and eps (0-d) -> 1 / sqrt(variance + eps). It serves `Standardize`, whose rule covers both."""

    kernel, reads_values = "inverse_deviation", False


class Standardize(AlongLastAxis):
    """Rows (..., n) and their `InverseDeviation` -> the rows with mean 0 and variance 1."""

    kernel, keeps_width = "standardize", True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor | None:
        return None if index else STANDARDIZE_GRADIENT(g, y, inputs[1])


class StandardizeGradient(AlongLastAxis):
    kernel, keeps_width = "standardize_gradient", True


class CrossEntropy(AlongLastAxis):
    """Logits (..., classes), targets (..., 1), which rows count (..., 1), label smoothing (1,) -> losses."""

    kernel = "cross_entropy"

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return CROSS_ENTROPY_GRADIENT(*inputs, g)


class CrossEntropyGradient(AlongLastAxis):
    kernel, keeps_width = "cross_entropy_gradient", True


SOFTMAX, LOG_SOFTMAX, LOGSUMEXP, ARGMAX = Softmax(), LogSoftmax(), LogSumExp(), ArgMax()
CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT = CrossEntropy(), CrossEntropyGradient()
INVERSE_DEVIATION, STANDARDIZE, STANDARDIZE_GRADIENT = InverseDeviation(), Standardize(), StandardizeGradient()
