"""What a backend runs, and the builder through which ops ask for it.

An instruction is one kernel over four nested loops. An eager op is a few of them and a step program is a
few dozen: both come from the same builder and run on the same kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from minigrad.backends.layout import ROWS, Array, Axis, Layout, Shape, broadcast_shapes, merge_axes, rows_axis

LOOPS = 4
PRODUCTS = ("matmul", "narrow_matmul")
# A float total that takes many terms, one by one, rounds the later ones away. So long sums are added up in runs.
TERMS_PER_RUN, MOST_TERMS_WITHOUT_RUNS = 1 << 10, 1 << 12


class Arena(IntEnum):
    """How much of a loop's slot exists at once, and so how its address moves from step to step."""

    FIXED = 0  # an array of its own
    STEP = 1  # a row for each sequence, overwritten at every step
    BLOCK = 2  # a row for each token in the current block of steps
    PACKED = 3  # an array of its own, with a row for each token


@dataclass(eq=False)
class Slot:
    """Memory that a program names. Its address is

        bases[base] + offset + place * (rows in the arena) + pitch * (first row of the current step)

    and only loops use the last two terms.
    """

    nbytes: int = 0
    base: int = -1
    arena: Arena = Arena.FIXED
    offset: int = 0
    place: int = 0
    is_constant: bool = False
    """Whether it is given before the program starts and is the same for every row."""

    @property
    def pitch(self) -> int:
        """Bytes for each row of a loop's batch."""
        return self.nbytes // ROWS


class Instruction(NamedTuple):
    """A kernel's loops and operands. Outputs come first, and every operand has one stride for each loop."""

    kernel: str
    dims: Shape
    operands: tuple[Array, ...]
    parallel: tuple[int, ...]
    """The loops whose iterations may run on different threads."""
    params: tuple[int, int] = (0, 0)

    @property
    def checks_ids(self) -> bool:
        """Whether it may report an id that is out of range."""
        return self.kernel in ("gather", "scatter", "scatter_add", "cross_entropy")

    @property
    def signature(self) -> tuple[str, tuple[np.dtype, ...]]:
        """What a backend compiles for it."""
        return self.kernel, tuple(x.dtype for x in self.operands)


class Group(NamedTuple):
    """Instructions of a loop that run together: once for each step, or once on a whole block of steps."""

    stepwise: bool
    instructions: list[Instruction]


def recurrent_weight_bytes(groups: Sequence[Group]) -> int:
    """How much of shared matrices a loop reads at every step."""
    lines = [line for group in groups if group.stepwise for line in group.instructions if line.kernel in PRODUCTS]
    weights = [line.operands[2] for line in lines if line.operands[2].strides[0] == 0 and line.dims[3] < ROWS]
    return sum(math.prod(b.shape[2:]) * b.dtype.itemsize for b in weights)


