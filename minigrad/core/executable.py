"""Binds instructions to memory and runs them. An eager op is one small executable, cached by op and layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from minigrad.backends import backend
from minigrad.backends.instructions import Builder, Slot
from minigrad.backends.layout import Array, Layout, Shape
from minigrad.core.cache import Cache

MOST_DENSELY_FILLED, MOST_PACKS = 4096, 16
MOST_ELEMENTS = 1 << 38
"""Below `ROWS`, and far from where an address would overflow."""

Emitter = Any
"""An op, or a function like its `emit(builder, *inputs)`, which asks for instructions and returns their result."""


class Executable:
    """Instructions over slots, which get their addresses at each run. From `first` on, the bases are those of the
    `arguments`, and then those of packed copies of some of them."""

    def __init__(self, build: Builder, arguments: Sequence[Slot], first: int = 0) -> None:
        slots = [*arguments, *(slot for slot, _, _ in build.packs)]
        for base, slot in enumerate(slots, first):
            slot.base = base
        self.base_count, self.buffer_type = first + len(slots), backend(build.device).Buffer
        self._packs = [(matrix.buffer.base - first, matrix, pack) for _, matrix, pack in build.packs]

    def bind(self, arguments: Sequence[Array]) -> tuple[list[int], Sequence[Array]]:
        """The bases, and the arrays that must live for as long as those are used."""
        bases, buffer_type = [], self.buffer_type
        for x in arguments:
            if type(x.buffer) is not buffer_type:
                ours = buffer_type.device
                raise ValueError(f"cannot mix tensors on {ours!r} and {x.device!r}; move one with .to({ours!r})")
            bases.append(x.buffer.address + x.offset * x.dtype.itemsize)
        if not self._packs:
            return bases, arguments
        packs = [_packed(arguments[i], matrix, pack) for i, matrix, pack in self._packs]
        return bases + [x.buffer.address for x in packs], [*arguments, *packs]


def _packed(source: Array, matrix: Array, pack: Emitter) -> Array:
    """`matrix`, a view relative to `source`, in panels. Parameters remember theirs."""
    key, known = (source.offset + matrix.offset, matrix.layout, pack), source.buffer.packs
    if known is not None and (panels := known.get(key)) is not None:
        return panels
    panels = evaluate(pack, [Array(source.buffer, matrix.layout, key[0])])
    if known is not None:
        if len(known) >= MOST_PACKS:
            known.clear()
        known[key] = panels
    return panels


class EagerExecutable(Executable):
    """Runs once, on inputs of given layouts. Its last bases are fresh memory, the first of which holds the result."""

    def __init__(self, emit: Emitter, device: str, *layouts: Layout) -> None:
        build, inputs = Builder(device), [Array(Slot(is_constant=True), layout) for layout in layouts]
        self.out = out = (emit.emit if hasattr(emit, "emit") else emit)(build, *inputs)
        for x in out, *inputs:
            if math.prod(filter(None, x.shape)) > MOST_ELEMENTS:
                raise ValueError(f"shape {x.shape} is too large: a tensor may have {MOST_ELEMENTS:,} elements")
        super().__init__(build, [x.buffer for x in inputs])
        self.is_in_place = out.buffer is inputs[0].buffer
        self.is_view = self.is_in_place and not build.instructions
        used = [out.buffer, *(x.buffer for line in build.instructions for x in line.operands)]
        fresh = [slot for slot in dict.fromkeys(used) if slot.base < 0]
        for base, slot in enumerate(fresh, self.base_count):
            slot.base = base
        self.result_bytes, self.scratch_bytes = out.buffer.nbytes, [x.nbytes for x in fresh if x is not out.buffer]
        self.program = backend(device).Program(build.instructions, self.base_count + len(fresh))


_executables = Cache(EagerExecutable, nbytes=lambda emit, device, *layouts: 1500 + 700 * len(layouts))


def evaluate(emit: Emitter, inputs: Sequence[Array]) -> Array:
    """Run what `emit` asks for, now."""
    first = inputs[0]
    new_buffer = type(first.buffer)
    executable = _executables[emit, new_buffer.device, *[x.layout for x in inputs]]
    out = executable.out
    if executable.is_view:
        return Array(first.buffer, out.layout, first.offset + out.offset)
    bases, _alive = executable.bind(inputs)
    if not executable.is_in_place:
        first = Array(new_buffer(executable.result_bytes), out.layout)
        bases.append(first.buffer.address)
    if executable.scratch_bytes:
        _scratch = list(map(new_buffer, executable.scratch_bytes))
        bases += [buffer.address for buffer in _scratch]
    executable.program.run(bases)
    return first


def empty(shape: Shape, dtype: np.dtype, device: str) -> Array:
    """An uninitialised dense array."""
    layout, nbytes = dense_layout(shape, dtype)
    return Array(backend(device).Buffer(nbytes), layout)


@lru_cache(maxsize=4096)
def dense_layout(shape: Shape, dtype: np.dtype) -> tuple[Layout, int]:
    """A row-major layout, and its size in bytes."""
    return Layout.dense(shape, dtype), dtype.itemsize * math.prod(shape)


def zeroed(x: Array) -> Array:
    """`x`, with zeros written over it."""
    return evaluate(_write_zeros, [x])


def _write_zeros(build: Builder, x: Array) -> Array:
    build.map("zero", [x])
    return x


def from_numpy(values: np.ndarray, dtype: np.dtype, device: str) -> Array:
    """A copy of `values`."""
    out = empty(values.shape, dtype, device)
    out.buffer.write(values, dtype)
    return out


def filled(shape: Shape, value: float, dtype: np.dtype, device: str) -> Array:
    """An array of one value, which is shared and so must never be written. A small one is dense."""
    return _filled(shape, value, math.copysign(1, value), dtype, device)


@lru_cache(maxsize=1024)
def _filled(shape: Shape, value: float, sign: float, dtype: np.dtype, device: str) -> Array:
    """`sign` keeps 0.0 and -0.0 apart in the cache."""
    with np.errstate(over="ignore"):
        number = np.asarray(value, dtype)
    stored = shape if math.prod(shape) <= MOST_DENSELY_FILLED else ()
    return from_numpy(np.broadcast_to(number, stored), dtype, device).broadcast(shape)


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
