"""The kernels: one for each eager instruction, and the interpreter that runs any step program in one launch."""

import hashlib
import inspect
from functools import cache
from typing import Any

import numpy as np

from minigrad.backends.cuda import device
from minigrad.backends.cuda.device import barrier, device_function, words
from minigrad.backends.cuda.matmul import matmul_body
from minigrad.backends.cuda.rowwise import define, row_body
from minigrad.backends.encoding import (
    FIELDS,
    GROUP_WORDS,
    HEADER,
    JOB_WORDS,
    KERNEL,
    LINES,
    OPERAND_COUNT,
    TASKS,
    WORD,
)
from minigrad.backends.instructions import Instruction
from minigrad.backends.layout import BOOL, FLOAT32, INT64
from minigrad.backends.row_kernels import FORMULAS
from minigrad.backends.walking import Position, binders, walker

Signature = tuple[str, tuple[np.dtype, ...]]

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
ON_INTEGERS = ("zero", "copy", "negative", "add", "subtract", "multiply", "multiply_add")
# Every other formula is in the standard interpreter.
NOT_ON_FLOATS = (*COMPARISONS, "where", "and", "or", "sin", "cos", "sgd", "sgd_momentum", "adam", "rmsprop")
ROW_TO_ROW = (
    "accumulate",
    "accumulate_sum",
    "row_maximum",
    "row_minimum",
    "row_softmax",
    "row_log_softmax",
    "row_logsumexp",
)
# With these too, the float64 interpreter would need more registers than there are.
RARE_IN_FLOAT64 = (
    "finite",
    "power",
    "softplus",
    "row_logsumexp",
    "inverse_deviation",
    "standardize",
    "standardize_gradient",
)


def signature_of(instruction: Instruction) -> Signature:
    """Here every kernel takes any strides, so there is only one copy."""
    name, dtypes = instruction.signature
    return "copy" if name in ("transpose", "strided_copy") else name, dtypes


def _body(name: str, dtypes: tuple[np.dtype, ...]) -> Any:
    return matmul_body(dtypes[0]) if name == "matmul" else row_body(name, dtypes)


def _label(signature: Signature) -> str:
    return "_".join([signature[0], *(dtype.str[1:] for dtype in signature[1])])


@cache
def eager_kernel(signature: Signature) -> Any:
    needs_all_registers = signature[0] == "matmul" and signature[1][0] != FLOAT32
    return device.kernel(_body(*signature), f"gpu_{_label(signature)}", needs_all_registers)


@cache
def standard_signatures(real: np.dtype) -> tuple[Signature, ...]:
    """What cells in one float dtype ordinarily use. One interpreter holds all of it, so a new cell compiles nothing."""
    found: list[Signature] = []
    on_floats = [name for name in FORMULAS if name not in NOT_ON_FLOATS]
    for dtype, names in (real, on_floats), (INT64, ON_INTEGERS):
        found += [(name, (dtype,) * (1 + len(inspect.signature(FORMULAS[name]).parameters))) for name in names]
        found += [(name, (BOOL, dtype, dtype)) for name in COMPARISONS]
        found.append(("where", (dtype, BOOL, dtype, dtype)))
    found += [(name, (real, real)) for name in ROW_TO_ROW]
    found += [("inverse_deviation", (real,) * 3), ("standardize", (real,) * 3), ("standardize_gradient", (real,) * 4)]
    found.append(("gather_earlier", (real, real, real, INT64)))
    found += [(name, (dtype, dtype, INT64)) for name in ("gather", "scatter") for dtype in (real, INT64, BOOL)]
    found += [(name, (BOOL,) * 3) for name in ("and", "or", "not_equal")]
    found += [("copy", pair) for pair in ((BOOL, BOOL), (real, BOOL), (real, INT64))]
    found += [("scatter_add", (real, real, INT64)), ("row_argmax", (INT64, real)), ("uniform", (real, INT64))]
    found = [signature for signature in found if real == FLOAT32 or signature[0] not in RARE_IN_FLOAT64]
    return (*found, ("dot", (real,) * 3), ("dot", (real,) * 4), ("matmul", (real,) * 3), ("matmul", (real,) * 4))


def repertoire(needed: set[Signature]) -> tuple[Signature, ...]:
    """The kernels of an interpreter for these: the standard ones, and any rarer ones after them."""
    real = max((d for _, dtypes in needed for d in dtypes if d.kind == "f"), key=lambda d: d.itemsize, default=FLOAT32)
    standard = standard_signatures(real)
    return *standard, *sorted(needed.difference(standard), key=_label)


@cache
def interpreter(signatures: tuple[Signature, ...]) -> Any:
    """A kernel in which each block runs one task. A line's KERNEL word is its index in `signatures`."""
    cases: dict[Any, list[int]] = {}
    for number, signature in enumerate(signatures):
        cases.setdefault(_body(*signature), []).append(number)
    source = ["def body(number, line, report, dims, addresses, thread, scratch):"]
    for i, numbers in enumerate(cases.values()):
        source.append(f"    {'elif' if i else 'if'} {' or '.join(f'number == {n}' for n in numbers)}:")
        source.append(f"        case{i}(line, report, dims, addresses, thread, int64(0), int64(1), scratch)")
    dispatch = define("\n".join(source), "dispatch", {"int64": np.int64} | {f"case{i}": f for i, f in enumerate(cases)})
    length, locate = binders(device_function, words)

    @device_function
    def operand(line: int, index: int, job: int, at: Position) -> int:
        return locate(line, min(index, words(line)[OPERAND_COUNT] - 1), job, at)

    @device_function
    def run_group(group: int, job: int, at: Position, context: Any) -> None:
        report, thread, scratch = context
        line, end = group + LINES * WORD, group + words(group)[GROUP_WORDS] * WORD
        while line < end:
            dims = length(line, 0, at), length(line, 1, at), length(line, 2, at), length(line, 3, at)
            addresses = (
                operand(line, 0, job, at),
                operand(line, 1, job, at),
                operand(line, 2, job, at),
                operand(line, 3, job, at),
                operand(line, 4, job, at),
                operand(line, 5, job, at),
            )
            dispatch(words(line)[KERNEL], line, report, dims, addresses, thread, scratch)
            barrier()  # the next line may read what any thread of the block has written
            line += (HEADER + words(line)[OPERAND_COUNT] * FIELDS) * WORD

    walk = walker(device_function, words, run_group)

    @device_function
    def body(
        jobs: int, report: int, dims: Any, addresses: Any, thread: int, block: int, blocks: int, scratch: Any
    ) -> None:
        if block < words(jobs)[TASKS]:
            walk(jobs + block * words(jobs)[JOB_WORDS] * WORD, (report, thread, scratch))

    digest = hashlib.sha256(" ".join(map(_label, signatures)).encode()).hexdigest()[:16]
    return device.kernel(body, f"gpu_loop_{digest}", needs_all_registers=True)