class Builder:
    """Collects instructions, turning arrays of any rank and strides into the forms that kernels take."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self.instructions: list[Instruction] = []
        self.packs: list[tuple[Slot, Array, Callable[[Builder, Array], Array]]] = []
        """Slots to be bound to a matrix in packed panels, each with the matrix and the function that packs it."""

    def new(self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Array:
        """Fresh memory. A loop's batch axis always lies outermost."""
        batch = rows_axis(shape)
        order = sorted(order or range(len(shape)), key=lambda axis: axis != batch)
        return Array(Slot(math.prod(shape) * dtype.itemsize), Layout.dense(shape, dtype, order))

    def dense(self, x: Array, order: Sequence[int] | None = None) -> Array:
        """A copy of `x` with no gaps."""
        out = self.new(x.shape, x.dtype, order)
        self.copy(out, x)
        return out

    def unit_stride(self, x: Array) -> Array:
        """`x`, or a copy if its last axis is not contiguous."""
        return x if not x.shape or x.shape[-1] == 1 or x.strides[-1] == 1 else self.dense(x)

    def packed(self, matrix: Array, pack: Callable[[Builder, Array], Array]) -> Slot:
        """The slot that will hold a constant `matrix` in the backend's panels."""
        self.packs.append((Slot(), matrix, pack))
        return self.packs[-1][0]

    def copy(self, out: Array, x: Array) -> None:
        x = x.broadcast(out.shape)
        if (out.buffer, out.offset, out.layout) == (x.buffer, x.offset, x.layout):
            return
        axes = _axes_by_stride([out, x], leader=out)
        if not axes or axes[-1][1] in ((1, 1), (1, 0)):
            self.emit("copy", axes, [out, x])
            return
        across = next((axis for axis in axes[:-1] if axis[1][1] == 1), None)
        if across and axes[-1][1][0] == 1 and x.dtype.itemsize > 1:
            axes.remove(across)
            self.emit("transpose", [*axes[:-1], across, axes[-1]], [out, x], keep=2)
        else:
            self.emit("strided_copy", axes, [out, x])

    def map(self, formula: str, outs: Sequence[Array], inputs: Sequence[Array] = ()) -> None:
        """Apply an elementwise formula. Inputs broadcast, and may be the outputs themselves."""
        leader = outs[0]
        order = _order(leader)
        inner = next((axis for axis in reversed(order) if leader.shape[axis] != 1), None)
        vectors = inner is not None and all(out.strides[inner] == 1 for out in outs)
        operands = list(outs)
        for x in inputs:
            wide = x.broadcast(leader.shape)
            if vectors and inner is not None and wide.strides[inner] not in (0, 1):
                narrow = x.broadcast((1,) * (len(order) - len(x.shape)) + x.shape)
                wide = self.dense(narrow, order).broadcast(leader.shape)
            operands.append(wide)
        axes = _axes_by_stride(operands, leader)
        self.emit(formula, axes if vectors else [*axes, (1, (1,) * len(operands))], operands)

    def add_up(self, out: Array, x: Array) -> None:
        """Add `x` into `out`, summing along every axis where `out` has size 1."""
        if 0 in x.shape:
            return
        axes = _axes_by_stride([out.broadcast(x.shape), x], leader=x) or [(1, (1, 1))]
        shape, steps = zip(*axes)
        out_strides, x_strides = zip(*steps)
        out = out.restrided([size if stride else 1 for size, stride in zip(shape, out_strides)], out_strides)
        x = x.restrided(shape, x_strides)
        summed = [axis for axis, size in enumerate(shape) if out.shape[axis] == 1 and size < ROWS]
        terms = math.prod(shape[axis] for axis in summed)
        if len(shape) - 1 in summed:  # the kernel itself sums long stretches of a row well
            terms //= min(shape[-1], MOST_TERMS_WITHOUT_RUNS)
        if x.dtype.kind == "f" and terms > MOST_TERMS_WITHOUT_RUNS:
            self.add_up(out, self._sums_of_runs(x, max(summed, key=shape.__getitem__)))
        elif rows_axis(x.shape) is not None and rows_axis(out.shape) is None:
            subtotal = self.new(out.shape, out.dtype)  # in a loop, each block of steps is one run
            self.map("zero", [subtotal])
            self._accumulate(subtotal, x)
            self._accumulate(out, subtotal)
        else:
            self._accumulate(out, x)

    def _sums_of_runs(self, x: Array, axis: int) -> Array:
        """`x` with each run of terms along `axis` replaced by its sum. The last run may be shorter."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        whole, left = divmod(x.shape[axis], TERMS_PER_RUN)
        sums = self.new((*before, whole + bool(left), *after), x.dtype)
        self.map("zero", [sums])
        # Both get one more axis, which goes along a run.
        x_strides = (*x.strides[:axis], TERMS_PER_RUN * x.strides[axis], *x.strides[axis:])
        sum_strides = (*sums.strides[: axis + 1], 0, *sums.strides[axis + 1 :])
        for first, count, length in (0, whole, TERMS_PER_RUN), (whole, 1, left):
            if count and length:
                out = sums.restrided((*before, count, 1, *after), sum_strides, first * sum_strides[axis])
                self._accumulate(out, x.restrided((*before, count, length, *after), x_strides, first * x_strides[axis]))
        return sums

    def _accumulate(self, out: Array, x: Array) -> None:
        """Like `add_up`, with each term added straight to its total."""
        wide = out.broadcast(x.shape)
        axes = _axes_by_stride([wide, x], leader=x)
        out_step, x_step = axes[-1][1] if axes else (1, 1)
        if x_step != 1:
            self._accumulate(out, self.dense(x))
        elif out_step == 0:
            self.emit("accumulate_sum", axes, [wide, x])
        else:
            self.emit("accumulate", axes if out_step == 1 else [*axes, (1, (1, 1))], [wide, x])

    def rows(self, kernel: str, out: Array, *inputs: Array, params: tuple[int, int] = (0, 0)) -> None:
        """Run a kernel that handles the last axis whole. Where that axis has size 1 it sees a scalar."""
        operands = [out, *map(self.unit_stride, inputs)]
        shape = broadcast_shapes(*(x.shape for x in operands))
        operands = [x.broadcast(shape) for x in operands]
        axes = merge_axes(shape[:-1], [x.strides for x in operands])
        last = (shape[-1], tuple(x.strides[-1] for x in operands))
        self.emit(kernel, [*axes, last], operands, whole=True, params=params)

    def emit(
        self,
        kernel: str,
        axes: Sequence[Axis],
        operands: Sequence[Array],
        *,
        keep: int = 1,
        whole: bool = False,
        params: tuple[int, int] = (0, 0),
    ) -> None:
        """Add one instruction, or several if there are too many axes. The last `keep` axes stay in place,
        and `whole` forbids sharing the last one among threads."""
        if any(size == 0 for size, _ in axes):
            return
        if len(axes) > LOOPS:
            shortest = min(range(len(axes) - keep), key=lambda axis: axes[axis][0])
            size, steps = axes[shortest]
            rest = [*axes[:shortest], *axes[shortest + 1 :]]
            for i in range(size):
                moved = [Array(x.buffer, x.layout, x.offset + i * step) for x, step in zip(operands, steps)]
                self.emit(kernel, rest, moved, keep=keep, whole=whole, params=params)
            return
        dims, steps_by_axis = zip(*[(1, (0,) * len(operands))] * (LOOPS - len(axes)), *axes)
        views = tuple(x.restrided(dims, strides) for x, strides in zip(operands, zip(*steps_by_axis)))
        parallel = tuple(axis for axis in range(LOOPS - whole) if dims[axis] > 1 and views[0].strides[axis])
        self.instructions.append(Instruction(kernel, dims, views, parallel, params))


def _order(x: Array) -> list[int]:
    return sorted(range(len(x.shape)), key=lambda axis: -(abs(x.strides[axis]) or math.inf))


def _axes_by_stride(operands: Sequence[Array], leader: Array) -> list[Axis]:
    order = _order(leader)
    moved = [x.transposed(order) for x in operands]
    return merge_axes(moved[0].shape, [x.strides for x in moved])
