"""Losses. `mask` is True where an element counts, and covers the leading axes of the losses. `reduction` is
"mean" (over what counts; 0 if nothing does), "sum" or "none". Masked values have no effect, even NaN."""

from collections.abc import Callable

from minigrad.arrays import BOOL, FLOAT32, broadcast_shapes
from minigrad.functions.creation import full
from minigrad.functions.elementwise import maximum, softplus, where
from minigrad.functions.shapes import broadcast_to
from minigrad.nn.layers import as_ids
from minigrad.ops.reductions import CROSS_ENTROPY
from minigrad.tensors import Tensor, TensorLike, beside, promote


def _spread(mask: TensorLike, over: Tensor) -> Tensor:
    keep, shape = beside(mask, over).astype(BOOL), over.shape
    padded = keep.shape + (1,) * (len(shape) - keep.ndim)
    if len(padded) != len(shape) or any(size not in (1, wanted) for size, wanted in zip(padded, shape)):
        raise ValueError(f"a mask of shape {keep.shape} does not cover the leading axes of shape {shape}")
    return broadcast_to(keep.reshape(padded), broadcast_shapes(padded, shape))


def _reduce(losses: Tensor, keep: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        return losses.sum() / (max(losses.size, 1) if keep is None else maximum(keep.astype(losses.dtype).sum(), 1))
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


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
    keep = None if mask is None else _spread(mask, targets)
    if ignore_index is not None:
        keep = targets != ignore_index if keep is None else keep & (targets != ignore_index)
    column = (*targets.shape, 1)
    counted = full((1,), True, BOOL, logits.device) if keep is None else keep.reshape(column)
    losses = CROSS_ENTROPY(
        logits, targets.reshape(column), counted, full((1,), label_smoothing, logits.dtype, logits.device)
    )
    return _reduce(losses.reshape(targets.shape), keep, reduction)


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
