"""Functions that rearrange tensors."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.arrays import INT64, Region, Shape, broadcast_shapes
from minigrad.ops.indexing import GATHER
from minigrad.ops.shapes import Assemble, Broadcast, Reshape, Slice, Transpose
from minigrad.subscripts import wrap_negative
from minigrad.tensors import Axes, Tensor, TensorLike, apply, as_axes, as_shape, beside, promote


def _along(shape: Shape, axis: int, span: range) -> Region:
    return (*map(range, shape[:axis]), span, *map(range, shape[axis + 1 :]))


def reshape(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""
    return promote(x)[0].reshape(shape)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order `axes`, by default reversed."""
    (x,) = promote(x)
    if axes is None:
        return x.T
    if len(axes) != x.ndim:
        raise ValueError(f"axes {tuple(axes)} are not a permutation for shape {x.shape}")
    return Transpose(normalize_axis_tuple(axes, x.ndim))(x)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged."""
    (x,) = promote(x)
    axes, i, j = list(range(x.ndim)), normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    axes[i], axes[j] = j, i
    return x if i == j else Transpose(tuple(axes))(x)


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


def broadcast_to(x: TensorLike, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated to fill `shape`, without a copy."""
    (x,), shape = promote(x), as_shape(shape)
    if x.shape and broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    return Broadcast(shape)(x)


def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """Reversed along `axis`, by default along all axes."""
    (x,) = promote(x)
    axes = as_axes(axis, x.ndim)
    return Slice(tuple(range(size)[:: -1 if i in axes else 1] for i, size in enumerate(x.shape)))(x)


def concat(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Tensors joined along an axis. Their other sizes must match."""
    if not len(tensors):
        raise ValueError("there must be at least one tensor to join")
    parts = promote(*tensors)
    first = parts[0].shape
    axis = normalize_axis_index(axis, len(first))
    for x in parts:
        if x.ndim != len(first) or x.shape[:axis] != first[:axis] or x.shape[axis + 1 :] != first[axis + 1 :]:
            raise ValueError(f"cannot join shapes {first} and {x.shape} along axis {axis}")
    edges = [0, *accumulate(x.shape[axis] for x in parts)]
    regions = tuple(_along(first, axis, range(*ends)) for ends in pairwise(edges))
    return Assemble((*first[:axis], edges[-1], *first[axis + 1 :]), regions)(*parts)


def stack(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new axis."""
    return concat([expand_dims(x, axis) for x in (promote(*tensors) if len(tensors) else ())], axis)


def split(x: TensorLike, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along an axis: into a number of equal parts, or at the given indices."""
    (x,) = promote(x)
    is_list = getattr(indices_or_sections, "ndim", isinstance(indices_or_sections, Sequence))
    cuts = tuple(map(operator.index, indices_or_sections)) if is_list else operator.index(indices_or_sections)  # type: ignore[arg-type]
    return [apply(op, (x,)) for op in _slices(x.shape, cuts, axis)]


@lru_cache(maxsize=1024)
def _slices(shape: Shape, cuts: int | tuple[int, ...], axis: int) -> list[Slice]:
    axis = normalize_axis_index(axis, len(shape))
    size = shape[axis]
    if isinstance(cuts, int):
        if cuts < 1 or size % cuts:
            raise ValueError(f"cannot split an axis of size {size} into {cuts} equal parts")
        cuts = tuple(i * size // cuts for i in range(1, cuts))
    return [Slice(_along(shape, axis, range(size)[start:stop])) for start, stop in pairwise([0, *cuts, size])]


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """Pick along one axis: `x` (..., n, ...) and integer `indices` (..., k, ...) -> (..., k, ...)."""
    (x,) = promote(x, near=indices.device if isinstance(indices, Tensor) else None)
    indices = beside(indices, x)
    if indices.dtype != INT64 or indices.ndim != x.ndim:
        raise IndexError(f"indices must be integers with {x.ndim} axes, not {indices.dtype} {indices.shape}")
    table, ids = (expand_dims(swapaxes(t, axis, -1), -1) for t in (x, indices))
    return swapaxes(squeeze(GATHER(table, wrap_negative(ids, x.shape[axis])), -1), axis, -1)
