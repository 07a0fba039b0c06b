"""Gradient clipping."""

import math
from collections.abc import Iterable

from minigrad import eager
from minigrad.arrays import FLOAT32, FLOAT64, Array
from minigrad.functions.elementwise import clip, sqrt, where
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
        build.rows("sum_squares", total, Reshape((math.prod(g.shape),)).view(build, g))
    return total


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale all gradients so that their joint 2-norm is at most `max_norm`. Returns the norm they had (0-d)."""
    pairs = _with_gradients(parameters, max_norm)
    if not pairs:
        return scalar(0, FLOAT32, "cpu")
    # The norm stays on its device: reading it would make a GPU wait.
    norm = sqrt(Tensor(eager.evaluate(_sum_of_squares, [g.storage for _, g in pairs])).reshape(()))
    scale = where(norm > max_norm, max_norm / (norm + 1e-6), 1)
    if max_norm < math.inf:
        scales = {dtype: scale.astype(dtype) for dtype in {g.dtype for _, g in pairs}}
        for p, g in pairs:
            p.grad = g * scales[g.dtype]
    return norm.astype(pairs[0][1].dtype)


def clip_grad_value(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit every element of every gradient to [-clip_value, clip_value]."""
    for p, g in _with_gradients(parameters, clip_value):
        p.grad = clip(g, -clip_value, clip_value)
