"""The loops around a kernel that works on one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from minigrad.arrays import INT64
from minigrad.backends.cpu.encoding import ADDRESSES, FAULT, FIELDS, HEADER, PARAMS
from minigrad.backends.cpu.machine import I64, WORD, stack_bytes
from minigrad.backends.cpu.simd import Lanes
from minigrad.instructions import LOOPS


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

    def __getitem__(self, at: Position) -> Lanes:
        address = self.moved(at.column, self.step).address
        return Lanes.load(self.loops.builder, address, self.dtype, self.loops.lanes, at.mask)

    def __setitem__(self, at: Position, value: Lanes | float) -> None:
        self.loops.vector(value, self.dtype).store(self.moved(at.column, self.step).address, at.mask)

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
        self.params = [self._word(line, PARAMS + i) for i in range(2)]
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
        b, width = self.builder, self.dims[-1]
        whole = b.and_(width, I64(-self.lanes))
        with b.if_then(b.icmp_signed(">", whole, I64(0))), repeat(b, whole, self.lanes) as column:
            body(Position(column, None))
        if self.lanes > 1:
            with b.if_then(b.icmp_signed("<", whole, width)):
                body(Position(whole, Lanes.below(b, b.sub(width, whole), self.lanes)))

    def fill(self, out: Row, value: Callable[[Position], Lanes | float]) -> None:
        self.sweep(lambda at: out.__setitem__(at, value(at)))

    def reduce(self, combine: Callable[..., Lanes], start: Lanes, value: Callable[[Position], Lanes]) -> Lanes:
        """Combine values along the row. Every lane begins at `start`, and every lane holds the result."""
        b = self.builder
        total = cgutils.alloca_once_value(b, start.value)

        def accumulate(at: Position) -> None:
            old = start.holding(b.load(total))
            new = combine(old, value(at))
            b.store((new if at.mask is None else at.mask.select(new, old)).value, total)

        self.sweep(accumulate)
        return start.holding(b.load(total)).across(combine)

    def sum(self, dtype: np.dtype, value: Callable[[Position], Lanes]) -> Lanes:
        return self.reduce(Lanes.__add__, self.vector(0, dtype), lambda at: value(at).astype(dtype))

    def vector(self, value: Any, dtype: np.dtype) -> Lanes:
        """A vector, a Python number or an LLVM int64, as a vector of `dtype`."""
        if isinstance(value, int | float):
            return Lanes.constant(self.builder, [value] * self.lanes, dtype)
        if not isinstance(value, Lanes):
            value = Lanes.splat(self.builder, value, INT64, self.lanes)
        return value.astype(dtype)

    def columns(self, at: Position, dtype: np.dtype = INT64) -> Lanes:
        """Each lane's index in the row."""
        return self.vector(at.column, dtype) + Lanes.constant(self.builder, range(self.lanes), dtype)

    @contextmanager
    def if_in_range(self, index: Any, count: Any) -> Iterator[None]:
        """Run the block if 0 <= index < count, and report the index otherwise."""
        b = self.builder
        with b.if_else(b.icmp_unsigned("<", index, count), likely=True) as (inside, outside):
            with inside:
                yield
            with outside:
                for word, value in enumerate((I64(1), index, count)):
                    b.store(value, b.inttoptr(b.add(self.fault, I64(word * WORD)), I64.as_pointer()))
