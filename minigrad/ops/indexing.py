"""Ops that pick rows by id. Kernels check every id, since a loop may compute its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import INT64, ROWS, Array, Shape, Spec, broadcast_shapes, sized
from minigrad.core.convert import beside, promote
from minigrad.core.op import Derivatives, Inferred, Op, Summation, Tensors, Typed
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.ops.elementwise import WHERE
from minigrad.ops.shapes import expand_dims, squeeze, swapaxes


def _first_rows(table: Array) -> tuple[Array, tuple[int, int]]:
    """The first row of each table, then the number of rows and the bytes between them."""
    first = table.restrided((*table.shape[:-2], 1, table.shape[-1]), table.strides)
    return first, (table.shape[-2], table.strides[-2] * table.dtype.itemsize)


class _ByIds(Op):
    """An op that is linear in its first input, and whose second is ids."""

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Tensor:
        return self(tangents[0], inputs[1])  # type: ignore[arg-type]

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        return not varying[1]


class Gather(_ByIds):
    """Tables (..., count, width) and ids (..., n, 1) -> rows (..., n, width). Leading axes broadcast."""

    def __repr__(self) -> str:
        return "gather"

    def infer(self, *inputs: Typed) -> Inferred:
        table, ids = inputs
        leading = broadcast_shapes(table.shape[:-2], ids.shape[:-2])
        return (*leading, ids.shape[-2], table.shape[-1]), table.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        table, ids = inputs
        first, params = _first_rows(build.unit_stride(table))
        build.rows("gather", out, first, ids, params=params)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return ScatterAdd(inputs[0].shape)(g, inputs[1])

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        return self if max(*inputs[0].shape[-2:], inputs[1].shape[-1]) < ROWS else None


GATHER = Gather()


@dataclass(frozen=True, eq=False)
class ScatterAdd(Summation, _ByIds):
    """The gradient of `Gather`: rows added into tables of zeros."""

    shape: Shape

    def infer(self, *inputs: Typed) -> Inferred:
        rows, ids = inputs
        broadcast_shapes(rows.shape, ids.shape)
        return self.shape, rows.dtype

    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        first, params = _first_rows(out)
        build.rows("scatter_add", first, *inputs, params=params)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return GATHER(g, inputs[1])

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        """Each row of the batch must have tables of its own."""
        shape = (*inputs[0].shape[:-2], *self.shape[-2:])
        return ScatterAdd(shape) if sized(shape, batch) == self.shape else None


def wrap_negative(ids: Tensor, size: int) -> Tensor:
    """Count negative ids from the end. Those out of range stay as they are, for the kernel to report."""
    return WHERE((ids < 0) & (ids >= -size), ids + size, ids)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """Pick along one axis: `x` (..., n, ...) and integer `indices` (..., k, ...) -> (..., k, ...)."""
    (x,) = promote(x, near=indices.device if isinstance(indices, Tensor) else None)
    indices = beside(indices, x)
    if indices.dtype != INT64 or indices.ndim != x.ndim:
        raise IndexError(f"indices must be integers with {x.ndim} axes, not {indices.dtype} {indices.shape}")
    table, ids = (expand_dims(swapaxes(t, axis, -1), -1) for t in (x, indices))
    return swapaxes(squeeze(GATHER(table, wrap_negative(ids, x.shape[axis])), -1), axis, -1)
