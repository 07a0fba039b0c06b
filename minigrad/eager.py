"""Runs ops on arrays at once, through programs that are cached by op and layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from minigrad.arrays import Array, Layout
from minigrad.backends import backend
from minigrad.instructions import Builder, Slot
from minigrad.ops.base import Op, View

MOST_DENSELY_FILLED = 4096
MOST_ELEMENTS = 1 << 38
"""Below `ROWS`, and far from where an address would overflow."""


def empty(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
    """An uninitialised dense array."""
    layout, nbytes = _dense(shape, dtype)
    return Array(backend(device).Buffer(nbytes), layout)


def filled(shape: tuple[int, ...], value: float, dtype: np.dtype, device: str) -> Array:
    """An array of one value, which is shared and so must never be written. A small one is dense."""
    return _filled(shape, value, math.copysign(1, value), dtype, device)


@lru_cache(maxsize=1024)
def _filled(shape: tuple[int, ...], value: float, sign: float, dtype: np.dtype, device: str) -> Array:
    """`sign` keeps 0.0 and -0.0 apart in the cache."""
    with np.errstate(over="ignore"):
        number = np.asarray(value, dtype)
    stored = shape if math.prod(shape) <= MOST_DENSELY_FILLED else ()
    return from_numpy(np.broadcast_to(number, stored), dtype, device).broadcast(shape)


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
    """A dense array of zeros."""
    return evaluate(_fill_with_zeros, [empty(shape, dtype, device)])


def _fill_with_zeros(build: Builder, x: Array) -> Array:
    build.map("zero", [x])
    return x


@lru_cache(maxsize=4096)
def _dense(shape: tuple[int, ...], dtype: np.dtype) -> tuple[Layout, int]:
    layout = Layout.dense(shape, dtype)
    return layout, dtype.itemsize * (shape[0] * layout.strides[0] if shape else 1)


def from_numpy(values: np.ndarray, dtype: np.dtype, device: str) -> Array:
    """A copy of `values`."""
    out = empty(values.shape, dtype, device)
    out.buffer.write(values, dtype)
    return out


def to_numpy(x: Array) -> np.ndarray:
    """A row-major copy of `x`."""
    return x.buffer.read(x)


def mixed_devices(first: str, second: str) -> ValueError:
    return ValueError(f"cannot mix tensors on {first!r} and {second!r}; move one with .to({first!r})")


class Plan:
    """The program for one op on inputs of given layouts. Its bases are the inputs, packed copies of some of
    them, and then fresh memory."""

    def __init__(self, op: Op | Callable[..., Array], device: str, *layouts: Layout) -> None:
        build = Builder(device)
        inputs = [Array(Slot(base=i, is_constant=True), layout) for i, layout in enumerate(layouts)]
        if isinstance(op, View):
            out = op.view(build, *inputs)
        elif isinstance(op, Op):
            out = build.new(*op.infer(*inputs))
            op.lower(build, out, *inputs)
        else:
            out = op(build, *inputs)
        for x in out, *inputs:
            if math.prod(filter(None, x.shape)) > MOST_ELEMENTS:
                raise ValueError(f"shape {x.shape} is too large: a tensor may have {MOST_ELEMENTS:,} elements")
        self.packs = [(matrix, pack) for _, matrix, pack in build.packs]
        used = [out.buffer, *(x.buffer for line in build.instructions for x in line.operands)]
        added = [slot for slot in dict.fromkeys([*(slot for slot, *_ in build.packs), *used]) if slot.base < 0]
        for base, slot in enumerate(added, len(inputs)):
            slot.base = base
        self.fresh = [slot.nbytes for slot in added[len(self.packs) :]]
        self.out, self.is_in_place = out, out.buffer.base < len(inputs)
        self.is_view = self.is_in_place and not build.instructions
        self.program = backend(device).Program(build.instructions, len(inputs) + len(added))


_plan = lru_cache(maxsize=1 << 14)(Plan)


def evaluate(op: Op | Callable[..., Array], inputs: Sequence[Array]) -> Array:
    """The result of an op, or of a function (builder, *inputs) -> result that emits its own instructions."""
    layouts, first = [x.layout for x in inputs], inputs[0]
    new_buffer = type(first.buffer)
    plan = _plan(op, new_buffer.device, *layouts)
    out = plan.out
    if plan.is_view:
        return Array(first.buffer, out.layout, first.offset + out.offset)
    bases = []
    for x in inputs:
        if type(x.buffer) is not new_buffer:
            raise mixed_devices(first.device, x.device)
        bases.append(x.buffer.address + x.offset * x.dtype.itemsize)
    if plan.packs:
        packs = [packed(inputs[matrix.buffer.base], matrix, pack) for matrix, pack in plan.packs]
        bases += [x.buffer.address for x in packs]
    fresh = list(map(new_buffer, plan.fresh))
    for buffer in fresh:
        bases.append(buffer.address)
    plan.program.run(bases)
    return first if plan.is_in_place else Array(fresh[0], out.layout)


def packed(source: Array, matrix: Array, pack: Callable[[Builder, Array], Array]) -> Array:
    """`matrix`, a view relative to `source`, in panels. Parameters remember theirs."""
    key, known = (source.offset + matrix.offset, matrix.layout, pack), source.buffer.packs
    if known is not None and key in known:
        return known[key]
    panels = evaluate(pack, [Array(source.buffer, matrix.layout, key[0])])
    if known is not None:
        if len(known) >= 16:
            known.clear()
        known[key] = panels
    return panels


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
