"""bfloat16 products. The instruction takes two steps of depth at once, as a pair in the 32 bits of one float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from minigrad.backends.cpu.machine import I64, call_symbol, emitted
from minigrad.backends.cpu.rowwise import repeat
from minigrad.backends.cpu.simd import FEATURES, Lanes, vector_type
from minigrad.backends.layout import FLOAT32

HAS_BFLOAT16 = {"avx512bf16", "avx512bw"} <= FEATURES
LANES = 16


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


HALVES = ir.VectorType(_Bfloat(), 2 * LANES)


def add_products(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """`total` plus the dot product of each pair in `a` with its pair in `b`."""
    builder, name = total.builder, "llvm.x86.avx512bf16.dpbf16ps.512"
    pairs = [builder.bitcast(x.value, HALVES) for x in (a, b)]
    return total.holding(call_symbol(builder, name, total.value.type, total.value, *pairs))


def _rounded(first: Lanes, second: Lanes) -> Lanes:
    """Two float32 vectors as one of bfloat16, `first` and then `second`."""
    builder, bits = first.builder, np.dtype("uint16")
    halves = call_symbol(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", HALVES, second.value, first.value)
    return Lanes(builder, builder.bitcast(halves, vector_type(bits, 2 * LANES)), bits)


def paired(even: Lanes, odd: Lanes) -> Lanes:
    """The pair of `even` and `odd` in each lane."""
    woven = _rounded(even, odd).shuffle([lane + half for lane in range(LANES) for half in (0, LANES)])
    return even.holding(even.builder.bitcast(woven.value, even.value.type))


def _at(builder: Any, base: Any, index: Any, stride: Any) -> Any:
    return builder.add(base, builder.mul(index, stride))


def _load(builder: Any, row: Any, column: Any, width: Any) -> Lanes:
    mask = Lanes.below(builder, builder.sub(width, column), LANES)
    return Lanes.load(builder, _at(builder, row, column, I64(4)), FLOAT32, LANES, mask)


@emitted(types.void)
def pair_columns(builder: Any, out: Any, out_row: Any, x: Any, x_row: Any, rows: Any, width: Any) -> None:
    """Round each row of `x`. Rows of `out` are filled up with zeros to whole vectors."""
    with repeat(builder, rows) as i, repeat(builder, width, 2 * LANES) as j:
        halves = [_load(builder, _at(builder, x, i, x_row), builder.add(j, I64(skip)), width) for skip in (0, LANES)]
        _rounded(*halves).store(_at(builder, _at(builder, out, i, out_row), j, I64(2)))


@emitted(types.void)
def pair_rows(builder: Any, out: Any, out_row: Any, x: Any, x_row: Any, rows: Any, width: Any) -> None:
    """Make one row of `out` from each two of `x`. A last, single row pairs with zeros."""
    with repeat(builder, rows, 2) as i, repeat(builder, width, LANES) as j:
        following = builder.add(i, I64(1))
        odd_width = builder.select(builder.icmp_signed("<", following, rows), width, I64(0))
        even = _load(builder, _at(builder, x, i, x_row), j, width)
        odd = _load(builder, _at(builder, x, following, x_row), j, odd_width)
        paired(even, odd).store(_at(builder, _at(builder, out, builder.lshr(i, I64(1)), out_row), j, I64(4)))
