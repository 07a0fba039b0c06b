"""Every kernel but matmul, written once for all backends. Each emits the code for one row of its operands.

A backend supplies `loops` and the rows; `cpu/rowwise.py` documents their methods. A row is indexed with the position
that `loops.sweep` passes, and values are those of `formulas.py`.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minigrad.arrays import FLOAT64, INT64
from minigrad.backends.formulas import FORMULAS, Value, maximum, minimum

Loops = Any
Row = Any
Position = Any
UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")


def _fill(loops: Loops, out: Row, value: Callable[[Position], Value]) -> None:
    loops.sweep(lambda at: out.__setitem__(at, value(at)))


def _sum(loops: Loops, dtype: np.dtype, value: Callable[[Position], Value]) -> Value:
    return loops.reduce(FORMULAS["add"], loops.value(0, dtype), lambda at: value(at).astype(dtype))


def elementwise(formula: Callable[..., Any], loops: Loops, *rows: Row) -> None:
    parameters = inspect.signature(formula).parameters.values()
    outputs = len(rows) - len(parameters)
    given = list(zip(parameters, rows[outputs:]))
    inputs = [row.broadcasting() for parameter, row in given if parameter.kind is not parameter.KEYWORD_ONLY]
    settings = {parameter.name: row.scalar for parameter, row in given[len(inputs) :]}

    def compute(at: Position) -> None:
        results = formula(*(row[at] for row in inputs), **settings)
        for out, result in zip(rows, results if outputs > 1 else [results]):
            out[at] = result

    loops.sweep(compute)


def accumulate(loops: Loops, out: Row, x: Row) -> None:
    loops.sweep(lambda at: out.add(at, x[at]))


def accumulate_sum(loops: Loops, out: Row, x: Row) -> None:
    out.add_scalar(_sum(loops, loops.sum_dtype(x.dtype), lambda at: x[at]))


def sum_squares(loops: Loops, out: Row, x: Row) -> None:
    def square(at: Position) -> Value:
        wide = x[at].astype(FLOAT64)
        return wide * wide

    out.add_scalar(_sum(loops, FLOAT64, square))


def extreme(combine: Callable[..., Value], loops: Loops, out: Row, x: Row) -> None:
    out.scalar = loops.reduce(combine, x.scalar, lambda at: x[at])


def dot(loops: Loops, out: Row, a: Row, b: Row, addend: Row = None) -> None:
    total = _sum(loops, out.dtype, lambda at: a[at] * b[at])
    out.scalar = total if addend is None else total + addend.scalar


def argmax(loops: Loops, out: Row, x: Row) -> None:
    peak, none = loops.reduce(maximum, x.scalar, lambda at: x[at]), loops.value(2**62, INT64)
    out.scalar = loops.reduce(
        minimum, none, lambda at: ((x[at] == peak) | (x[at] != x[at])).select(loops.columns(at, INT64), none)
    )


def _peak(loops: Loops, x: Row) -> Value:
    """What to subtract before `exp`: the row's maximum, or 0 if that is infinite."""
    peak = loops.reduce(lambda a, b: (a > b).select(a, b), x.scalar, lambda at: x[at])
    return (abs(peak) == math.inf).select(0, peak)


def _peak_and_log_sum(loops: Loops, x: Row) -> tuple[Value, Value]:
    peak = _peak(loops, x)
    return peak, _sum(loops, x.dtype, lambda at: (x[at] - peak).exp()).log()


def _exponentials(loops: Loops, out: Row, x: Row) -> Value:
    """Store softmax's numerators, and return what scales them: 0 for a row that is all -inf."""
    peak = _peak(loops, x)

    def numerator(at: Position) -> Value:
        out[at] = value = (x[at] - peak).exp()
        return value

    total = _sum(loops, x.dtype, numerator)
    return (total == 0).select(0, 1 / total)


def softmax(loops: Loops, out: Row, x: Row) -> None:
    scale = _exponentials(loops, out, x)
    _fill(loops, out, lambda at: out[at] * scale)


def log_softmax(loops: Loops, out: Row, x: Row) -> None:
    peak, log_sum = _peak_and_log_sum(loops, x)
    log_sum = (log_sum == -math.inf).select(0, log_sum)
    _fill(loops, out, lambda at: x[at] - peak - log_sum)


def logsumexp(loops: Loops, out: Row, x: Row) -> None:
    peak, log_sum = _peak_and_log_sum(loops, x)
    out.scalar = peak + log_sum


def _mean(loops: Loops, dtype: np.dtype, value: Callable[[Position], Value]) -> Value:
    return _sum(loops, dtype, value) * (1 / loops.width.astype(dtype))


def _center(loops: Loops, x: Row) -> Value:
    """The row's mean. Measured from the first element, an offset that all elements share adds no rounding error."""
    first = x.scalar
    return first + _mean(loops, x.dtype, lambda at: x[at] - first)


