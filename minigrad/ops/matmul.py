"""The matrix product, and the choice of how its kernel reads the operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from minigrad.backends import backend
from minigrad.backends.instructions import PRODUCTS, Builder
from minigrad.backends.layout import FLOAT32, ROWS, Array, Axis, Layout, Spec, broadcast_shapes, merge_axes, swap_last
from minigrad.backends.row_kernels import Loops, Row, row_kernel, row_sum
from minigrad.core.convert import promote
from minigrad.core.mode import mode
from minigrad.core.op import Derivatives, Inferred, Op, Summation, Tensors, Typed, apply
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.ops.elementwise import ADD
from minigrad.ops.shapes import Reshape, swapped

ROWS_WORTH_PACKING, ROWS_WORTH_NARROWING = 48, 16


@dataclass(frozen=True, eq=False)
class MatMul(Summation):
    """a (..., m, k) @ b (..., k, n), plus a third input if there is one."""

    is_narrow: bool
    """Whether `a` and `b` may be rounded to bfloat16, here and in the gradients."""

    def __repr__(self) -> str:
        return "matmul"

    def infer(self, *inputs: Typed) -> Inferred:
        a, b, *addend = inputs
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: {a.shape[-1]} != {b.shape[-2]}")
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        if addend and broadcast_shapes(shape, addend[0].shape) != shape:
            raise ValueError(f"cannot add shape {addend[0].shape} to a product of shape {shape}")
        return shape, a.dtype

    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        self.lower(build, out, *inputs, out)

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        a, b, *rest = inputs
        addend = [x.broadcast(out.shape) for x in rest]
        if a.shape[-1] == 0:
            build.map("copy" if addend else "zero", [out], addend)
            return
        if _is_better_transposed(out, a):
            out, b, a, *addend = (x.transposed(swap_last(len(x.shape))) for x in (out, a, b, *addend))
        rows, (_, a_row, *_) = _row_axes(out, a, b, addend)[-1]
        if a.strides[-1] == b.strides[-2] == 1 and (b.shape[-1] == 1 or (rows == 1 and b.strides[-1] != 1)):
            _dot_products(build, out, a, b, addend)
            return
        if addend and out.shape[-1] > 1 and addend[0].strides[-1] != 1:
            build.copy(out, addend[0])
            addend = [out]
        can_narrow = self.is_narrow and backend(build.device).HAS_BFLOAT16 and a.dtype == FLOAT32 and len(b.shape) == 2
        is_narrow = can_narrow and rows >= ROWS_WORTH_NARROWING and 1 in (a_row, a.strides[-1])
        b, is_packed = _in_panels(build, b, rows, is_narrow)
        columns = (b.shape[-1], (1, 0, b.strides[-1], *[1] * len(addend)))
        depth = (a.shape[-1], (0, a.strides[-1], b.strides[-2], *[0] * len(addend)))
        kernel, loops = PRODUCTS[is_narrow], [*_row_axes(out, a, b, addend), columns, depth]
        build.emit(kernel, loops, [out, a, b, *addend], keep=3, params=(is_packed, 0))

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        (a, b), product = inputs[:2], MatMul(self.is_narrow)
        if index == 0:
            return product(g, swapped(b))
        if index == 2:
            return g
        if len(b.shape) == 2 and len(a.shape) > 2:
            a, g = (Reshape((math.prod(x.shape[:-1]), x.shape[-1]))(x) for x in (a, g))
        # A weight used as `w.T` gets its gradient in the layout of `w`.
        return swapped(product(swapped(g), a)) if b.storage.is_transposed else product(swapped(a), g)

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Tensor:
        (a, b, *_), (da, db, *addend) = inputs, tangents
        terms = [None if da is None else self(da, b), None if db is None else self(a, db), *addend]
        return reduce(ADD, [term for term in terms if term is not None])

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        return varying[0] != varying[1] and all(varying[2:])

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        return self if inputs[0].shape[-1] < ROWS else None


MATMULS = {"float32": MatMul(False), "bfloat16": MatMul(True)}
"""By `precision`."""


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """The matrix product (..., m, k) @ (..., k, n) -> (..., m, n), with NumPy's rules for vectors and batches."""
    a, b = promote(a, b, least=FLOAT32)
    if not a.shape or not b.shape:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: use * for a single number")
    if len(b.shape) == 1:
        product = matmul(a, b.reshape(*b.shape, 1))
        return product.reshape(product.shape[:-1])
    if len(a.shape) == 1:
        product = matmul(a.reshape(1, *a.shape), b)
        return product.reshape((*product.shape[:-2], product.shape[-1]))
    return apply(MATMULS[mode.precision], (a, b))


