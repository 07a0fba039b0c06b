"""Gradient clipping."""

import math
from collections.abc import Iterable

from minigrad import eager
from minigrad.arrays import FLOAT32, FLOAT64, Array
from minigrad.functions.elementwise import clip
from minigrad.instructions import Builder
from minigrad.ops.shapes import Reshape
from minigrad.tensors import Tensor, scalar


def _with_gradients(parameters: Tensor | Iterable[Tensor], limit: float) -> list[tuple[Tensor, Tensor]]:
    if not limit >= 0:
        raise ValueError(f"the clipping limit must be at least 0, not {limit}")
    unique = {id(p): p for p in ([parameters] if isinstance(parameters, Tensor) else parameters)}
    return [(p, p.grad) for p in unique.values() if p.grad is not None]


def _sum_of_squares(build: Builder, *gradients: Array) -> Array:
    """For `evaluate`: summed in float64, where no float32 gradient can overflow."""
    total = build.new((1,), FLOAT64)
    build.map("zero", [total])
    for g in gradients:
        rows = math.gcd(math.prod(g.shape), 16)  # rows can go to different threads
        if 0 not in g.shape:
            parts = build.new((rows, 1), FLOAT64)
            build.rows("sum_squares", parts, Reshape((rows, math.prod(g.shape) // rows)).view(build, g))
            build.fold("add", total, parts)
    return total


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale all gradients so that their joint 2-norm is at most `max_norm`. Returns the norm they had (0-d)."""
    pairs = _with_gradients(parameters, max_norm)
    norm = math.sqrt(Tensor(eager.evaluate(_sum_of_squares, [g.storage for _, g in pairs])).item())
    if norm > max_norm:
        for p, g in pairs:
            p.grad = g * (max_norm / (norm + 1e-6))
    return scalar(norm, pairs[0][1].dtype if pairs else FLOAT32)


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit every element of every gradient to [-clip_value, clip_value]."""
    for p, g in _with_gradients(parameters, clip_value):
        p.grad = clip(g, -clip_value, clip_value)
