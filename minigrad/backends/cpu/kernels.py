"""Every kernel but matmul. Each is a function of its operands' rows, and emits the code for one row."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from minigrad.arrays import FLOAT64, INT64
from minigrad.backends.cpu.compiling import native
from minigrad.backends.cpu.machine import I64, emitted
from minigrad.backends.cpu.matmul import matmul_kernel
from minigrad.backends.cpu.rowwise import Loops, Position, Row, repeat
from minigrad.backends.cpu.simd import VECTOR_BYTES, Lanes
from minigrad.backends.formulas import FORMULAS, maximum, minimum

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")


def elementwise(formula: Callable[..., Any], loops: Loops, *rows: Row) -> None:
    outputs = len(rows) - len(inspect.signature(formula).parameters)
    inputs = [row.broadcasting() for row in rows[outputs:]]

    def compute(at: Position) -> None:
        results = formula(*(row[at] for row in inputs))
        for out, result in zip(rows, results if outputs > 1 else [results]):
            out[at] = result

    loops.sweep(compute)


def strided_copy(loops: Loops, out: Row, x: Row) -> None:
    out.step, x.step = out.strides[-1], x.strides[-1]
    loops.fill(out, lambda at: x[at])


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


def fold_add(loops: Loops, out: Row, x: Row) -> None:
    wide = FLOAT64 if x.dtype.kind == "f" else INT64  # a long float32 sum would lose its small terms
    out.scalar = out.scalar.astype(wide) + loops.sum(wide, lambda at: x[at])


def fold_extreme(combine: Callable[..., Lanes], loops: Loops, out: Row, x: Row) -> None:
    out.scalar = loops.reduce(combine, out.scalar, lambda at: x[at])


def dot(loops: Loops, out: Row, a: Row, b: Row, addend: Row | None = None) -> None:
    total = loops.sum(out.dtype, lambda at: a[at] * b[at])
    out.scalar = total if addend is None else total + addend.scalar


def sum_squares(loops: Loops, out: Row, x: Row) -> None:
    def square(at: Position) -> Lanes:
        wide = x[at].astype(FLOAT64)
        return wide * wide

    out.scalar = loops.sum(FLOAT64, square)


def argmax(loops: Loops, out: Row, x: Row) -> None:
    peak, none = loops.reduce(maximum, x.scalar, lambda at: x[at]), loops.vector(2**62, INT64)
    out.scalar = loops.reduce(
        minimum, none, lambda at: ((x[at] == peak) | (x[at] != x[at])).select(loops.columns(at), none)
    )


def _peak(loops: Loops, x: Row) -> Lanes:
    """What to subtract before `exp`: the row's maximum, or 0 if that is infinite."""
    peak = loops.reduce(lambda a, b: (a > b).select(a, b), x.scalar, lambda at: x[at])
    return (abs(peak) == math.inf).select(0, peak)


def _peak_and_log_sum(loops: Loops, x: Row) -> tuple[Lanes, Lanes]:
    peak = _peak(loops, x)
    return peak, loops.sum(x.dtype, lambda at: (x[at] - peak).exp()).log()


def _exponentials(loops: Loops, out: Row, x: Row) -> Lanes:
    """Store softmax's numerators, and return what scales them: 0 for a row that is all -inf."""
    peak = _peak(loops, x)

    def numerator(at: Position) -> Lanes:
        out[at] = value = (x[at] - peak).exp()
        return value

    total = loops.sum(x.dtype, numerator)
    return (total == 0).select(0, 1 / total)


def softmax(loops: Loops, out: Row, x: Row) -> None:
    scale = _exponentials(loops, out, x)
    loops.fill(out, lambda at: out[at] * scale)


def log_softmax(loops: Loops, out: Row, x: Row) -> None:
    peak, log_sum = _peak_and_log_sum(loops, x)
    log_sum = (log_sum == -math.inf).select(0, log_sum)
    loops.fill(out, lambda at: x[at] - peak - log_sum)


def logsumexp(loops: Loops, out: Row, x: Row) -> None:
    peak, log_sum = _peak_and_log_sum(loops, x)
    out.scalar = peak + log_sum


