"""Pooled memory. Fresh memory costs as much as the arithmetic on it, on any device, so buffers are reused."""

from __future__ import annotations

import sys
from collections import deque
from contextlib import suppress
from functools import lru_cache
from types import MethodType
from typing import Any, ClassVar

import numpy as np

from minigrad.backends.layout import Array

CACHE_LINE, PAGE = 64, 4096
FINELY_SIZED = 16 << 20

Block = tuple[Any, int]
"""Whatever owns some memory, and its address."""


class Pool:
    """Idle blocks by size. Of each size it keeps at most `most_blocks`, and at most `most_bytes`."""

    def __init__(self, most_blocks: int = sys.maxsize, most_bytes: int = sys.maxsize) -> None:
        self._idle: dict[int, deque[Block]] = {}
        self._most_blocks, self._most_bytes = most_blocks, most_bytes
        self.size_class = lru_cache(maxsize=4096)(self._size_class)

    def _size_class(self, nbytes: int) -> tuple[int, deque[Block]]:
        """The rounded size, and its idle blocks. Few sizes mean that the same, cached, blocks come back often. Large
        ones are rounded up by at most an eighth."""
        bits = max(nbytes - 1, CACHE_LINE - 1).bit_length()
        step = 1 << (bits if nbytes <= FINELY_SIZED else bits - 4)
        size = max(-(-nbytes // step), 1) * step
        return size, self._idle.setdefault(size, deque(maxlen=min(self._most_blocks, self._most_bytes // size)))

    def trim(self, nbytes: int) -> list[Block]:
        """Take out idle blocks, largest first, until at most `nbytes` are left."""
        classes, taken = sorted(self._idle.copy().items(), reverse=True), []
        excess = sum(size * len(blocks) for size, blocks in classes) - nbytes
        for size, blocks in classes:
            with suppress(IndexError):
                while excess > 0:
                    taken.append(blocks.pop())
                    excess -= size
        return taken


class PooledBuffer:
    """Uninitialised bytes, which return to the pool when the last view of them is dropped."""

    __slots__ = ("__del__", "address", "memory", "packs")
    device: ClassVar[str]
    pool: ClassVar[Pool]

    def __init__(self, nbytes: int) -> None:
        size, idle = self.pool.size_class(nbytes)
        try:
            block = idle.pop()
        except IndexError:
            block = self.allocate(size)
        self.memory, self.address = block
        # Each buffer's own finalizer is `idle.append(block)`, as a built-in call. In a finalizer written in Python,
        # a Ctrl-C would be printed and then ignored.
        self.__del__ = MethodType(idle.append, block)
        self.packs: dict[Any, Array] | None = None
        """For a parameter's buffer: packed copies of its matrices, which die with it and so are never stale."""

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
