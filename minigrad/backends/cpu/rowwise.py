"""The loops around a kernel that works on one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from minigrad.backends.cpu.machine import I64, stack_bytes
from minigrad.backends.cpu.runner import ADDRESSES, FAULT
from minigrad.backends.cpu.simd import Lanes
from minigrad.backends.encoding import FIELDS, HEADER, PARAMS, WORD
from minigrad.backends.instructions import LOOPS, TERMS_PER_RUN
from minigrad.backends.layout import FLOAT64, INT64


@contextmanager
def repeat(b: Any, count: Any, step: int = 1) -> Iterator[Any]:
    """A loop that runs at least once, and that LLVM leaves as written: unrolling only slows compiling."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following = b.add(index, I64(step))
    index.add_incoming(following, b.block)
    branch = b.cbranch(b.icmp_signed("<", following, count), body, after)
    hints = b.module.add_metadata([b.module.add_metadata(["llvm.loop.unroll.disable"]), body.name])
    hints.operands = (hints, hints.operands[0])
    branch.set_metadata("llvm.loop", hints)
    b.position_at_end(after)


class Position(NamedTuple):
    """One vector's worth of a row: its first column, and a mask if the row ends inside it."""

    column: Any
    mask: Lanes | None


class Row:
    """One operand's innermost axis. Index it with a `Position` to load or store."""

    def __init__(self, loops: Loops, address: Any, dtype: np.dtype, strides: Sequence[Any]) -> None:
        self.loops, self.address, self.dtype, self.strides = loops, address, dtype, strides
        self.step = I64(dtype.itemsize)

    def moved(self, index: Any, stride: Any) -> Row:
        b = self.loops.builder
        return Row(self.loops, b.add(self.address, b.mul(index, stride)), self.dtype, self.strides)

    def indexed(self, index: Lanes, stride: Lanes) -> Row:
        """The row that lies `index * stride` bytes further on."""
        return self.moved(index.first(), stride.first())

    def __getitem__(self, at: Position) -> Lanes:
        address = self.moved(at.column, self.step).address
        return Lanes.load(self.loops.builder, address, self.dtype, self.loops.lanes, at.mask)

    def __setitem__(self, at: Position, value: Lanes | float) -> None:
        self.loops.value(value, self.dtype).store(self.moved(at.column, self.step).address, at.mask)

    def add(self, at: Position, value: Lanes) -> None:
        """Add to memory that other rows of the instruction may add to as well."""
        self[at] = self[at] + value

    def add_scalar(self, value: Lanes) -> None:
        self.scalar = self.scalar.astype(value.dtype) + value

    @property
    def scalar(self) -> Lanes:
        """The row's first element, in every lane."""
        return Lanes.load_splat(self.loops.builder, self.address, self.dtype, self.loops.lanes)

    @scalar.setter
    def scalar(self, value: Lanes) -> None:
        value.shuffle([0]).astype(self.dtype).store(self.address)

    def broadcasting(self) -> Row:
        """A row that repeats its first element if its stride is 0, with no branch in the loop over it."""
        b = self.loops.builder
        repeated = stack_bytes(b, self.loops.lanes * self.dtype.itemsize)
        is_scalar = b.icmp_signed("==", self.strides[-1], I64(0))
        with b.if_then(is_scalar):
            self.scalar.store(repeated)
        row = Row(self.loops, b.select(is_scalar, repeated, self.address), self.dtype, self.strides)
        row.step = self.strides[-1]
        return row


