"""Functions that combine elements along axes. `keepdims` leaves the reduced axes in place, with size 1."""

import builtins
import math

from minigrad.arrays import FLOAT32, INT64
from minigrad.functions.elementwise import where
from minigrad.functions.shapes import swapaxes, transpose
from minigrad.ops.base import Op
from minigrad.ops.reductions import ARGMAX, LOG_SOFTMAX, LOGSUMEXP, SOFTMAX
from minigrad.tensors import Axes, Tensor, TensorLike, as_axes, promote


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, by default along all axes."""
    return promote(x)[0].sum(axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, by default along all axes."""
    return promote(x)[0].mean(axis, keepdims)


def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value along `axis`. Ties share the gradient."""
    return promote(x)[0].max(axis, keepdims)


def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value along `axis`. Ties share the gradient."""
    return promote(x)[0].min(axis, keepdims)


def var(x: TensorLike, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The variance along `axis`: squared deviations, summed and divided by their count less `ddof`."""
    (x,) = promote(x, least=FLOAT32)
    deviation = x - x.mean(axis, keepdims=True)
    count = math.prod(x.shape[i] for i in as_axes(axis, x.ndim))
    return (deviation * deviation).sum(axis, keepdims) / builtins.max(count - ddof, 0)


def _reduce_rows(op: Op, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim)
    kept = [i for i in range(x.ndim) if i not in axes]
    shape = [x.shape[i] for i in kept]
    rows = x
    if axes != (x.ndim - 1,):
        rows = transpose(x, [*kept, *axes]).reshape((*shape, math.prod(x.shape[i] for i in axes)))
    return op(rows).reshape([1 if i in axes else size for i, size in enumerate(x.shape)] if keepdims else shape)


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest value along `axis`, by default in the flattened tensor."""
    return _reduce_rows(ARGMAX, promote(x, least=INT64)[0], axis, keepdims)


def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) along `axis`, without overflow."""
    return _reduce_rows(LOGSUMEXP, promote(x, least=FLOAT32)[0], axis, keepdims)


def _normalise(op: Op, x: TensorLike, axis: int, mask: TensorLike | None) -> Tensor:
    (x,) = promote(x, least=FLOAT32)
    if mask is not None:
        shape, x = x.shape, where(mask, x, -math.inf)
        if x.shape != shape:
            raise ValueError(f"the mask must broadcast to shape {shape}, but together they make {x.shape}")
    return swapaxes(op(swapaxes(x, axis, -1)), axis, -1)


def softmax(x: TensorLike, axis: int = -1, mask: TensorLike | None = None) -> Tensor:
    """Weights with the shape of `x` that sum to 1 along `axis`. They are 0 where `mask` is False, so a fully
    masked row is all 0."""
    return _normalise(SOFTMAX, x, axis, mask)


def log_softmax(x: TensorLike, axis: int = -1, mask: TensorLike | None = None) -> Tensor:
    """The logarithm of `softmax`, with the shape of `x`. It is -inf where `mask` is False."""
    return _normalise(LOG_SOFTMAX, x, axis, mask)
