"""Buffers on the GPU, and copies to and from it.

All work goes to the default stream, in order. So a buffer may be reused at once, even if a queued kernel reads it.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from minigrad.backends.cuda import device
from minigrad.backends.encoding import raise_reported
from minigrad.backends.layout import INT64, Array, Layout
from minigrad.backends.memory import Block, Pool, PooledBuffer, strided_view

_allocated: dict[int, Any] = {}
"""Every block's owner, by address. Otherwise one that died in a cycle with its buffer would be freed, yet pooled."""


class Buffer(PooledBuffer):
    __slots__ = ()
    device, pool = "cuda", Pool()

    def allocate(self, size: int) -> Block:
        for _ in range(2):
            try:
                memory, address = device.allocate(size)
                _allocated[address] = memory
                return memory, address
            except Exception as error:
                if "OUT_OF_MEMORY" not in str(error):
                    raise
            for address in [address for _, address in self.pool.trim(0)]:
                del _allocated[address]
        raise MemoryError(f"the GPU has no room for {size / 1e6:,.0f} MB more; try smaller batches or checkpoint=True")

    def write(self, values: np.ndarray, dtype: np.dtype) -> None:
        if values.size:
            data = np.array(values, dtype, order="C").reshape(-1).view(np.uint8)
            self.memory[: data.size].copy_to_device(data)

    def read(self, x: Array) -> np.ndarray:
        report().check()
        if 0 in x.shape:
            return np.empty(x.shape, x.dtype)
        reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides)]
        low, high = x.offset + sum(min(r, 0) for r in reaches), x.offset + sum(max(r, 0) for r in reaches) + 1
        memory = self.memory[low * x.dtype.itemsize : high * x.dtype.itemsize].copy_to_host()
        return strided_view(memory, x, x.offset - low).copy()


def upload(words: Any) -> Buffer:
    """A buffer that holds these int64 values."""
    buffer = Buffer(len(words) * INT64.itemsize)
    buffer.write(np.asarray(words), INT64)
    return buffer


class Report:
    """Where kernels report an index that is out of range. It is read with the next result, so that nothing waits."""

    def __init__(self) -> None:
        self.buffer, self.is_unread = upload([0, 0, 0]), False

    def check(self) -> None:
        if self.is_unread:
            self.is_unread = False
            failed, index, count = self.buffer.read(Array(self.buffer, Layout.dense((3,), INT64))).tolist()
            if failed:
                self.buffer.write(np.zeros(3), INT64)
                raise_reported(index, count)


report = cache(Report)


def interface_of(x: Array) -> dict[str, Any]:
    """`__cuda_array_interface__` for a row-major array."""
    address = x.address if math.prod(x.shape) else 0
    return {
        "version": 3,
        "shape": x.shape,
        "typestr": x.dtype.str,
        "data": (address, False),
        "strides": None,
        "stream": 1,
    }


@contextlib.contextmanager
def borrowed(interface: dict[str, Any]) -> Iterator[Array]:
    """A view of another library's array. Work on it is finished before the context ends."""
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or [s * dtype.itemsize for s in Layout.dense(shape, dtype).strides]
    if interface.get("mask") is not None or any(n % dtype.itemsize for n in (*strides, interface["data"][0])):
        raise ValueError("a GPU array must have no mask, and an address and strides that are whole elements")
    buffer = Buffer.__new__(Buffer)
    buffer.address, buffer.packs = interface["data"][0], None
    device.processor_count()
    device.synchronize()
    yield Array(buffer, Layout(shape, tuple(s // dtype.itemsize for s in strides), dtype))
    device.synchronize()
