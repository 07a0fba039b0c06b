"""The table of row kernels, to which each op adds its own, and the kernels that move and add up memory.

A row kernel emits the code for one row of its operands, for any dtype and backend. The backend supplies `loops` and the
rows; `cpu/rowwise.py` documents their methods. A row is indexed with the position that `loops.sweep` passes.

A formula is the simplest kind: a function of values, applied to each element. Values have Python's operators, and
`exp`, `expm1`, `log`, `sqrt`, `sin`, `cos`, `clamp` and `select`. Keyword-only parameters are single numbers.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Loops = Any
Row = Any
Position = Any
Value = Any
"""One or more numbers in a backend's registers."""

ROW_KERNELS: dict[str, Callable[..., None]] = {}
FORMULAS: dict[str, Callable[..., Value]] = {}
KERNEL_SOURCES: set[str] = set()
"""The files that define kernels. An edit to one makes the compiled kernels on disk stale."""


def row_kernel(kernel: Callable[..., None]) -> str:
    """Decorates `kernel(loops, *rows)`, whose outputs come first. What is left is its name, for instructions."""
    ROW_KERNELS[kernel.__name__] = kernel
    KERNEL_SOURCES.add(inspect.getfile(kernel))
    return kernel.__name__


def add_formula(name: str, formula: Callable[..., Value]) -> None:
    """Make an elementwise kernel. Its results are cast to the dtypes of its outputs."""
    FORMULAS[name], ROW_KERNELS[name] = formula, partial(elementwise, formula)
    KERNEL_SOURCES.add(inspect.getfile(formula))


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


def fill(loops: Loops, out: Row, value: Callable[[Position], Value]) -> None:
    loops.sweep(lambda at: out.__setitem__(at, value(at)))


def row_sum(loops: Loops, dtype: np.dtype, value: Callable[[Position], Value]) -> Value:
    return loops.reduce(operator.add, loops.value(0, dtype), lambda at: value(at).astype(dtype))


add_formula("zero", lambda: 0)
add_formula("copy", lambda x: x)


@row_kernel
def accumulate(loops: Loops, out: Row, x: Row) -> None:
    loops.sweep(lambda at: out.add(at, x[at]))


@row_kernel
def accumulate_sum(loops: Loops, out: Row, x: Row) -> None:
    out.add_scalar(row_sum(loops, loops.sum_dtype(x.dtype), lambda at: x[at]))


@row_kernel
def gather(loops: Loops, out: Row, table: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar
    with loops.if_in_range(index, count):
        fill(loops, out, table.indexed(index, stride).__getitem__)


@row_kernel
def gather_earlier(loops: Loops, out: Row, outputs: Row, initial: Row, ids: Row) -> None:
    """A loop's state before each token: an earlier token's output, or where the id is negative, an initial state."""
    stride, index = loops.params[1], ids.scalar
    for table, applies, row in (outputs, index >= 0, index), (initial, index < 0, -1 - index):
        with loops.only_if(applies):
            fill(loops, out, table.indexed(row, stride).__getitem__)


@row_kernel
def scatter(loops: Loops, table: Row, x: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar
    with loops.if_in_range(index, count):
        fill(loops, table.indexed(index, stride), x.__getitem__)


@row_kernel
def scatter_add(loops: Loops, table: Row, x: Row, ids: Row) -> None:
    (count, stride), index = loops.params, ids.scalar
    with loops.if_in_range(index, count):
        row = table.indexed(index, stride)
        loops.sweep(lambda at: row.add(at, x[at]))
