"""Functions that make tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.backends.layout import FLOAT32, INT64
from minigrad.core.autodiff import Rule
from minigrad.core.convert import as_shape, check_dtype, promote, scalar, tensor
from minigrad.core.executable import filled
from minigrad.core.mode import mode
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.ops.shapes import broadcast_to

ShapeLike = int | Sequence[int]


def from_dlpack(data: Any) -> Tensor:
    """A copy of any CPU array that speaks DLPack, such as a PyTorch tensor."""
    return tensor(data)


def transfer(x: Tensor, device: str) -> Tensor:
    """A copy of `x` on another device."""
    source, moved = x.device, tensor(x.detach(), device=device)
    return Rule(lambda g, inputs, needs: [g[0].to(source)]).record([moved.storage], [x])[0]


def full(
    shape: ShapeLike,
    fill_value: float | Tensor,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape` filled with one number, by default in that number's dtype."""
    dtype = promote(fill_value)[0].dtype if dtype is None else check_dtype(dtype)
    if isinstance(fill_value, Tensor):
        result = broadcast_to(fill_value.astype(dtype).to(device or fill_value.device), shape)
    elif mode.tracer is None:
        result = Tensor(filled(as_shape(shape), fill_value, dtype, device or mode.device))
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
