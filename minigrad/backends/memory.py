"""Pooled memory. Fresh memory costs as much as the arithmetic on it, on any device, so buffers are reused."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from minigrad.arrays import Array

CACHE_LINE = 64
FINELY_SIZED = 16 << 20
IDLE_BLOCKS_PER_SIZE = 256

Block = tuple[Any, int]
"""Whatever owns some memory, and its address."""


class Pool:
    """Idle blocks by size. It keeps at most `idle_bytes_per_size` of each."""

    def __init__(self, idle_bytes_per_size: int) -> None:
        self._idle: dict[int, list[Block]] = {}
        self._idle_bytes_per_size = idle_bytes_per_size
        self.size_class = lru_cache(maxsize=4096)(self._size_class)

    def _size_class(self, nbytes: int) -> tuple[int, list[Block], int]:
        """The rounded size, its idle blocks, and how many of them to keep. Few sizes mean that the same, cached, blocks
        come back often. Large ones are rounded up by at most an eighth."""
        bits = max(nbytes - 1, CACHE_LINE - 1).bit_length()
        step = 1 << (bits if nbytes <= FINELY_SIZED else bits - 4)
        size = max(-(-nbytes // step), 1) * step
        return size, self._idle.setdefault(size, []), min(IDLE_BLOCKS_PER_SIZE, self._idle_bytes_per_size // size)

    def trim(self, nbytes: int) -> None:
        """Release idle blocks, largest first, until at most `nbytes` are left."""
        classes = sorted(self._idle.copy().items(), reverse=True)
        excess = sum(size * len(blocks) for size, blocks in classes) - nbytes
        for size, blocks in classes:
            if excess > 0:
                excess -= size * len(blocks)
                blocks.clear()


class PooledBuffer:
    """Uninitialised bytes, which return to the pool when the last view of them is dropped."""

    __slots__ = ("_idle", "_keep", "address", "memory", "packs")
    device: ClassVar[str]
    pool: ClassVar[Pool]

    def __init__(self, nbytes: int) -> None:
        self._keep = 0
        size, self._idle, keep = self.pool.size_class(nbytes)
        try:
            self.memory, self.address = self._idle.pop()
        except IndexError:
            self.memory, self.address = self.allocate(size)
        self._keep = keep
        self.packs: dict[Any, Array] | None = None
        """For a parameter's buffer: packed copies of its matrices, which die with it and so are never stale."""

    def __del__(self) -> None:
        if self._keep and len(self._idle) < self._keep:
            self._idle.append((self.memory, self.address))

    def allocate(self, size: int) -> Block:
        raise NotImplementedError

    def write(self, values: np.ndarray, dtype: np.dtype) -> None:
        """Store `values` as a row-major array of `dtype`, from the buffer's start."""
        raise NotImplementedError

    def read(self, x: Array) -> np.ndarray:
        """A row-major NumPy copy of a view of this buffer."""
        raise NotImplementedError


def strided_view(memory: np.ndarray, x: Array, offset: int) -> np.ndarray:
    """The bytes of `memory` seen with the layout of `x`, starting at element `offset`."""
    if 0 in x.shape:
        return np.empty(x.shape, x.dtype)
    size = x.dtype.itemsize
    return np.ndarray(x.shape, x.dtype, memory, offset * size, [stride * size for stride in x.strides])
