"""Gradient clipping."""

import math
from collections.abc import Iterable

import numpy as np

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import FLOAT32, FLOAT64, Array
from minigrad.backends.row_kernels import Loops, Position, Row, Value, row_kernel, row_sum
from minigrad.core.convert import beside, scalar
from minigrad.core.executable import evaluate
from minigrad.core.tensor import Tensor
from minigrad.ops.elementwise import clip, where
from minigrad.ops.shapes import Reshape

PARTS, PART_GAP, SIZE_WORTH_SHARING = 16, 8, 1 << 15


def _with_gradients(parameters: Tensor | Iterable[Tensor], limit: float) -> list[tuple[Tensor, Tensor]]:
    if not limit >= 0:
        raise ValueError(f"the clipping limit must be at least 0, not {limit}")
    unique = {id(p): p for p in ([parameters] if isinstance(parameters, Tensor) else parameters)}
    return [(p, p.grad) for p in unique.values() if p.grad is not None]


@row_kernel
def sum_squares(loops: Loops, out: Row, x: Row) -> None:
    def square(at: Position) -> Value:
        wide = x[at].astype(FLOAT64)
        return wide * wide

    out.add_scalar(row_sum(loops, FLOAT64, square))


def _norm(build: Builder, *gradients: Array) -> Array:
    """For `evaluate`: summed in float64, where no float32 gradient can overflow. Threads take parts of a large one."""
    parts, total = build.new((PARTS, PART_GAP), FLOAT64), build.new((1, 1), FLOAT64)
    for sums in parts, total:
        build.map("zero", [sums])
    for g in gradients:
        size = math.prod(g.shape)
        rows = math.gcd(size, PARTS) if size >= SIZE_WORTH_SHARING else 1
        flat = g.transposed((1, 0)) if len(g.shape) == 2 and g.is_transposed else g
        build.rows(sum_squares, parts.sliced((range(rows), range(1))), Reshape((rows, size // rows)).emit(build, flat))
    build.add_up(total, parts)
    build.map("sqrt", [total], [total])
    return total.restrided((), ())


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale all gradients so that their joint 2-norm is at most `max_norm`. Returns the norm they had (0-d)."""
    pairs = _with_gradients(parameters, max_norm)
    if not pairs:
        return scalar(0, FLOAT32, "cpu")
    norm = Tensor(evaluate(_norm, [g.storage for _, g in pairs]))
    # Reading the norm would make a GPU wait, so there every gradient is scaled, if only by 1.
    size = norm.item() if norm.device == "cpu" else math.inf
    if size > max_norm:
        scale = (
            np.float64(max_norm / (size + 1e-6))
            if norm.device == "cpu"
            else where(norm > max_norm, max_norm / (norm + 1e-6), 1)
        )
        scales = {dtype: beside(scale, norm).astype(dtype) for dtype in {g.dtype for _, g in pairs}}
        for p, g in pairs:
            p.grad = g * scales[g.dtype]
    return norm.astype(pairs[0][1].dtype)


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit every element of every gradient to [-clip_value, clip_value]."""
    for p, g in _with_gradients(parameters, clip_value):
        p.grad = clip(g, -clip_value, clip_value)
