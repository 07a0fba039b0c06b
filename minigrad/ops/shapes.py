"""Ops that move elements and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from minigrad.arrays import Array, Layout, Region, Shape, rows_axis, swap_last
from minigrad.instructions import Builder
from minigrad.ops.base import Inferred, Op, Patch, Typed, View

if TYPE_CHECKING:
    from minigrad.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Reshape(View):
    shape: Shape

    def infer(self, *inputs: Typed) -> Inferred:
        return self.shape, inputs[0].dtype

    def view(self, build: Builder, x: Array) -> Array:
        if (view := x.reshaped(self.shape)) is not None:
            return view
        copy = build.dense(x)
        batch = rows_axis(self.shape)
        order = sorted(range(len(self.shape)), key=lambda axis: axis != batch)
        return Array(copy.buffer, Layout.dense(self.shape, x.dtype, order))

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return Reshape(inputs[0].shape)(g)


@dataclass(frozen=True, eq=False)
class Transpose(View):
    axes: tuple[int, ...]

    @property
    def swaps_last(self) -> bool:
        return self.axes == swap_last(len(self.axes))

    def infer(self, *inputs: Typed) -> Inferred:
        return tuple(inputs[0].shape[axis] for axis in self.axes), inputs[0].dtype

    def view(self, build: Builder, x: Array) -> Array:
        return x.transposed(self.axes)

    def inverse(self) -> Transpose:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return self.inverse()(g)


@dataclass(frozen=True, eq=False)
class Broadcast(View):
    shape: Shape

    def infer(self, *inputs: Typed) -> Inferred:
        return self.shape, inputs[0].dtype

    def view(self, build: Builder, x: Array) -> Array:
        return x.broadcast(self.shape)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return g


@dataclass(frozen=True, eq=False)
class Slice(View):
    region: Region

    def infer(self, *inputs: Typed) -> Inferred:
        return tuple(map(len, self.region)), inputs[0].dtype

    def view(self, build: Builder, x: Array) -> Array:
        return x.sliced(self.region)

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Patch:
        return Patch(self.region, g)


@dataclass(frozen=True, eq=False)
class Assemble(Op):
    """Each input added into its region of an array of zeros: a concatenation, or the gradient of slices."""

    shape: Shape
    regions: tuple[Region, ...]
    reads_values = False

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

    def infer(self, *inputs: Typed) -> Inferred:
        return self.shape, inputs[0].dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        parts = zip(map(out.sliced, self.regions), inputs)
        if self.tiled_axis() is not None:
            for part, x in parts:
                build.copy(part, x)
        else:
            build.map("zero", [out])
            for part, x in parts:
                build.map("add", [part], [part, x])

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return Slice(self.regions[index])(g)


def swapped(x: Tensor) -> Tensor:
    """`x` with its last two axes exchanged."""
    return Transpose(swap_last(len(x.shape)))(x)
