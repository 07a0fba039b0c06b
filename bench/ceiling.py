"""The machine's FMA ceiling: a loop of independent vector multiply-adds in registers, on every thread."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numba.core import cgutils

import minigrad as mg
from minigrad.backends.cpu.machine import emitted
from minigrad.backends.cpu.rowwise import repeat
from minigrad.backends.cpu.simd import VECTOR_BYTES, Lanes

CHAINS, LANES, TURNS = 12, VECTOR_BYTES // 4, 10_000_000


@emitted(numba.types.void)
def _multiply_adds(builder, address, turns):
    x, *starts = (
        Lanes.load(builder, builder.add(address, address.type(i * VECTOR_BYTES)), mg.float32, LANES)
        for i in range(CHAINS + 1)
    )
    sums = [cgutils.alloca_once_value(builder, start.value) for start in starts]
    with repeat(builder, turns):
        for total in sums:
            builder.store((x.holding(builder.load(total)) * x + x).value, total)
    sum((x.holding(builder.load(total)) for total in sums), x).store(address)


@numba.njit(nogil=True)
def _spin(address, turns):
    _multiply_adds(address, turns)


def measure():
    """Float32 operations per second: the median of 15 short runs."""
    threads, rates = mg.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(15):
            values = np.random.default_rng(0).uniform(0.1, 0.9, (threads, (CHAINS + 1) * LANES)).astype(np.float32)
            start = time.perf_counter()
            list(pool.map(_spin, [row.ctypes.data for row in values], [TURNS] * threads))
            rates.append(2 * CHAINS * LANES * TURNS * threads / (time.perf_counter() - start))
    return float(np.median(rates))
