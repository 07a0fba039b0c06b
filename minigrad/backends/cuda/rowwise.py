"""Writes the shared row kernels as Python source for `numba.cuda`. The methods are those of `cpu/rowwise.py`.

A team of threads takes each row, and its members take every `lanes`-th column. Every result is cast to its dtype,
because Numba would otherwise promote float32 to float64. Conditions never branch: they switch a thread's stores off,
so that all threads of a block reach every barrier.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from minigrad.backends.cuda import device
from minigrad.backends.encoding import FIELDS, HEADER, PARAMS
from minigrad.backends.instructions import TERMS_PER_RUN
from minigrad.backends.layout import BOOL, FLOAT32, INT64
from minigrad.backends.row_kernels import ROW_KERNELS

COLUMNS_PER_THREAD = 8
SCRATCH_BYTES = device.THREADS * 8

# `{span}` is how much of a row a team takes: all of it, if the kernel combines its columns.
PROLOGUE = """\
def body(line, report, dims, addresses, thread, block, blocks, scratch):
    width, lanes = dims[3], 1
    while lanes < width and lanes < THREADS:
        lanes *= 2
    lane, teams, span = thread % lanes, THREADS // lanes, {span}
    chunks = (width + span - 1) // span
    items, first = dims[0] * dims[1] * dims[2] * chunks, block * teams
    while first < items:
        item = first + thread // lanes
        first += blocks * teams
        active = item < items
        row, chunk = divmod(min(item, items - 1), chunks)
        row, i2 = divmod(row, dims[2])
        i0, i1 = divmod(row, dims[1])
        begin, end = chunk * span + lane, min(chunk * span + span, width)
