"""Ops that combine elements along axes. With `keepdims`, and inside ops, the reduced axes stay, with size 1."""

import builtins
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import FLOAT32, FLOAT64, INT64, ROWS, Array, Shape, Spec, broadcast_shapes
from minigrad.backends.row_kernels import Loops, Row, row_kernel
from minigrad.core.convert import as_axes, promote
from minigrad.core.op import Inferred, Linear, Op, Summation, Tensors, Typed
from minigrad.core.tensor import Axes, Tensor, TensorLike
from minigrad.ops.elementwise import larger, smaller
from minigrad.ops.shapes import Broadcast, Reshape, transpose


@dataclass(frozen=True, eq=False)
class Reduction(Op):
    axes: tuple[int, ...]

    def infer(self, *inputs: Typed) -> Inferred:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape)), inputs[0].dtype

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        return self if all(inputs[0].shape[axis] < ROWS for axis in self.axes) else None


def _reduce(make: Callable[[Shape], Op], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim)
    result = make(axes)(x)
    return result if keepdims else Reshape(tuple(size for i, size in enumerate(x.shape) if i not in axes))(result)


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[i] for i in as_axes(axis, x.ndim))


class Sum(Reduction, Summation, Linear):
    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.add_up(out, inputs[0])

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return Broadcast(inputs[0].shape)(g)


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, by default along all axes."""
    return _reduce(Sum, promote(x, least=INT64)[0], axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, by default along all axes."""
    (x,) = promote(x)
    if x.dtype == INT64:  # their sum might wrap around
        return mean(x.astype(FLOAT64), axis, keepdims).astype(FLOAT32)
    return sum(x, axis, keepdims) / _count(x, axis)


def var(x: TensorLike, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The variance along `axis`: squared deviations, summed and divided by their count less `ddof`."""
    (x,) = promote(x)
    if x.dtype.kind != "f":  # float32 would round large integers before they are compared
        return var(x.astype(FLOAT64), axis, keepdims, ddof=ddof).astype(FLOAT32)
    deviation = x - mean(x, axis, keepdims=True)
    return sum(deviation * deviation, axis, keepdims) / builtins.max(_count(x, axis) - ddof, 0)


class Extreme(Reduction):
    """The largest or smallest element. Ties share the gradient."""

    kernel: str

    def infer(self, *inputs: Typed) -> Inferred:
        if any(inputs[0].shape[axis] == 0 for axis in self.axes):
            raise ValueError(f"cannot take the {self.kernel[4:]} along an empty axis of shape {inputs[0].shape}")
        return super().infer(*inputs)

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        (x,) = inputs
        kept = [axis for axis in range(len(x.shape)) if axis not in self.axes]
        shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in self.axes))
        rows = Reshape(shape).emit(build, x.transposed([*kept, *self.axes]))
        build.rows(self.kernel, out.restrided((*shape[:-1], 1), [*(out.strides[i] for i in kept), 0]), rows)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        hits = (inputs[0] == y).astype(g.dtype)
        return hits * (g / Sum(self.axes)(hits))


@row_kernel
def row_maximum(loops: Loops, out: Row, x: Row) -> None:
    out.scalar = loops.reduce(larger, x.scalar, x.__getitem__)


@row_kernel
def row_minimum(loops: Loops, out: Row, x: Row) -> None:
    out.scalar = loops.reduce(smaller, x.scalar, x.__getitem__)


class Max(Extreme):
    kernel = row_maximum


class Min(Extreme):
    kernel = row_minimum


def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value along `axis`. Ties share the gradient."""
    return _reduce(Max, promote(x)[0], axis, keepdims)


def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value along `axis`. Ties share the gradient."""
    return _reduce(Min, promote(x)[0], axis, keepdims)


class RowOp(Op):
    """An op whose `kernel` takes whole rows. Its first input is (..., n), and the result (..., n) or (..., 1)."""

    kernel: str
    keeps_width = False

    def __repr__(self) -> str:
        return self.kernel

    def infer(self, *inputs: Typed) -> Inferred:
        x, leading = inputs[0], broadcast_shapes(*(x.shape[:-1] for x in inputs))
        if x.shape[-1] == 0 and not self.keeps_width:
            raise ValueError(f"{self.kernel} needs at least one element along its axis")
        return (*leading, x.shape[-1] if self.keeps_width else 1), x.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.rows(self.kernel, out, *inputs)

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        return self if all(size < ROWS for x in inputs for size in x.shape[-1:]) else None


def reduce_rows(op: RowOp, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """`op` along any axes, which are moved to the end and joined."""
    axes = as_axes(axis, x.ndim)
    kept = [i for i in range(x.ndim) if i not in axes]
    shape = [x.shape[i] for i in kept]
    rows = x if axes == (x.ndim - 1,) else transpose(x, [*kept, *axes]).reshape((*shape, _count(x, axes)))
    return op(rows).reshape([1 if i in axes else size for i, size in enumerate(x.shape)] if keepdims else shape)


@row_kernel
def row_argmax(loops: Loops, out: Row, x: Row) -> None:
    peak, none = loops.reduce(larger, x.scalar, x.__getitem__), loops.value(2**62, INT64)
    out.scalar = loops.reduce(
        smaller, none, lambda at: ((x[at] == peak) | (x[at] != x[at])).select(loops.columns(at, INT64), none)
    )


class ArgMax(RowOp):
    kernel = row_argmax

    def infer(self, *inputs: Typed) -> Inferred:
        return super().infer(*inputs)[0], INT64


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest value along `axis`, by default in the flattened tensor."""
    return reduce_rows(ArgMax(), promote(x, least=INT64)[0], axis, keepdims)
