"""Strided views of a buffer. Nothing here reads or writes memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Region = tuple[range, ...]
"""The indices that a slice picks along each axis."""

FLOAT32, FLOAT64, INT64, BOOL = DTYPES = tuple(map(np.dtype, ("float32", "float64", "int64", "bool")))

ROWS = 2**40 + 15
"""The batch size in a loop's plan. It is a prime larger than any real size, so an axis holds the batch
exactly when ROWS divides its size, and ordinary shape arithmetic keeps track of that axis."""


@lru_cache(maxsize=1024)
def rows_axis(shape: Shape) -> int | None:
    """The axis that holds a loop's batch, if there is one."""
    return next((axis for axis, size in enumerate(shape) if size and size % ROWS == 0), None)


def sized(shape: Shape, batch: int) -> Shape:
    """A shape that holds ROWS, for a real batch size."""
    return tuple(size // ROWS * batch if size >= ROWS else size for size in shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule, free of its limit on sizes."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis] = size
    return tuple(result)


def swap_last(ndim: int) -> tuple[int, ...]:
    """The permutation that swaps the last two axes."""
    return (*range(ndim - 2), ndim - 1, ndim - 2)


class Spec(NamedTuple):
    """All that a graph knows of an array."""

    shape: Shape
    dtype: np.dtype


class Layout(NamedTuple):
    """How an array lies in its buffer. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: np.dtype

    @staticmethod
    def dense(shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Layout:
        """A layout with no gaps, whose axes nest in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = step
            step *= shape[axis]
        return Layout(shape, tuple(strides), dtype)


class Array:
    """A view of real memory, or of a slot that a program binds to memory when it runs."""

    __slots__ = ("buffer", "dtype", "layout", "offset", "shape")

    def __init__(self, buffer: Any, layout: Layout, offset: int = 0) -> None:
        self.buffer, self.layout, self.offset = buffer, layout, offset
        self.shape, _, self.dtype = layout

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def device(self) -> str:
        return self.buffer.device

    @property
    def address(self) -> int:
        """Where the first element lies in its device's memory."""
        return self.buffer.address + self.offset * self.dtype.itemsize

    @property
    def is_transposed(self) -> bool:
        """Whether the columns of its matrices are contiguous, and the rows are not."""
        return self.strides[-2] == 1 and self.strides[-1] != 1

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Array:
        return Array(self.buffer, Layout(tuple(shape), tuple(strides), self.dtype), self.offset + shift)

    def transposed(self, axes: Sequence[int]) -> Array:
        return self.restrided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def sliced(self, region: Region) -> Array:
        shift = sum(span.start * stride for span, stride in zip(region, self.strides) if span)
        strides = [span.step * stride for span, stride in zip(region, self.strides)]
        return self.restrided([len(span) for span in region], strides, shift)

    def broadcast(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self.restrided(shape, [0] * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Shape) -> Array | None:
        """The same elements in another shape, or None if that takes a copy."""
        if math.prod(shape) <= 1:
            return Array(self.buffer, Layout.dense(shape, self.dtype), self.offset)
        runs = merge_axes(self.shape, [self.strides])
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, (step,) = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.restrided(shape, strides[::-1])


Axis = tuple[int, Shape]
"""A loop over several arrays at once: its length, and each array's stride along it."""


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """The fewest nested loops that walk `shape` in order, for arrays with these strides."""
    axes: list[Axis] = []
    for size, steps in zip(shape, zip(*strides)):
        if size == 1:
            continue
        if axes and size < ROWS and all(outer == size * inner for outer, inner in zip(axes[-1][1], steps)):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes
