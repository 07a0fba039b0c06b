"""Losses. `mask` is True where an element counts, and covers the leading axes of the losses. `reduction` is
"mean" (over what counts; 0 if nothing does), "sum" or "none". Masked values have no effect, even NaN."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from minigrad.backends.layout import BOOL, FLOAT32, broadcast_shapes
from minigrad.core.autodiff import Rule, Tape, defined_by
from minigrad.core.convert import beside, promote
from minigrad.core.mode import NOT_RECORDING, mode
from minigrad.core.op import Derivatives, Tensors
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.nn.layers import Linear, as_ids, linear
from minigrad.nn.module import has_forward_of
from minigrad.ops.creation import full
from minigrad.ops.elementwise import maximum, softplus, where
from minigrad.ops.shapes import broadcast_to, concat, split
from minigrad.ops.softmax import CrossEntropy

MANY_CLASSES, LOGITS_AT_ONCE, ROWS_THAT_REPAY_A_CHUNK = 1000, 1 << 22, 512


def _spread(mask: TensorLike, over: Tensor) -> Tensor:
    keep, shape = beside(mask, over).astype(BOOL), over.shape
    padded = keep.shape + (1,) * (len(shape) - keep.ndim)
    if len(padded) != len(shape) or any(size not in (1, wanted) for size, wanted in zip(padded, shape)):
        raise ValueError(f"a mask of shape {keep.shape} does not cover the leading axes of shape {shape}")
    return broadcast_to(keep.reshape(padded), broadcast_shapes(padded, shape))


class Loss(Tensor):
    """A 0-d loss that knows the `count` of terms in its mean, so that it can be joined with others. A sum's is 0."""

    __slots__ = ("count",)

    def __init__(self, value: Tensor, count: Tensor | int) -> None:
        super().__init__(value.storage, value.node)
        self.count = count


def _reduced(total: Tensor, count: Tensor | int, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        total = total / (max(count, 1) if isinstance(count, int) else maximum(count, 1))
    return Loss(total, count if reduction == "mean" else 0)


def _reduce(losses: Tensor, keep: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return _reduced(losses.sum(), losses.size if keep is None else keep.astype(losses.dtype).sum(), reduction)


def _counted(targets: Tensor, ignore_index: int | None, mask: TensorLike | None) -> Tensor | None:
    keep = None if mask is None else _spread(mask, targets)
    if ignore_index is None:
        return keep
    return targets != ignore_index if keep is None else keep & (targets != ignore_index)


def cross_entropy(
    logits: TensorLike,
    targets: TensorLike,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    *,
    mask: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-probability of integer `targets` (...) under `logits` (..., classes)."""
    (logits,) = promote(logits, least=FLOAT32)
    targets = as_ids(targets, logits)
    if not logits.shape or targets.shape != logits.shape[:-1]:
        raise ValueError(f"logits {logits.shape} need targets of shape {logits.shape[:-1]}, not {targets.shape}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    keep, column = _counted(targets, ignore_index, mask), (*targets.shape, 1)
    counted = full((1,), True, BOOL, logits.device) if keep is None else keep.reshape(column)
    losses = CrossEntropy()(
        logits, targets.reshape(column), counted, full((1,), label_smoothing, logits.dtype, logits.device)
    )
    return _reduce(losses.reshape(targets.shape), keep, reduction)


def linear_cross_entropy(
    x: TensorLike,
    layer: Linear,
    targets: TensorLike,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    *,
    mask: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(layer(x), targets, ...)` for `x` (..., in_features). With many classes, the mean or the sum is
    computed for a chunk of rows at a time, and only for those that count, so the logits never exist all at once."""
    options: dict[str, Any] = {"mask": mask, "reduction": reduction}
    if not has_forward_of(layer, Linear) or len(layer.weight) < MANY_CLASSES or reduction == "none" or mode.tracer:
        return cross_entropy(layer(x), targets, ignore_index, label_smoothing, **options)
    x, *weights = promote(x, layer.weight, *([] if layer.bias is None else [layer.bias]))
    targets = as_ids(targets, x)
    if targets.shape != x.shape[:-1]:
        raise ValueError(f"an input of shape {x.shape} needs targets of shape {x.shape[:-1]}, not {targets.shape}")
    keep = _counted(targets, ignore_index, mask)
    x, targets = x.reshape(targets.size, x.shape[-1]), targets.reshape(targets.size)
    if keep is not None:
        counted = np.flatnonzero(keep)
        x, targets = x[counted], targets[counted]

    def total(targets: Tensor, x: Tensor, *weights: Tensor) -> list[Tensor]:
        return [cross_entropy(linear(x, *weights), targets, None, label_smoothing, reduction="sum")]

    chunks = -(-len(x) // max(LOGITS_AT_ONCE // len(layer.weight), ROWS_THAT_REPAY_A_CHUNK))
    edges = [i * len(x) // chunks for i in range(1, chunks)]
    parts = [partial(total, own) for own in split(targets, edges)]
    if not mode.recording or not edges:
        loss = reduce(add, [part(rows, *weights)[0] for part, rows in zip(parts, split(x, edges))])
        return _reduced(loss, len(x), reduction)
    loss, *gradients = NOT_RECORDING.run(_sum_and_gradients, parts, edges, x, *weights)

    def rule(g: Tensors, inputs: Tensors, needs: Any) -> Derivatives:
        whole = defined_by(lambda *inputs: _sum_and_gradients([partial(total, targets)], [], *inputs)[1:])
        return [g[0] * gradient for gradient in whole.record([own.storage for own in gradients], inputs)]

    return _reduced(Rule(rule).record([loss.storage], [x, *weights])[0], len(x), reduction)


def _sum_and_gradients(parts: list[Any], edges: list[int], x: Tensor, *weights: Tensor) -> list[Tensor]:
    """Takes each chunk's gradients at once, so that its logits can be dropped."""
    sums: list[Any] = []
    by_row: list[Any] = []
    for part, rows in zip(parts, split(x, edges)):
        tape = Tape(part, [rows, *weights])
        own, *shared = tape.vjp([x.constant(1)])
        sums = list(map(add, sums, (*tape.results, *shared))) or [*tape.results, *shared]
        by_row.append(own)
    return [sums[0], concat(by_row), *sums[1:]]


def _pairwise(
    loss: Callable[[Tensor, Tensor], Tensor],
    a: TensorLike,
    b: TensorLike,
    mask: TensorLike | None,
    reduction: str,
) -> Tensor:
    a, b = promote(a, b, least=FLOAT32)
    if a.shape != b.shape:
        raise ValueError(f"predictions of shape {a.shape} and targets of shape {b.shape} must have one shape")
    if mask is None:
        return _reduce(loss(a, b), None, reduction)
    keep = _spread(mask, a)
    return _reduce(where(keep, loss(where(keep, a, 0), where(keep, b, 0)), 0), keep, reduction)


def mse_loss(
    predictions: TensorLike, targets: TensorLike, *, mask: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The squared difference of two tensors of one shape."""
    return _pairwise(lambda a, b: (a - b) ** 2, predictions, targets, mask, reduction)


def l1_loss(
    predictions: TensorLike, targets: TensorLike, *, mask: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The absolute difference of two tensors of one shape."""
    return _pairwise(lambda a, b: abs(a - b), predictions, targets, mask, reduction)


def binary_cross_entropy_with_logits(
    logits: TensorLike, targets: TensorLike, *, mask: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of sigmoid(`logits`) against probabilities `targets` of the same shape."""
    return _pairwise(lambda x, p: p * softplus(-x) + (1 - p) * softplus(x), logits, targets, mask, reduction)