def cross_entropy(loops: Loops, out: Row, x: Row, target: Row, keep: Row, smoothing: Row) -> None:
    out.scalar = loops.vector(0, out.dtype)
    label, classes = target.scalar.first(), loops.dims[-1]
    with loops.builder.if_then(keep.scalar.first()), loops.if_in_range(label, classes):
        peak, log_sum = _peak_and_log_sum(loops, x)
        spread = loops.sum(x.dtype, lambda at: peak - x[at]) / loops.vector(classes, x.dtype)
        own, share = peak - x.moved(label, x.step).scalar, smoothing.scalar
        out.scalar = log_sum + (share == 0).select(own, (1 - share) * own + share * spread)


def cross_entropy_gradient(loops: Loops, out: Row, x: Row, target: Row, keep: Row, smoothing: Row, g: Row) -> None:
    with loops.builder.if_else(keep.scalar.first()) as (kept, ignored):
        with kept:
            scale, weight, share = _exponentials(loops, out, x), g.scalar, smoothing.scalar
            floor = share / loops.vector(loops.dims[-1], x.dtype)
            label = target.scalar

            def gradient(at: Position) -> Lanes:
                wanted = (loops.columns(at) == label).select(floor + (1 - share), floor)
                return weight * (out[at] * scale - wanted)

            loops.fill(out, gradient)
        with ignored:
            loops.fill(out, lambda at: 0)


def gather(loops: Loops, out: Row, table: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar.first()
    with loops.if_in_range(index, count):
        loops.fill(out, lambda at: table.moved(index, stride)[at])


def scatter(adds: bool, loops: Loops, table: Row, x: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar.first()
    with loops.if_in_range(index, count):
        row = table.moved(index, stride)
        loops.fill(row, lambda at: row[at] + x[at] if adds else x[at])


def uniform(loops: Loops, out: Row, key: Row) -> None:
    """Numbers in [0, 1) that depend only on the row's key, the instruction's salt and the column."""
    seed = key.scalar.shuffle([0]).reinterpret("u") + loops.vector(loops.params[0], UINT64).shuffle([0])
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64's finaliser
        seed = (seed ^ (seed >> shift)) * factor
    seed = seed ^ (seed >> 31)
    halves = [half.astype(UINT32).shuffle([0] * loops.lanes) for half in (seed, seed >> 32)]

    def draw(at: Position) -> Lanes:
        bits = loops.columns(at, UINT32)
        for half in halves:
            bits = bits + half
            for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # MurmurHash3's finaliser
                bits = (bits ^ (bits >> shift)) * factor
        return (bits >> 8).reinterpret("i").astype(out.dtype) * 2.0**-24

    loops.fill(out, draw)


ROW_KERNELS: dict[str, Callable[..., None]] = {
    **{name: partial(elementwise, formula) for name, formula in FORMULAS.items()},
    "strided_copy": strided_copy,
    "transpose": transpose,
    "fold_add": fold_add,
    "fold_maximum": partial(fold_extreme, maximum),
    "fold_minimum": partial(fold_extreme, minimum),
    "dot": dot,
    "sum_squares": sum_squares,
    "argmax": argmax,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "cross_entropy": cross_entropy,
    "cross_entropy_gradient": cross_entropy_gradient,
    "gather": gather,
    "scatter": partial(scatter, False),
    "scatter_add": partial(scatter, True),
    "uniform": uniform,
}
CHECKS_INDICES = {"gather", "scatter", "scatter_add", "cross_entropy"}


@cache
def kernel_address(name: str, dtypes: tuple[np.dtype, ...]) -> int:
    """The machine code of a kernel for operands of these dtypes."""
    if name == "matmul":
        return matmul_kernel(dtypes[0])
    sizes = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"] or [INT64.itemsize]
    lanes = 1 if name == "strided_copy" else VECTOR_BYTES // max(sizes)

    @emitted(types.void)
    def body(builder: Any, line: Any, frame: Any) -> None:
        loops = Loops(builder, line, frame, dtypes, lanes)
        with loops.outer(2 if name == "transpose" else 3) as rows:
            ROW_KERNELS[name](loops, *rows)

    def kernel(line: int, frame: int) -> None:
        body(line, frame)

    return native(kernel, "_".join([name, *(dtype.str[1:] for dtype in dtypes)]))