def inverse_deviation(loops: Loops, out: Row, x: Row, eps: Row) -> None:
    mean = _center(loops, x)
    out.scalar = 1 / (_mean(loops, x.dtype, lambda at: (x[at] - mean) * (x[at] - mean)) + eps.scalar).sqrt()


def standardize(loops: Loops, out: Row, x: Row, scale: Row) -> None:
    mean, factor = _center(loops, x), scale.scalar
    _fill(loops, out, lambda at: (x[at] - mean) * factor)


def standardize_gradient(loops: Loops, out: Row, g: Row, y: Row, scale: Row) -> None:
    mean, along = _mean(loops, g.dtype, lambda at: g[at]), _mean(loops, g.dtype, lambda at: g[at] * y[at])
    factor = scale.scalar
    _fill(loops, out, lambda at: (g[at] - mean - y[at] * along) * factor)


def cross_entropy(loops: Loops, out: Row, x: Row, target: Row, keep: Row, smoothing: Row) -> None:
    out.scalar = loops.value(0, out.dtype)
    label = target.scalar
    with loops.only_if(keep.scalar), loops.if_in_range(label, loops.width):
        peak, log_sum = _peak_and_log_sum(loops, x)
        spread = _sum(loops, x.dtype, lambda at: peak - x[at]) / loops.width.astype(x.dtype)
        own, share = peak - x.indexed(label, loops.value(x.dtype.itemsize, INT64)).scalar, smoothing.scalar
        out.scalar = log_sum + (share == 0).select(own, (1 - share) * own + share * spread)


def cross_entropy_gradient(loops: Loops, out: Row, x: Row, target: Row, keep: Row, smoothing: Row, g: Row) -> None:
    with loops.only_if(keep.scalar):
        scale, weight, share, label = _exponentials(loops, out, x), g.scalar, smoothing.scalar, target.scalar
        floor = share / loops.width.astype(x.dtype)

        def gradient(at: Position) -> Value:
            wanted = (loops.columns(at, INT64) == label).select(floor + (1 - share), floor)
            return weight * (out[at] * scale - wanted)

        _fill(loops, out, gradient)
    with loops.only_if(keep.scalar == 0):
        _fill(loops, out, lambda at: 0)


def gather(loops: Loops, out: Row, table: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar
    with loops.if_in_range(index, count):
        row = table.indexed(index, stride)
        _fill(loops, out, lambda at: row[at])


def gather_earlier(loops: Loops, out: Row, outputs: Row, initial: Row, ids: Row) -> None:
    """A loop's state before each token: an earlier token's output, or where the id is negative, an initial state."""
    stride, index = loops.params[1], ids.scalar
    for table, applies, row in (outputs, index >= 0, index), (initial, index < 0, -1 - index):
        with loops.only_if(applies):
            _fill(loops, out, table.indexed(row, stride).__getitem__)


def scatter(adds: bool, loops: Loops, table: Row, x: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar
    with loops.if_in_range(index, count):
        row = table.indexed(index, stride)
        loops.sweep(lambda at: (row.add if adds else row.__setitem__)(at, x[at]))


def uniform(loops: Loops, out: Row, key: Row) -> None:
    """Numbers in [0, 1) that depend only on the row's key, the instruction's salt and the column."""
    seed = key.scalar.astype(UINT64) + loops.params[0].astype(UINT64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64's finaliser
        seed = (seed ^ (seed >> shift)) * factor
    seed = seed ^ (seed >> 31)
    halves = [half.astype(UINT32) for half in (seed, seed >> 32)]

    def draw(at: Position) -> Value:
        bits = loops.columns(at, UINT32)
        for half in halves:
            bits = bits + half
            for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # MurmurHash3's finaliser
                bits = (bits ^ (bits >> shift)) * factor
        return (bits >> 8).astype(out.dtype) * 2.0**-24

    _fill(loops, out, draw)


ROW_KERNELS: dict[str, Callable[..., None]] = {
    **{name: partial(elementwise, formula) for name, formula in FORMULAS.items()},
    **{kernel.__name__: kernel for kernel in (accumulate, accumulate_sum, sum_squares, dot, argmax, gather, uniform)},
    **{kernel.__name__: kernel for kernel in (softmax, log_softmax, logsumexp, cross_entropy, cross_entropy_gradient)},
    **{kernel.__name__: kernel for kernel in (inverse_deviation, standardize, standardize_gradient, gather_earlier)},
    "row_maximum": partial(extreme, maximum),
    "row_minimum": partial(extreme, minimum),
    "scatter": partial(scatter, False),
    "scatter_add": partial(scatter, True),
}
CHECKS_INDICES = {"gather", "scatter", "scatter_add", "cross_entropy"}
