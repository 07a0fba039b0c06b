"""Pooled memory. Touching fresh pages costs as much as the arithmetic on them, so buffers are reused."""

from functools import lru_cache
from typing import Any

import numpy as np

from minigrad.arrays import Array

CACHE_LINE, PAGE = 64, 4096
FINELY_SIZED = 16 << 20
IDLE_BYTES_PER_SIZE = 256 << 20
IDLE_BLOCKS_PER_SIZE = 256
IDLE_BYTES_BEFORE_GROWING = 128 << 20

_idle: dict[int, list[tuple[np.ndarray, int]]] = {}


@lru_cache(maxsize=4096)
def _size_class(nbytes: int) -> tuple[int, list[tuple[np.ndarray, int]], int]:
    """The rounded size, its idle blocks, and how many of them to keep. Few sizes mean that the same, cached, blocks
    come back often. Large ones are rounded up by at most an eighth."""
    bits = max(nbytes - 1, CACHE_LINE - 1).bit_length()
    step = 1 << (bits if nbytes <= FINELY_SIZED else bits - 4)
    size = max(-(-nbytes // step), 1) * step
    return size, _idle.setdefault(size, []), min(IDLE_BLOCKS_PER_SIZE, IDLE_BYTES_PER_SIZE // size)


def _fresh(size: int) -> tuple[np.ndarray, int]:
    if size >= 16 * PAGE:
        _trim()
    alignment = PAGE if size >= 16 * PAGE else CACHE_LINE
    store = np.empty(size + alignment, np.uint8)
    start = store.ctypes.data
    skip = -start % alignment
    return store[skip : skip + size], start + skip


def _trim() -> None:
    """Release idle blocks, largest first, so that they add little to the process's peak."""
    classes = sorted(_idle.copy().items(), reverse=True)
    excess = sum(size * len(blocks) for size, blocks in classes) - IDLE_BYTES_BEFORE_GROWING
    for size, blocks in classes:
        if excess > 0:
            excess -= size * len(blocks)
            blocks.clear()


class Buffer:
    """Uninitialised bytes, which return to the pool when the last view of them is dropped."""

    __slots__ = ("_idle", "_keep", "address", "memory", "packs")

    def __init__(self, nbytes: int) -> None:
        self._keep = 0
        size, self._idle, keep = _size_class(nbytes)
        try:
            self.memory, self.address = self._idle.pop()
        except IndexError:
            self.memory, self.address = _fresh(size)
        self._keep = keep
        self.packs: dict[Any, Buffer] | None = None
        """For a parameter's buffer: packed copies of its matrices, which die with it and so are never stale."""

    def __del__(self) -> None:
        if self._keep and len(self._idle) < self._keep:
            self._idle.append((self.memory, self.address))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.memory,)


def _restore(memory: np.ndarray) -> Buffer:
    buffer = Buffer(memory.size)
    buffer.memory[: memory.size] = memory
    return buffer


def address(x: Array) -> int:
    """Where the first element of `x` lies, in the form that programs are bound to."""
    return x.buffer.address + x.offset * x.dtype.itemsize


def as_numpy(x: Array) -> np.ndarray:
    """A NumPy view that is valid only while `x` lives."""
    if 0 in x.shape:
        return np.empty(x.shape, x.dtype)
    size = x.dtype.itemsize
    return np.ndarray(x.shape, x.dtype, x.buffer.memory, x.offset * size, [s * size for s in x.strides])
