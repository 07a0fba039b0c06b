"""Functions that make tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad import eager
from minigrad.arrays import FLOAT32, INT64
from minigrad.functions.shapes import broadcast_to
from minigrad.tape import mode
from minigrad.tensors import Tensor, TensorLike, as_shape, check_dtype, promote, scalar, tensor

ShapeLike = int | Sequence[int]


def from_dlpack(data: Any) -> Tensor:
    """A copy of any CPU array that speaks DLPack, such as a PyTorch tensor."""
    return tensor(np.from_dlpack(data))


def full(
    shape: ShapeLike,
    fill_value: float,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape` filled with one number, by default in that number's dtype."""
    dtype = promote(fill_value)[0].dtype if dtype is None else check_dtype(dtype)
    if mode.tracer is None:
        result = Tensor(eager.filled(as_shape(shape), fill_value, dtype, device or mode.device))
    else:  # the shape may hold a loop's symbolic batch size
        result = broadcast_to(scalar(fill_value, dtype, device or mode.device), shape)
    if requires_grad:
        result.requires_grad = True
    return result


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of `shape` filled with 0, by default in float32."""
    return full(shape, 0, FLOAT32 if dtype is None else dtype, device, requires_grad)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of `shape` filled with 1, by default in float32."""
    return full(shape, 1, FLOAT32 if dtype is None else dtype, device, requires_grad)


def zeros_like(x: TensorLike, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """Zeros with the shape and device of `x`, and by default its dtype."""
    (x,) = promote(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype, x.device, requires_grad)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced numbers (n,) from `start` up to, and not including, `stop`: int64, or float32."""
    values = np.arange(0, start, step) if stop is None else np.arange(start, stop, step)
    return tensor(values, (FLOAT32 if values.dtype.kind == "f" else INT64) if dtype is None else dtype, device)
