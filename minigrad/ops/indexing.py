"""Ops that pick rows by id. Kernels check every id, since a loop may compute its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from minigrad.arrays import Array, Shape, broadcast_shapes
from minigrad.instructions import Builder
from minigrad.ops.base import Inferred, Op, Summation, Typed

if TYPE_CHECKING:
    from minigrad.tensors import Tensor


def _first_rows(table: Array) -> tuple[Array, tuple[int, int]]:
    """The first row of each table, then the number of rows and the bytes between them."""
    first = table.restrided((*table.shape[:-2], 1, table.shape[-1]), table.strides)
    return first, (table.shape[-2], table.strides[-2] * table.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Tables (..., count, width) and ids (..., n, 1) -> rows (..., n, width). Leading axes broadcast."""

    repeats: bool = False
    """Whether a loop picks each row many times, so that it is cheaper to multiply the table than the picks."""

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

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        table, ids = inputs
        return ScatterAdd(table.shape)(g, ids)


@dataclass(frozen=True, eq=False)
class ScatterAdd(Summation):
    """The gradient of `Gather`: rows added into tables of zeros."""

    shape: Shape

    def infer(self, *inputs: Typed) -> Inferred:
        return self.shape, inputs[0].dtype

    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        first, params = _first_rows(out)
        build.rows("scatter_add", first, *inputs, params=params)


GATHER = Gather()
PICKS_THAT_REPEAT = 2
"""How many times as many picks as rows there must be, for a table's product to pay."""
