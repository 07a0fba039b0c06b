"""Ops that move elements and compute nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import (
    ROWS,
    Array,
    Layout,
    Region,
    Shape,
    Spec,
    broadcast_shapes,
    rows_axis,
    sized,
    swap_last,
)
from minigrad.core.cache import cached
from minigrad.core.convert import as_axes, as_shape, promote
from minigrad.core.mode import NOT_RECORDING, mode
from minigrad.core.op import Derivatives, Inferred, Linear, Op, Part, Tensors, Typed, View, apply
from minigrad.core.tensor import Axes, Tensor, TensorLike


def _replaced(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _batch_axis(inputs: Sequence[Spec], batch: int) -> tuple[int, int, int]:
    """In the first input that has one: the batch axis, its size in terms of ROWS, and its real size."""
    shape, axis = next((x.shape, axis) for x in inputs if (axis := rows_axis(x.shape)) is not None)
    return axis, shape[axis], sized(shape, batch)[axis]


class Detach(View):
    """The same values, through which no gradient flows. Only a graph needs an op for that."""

    keeps_axes_apart = True

    def __call__(self, *inputs: Tensor) -> Tensor:
        if mode.tracer is not None:
            return NOT_RECORDING.run(apply, self, inputs)
        x = inputs[0].storage
        return Tensor(Array(x.buffer, x.layout, x.offset))

    def emit(self, build: Builder, *inputs: Array) -> Array:
        return inputs[0]


DETACH = Detach()


@dataclass(frozen=True, eq=False)
class _ToShape(Op):
    shape: Shape

    def infer(self, *inputs: Typed) -> Inferred:
        return self.shape, inputs[0].dtype


class Reshape(_ToShape, View):
    def emit(self, build: Builder, *inputs: Array) -> Array:
        (x,) = inputs
        if (view := x.reshaped(self.shape)) is not None:
            return view
        batch = rows_axis(self.shape)
        order = sorted(range(len(self.shape)), key=lambda axis: axis != batch)
        return Array(build.dense(x).buffer, Layout.dense(self.shape, x.dtype, order))

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return Reshape(inputs[0].shape)(g)

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        """The batch axis must survive. If it is outermost, it may also take in or give off the axes after it."""
        axis, _, real = _batch_axis(inputs, batch)
        before = math.prod(inputs[0].shape[:axis])
        for at, size in enumerate(self.shape):
            holds_rows = size == real or (before == 1 and size and size % batch == 0)
            if holds_rows and math.prod(self.shape[:at]) == before:
                return Reshape(_replaced(self.shape, at, size // batch * ROWS))
        return None


def reshape(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""
    (x,), sizes = promote(x), as_shape(shape, unknown=True)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if -1 in sizes or math.prod(sizes) != x.size:
        raise ValueError(f"cannot reshape {x.shape} to {shape}")
    return apply(Reshape(sizes), (x,))


def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """Without the given axes of size 1, by default without all of them."""
    (x,) = promote(x)
    axes = as_axes(axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axis {axis} of shape {x.shape}")
    return Reshape(tuple(size for i, size in enumerate(x.shape) if size != 1 or i not in axes))(x)


def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """With new axes of size 1, at these positions of the result."""
    (x,) = promote(x)
    shape = list(x.shape)
    for i in as_axes(axis, x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)):
        shape.insert(i, 1)
    return Reshape(tuple(shape))(x)


@dataclass(frozen=True, eq=False)
class Transpose(View):
    axes: tuple[int, ...]
    keeps_axes_apart = True

    def infer(self, *inputs: Typed) -> Inferred:
        return tuple(inputs[0].shape[axis] for axis in self.axes), inputs[0].dtype

    def emit(self, build: Builder, *inputs: Array) -> Array:
        return inputs[0].transposed(self.axes)

    def inverse(self) -> Transpose:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return self.inverse()(g)


_reversal = cache(lambda ndim: Transpose(tuple(range(ndim))[::-1]))
swap_of_last_axes = cache(lambda ndim: Transpose(swap_last(ndim)))


def swapped(x: Tensor) -> Tensor:
    """`x` with its last two axes exchanged."""
    return apply(swap_of_last_axes(len(x.shape)), (x,))


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order `axes`, by default reversed."""
    (x,) = promote(x)
    if axes is None:
        return apply(_reversal(len(x.shape)), (x,))
    if len(axes) != x.ndim:
        raise ValueError(f"axes {tuple(axes)} are not a permutation for shape {x.shape}")
    return Transpose(normalize_axis_tuple(axes, x.ndim))(x)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged."""
    (x,) = promote(x)
    axes, i, j = list(range(x.ndim)), normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    axes[i], axes[j] = j, i
    return x if i == j else Transpose(tuple(axes))(x)


class Broadcast(_ToShape, View):
    def emit(self, build: Builder, *inputs: Array) -> Array:
        return inputs[0].broadcast(self.shape)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return g

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        axis, rows, real = _batch_axis(inputs, batch)
        at = axis + len(self.shape) - len(inputs[0].shape)
        return Broadcast(_replaced(self.shape, at, rows)) if self.shape[at] == real else None


def broadcast_to(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated to fill `shape`, without a copy."""
    (x,), shape = promote(x), as_shape(shape)
    if x.shape and broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    return Broadcast(shape)(x)


