"""Rows brought to mean 0 and variance 1, which is the core of layer normalisation."""

from collections.abc import Callable

import numpy as np

from minigrad.backends.row_kernels import Loops, Position, Row, Value, fill, row_kernel, row_sum
from minigrad.core.op import Tensors
from minigrad.core.tensor import Tensor
from minigrad.ops.reductions import RowOp


def _mean(loops: Loops, dtype: np.dtype, value: Callable[[Position], Value]) -> Value:
    return row_sum(loops, dtype, value) * (1 / loops.width.astype(dtype))


def _center(loops: Loops, x: Row) -> Value:
    """The row's mean. Measured from the first element, an offset that all elements share adds no rounding error."""
    first = x.scalar
    return first + _mean(loops, x.dtype, lambda at: x[at] - first)


@row_kernel
def inverse_deviation(loops: Loops, out: Row, x: Row, eps: Row) -> None:
    mean = _center(loops, x)
    out.scalar = 1 / (_mean(loops, x.dtype, lambda at: (x[at] - mean) * (x[at] - mean)) + eps.scalar).sqrt()


class InverseDeviation(RowOp):
    """Rows (..., n) and a constant eps (0-d) -> 1 / sqrt(variance + eps)."""

    kernel = inverse_deviation

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor | None:
        x = inputs[0]
        return None if index else Standardize()(x, y) * (g * y * y / -x.shape[-1])


@row_kernel
def standardize(loops: Loops, out: Row, x: Row, scale: Row) -> None:
    mean, factor = _center(loops, x), scale.scalar
    fill(loops, out, lambda at: (x[at] - mean) * factor)


class Standardize(RowOp):
    """Rows (..., n) and their `InverseDeviation` -> standardised rows. The rows' gradient covers both inputs."""

    kernel, keeps_width = standardize, True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor | None:
        return None if index else StandardizeGradient()(g, y, inputs[1])


@row_kernel
def standardize_gradient(loops: Loops, out: Row, g: Row, y: Row, scale: Row) -> None:
    mean, along = _mean(loops, g.dtype, g.__getitem__), _mean(loops, g.dtype, lambda at: g[at] * y[at])
    factor = scale.scalar
    fill(loops, out, lambda at: (g[at] - mean - y[at] * along) * factor)


class StandardizeGradient(RowOp):
    """(g - mean(g) - y * mean(g * y)) * scale, from g, y and scale."""

    kernel, keeps_width = standardize_gradient, True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        first_g, rows, scale = inputs
        if index == 0:
            return self(g, rows, scale)
        if index == 2:
            return (g * y).sum(-1, keepdims=True) / scale
        along, first_along = ((x * rows).mean(-1, keepdims=True) for x in (g, first_g))
        return (g * first_along + first_g * along) * -scale


def standardized(x: Tensor, eps: float) -> Tensor:
    """(x - mean) / sqrt(variance + eps) along the last axis."""
    return Standardize()(x, InverseDeviation()(x, x.constant(eps)))
