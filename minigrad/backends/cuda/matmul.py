"""The matmul kernel: out = addend + a @ b, over (batch, rows, columns, depth).

`a` may have any strides. The columns of `b`, `out` and `addend` are contiguous.
"""

from functools import cache
from typing import Any

import numpy as np

from minigrad.backends.cuda import device
from minigrad.backends.cuda.device import SIDE, THREADS, barrier, thread_memory, words
from minigrad.backends.encoding import ADDEND, OPERAND_COUNT, OUT, A, B

# A block computes a TILE x TILE part of the result. Each thread keeps EACH x EACH sums in registers, and SLAB steps
# of the depth pass through shared memory at a time. There a row has a gap, which spreads columns over the banks.
EACH, SLAB, FEW_ROWS, DEPTH_PER_SPLIT = (4, 8, 2, 8) if device.IS_SIMULATED else (4, 16, 4, 256)
TILE, SUMS = SIDE * EACH, EACH**2
PITCH = TILE + 1
SCRATCH_BYTES = 2 * SLAB * PITCH * 8


def panel_width(dtype: np.dtype, columns: int) -> int:
    """A packed matrix is one panel, which makes it an ordinary row-major one."""
    return max(columns, 1)


def tile_count(dims: tuple[int, ...]) -> int:
    return dims[0] * ((dims[1] + TILE - 1) // TILE) * ((dims[2] + TILE - 1) // TILE)


def depth_splits(tiles: int, rows: int, depth: int, blocks: int) -> int:
    """Into how many parts to cut the depth, to give idle blocks work, as in a weight's gradient. With more than one
    part, blocks add into `out`, which a launch with depth 0 must have filled first."""
    return 1 if rows <= FEW_ROWS else max(1, min(blocks // tiles, depth // DEPTH_PER_SPLIT))


_tile_count, _depth_splits = device.device_function(tile_count), device.device_function(depth_splits)


@cache
def matmul_body(dtype: np.dtype) -> Any:
    at, add, size, kind = device.POINTERS[dtype], device.ATOMIC_ADDS[dtype], dtype.itemsize, dtype.type
    which = device.SCRATCH_DTYPES.index(dtype)

    @device.device_function
    def finish(line: Any, addresses: Any, batch: int, row: int, column: int, total: Any, is_part: bool) -> None:
        out = addresses[0] + batch * line[OUT] + row * line[OUT + 1] + column * size
        if is_part:
            add(out, total)
        elif line[OPERAND_COUNT] == 4:
            at(out)[0] = total + at(addresses[3] + batch * line[ADDEND] + row * line[ADDEND + 1] + column * size)[0]
        else:
            at(out)[0] = total

    @device.device_function
    def by_columns(line: Any, dims: Any, addresses: Any, item: int, step: int) -> None:
        """For few rows, as in a loop's step: each thread takes whole columns, and there is no barrier."""
        batches, rows, columns, depth = dims
        sums, a_row, a_step, b_step = thread_memory.local.array(FEW_ROWS, kind), line[A + 1], line[A + 3], line[B + 3]
        while item < batches * columns:
            batch, column = divmod(item, columns)
            item += step
            a, b = addresses[1] + batch * line[A], addresses[2] + batch * line[B] + column * size
            for i in range(FEW_ROWS):
                sums[i] = kind(0)
            for k in range(depth):
                weight = at(b + k * b_step)[0]
                for i in range(FEW_ROWS):
                    if i < rows:
                        sums[i] += at(a + i * a_row + k * a_step)[0] * weight
            for i in range(FEW_ROWS):
                if i < rows:
                    finish(line, addresses, batch, i, column, sums[i], False)

    @device.device_function
    def stage(
        shared: Any, base: int, source: int, across: int, along: int, width: int, depth: int, thread: int
    ) -> None:
        """Copy (width, depth) elements with strides (across, along) to shared[base + k * PITCH + i], and pad them with
        zeros. Neighbouring threads read neighbouring addresses, whichever stride is the short one."""
        for turn in range(TILE * SLAB // THREADS):
            number = turn * THREADS + thread
            i, k = (number // SLAB, number % SLAB) if along == size else (number % TILE, number // TILE)
            shared[base + k * PITCH + i] = (
                at(source + i * across + k * along)[0] if i < width and k < depth else kind(0)
            )

    @device.device_function
    def by_tiles(line: Any, dims: Any, addresses: Any, thread: int, item: int, blocks: int, shared: Any) -> None:
        _, rows, columns, depth = dims
        tiles, y, x = _tile_count(dims), thread // SIDE, thread % SIDE
        splits = _depth_splits(tiles, rows, depth, blocks)
        sums, right = thread_memory.local.array(SUMS, kind), thread_memory.local.array(EACH, kind)
        while item < tiles * splits:  # the same for all threads of the block, as is the loop over slabs
            split, tile = divmod(item, tiles)
            item += blocks
            tile, left = divmod(tile, (columns + TILE - 1) // TILE)
            batch, top = divmod(tile, (rows + TILE - 1) // TILE)
            top, left = top * TILE, left * TILE
            a = addresses[1] + batch * line[A] + top * line[A + 1]
            b = addresses[2] + batch * line[B] + left * size
            for i in range(SUMS):
                sums[i] = kind(0)
            start, stop = depth * split // splits, depth * (split + 1) // splits
            while start < stop:
                stage(shared, 0, a + start * line[A + 3], line[A + 1], line[A + 3], rows - top, stop - start, thread)
                stage(
                    shared,
                    SLAB * PITCH,
                    b + start * line[B + 3],
                    size,
                    line[B + 3],
                    columns - left,
                    stop - start,
                    thread,
                )
                barrier()
                for k in range(SLAB):
                    for j in range(EACH):
                        right[j] = shared[(SLAB + k) * PITCH + j * SIDE + x]
                    for i in range(EACH):
                        value = shared[k * PITCH + i * SIDE + y]
                        for j in range(EACH):
                            sums[i * EACH + j] += value * right[j]
                barrier()  # before the next slab overwrites this one
                start += SLAB
            for i in range(EACH):
                for j in range(EACH):
                    row, column = top + i * SIDE + y, left + j * SIDE + x
                    if row < rows and column < columns:
                        finish(line, addresses, batch, row, column, sums[i * EACH + j], splits > 1)

    @device.device_function
    def body(
        line: int, report: int, dims: Any, addresses: Any, thread: int, block: int, blocks: int, scratch: Any
    ) -> None:
        # Padded, so that the addend's address can be named even where there is none.
        padded = addresses[0], addresses[1], addresses[2], addresses[min(3, len(addresses) - 1)]
        if dims[1] <= FEW_ROWS:
            by_columns(words(line), dims, padded, block * THREADS + thread, blocks * THREADS)
        else:
            by_tiles(words(line), dims, padded, thread, block, blocks, scratch[which])

    return body
