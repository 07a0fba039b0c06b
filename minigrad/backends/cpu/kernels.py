"""The machine code of each kernel, and the copies that only a CPU needs."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from minigrad.backends.cpu.bfloat16 import paired
from minigrad.backends.cpu.compiling import native
from minigrad.backends.cpu.machine import I64, emitted
from minigrad.backends.cpu.matmul import matmul_kernel
from minigrad.backends.cpu.rowwise import Loops, Position, Row, repeat
from minigrad.backends.cpu.simd import VECTOR_BYTES, Lanes
from minigrad.backends.instructions import PRODUCTS
from minigrad.backends.layout import INT64
from minigrad.backends.row_kernels import ROW_KERNELS, elementwise


def strided_copy(loops: Loops, out: Row, x: Row) -> None:
    out.step, x.step = out.strides[-1], x.strides[-1]
    loops.sweep(lambda at: out.__setitem__(at, x[at]))


def transpose(loops: Loops, out: Row, x: Row) -> None:
    """Copy square tiles through registers. `x` is contiguous along the third loop, `out` along the fourth."""
    b, lanes = loops.builder, loops.lanes

    def left(axis: int, start: Any) -> Any:
        remaining = b.sub(loops.dims[axis], start)
        return b.select(b.icmp_signed("<", remaining, I64(lanes)), remaining, I64(lanes))

    with repeat(b, loops.dims[2], lanes) as i, repeat(b, loops.dims[3], lanes) as j:
        height, width = left(2, i), left(3, j)
        source, target = Position(i, Lanes.below(b, height, lanes)), Position(j, Lanes.below(b, width, lanes))
        # Past the edge, the tile reads its first row again and stores nothing.
        lines = [b.select(b.icmp_signed("<", I64(k), width), b.add(j, I64(k)), j) for k in range(lanes)]
        tile = [x.moved(line, x.strides[3])[source] for line in lines]
        half = lanes // 2
        weaves = [[start + k // 2 + k % 2 * lanes for k in range(lanes)] for start in (0, half)]
        for _ in range(lanes.bit_length() - 1):
            tile = [tile[k].shuffle(weave, tile[k + half]) for k in range(half) for weave in weaves]
        for k, vector in enumerate(tile):
            with b.if_then(b.icmp_signed("<", I64(k), height), likely=True):
                out.moved(b.add(i, I64(k)), out.strides[2])[target] = vector


CPU_KERNELS: dict[str, Callable[..., None]] = {
    "strided_copy": strided_copy,
    "transpose": transpose,
    "pair": partial(elementwise, paired),
}


@cache
def kernel_address(name: str, dtypes: tuple[np.dtype, ...]) -> int:
    """The machine code of a kernel for operands of these dtypes."""
    if name in PRODUCTS:
        return matmul_kernel(dtypes[0], name == "narrow_matmul")
    sizes = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"] or [INT64.itemsize]
    lanes = 1 if name == "strided_copy" else VECTOR_BYTES // max(sizes)

    @emitted(types.void)
    def body(builder: Any, line: Any, frame: Any) -> None:
        loops = Loops(builder, line, frame, dtypes, lanes)
        with loops.outer(2 if name == "transpose" else 3) as rows:
            (ROW_KERNELS | CPU_KERNELS)[name](loops, *rows)

    def kernel(line: int, frame: int) -> None:
        body(line, frame)

    return native(kernel, "_".join([name, *(dtype.str[1:] for dtype in dtypes)]))