def _is_better_transposed(out: Array, a: Array) -> bool:
    """The kernel's vectors run along the result's columns, so those must be contiguous and worth filling."""
    rows, columns = out.shape[-2:]
    if columns > 1:
        return columns >= ROWS or out.strides[-1] != 1
    return 1 < rows < ROWS and out.strides[-2] == a.strides[-2] == 1


def _row_axes(out: Array, a: Array, b: Array, addend: list[Array]) -> list[Axis]:
    """The loops over batch and rows. Batch axes that share one `b` merge into the rows."""
    a, b = (x.broadcast((*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    strides = [out.strides, a.strides, (*b.strides[:-2], 0), *(x.strides for x in addend)]
    axes = merge_axes(out.shape[:-1], strides)
    return axes if axes and axes[-1][1][2] == 0 else [*axes, (1, (0,) * len(strides))]


@row_kernel
def dot(loops: Loops, out: Row, a: Row, b: Row, addend: Row = None) -> None:
    total = row_sum(loops, out.dtype, lambda at: a[at] * b[at])
    out.scalar = total if addend is None else total + addend.scalar


def _dot_products(build: Builder, out: Array, a: Array, b: Array, addend: list[Array]) -> None:
    """A matrix times a vector, with both contiguous along the depth."""
    a = a.restrided((*a.shape[:-1], 1, a.shape[-1]), (*a.strides[:-1], 0, 1))
    b = b.restrided((*b.shape[:-2], 1, b.shape[-1], b.shape[-2]), (*b.strides[:-2], 0, b.strides[-1], 1))
    out, *addend = (x.restrided((*x.shape, 1), (*x.strides, 0)) for x in (out, *addend))
    build.rows(dot, out, a, b, *addend)


def _in_panels(build: Builder, b: Array, rows: int, is_narrow: bool) -> tuple[Array, bool]:
    """`b` in a layout that the kernel can read, and whether that is packed. If packing does not pay it is row-major."""
    depth, columns = b.shape[-2:]
    width = backend(build.device).panel_width(b.dtype, columns)
    pays = (b.strides[-1] != 1 and columns > 1) or (rows >= ROWS_WORTH_PACKING and columns > width)
    if not (pays and len(b.shape) == 2 and b.buffer.is_constant):
        return build.unit_stride(b), False
    if is_narrow:
        return Array(build.packed(b, _pack_in_pairs), Layout(b.shape, (width // 2, -(-depth // 2)), b.dtype)), True
    return Array(build.packed(b, pack), Layout(b.shape, (width, depth), b.dtype)), True


def pack(build: Builder, b: Array) -> Array:
    """A matrix (depth, columns) as panels (panels, depth, width). The last one may be partly unused."""
    depth, columns = b.shape
    width = backend(build.device).panel_width(b.dtype, columns)
    whole, left = divmod(columns, width)
    panels = build.new((whole + bool(left), depth, width), b.dtype)
    strides = (width * b.strides[1], *b.strides)
    for first, shape in (0, (whole, depth, width)), (whole, (1, depth, left)):
        target = panels.restrided(shape, panels.strides, first * depth * width)
        build.copy(target, b.restrided(shape, strides, first * strides[0]))
    return panels


def _pack_in_pairs(build: Builder, b: Array) -> Array:
    """Like `pack`, with each two steps of depth rounded to bfloat16 and held in one element."""
    depth, columns = b.shape
    order = (1, 0) if b.is_transposed else (0, 1)
    if depth % 2:
        even = build.new((depth + 1, columns), b.dtype, order)
        build.map("zero", [even.sliced((range(depth, depth + 1), range(columns)))])
        build.copy(even.sliced((range(depth), range(columns))), b)
        b = even
    wide = pack(build, b)
    panels, depth, width = wide.shape
    pairs = build.new((panels, depth // 2, width), b.dtype)
    build.map("pair", [pairs], [wide.sliced((range(panels), range(i, depth, 2), range(width))) for i in range(2)])
    return pairs
