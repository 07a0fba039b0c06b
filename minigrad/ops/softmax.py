"""Softmax and its relatives, up to the cross-entropy."""

import math

from minigrad.backends.layout import FLOAT32, INT64
from minigrad.backends.row_kernels import Loops, Position, Row, Value, fill, row_kernel, row_sum
from minigrad.core.convert import as_axes, promote
from minigrad.core.op import Op, Tensors
from minigrad.core.tensor import Axes, Tensor, TensorLike
from minigrad.ops.elementwise import exp, log, where
from minigrad.ops.reductions import RowOp, reduce_rows
from minigrad.ops.shapes import swapaxes


def _peak(loops: Loops, x: Row) -> Value:
    """What to subtract before `exp`: the row's maximum, or 0 if that is infinite."""
    peak = loops.reduce(lambda a, b: (a > b).select(a, b), x.scalar, x.__getitem__)
    return (abs(peak) == math.inf).select(0, peak)


def _peak_and_log_sum(loops: Loops, x: Row) -> tuple[Value, Value]:
    peak = _peak(loops, x)
    return peak, row_sum(loops, x.dtype, lambda at: (x[at] - peak).exp()).log()


def _exponentials(loops: Loops, out: Row, x: Row) -> Value:
    """Store softmax's numerators, and return what scales them: 0 for a row that is all -inf."""
    peak = _peak(loops, x)

    def numerator(at: Position) -> Value:
        out[at] = value = (x[at] - peak).exp()
        return value

    total = row_sum(loops, x.dtype, numerator)
    return (total == 0).select(0, 1 / total)


@row_kernel
def row_softmax(loops: Loops, out: Row, x: Row) -> None:
    scale = _exponentials(loops, out, x)
    fill(loops, out, lambda at: out[at] * scale)


class Softmax(RowOp):
    kernel, keeps_width = row_softmax, True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return y * (g - (g * y).sum(-1, keepdims=True))


@row_kernel
def row_log_softmax(loops: Loops, out: Row, x: Row) -> None:
    peak, log_sum = _peak_and_log_sum(loops, x)
    log_sum = (log_sum == -math.inf).select(0, log_sum)
    fill(loops, out, lambda at: x[at] - peak - log_sum)


class LogSoftmax(RowOp):
    kernel, keeps_width = row_log_softmax, True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return g - exp(y) * g.sum(-1, keepdims=True)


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
    return _normalise(Softmax(), x, axis, mask)


def log_softmax(x: TensorLike, axis: int = -1, mask: TensorLike | None = None) -> Tensor:
    """The logarithm of `softmax`, with the shape of `x`. It is -inf where `mask` is False."""
    return _normalise(LogSoftmax(), x, axis, mask)


@row_kernel
def row_logsumexp(loops: Loops, out: Row, x: Row) -> None:
    peak, log_sum = _peak_and_log_sum(loops, x)
    out.scalar = peak + log_sum


class LogSumExp(RowOp):
    kernel = row_logsumexp

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return g * softmax(inputs[0])


def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) along `axis`, without overflow."""
    (x,) = promote(x, least=FLOAT32)
    if any(x.shape[i] == 0 for i in as_axes(axis, x.ndim)):
        return log(x.sum(axis, keepdims))
    return reduce_rows(LogSumExp(), x, axis, keepdims)


@row_kernel
def cross_entropy(loops: Loops, out: Row, x: Row, target: Row, keep: Row, smoothing: Row) -> None:
    out.scalar = loops.value(0, out.dtype)
    label = target.scalar
    with loops.only_if(keep.scalar), loops.if_in_range(label, loops.width):
        peak, log_sum = _peak_and_log_sum(loops, x)
        spread = row_sum(loops, x.dtype, lambda at: peak - x[at]) / loops.width.astype(x.dtype)
        own, share = peak - x.indexed(label, loops.value(x.dtype.itemsize, INT64)).scalar, smoothing.scalar
        out.scalar = log_sum + (share == 0).select(own, (1 - share) * own + share * spread)


class CrossEntropy(RowOp):
    """Logits (..., classes), targets (..., 1), which rows count (..., 1), label smoothing (1,) -> losses."""

    kernel = cross_entropy

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor | None:
        return None if index else CrossEntropyGradient()(*inputs, g)


@row_kernel
def cross_entropy_gradient(loops: Loops, out: Row, x: Row, target: Row, keep: Row, smoothing: Row, g: Row) -> None:
    with loops.only_if(keep.scalar):
        scale, weight, share, label = _exponentials(loops, out, x), g.scalar, smoothing.scalar, target.scalar
        floor = share / loops.width.astype(x.dtype)

        def gradient(at: Position) -> Value:
            wanted = (loops.columns(at, INT64) == label).select(floor + (1 - share), floor)
            return weight * (out[at] * scale - wanted)

        fill(loops, out, gradient)
    with loops.only_if(keep.scalar == 0):
        fill(loops, out, lambda at: 0)


class CrossEntropyGradient(RowOp):
    """The inputs of `CrossEntropy`, and the gradient of its losses -> the gradient of the logits."""

    kernel, keeps_width = cross_entropy_gradient, True

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor | None:
        x, target, keep, smoothing, weight = inputs
        if index == 0:
            probabilities = softmax(where(keep, x, 0))
            return Softmax().gradient(0, where(keep, g * weight, 0), probabilities, ())
        slopes = self(x, target, keep, smoothing, weight.constant(1).reshape(1))
        return g * slopes if index == 4 else None
