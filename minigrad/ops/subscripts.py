"""NumPy's indexing rules, as slices and gathers."""

import math
import operator
from typing import Any

import numpy as np

from minigrad.backends.layout import INT64
from minigrad.core.convert import tensor
from minigrad.core.tensor import Tensor
from minigrad.ops.indexing import GATHER, wrap_negative
from minigrad.ops.shapes import Reshape, Slice, Transpose


def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]`."""
    items = [_parse(item) for item in (key if isinstance(key, tuple) else (key,))]
    is_advanced = any(not isinstance(item, _BASIC) for item in items)
    used = sum(_axes_used(item) for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if used > x.ndim or ellipses > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")

    region: list[range] = []
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    positions: list[int] = []
    for position, item in enumerate(items if ellipses else [*items, Ellipsis]):
        sizes = x.shape[len(region) :]
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            region.append(range(sizes[0])[item])
            shape.append(len(region[-1]))
        elif isinstance(item, int) and not is_advanced:
            _check_range(item, item, sizes[0])
            region.append(range(sizes[0])[item:][:1])
        else:
            whole = sizes[: x.ndim - used if item is Ellipsis else _axes_used(item)]
            if item is not Ellipsis:
                positions.append(position)
                arrays.update(enumerate(_ids(item, whole, x.device), len(shape)))
            region += map(range, whole)
            shape += whole or ([] if item is Ellipsis else [1])

    if region != list(map(range, x.shape)):
        x = Slice(tuple(region))(x)
    x = Reshape(tuple(shape))(x) if tuple(shape) != x.shape or not arrays else x
    return _gather(x, arrays, positions[-1] - positions[0] < len(positions)) if arrays else x


_BASIC = (int, slice, type(None), type(Ellipsis))


def _parse(item: Any) -> Any:
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Tensor) and item.dtype == INT64:  # its values may not be known yet
        return item
    values = np.asarray(item)
    if values.size and values.dtype.kind not in "iub":
        raise IndexError(f"an index must hold integers or booleans, not {values.dtype} such as {values.flat[0]}")
    return values


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _check_range(lowest: int, highest: int, size: int) -> None:
    if lowest < -size or highest >= size:
        raise IndexError(f"index {lowest if lowest < -size else highest} is out of range for size {size}")


def _ids(item: Any, sizes: tuple[int, ...], device: str) -> list[Tensor]:
    """Non-negative ids for each axis that an array index covers."""
    if not isinstance(item, int | np.ndarray):
        return [wrap_negative(item, sizes[0])]
    values = np.asarray(item)
    if values.dtype == bool:
        if values.shape != sizes:
            raise IndexError(f"a mask of shape {values.shape} does not match axes of sizes {sizes}")
        return [tensor(ids, INT64, device) for ids in np.atleast_1d(values).nonzero()]
    if values.size:
        _check_range(values.min(), values.max(), sizes[0])
    return [tensor(values.astype(INT64) % max(sizes[0], 1), INT64, device)]


def _gather(x: Tensor, arrays: dict[int, Tensor], are_adjacent: bool) -> Tensor:
    """The axes before the first array stay in front, as those of many tables. So rows of a batch stay apart."""
    (first, ids), *others = arrays.items()
    for axis, more in others:
        # The kernel sees only the combined id, so each axis's own range is checked here.
        if (values := more.numpy()).size:
            _check_range(values.min(), values.max(), x.shape[axis])
        ids = ids * x.shape[axis] + more
    rest = [axis for axis in range(first, x.ndim) if axis not in arrays]
    before, after = x.shape[:first], [x.shape[axis] for axis in rest]
    table = Transpose((*range(first), *arrays, *rest))(x) if others else x
    table = Reshape((*before, math.prod(x.shape[axis] for axis in arrays), math.prod(after)))(table)
    picked = Reshape((*before, *ids.shape, *after))(GATHER(table, Reshape((math.prod(ids.shape), 1))(ids)))
    if are_adjacent or not first:
        return picked
    end = first + ids.ndim
    return Transpose((*range(first, end), *range(first), *range(end, picked.ndim)))(picked)
