"""Runs ops on arrays at once, through programs that are cached by op and layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from minigrad.arrays import Array, Layout
from minigrad.backends import backend
from minigrad.instructions import Builder, Slot
from minigrad.ops.base import Op, View
from minigrad.ops.matmul import pack

Buffer, address = backend.Buffer, backend.address


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An uninitialised dense array."""
    layout, nbytes = _dense(shape, dtype)
    return Array(Buffer(nbytes), layout)


@lru_cache(maxsize=4096)
def _dense(shape: tuple[int, ...], dtype: np.dtype) -> tuple[Layout, int]:
    layout = Layout.dense(shape, dtype)
    return layout, dtype.itemsize * (shape[0] * layout.strides[0] if shape else 1)


def from_numpy(values: np.ndarray, dtype: np.dtype) -> Array:
    """A copy of `values`."""
    out = empty(values.shape, dtype)
    np.copyto(backend.as_numpy(out), values, casting="unsafe")
    return out


def to_numpy(x: Array) -> np.ndarray:
    """A row-major copy of `x`."""
    return backend.as_numpy(x).copy()


class Plan:
    """The program for one op on inputs of given layouts. Its bases are the inputs, packed copies of some of
    them, and then fresh memory."""

    def __init__(self, op: Op | Callable[..., Array], *layouts: Layout) -> None:
        build = Builder()
        inputs = [Array(Slot(base=i, is_constant=True), layout) for i, layout in enumerate(layouts)]
        if isinstance(op, View):
            out = op.view(build, *inputs)
        elif isinstance(op, Op):
            out = build.new(*op.infer(*inputs))
            op.lower(build, out, *inputs)
        else:
            out = op(build, *inputs)
        self.packs = [matrix for _, matrix in build.packs]
        used = [out.buffer, *(x.buffer for line in build.instructions for x in line.operands)]
        added = [slot for slot in dict.fromkeys([*(slot for slot, _ in build.packs), *used]) if slot.base < 0]
        for base, slot in enumerate(added, len(inputs)):
            slot.base = base
        self.fresh = [slot.nbytes for slot in added[len(self.packs) :]]
        self.out, self.is_view = out, out.buffer.base < len(inputs)
        self.program = backend.Program(build.instructions, len(inputs) + len(added))


_plan = lru_cache(maxsize=1 << 14)(Plan)


def evaluate(op: Op | Callable[..., Array], inputs: Sequence[Array]) -> Array:
    """The result of an op, or of a function (builder, *inputs) -> result that emits its own instructions."""
    plan = _plan(op, *[x.layout for x in inputs])
    out = plan.out
    if plan.is_view:
        return Array(inputs[0].buffer, out.layout, inputs[0].offset + out.offset)
    bases = list(map(address, inputs))
    if plan.packs:
        packs = [packed(inputs[matrix.buffer.base], matrix) for matrix in plan.packs]
        bases += [buffer.address for buffer in packs]
    fresh = list(map(Buffer, plan.fresh))
    for buffer in fresh:
        bases.append(buffer.address)
    plan.program.run(bases)
    return Array(fresh[0], out.layout)


def packed(source: Array, matrix: Array) -> Any:
    """A buffer holding `matrix`, a view relative to `source`, in panels. Parameters remember theirs."""
    key, known = (source.offset + matrix.offset, matrix.layout), source.buffer.packs
    if known is not None and key in known:
        return known[key]
    buffer = evaluate(pack, [Array(source.buffer, matrix.layout, key[0])]).buffer
    if known is not None:
        if len(known) >= 16:
            known.clear()
        known[key] = buffer
    return buffer


def copy(x: Array) -> Array:
    """A row-major copy of `x`."""
    return evaluate(Builder.dense, [x])


def contiguous(x: Array) -> Array:
    """`x` if it is row-major with no gaps, and otherwise a copy that is."""
    return x if _is_dense(x.layout) else copy(x)


@lru_cache(maxsize=4096)
def _is_dense(layout: Layout) -> bool:
    dense = Layout.dense(layout.shape, layout.dtype)
    return all(size == 1 or a == b for size, a, b in zip(layout.shape, layout.strides, dense.strides))


@dataclass(frozen=True)
class Zeros:
    """For `evaluate`: a dense array of zeros."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, build: Builder) -> Array:
        out = build.new(self.shape, self.dtype)
        build.map("zero", [out])
        return out
