"""Buffers in NumPy's memory."""

import numpy as np

from minigrad.backends.layout import Array
from minigrad.backends.memory import CACHE_LINE, PAGE, Block, Pool, PooledBuffer, strided_view

IDLE_BYTES_BEFORE_GROWING = 128 << 20


class Buffer(PooledBuffer):
    __slots__ = ()
    device, pool = "cpu", Pool(most_blocks=256, most_bytes=256 << 20)

    def allocate(self, size: int) -> Block:
        if is_large := size >= 16 * PAGE:
            self.pool.trim(IDLE_BYTES_BEFORE_GROWING)  # so that idle blocks add little to the process's peak
        alignment = PAGE if is_large else CACHE_LINE
        store = np.empty(size + alignment, np.uint8)
        start = store.ctypes.data
        skip = -start % alignment
        return store[skip : skip + size], start + skip

    def write(self, values: np.ndarray, dtype: np.dtype) -> None:
        np.copyto(np.ndarray(values.shape, dtype, self.memory), values, casting="unsafe")

    def read(self, x: Array) -> np.ndarray:
        return self.view(x).copy()

    def view(self, x: Array) -> np.ndarray:
        """A NumPy view that is valid only while the buffer lives."""
        return strided_view(self.memory, x, x.offset)