"""


def _operator(symbol: str, reflected: bool = False, result: np.dtype | None = None) -> Callable[..., Any]:
    def operator(self: Value, other: Any) -> Value:
        left, right = (self, self.like(other))[:: -1 if reflected else 1]
        return self.loops.assign(f"{left} {symbol} {right}", result or self.dtype)

    return operator


def _function(name: str) -> Callable[..., Value]:
    return lambda self, *others: self.loops.assign(f"{name}({', '.join(map(str, (self, *others)))})", self.dtype)


class Value:
    """One number in each thread. Python numbers take the dtype of the value they meet."""

    def __init__(self, loops: Loops, code: str, dtype: np.dtype) -> None:
        self.loops, self.code, self.dtype = loops, code, dtype

    def __str__(self) -> str:
        return self.code

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.loops.value(other, self.dtype)

    def astype(self, dtype: np.dtype) -> Value:
        if dtype == self.dtype:
            return self
        return self != 0 if dtype == BOOL else self.loops.assign(self.code, dtype)

    def select(self, chosen: Any, otherwise: Any) -> Value:
        model = chosen if isinstance(chosen, Value) else otherwise
        return self.loops.assign(f"{model.like(chosen)} if {self} else {model.like(otherwise)}", model.dtype)

    def clamp(self, low: float, high: float) -> Value:
        return (self > high).select(high, (self < low).select(low, self))

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __and__, __or__, __xor__, __rshift__ = map(_operator, ("&", "|", "^", ">>"))
    __lt__, __le__, __gt__, __ge__ = (_operator(test, result=BOOL) for test in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operator("==", result=BOOL), _operator("!=", result=BOOL)
    __neg__, __abs__, __pow__ = map(_function, ("-", "abs", "pow"))
    exp, expm1, log, sqrt, sin, cos = map(_function, ("exp", "expm1", "log", "sqrt", "sin", "cos"))


class Row:
    def __init__(self, loops: Loops, address: Value, step: Value, dtype: np.dtype) -> None:
        self.loops, self.address, self.step, self.dtype = loops, address, step, dtype
        self._stored = device.BYTE if dtype == BOOL else dtype

    def _element(self, column: str) -> str:
        return f"at_{self._stored}({self.address} + {column} * {self.step})[0]"

    def indexed(self, index: Value, stride: Value) -> Row:
        address = self.loops.active.select(self.address + index * stride, self.address)
        return Row(self.loops, address, self.step, self.dtype)

    def broadcasting(self) -> Row:
        return self

    def __getitem__(self, column: str) -> Value:
        return self.loops.assign(self._element(column), self._stored).astype(self.dtype)

    def __setitem__(self, column: str, value: Any) -> None:
        self.loops.write(f"{self._element(column)} = {self.loops.value(value, self.dtype).astype(self._stored)}")

    def add(self, column: str, value: Value) -> None:
        self.loops.write(f"add_{self.dtype}({self.address} + {column} * {self.step}, {value.astype(self.dtype)})")

    def add_scalar(self, value: Value) -> None:
        self.loops.needs_whole_rows = False  # the parts of a row may be added separately
        with self.loops.nested(f"if {self.loops.active} and lane == 0:"):
            self.add("0", value)

    @property
    def scalar(self) -> Value:
        return self["0"]

    @scalar.setter
    def scalar(self, value: Value) -> None:
        with self.loops.nested(f"if {self.loops.active} and lane == 0:"):
            self["0"] = value


class Loops:
    def __init__(self, dtypes: Sequence[np.dtype]) -> None:
        self.lines: list[str] = []
        self._depth, self._numbers, self.needs_whole_rows = 2, itertools.count(), False
        self.active, self.width = Value(self, "active", BOOL), Value(self, "width", INT64)
        self.params = [self._word(PARAMS + i) for i in range(2)]
        self.rows = []
        for i, dtype in enumerate(dtypes):
            s0, s1, s2, step = (self._word(HEADER + i * FIELDS + axis) for axis in range(4))
            address = self.assign(f"addresses[{i}] + i0 * {s0} + i1 * {s1} + i2 * {s2}", INT64)
            self.rows.append(Row(self, address, step, dtype))

    def _word(self, index: int) -> Value:
        return self.assign(f"at_int64(line)[{index}]", INT64)

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextmanager
    def nested(self, opening: str) -> Iterator[None]:
        self.write(opening)
        self._depth += 1
        yield
        self._depth -= 1

    def assign(self, code: str, dtype: np.dtype) -> Value:
        name = f"v{next(self._numbers)}"
        self.write(f"{name} = {code if dtype == BOOL else f'{dtype}({code})'}")
        return Value(self, name, dtype)

    def value(self, value: Any, dtype: np.dtype) -> Value:
        if isinstance(value, Value):
            return value.astype(dtype)
        return Value(self, repr(bool(value)) if dtype == BOOL else f"{dtype}({value!r})", dtype)

    def columns(self, column: str, dtype: np.dtype) -> Value:
        return self.assign(column, dtype)

    def sum_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype  # each thread adds only a few terms

    def sweep(self, body: Callable[[str], None]) -> None:
        column = self.assign(f"begin if {self.active} else end", INT64).code
        with self.nested(f"while {column} < end:"):
            body(column)
            self.write(f"{column} += lanes")

    def reduce(self, combine: Callable[..., Value], start: Value, value: Callable[[str], Value]) -> Value:
        self.needs_whole_rows = True
        total, stored = self.assign(start.code, start.dtype), start.dtype if start.dtype != BOOL else INT64
        shared = f"scratch[{device.SCRATCH_DTYPES.index(stored)}]"

        def read(index: str) -> Value:
            return self.assign(f"{shared}[{index}]", stored).astype(start.dtype)

        def accumulate(column: str) -> None:
            self.write(f"{run} = {combine(run, value(column))}")
            # After each run of terms, add it to the total. float64 needs no runs, and has no register to spare.
            if start.dtype == FLOAT32:
                with self.nested(f"if {column} & {device.THREADS * TERMS_PER_RUN - 1} < THREADS:"):
                    self.write(f"{total} = {combine(total, run)}")
                    self.write(f"{run} = {start}")

        run = self.assign(start.code, start.dtype)
        self.sweep(accumulate)
        self.write(f"{shared}[thread] = {(combine(total, run) if start.dtype == FLOAT32 else run).astype(stored)}")
        self.write("barrier()")
        half = self.assign("lanes // 2", INT64)
        with self.nested(f"while {half} > 0:"):
            with self.nested(f"if lane < {half}:"):
                pair = combine(read("thread"), read(f"thread + {half}"))
                self.write(f"{shared}[thread] = {pair.astype(stored)}")
            self.write("barrier()")
            self.write(f"{half} //= 2")
        result = read("thread - lane")
        self.write("barrier()")  # before anything writes the shared memory again
        return result

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        before, self.active = self.active, self.active & condition
        yield
        self.active = before

    @contextmanager
    def if_in_range(self, index: Value, count: Value) -> Iterator[None]:
        inside = (index >= 0) & (index < count)
        with self.nested(f"if {self.active} and not {inside}:"):
            for word, value in enumerate((1, index, count)):
                self.write(f"at_int64(report)[{word}] = {value}")
        with self.only_if(inside):
            yield


NAMES = {
    **{name: getattr(np, name) for name in ("float32", "float64", "int64", "uint8", "uint32", "uint64")},
    **{f"at_{dtype}": pointer for dtype, pointer in device.POINTERS.items()},
    **{f"add_{dtype}": add for dtype, add in device.ATOMIC_ADDS.items()},
    **device.FUNCTIONS,
    "THREADS": device.THREADS,
    "barrier": device.barrier,
    "inf": math.inf,
}


def define(source: str, name: str, names: dict[str, Any]) -> Any:
    """The device function `body` that `source` defines."""
    scope = {"__name__": __name__, **names}
    exec(compile(source, f"<{name}>", "exec"), scope)
    scope["body"].__qualname__ = name
    return device.device_function(scope["body"])


@cache
def row_body(name: str, dtypes: tuple[np.dtype, ...]) -> Any:
    """The device function of a row kernel, for operands of these dtypes."""
    loops = Loops(dtypes)
    ROW_KERNELS[name](loops, *loops.rows)
    span = "width" if loops.needs_whole_rows else f"lanes * {COLUMNS_PER_THREAD}"
    return define(PROLOGUE.format(span=span) + "\n".join(loops.lines), name, NAMES)
