"""Checks that an op treats each row of the batch on its own, and restates it for any batch size."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from minigrad.arrays import ROWS, Region, Shape, rows_axis
from minigrad.ops.base import Op
from minigrad.ops.indexing import Gather
from minigrad.ops.reductions import AlongLastAxis
from minigrad.ops.shapes import Assemble, Broadcast, Reshape, Slice


class Spec(NamedTuple):
    shape: Shape
    dtype: np.dtype


def sized(shape: Shape, batch: int) -> Shape:
    """A shape that holds ROWS, for a real batch size."""
    return tuple(size // ROWS * batch if size >= ROWS else size for size in shape)


def per_row(shape: Shape, batch: int) -> Shape | None:
    """A real shape with its first axis taken as the batch, if it can be."""
    return (shape[0] // batch * ROWS, *shape[1:]) if shape and shape[0] and shape[0] % batch == 0 else None


@lru_cache(maxsize=4096)
def over_rows(
    op: Op, specs: tuple[tuple[Shape, np.dtype], ...], batch: int
) -> tuple[Op, Sequence[Spec], Spec, Shape] | None:
    """The op, its inputs and its result in terms of ROWS, and the result's real shape; or None if rows mix.

    An input without ROWS is a captured tensor. It is shared by all rows if the op allows that, and otherwise
    has one part for each row.
    """
    inputs = list(map(Spec._make, specs))
    real_shape, _ = op.infer(*(Spec(sized(x.shape, batch), x.dtype) for x in inputs))
    traced = next(x.shape for x in inputs if rows_axis(x.shape) is not None)
    if (general := _generalise(op, traced, batch)) is None:
        return None
    for candidate in product(*(_readings(x, batch) for x in inputs)):
        try:
            result = Spec(*general.infer(*candidate))
        except ValueError:
            continue
        if sum(size >= ROWS for size in result.shape) == 1 and _is_separable(general, candidate):
            return general, candidate, result, real_shape
    return None


def _readings(x: Spec, batch: int) -> list[Spec]:
    rows = per_row(x.shape, batch) if rows_axis(x.shape) is None else None
    return [x, Spec(rows, x.dtype)] if rows else [x]


def _generalise(op: Op, shape: Shape, batch: int) -> Op | None:
    """The op with ROWS in its settings, given the shape of one traced input."""
    axis = rows_axis(shape) or 0
    rows, real = shape[axis], sized(shape, batch)[axis]

    def with_rows(sizes: Shape, at: int, size: int = rows) -> Shape:
        return (*sizes[:at], size, *sizes[at + 1 :])

    def with_all_rows(region: Region) -> Region:
        return (*region[:axis], range(rows), *region[axis + 1 :])

    if isinstance(op, Slice):
        return Slice(with_all_rows(op.region)) if op.region[axis] == range(real) else None
    if isinstance(op, Assemble):
        if op.shape[axis] != real or any(region[axis] != range(real) for region in op.regions):
            return None
        return Assemble(with_rows(op.shape, axis), tuple(map(with_all_rows, op.regions)))
    if isinstance(op, Broadcast):
        at = axis + len(op.shape) - len(shape)
        return Broadcast(with_rows(op.shape, at)) if op.shape[at] == real else None
    if isinstance(op, Reshape):
        before = math.prod(shape[:axis])
        for at, size in enumerate(op.shape):
            if math.prod(op.shape[:at]) == before and (size == real or (before == 1 and per_row((size,), batch))):
                return Reshape(with_rows(op.shape, at, size // batch * ROWS))
        return None
    return op


def _is_separable(op: Op, inputs: Sequence[Spec]) -> bool:
    first = inputs[0].shape
    if isinstance(op, Assemble):
        return all(x.shape == tuple(map(len, region)) for x, region in zip(inputs, op.regions))
    if isinstance(op, Gather):
        return max(first[-2:]) < ROWS
    return not isinstance(op, AlongLastAxis) or first[-1] < ROWS
