"""Elementwise functions. Operands broadcast, and the result has their common shape."""

from collections.abc import Callable

from minigrad.arrays import BOOL, FLOAT32
from minigrad.ops import elementwise as ops
from minigrad.ops.base import Op
from minigrad.tensors import Tensor, TensorLike, apply, beside, promote


def _on_floats(op: Op, doc: str) -> Callable[[TensorLike], Tensor]:
    def function(x: TensorLike) -> Tensor:
        return apply(op, (x,) if isinstance(x, Tensor) and x.dtype.kind == "f" else promote(x, least=FLOAT32))

    function.__name__ = function.__qualname__ = repr(op)
    function.__doc__ = f"{doc}, elementwise: (...) -> (...)."
    return function


tanh = _on_floats(ops.TANH, "The hyperbolic tangent")
sigmoid = _on_floats(ops.SIGMOID, "1 / (1 + exp(-x))")
relu = _on_floats(ops.RELU, "max(x, 0)")
softplus = _on_floats(ops.SOFTPLUS, "log(1 + exp(x))")
exp = _on_floats(ops.EXP, "The exponential")
log = _on_floats(ops.LOG, "The natural logarithm")
sqrt = _on_floats(ops.SQRT, "The square root")
sin = _on_floats(ops.SIN, "The sine")
cos = _on_floats(ops.COS, "The cosine")


def abs(x: TensorLike) -> Tensor:
    """The absolute value, whose gradient at 0 is 0."""
    return promote(x)[0].__abs__()


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of `a` and `b`, or NaN if either is. A tie shares the gradient."""
    return apply(ops.MAXIMUM, promote(a, b))


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of `a` and `b`, or NaN if either is. A tie shares the gradient."""
    return apply(ops.MINIMUM, promote(a, b))


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where `condition` is true, and `b` elsewhere."""
    a, b = promote(a, b, near=condition.device if isinstance(condition, Tensor) else None)
    return apply(ops.WHERE, (beside(condition, a).astype(BOOL), a, b))


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` limited to [min, max]. Its gradient passes inside that range, ends included."""
    (x,) = promote(x)
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)
