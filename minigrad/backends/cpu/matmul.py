"""The matmul kernel: out = addend + a @ b, in tiles that stay in registers.

Its loops are (batch, rows, columns, depth). `a` may have any strides. `b` is read in panels of
`panel_width` contiguous columns, whether it was packed or is an ordinary row-major matrix.

The narrow form rounds blocks of `a` and `b` to bfloat16 as it goes, unless its line says that `b` was packed in pairs.
It needs an `a` that is contiguous along one axis.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from minigrad.backends.cpu.bfloat16 import add_products, pair_columns, pair_rows
from minigrad.backends.cpu.compiling import helper, native
from minigrad.backends.cpu.machine import I32, I64, call_symbol, emitted, stack_bytes, stack_words, words
from minigrad.backends.cpu.rowwise import repeat
from minigrad.backends.cpu.runner import ADDRESSES, IS_ODD_STEP
from minigrad.backends.cpu.simd import REGISTERS, VECTOR_BYTES, Lanes
from minigrad.backends.encoding import ADDEND, OPERAND_COUNT, OUT, PARAMS, A, B

TILE_ROWS = 6
TILE_VECTORS = 4 if REGISTERS == 32 else 2
PANEL_BYTES = TILE_VECTORS * VECTOR_BYTES
# A block of `a` this large stays in the L2 cache while the panels of `b` pass it.
BLOCK_ROWS, BLOCK_DEPTH = 40 * TILE_ROWS, 256
PAIRED_ROW_BYTES = 4 * BLOCK_DEPTH + 64


def panel_width(dtype: np.dtype, columns: int = PANEL_BYTES) -> int:
    """How many columns lie side by side in a packed matrix that has `columns` of them."""
    return min(PANEL_BYTES, -(-columns * dtype.itemsize // VECTOR_BYTES) * VECTOR_BYTES) // dtype.itemsize


def _emit_tile(
    builder: Any, dtype: np.dtype, is_narrow: bool, height: int, vectors: int, mask: Lanes | None, *args: Any
) -> None:
    depth, out, out_row, a, a_row, a_step, b, b_step, start, start_row, ahead, ahead_step = args
    lanes = VECTOR_BYTES // dtype.itemsize
    masks = [None] * (vectors - 1) + [mask]
    cells = [(i, j) for i in range(height) for j in range(vectors)]

    def at(base: Any, index: Any, stride: Any, vector: int = 0) -> Any:
        return builder.add(builder.add(base, builder.mul(index, stride)), I64(vector * VECTOR_BYTES))

    def prefetch(address: Any, locality: int) -> None:
        wanted = builder.inttoptr(address, ir.IntType(8).as_pointer())
        call_symbol(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, I32(0), I32(locality), I32(1))

    zero = Lanes.constant(builder, [0] * lanes, dtype)
    # A small tile deals the steps of depth to several sets of sums, or each multiply-add would wait for the last.
    ways = 4 if len(cells) <= 2 else 2 if len(cells) <= 4 else 1
    partial_sums = [{cell: cgutils.alloca_once_value(builder, zero.value) for cell in cells} for _ in range(ways)]
    # The addend is needed only at the end, so it and the result's lines can arrive while a deep tile works.
    with builder.if_then(builder.icmp_signed(">=", depth, I64(64))):
        for i, j in cells:
            if j * VECTOR_BYTES % 64 == 0:
                prefetch(at(start, I64(i), start_row, j), 3)
                prefetch(at(out, I64(i), out_row, j), 3)

    def add_step(k: Any, sums: dict[tuple[int, int], Any]) -> None:
        panel = [Lanes.load(builder, at(b, k, b_step, j), dtype, lanes, masks[j]) for j in range(vectors)]
        for i in range(height):
            x = Lanes.load_splat(builder, at(at(a, k, a_step), I64(i), a_row), dtype, lanes)
            for j, w in enumerate(panel):
                total = x.holding(builder.load(sums[i, j]))
                builder.store((add_products(total, x, w) if is_narrow else x * w + total).value, sums[i, j])

    whole = builder.and_(depth, I64(-ways))
    if ways > 1:
        with builder.if_then(builder.icmp_signed(">", whole, I64(0))), repeat(builder, whole, ways) as k:
            for way, sums in enumerate(partial_sums):
                add_step(builder.add(k, I64(way)), sums)
        with builder.if_then(builder.icmp_signed("<", whole, depth)), repeat(builder, builder.sub(depth, whole)) as k:
            add_step(builder.add(whole, k), partial_sums[0])
    else:
        with repeat(builder, depth) as k:
            if height > 2:
                prefetch(at(ahead, k, ahead_step), 2)
            add_step(k, partial_sums[0])
    for i, j in cells:
        addend = Lanes.load(builder, at(start, I64(i), start_row, j), dtype, lanes, masks[j])
        sum((addend.holding(builder.load(sums[i, j])) for sums in partial_sums), addend).store(
            at(out, I64(i), out_row, j), masks[j]
        )


def _tile(dtype: np.dtype, is_narrow: bool) -> Any:
    """Emits a tile of every size, and the jump to the right one."""
    lanes = VECTOR_BYTES // dtype.itemsize

    @emitted(types.void)
    def tile(builder: Any, height: Any, width: Any, *args: Any) -> None:
        # Kind 0 is a whole panel. Kind n is n vectors, of which the last is masked.
        vectors = builder.udiv(builder.add(width, I64(lanes - 1)), I64(lanes))
        kind = builder.select(builder.icmp_signed("==", width, I64(panel_width(dtype))), I64(0), vectors)
        mask = Lanes.below(builder, builder.sub(width, builder.mul(builder.sub(vectors, I64(1)), I64(lanes))), lanes)
        done = builder.append_basic_block()
        jump = builder.switch(builder.add(builder.mul(kind, I64(TILE_ROWS)), height), done)
        for count in range(TILE_VECTORS + 1):
            for rows in range(1, TILE_ROWS + 1):
                block = builder.append_basic_block()
                jump.add_case(I64(count * TILE_ROWS + rows), block)
                builder.position_at_end(block)
                _emit_tile(builder, dtype, is_narrow, rows, count or TILE_VECTORS, mask if count else None, *args)
                builder.branch(done)
        builder.position_at_end(done)

    return tile


@emitted(types.int64)
def _paired_block(builder: Any) -> Any:
    return stack_bytes(builder, BLOCK_DEPTH * PAIRED_ROW_BYTES)


@emitted(types.int64)
def _paired_panel(builder: Any) -> Any:
    return stack_bytes(builder, BLOCK_DEPTH * PANEL_BYTES)


@helper
def _narrow_block(a: int, a_row: int, a_step: int, rows: int, depth: int, room: int) -> tuple[int, int, int]:
    if a_step == 4:
        pair_columns(room, PAIRED_ROW_BYTES, a, a_row, rows, depth)
        return room, PAIRED_ROW_BYTES, 4
    pair_rows(room, PAIRED_ROW_BYTES, a, a_step, depth, rows)
    return room, 4, PAIRED_ROW_BYTES


@cache
def matmul_kernel(dtype: np.dtype, is_narrow: bool) -> int:
    """The kernel's address."""
    tile, panel, size = _tile(dtype, is_narrow), panel_width(dtype), dtype.itemsize
    at_once = 1 + is_narrow

    def matmul(line_address: int, frame_address: int) -> None:
        line, frame = words(line_address), words(frame_address)
        rows, columns, zeros = frame[1], frame[2], stack_words()
        for i in range(PANEL_BYTES // 8):
            words(zeros)[i] = 0
        for batch in range(frame[0]):
            out = frame[ADDRESSES] + batch * line[OUT]
            start, start_row, start_column = zeros, 0, 0
            if line[OPERAND_COUNT] == 4:
                start, start_row, start_column = frame[ADDRESSES + 3] + batch * line[ADDEND], line[ADDEND + 1], size
            for k in range(0, frame[3], BLOCK_DEPTH * at_once):
                depth = min(BLOCK_DEPTH * at_once, frame[3] - k)
                for top in range(0, rows, BLOCK_ROWS):
                    bottom, a_row, a_step = min(top + BLOCK_ROWS, rows), line[A + 1], line[A + 3]
                    a = frame[ADDRESSES + 1] + batch * line[A] + top * a_row + k * a_step
                    if is_narrow:
                        a, a_row, a_step = _narrow_block(a, a_row, a_step, bottom - top, depth, _paired_block())
                    # Every other step of a loop starts with the panels that the last one left in the cache.
                    first, turn = ((columns - 1) // panel * panel, -panel) if frame[IS_ODD_STEP] else (0, panel)
                    for passed in range((columns + panel - 1) // panel):
                        j = first + passed * turn
                        width, b_step = min(panel, columns - j), line[B + 3]
                        b = frame[ADDRESSES + 2] + batch * line[B] + j * line[B + 2] + k * b_step
                        following = b + turn * line[B + 2]
                        if is_narrow:
                            b_step *= 2
                            if not line[PARAMS]:
                                b, b_step, source = _paired_panel(), PANEL_BYTES, b
                                pair_rows(b, b_step, source, line[B + 3], depth, width)
                                following = b
                        i, tiles = top, 0
                        while i < bottom:
                            left = bottom - i
                            height = TILE_ROWS if left > TILE_ROWS + 3 else left if left <= TILE_ROWS else left - 4
                            # While it works, a tile prefetches part of the next panel, or else of a transposed `a`.
                            ahead, ahead_step, own = b, 0, a + (i - top) * a_row
                            if tiles * 64 < PANEL_BYTES:
                                ahead, ahead_step = following + tiles * 64, b_step
                            elif passed == 0 and a_step > size:
                                ahead, ahead_step = own + 96, a_step
                            tile(
                                height,
                                width,
                                (depth + at_once - 1) // at_once,
                                out + i * line[OUT + 1] + j * size,
                                line[OUT + 1],
                                own,
                                a_row,
                                a_step,
                                b,
                                b_step,
                                start + i * start_row + j * start_column,
                                start_row,
                                ahead,
                                ahead_step,
                            )
                            i, tiles = i + height, tiles + 1
                start, start_row, start_column = out, line[OUT + 1], size

    return native(matmul, f"matmul_{dtype}_{at_once}")