@dataclass(frozen=True, eq=False)
class Slice(View):
    region: Region

    def infer(self, *inputs: Typed) -> Inferred:
        return tuple(map(len, self.region)), inputs[0].dtype

    def emit(self, build: Builder, *inputs: Array) -> Array:
        return inputs[0].sliced(self.region)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Part:
        return Part(self.region, g, _assembled)

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        axis, rows, real = _batch_axis(inputs, batch)
        return Slice(_replaced(self.region, axis, range(rows))) if self.region[axis] == range(real) else None


def _assembled(shape: Shape, parts: list[Part]) -> Tensor:
    """The gradients of all slices of a tensor, joined at once. Those of `w.T`'s slices end up in the layout of `w`."""
    regions, values, _ = zip(*parts)
    if len(shape) == 2 and all(x.storage.is_transposed for x in values):
        return swapped(Assemble(shape[::-1], tuple(region[::-1] for region in regions))(*map(swapped, values)))
    return Assemble(shape, regions)(*values)


def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """Reversed along `axis`, by default along all axes."""
    (x,) = promote(x)
    axes = as_axes(axis, x.ndim)
    return Slice(tuple(range(size)[:: -1 if i in axes else 1] for i, size in enumerate(x.shape)))(x)


def split(x: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along an axis: into a number of equal parts, or at the given indices."""
    (x,) = promote(x)
    is_list = getattr(indices_or_sections, "ndim", isinstance(indices_or_sections, Sequence))
    cuts = tuple(map(operator.index, indices_or_sections)) if is_list else operator.index(indices_or_sections)  # type: ignore[arg-type]
    return [apply(op, (x,)) for op in _slices[x.shape, cuts, axis]]


@cached(nbytes=lambda shape, cuts, axis: 1000 * (cuts if isinstance(cuts, int) else len(cuts) + 1))
def _slices(shape: Shape, cuts: int | tuple[int, ...], axis: int) -> list[Slice]:
    axis = normalize_axis_index(axis, len(shape))
    size, whole = shape[axis], tuple(map(range, shape))
    if isinstance(cuts, int):
        if cuts < 1 or size % cuts:
            raise ValueError(f"cannot split an axis of size {size} into {cuts} equal parts")
        cuts = tuple(i * size // cuts for i in range(1, cuts))
    return [Slice(_replaced(whole, axis, range(size)[start:stop])) for start, stop in pairwise([0, *cuts, size])]


@dataclass(frozen=True, eq=False)
class Assemble(_ToShape, Linear):
    """Each input added into its region of an array of zeros: a concatenation, or the gradient of slices."""

    regions: tuple[Region, ...]

    def tiled_axis(self) -> int | None:
        """The axis along which the regions cover the result exactly once, if they do."""
        whole = tuple(map(range, self.shape))
        cut = {axis for region in self.regions for axis, span in enumerate(region) if span != whole[axis]}
        if len(cut) > 1 or not self.shape:
            return None
        axis = cut.pop() if cut else 0
        spans = sorted((region[axis] for region in self.regions), key=lambda span: (span.start, span.stop))
        meet = all(a.stop == b.start for a, b in pairwise([range(0), *spans, range(self.shape[axis], 0)]))
        return axis if meet and all(span.step == 1 for span in spans) else None

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        parts = zip(map(out.sliced, self.regions), inputs)
        if self.tiled_axis() is not None:
            for part, x in parts:
                build.copy(part, x)
        else:
            build.map("zero", [out])
            for part, x in parts:
                build.map("add", [part], [part, x])

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return Slice(self.regions[index])(g)

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Tensor:
        regions, present = zip(*[(region, t) for region, t in zip(self.regions, tangents) if t is not None])
        return Assemble(self.shape, regions)(*present)

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        return all(varying)

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        axis, rows, real = _batch_axis(inputs, batch)
        has_all_rows = (x.shape[axis] == rows and span[axis] == range(real) for x, span in zip(inputs, self.regions))
        if self.shape[axis] != real or not all(has_all_rows):
            return None
        regions = tuple(_replaced(region, axis, range(rows)) for region in self.regions)
        return Assemble(_replaced(self.shape, axis, rows), regions)


def concat(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Tensors joined along an axis. Their other sizes must match."""
    if not len(tensors):
        raise ValueError("there must be at least one tensor to join")
    parts = promote(*tensors)
    first = parts[0].shape
    axis, whole = normalize_axis_index(axis, len(first)), tuple(map(range, first))
    for x in parts:
        if x.ndim != len(first) or x.shape[:axis] != first[:axis] or x.shape[axis + 1 :] != first[axis + 1 :]:
            raise ValueError(f"cannot join shapes {first} and {x.shape} along axis {axis}")
    edges = [0, *accumulate(x.shape[axis] for x in parts)]
    regions = tuple(_replaced(whole, axis, range(*ends)) for ends in pairwise(edges))
    return Assemble(_replaced(first, axis, edges[-1]), regions)(*parts)


def stack(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new axis."""
    return concat([expand_dims(x, axis) for x in (promote(*tensors) if len(tensors) else ())], axis)