class Loops:
    """Emits the loops of one instruction."""

    def __init__(self, builder: Any, line: Any, frame: Any, dtypes: Sequence[np.dtype], lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.dims = [self._word(frame, axis) for axis in range(LOOPS)]
        self.width = self.value(self.dims[-1], INT64)
        self.params = [self.value(self._word(line, PARAMS + i), INT64) for i in range(2)]
        self.fault = self._word(frame, FAULT)
        self._operands = [
            Row(
                self,
                self._word(frame, ADDRESSES + i),
                dtype,
                [self._word(line, HEADER + i * FIELDS + axis) for axis in range(LOOPS)],
            )
            for i, dtype in enumerate(dtypes)
        ]

    def _word(self, address: Any, index: int) -> Any:
        b = self.builder
        return b.load(b.inttoptr(b.add(address, I64(index * WORD)), I64.as_pointer()))

    @contextmanager
    def outer(self, depth: int = LOOPS - 1) -> Iterator[list[Row]]:
        """The first `depth` loops. Yields the operands at the current indices."""
        with ExitStack() as stack:
            rows = self._operands
            for axis in range(depth):
                index = stack.enter_context(repeat(self.builder, self.dims[axis]))
                rows = [row.moved(index, row.strides[axis]) for row in rows]
            yield rows

    def sweep(self, body: Callable[[Position], None]) -> None:
        """Run `body` along the row."""
        self._sweep_part(body, I64(0), self.dims[-1])

    def _sweep_part(self, body: Callable[[Position], None], first: Any, width: Any) -> None:
        b = self.builder
        whole = b.and_(width, I64(-self.lanes))
        with b.if_then(b.icmp_signed(">", whole, I64(0))), repeat(b, whole, self.lanes) as column:
            body(Position(b.add(first, column), None))
        if self.lanes > 1:
            with b.if_then(b.icmp_signed("<", whole, width)):
                body(Position(b.add(first, whole), Lanes.below(b, b.sub(width, whole), self.lanes)))

    def reduce(self, combine: Callable[..., Lanes], start: Lanes, value: Callable[[Position], Lanes]) -> Lanes:
        """Combine values along the row, in runs that each begin at `start`. Every lane holds the result."""
        b, width, run_width = self.builder, self.dims[-1], TERMS_PER_RUN * self.lanes
        total, run = (cgutils.alloca_once_value(b, start.value) for _ in range(2))

        def accumulate(into: Any, at: Position) -> None:
            old = start.holding(b.load(into))
            new = combine(old, value(at))
            b.store((new if at.mask is None else at.mask.select(new, old)).value, into)

        # What whole runs leave over comes first. For most rows, that is everything.
        whole = b.and_(width, I64(-run_width))
        self._sweep_part(partial(accumulate, total), whole, b.sub(width, whole))
        with b.if_then(b.icmp_signed(">", whole, I64(0)), likely=False), repeat(b, whole, run_width) as first:
            b.store(start.value, run)
            with repeat(b, I64(run_width), self.lanes) as column:
                accumulate(run, Position(b.add(first, column), None))
            b.store(combine(start.holding(b.load(total)), start.holding(b.load(run))).value, total)
        return start.holding(b.load(total)).across(combine)

    def sum_dtype(self, dtype: np.dtype) -> np.dtype:
        """What to sum a long row in. With so few lanes, float32 would lose the small terms."""
        return FLOAT64 if dtype.kind == "f" else dtype

    def value(self, value: Any, dtype: np.dtype) -> Lanes:
        """A vector, a Python number or an LLVM int64, as a vector of `dtype`."""
        if isinstance(value, int | float):
            return Lanes.constant(self.builder, [value] * self.lanes, dtype)
        if not isinstance(value, Lanes):
            value = Lanes.splat(self.builder, value, INT64, self.lanes)
        return value.astype(dtype)

    def columns(self, at: Position, dtype: np.dtype) -> Lanes:
        """Each lane's index in the row."""
        return self.value(at.column, dtype) + Lanes.constant(self.builder, range(self.lanes), dtype)

    def only_if(self, condition: Lanes) -> Any:
        """A context whose code runs for the rows where `condition` holds."""
        return self.builder.if_then(condition.first())

    @contextmanager
    def if_in_range(self, indices: Lanes, counts: Lanes) -> Iterator[None]:
        """Run the block if 0 <= index < count, and report the index otherwise."""
        b, index, count = self.builder, indices.first(), counts.first()
        with b.if_else(b.icmp_unsigned("<", index, count), likely=True) as (inside, outside):
            with inside:
                yield
            with outside:
                for word, value in enumerate((I64(1), index, count)):
                    b.store(value, b.inttoptr(b.add(self.fault, I64(word * WORD)), I64.as_pointer()))
