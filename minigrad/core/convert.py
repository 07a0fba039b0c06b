"""Turns what users pass into tensors, shapes and axes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from minigrad.backends import backend
from minigrad.backends.layout import BOOL, DTYPES, FLOAT32, FLOAT64, INT64, Array, Shape
from minigrad.core import executable
from minigrad.core.foreign import as_numpy, loses_gradient
from minigrad.core.mode import mode
from minigrad.core.tensor import Axes, Tensor, TensorLike

_RANK = {BOOL: 0, INT64: 1, FLOAT32: 2, FLOAT64: 3}
_PYTHON_DTYPES = {bool: BOOL, int: INT64, float: FLOAT32}


def tensor(
    data: TensorLike, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor holding a copy of `data`. Python floats become float32, and NumPy arrays keep their dtype;
    narrower integers and floats widen to int64 and float32. By default a tensor, or another library's GPU array, stays
    on its device."""
    if not isinstance(data, (Tensor, np.ndarray)) and hasattr(data, "__cuda_array_interface__"):
        with backend("cuda").borrowed(data.__cuda_array_interface__) as view:
            data = Tensor(executable.copy(Array(view.buffer, view.layout._replace(dtype=check_dtype(view.dtype)))))
        result = data.astype(data.dtype if dtype is None else dtype).to(device or "cuda")
    else:
        values, device = _numbers(data), device or (data.device if isinstance(data, Tensor) else mode.device)
        dtype = _natural_dtype(data, values) if dtype is None else check_dtype(dtype)
        if dtype is INT64 and values.dtype.kind in "uf" and values.size:
            for extreme in values.min().item(), values.max().item():
                if not -(2**63) <= extreme < 2**63:
                    raise OverflowError(f"{extreme} does not fit int64")
        result = Tensor(executable.from_numpy(values, dtype, device))
    if requires_grad:
        result.requires_grad = True
    return result


def _numbers(data: Any) -> np.ndarray:
    escapes, values = mode.escapes, as_numpy(data)
    if values.dtype.kind not in "fiub":
        raise TypeError(f"a tensor holds floats, integers or booleans, not {values.dtype}")
    if loses_gradient(escapes) and not isinstance(data, Tensor):
        raise TypeError(
            f"this {type(data).__name__} holds tensors that require gradients, which a copy would lose. "
            "Join them with mg.stack, or detach() them"
        )
    return values


def _natural_dtype(data: Any, values: np.ndarray) -> np.dtype:
    if values.dtype.kind != "f":
        return BOOL if values.dtype == BOOL else INT64
    return FLOAT64 if values.itemsize >= 8 and (hasattr(data, "dtype") or hasattr(data, "__dlpack__")) else FLOAT32


def scalar(value: float, dtype: np.dtype, device: str) -> Tensor:
    """A number as a 0-d tensor."""
    return Tensor(executable.filled((), value, dtype, device))


def beside(x: TensorLike, other: Tensor) -> Tensor:
    """A tensor as it is, and other data as a tensor on the device of `other`."""
    return x if isinstance(x, Tensor) else tensor(x, device=other.device)


def promote(*operands: Any, least: np.dtype = BOOL, near: str | None = None) -> Sequence[Tensor]:
    """The operands as tensors of one dtype, no lower than `least`. A float tensor decides it. Other data goes
    to the device of the tensors, or if there are none, to `near`."""
    first = operands[0]
    if isinstance(first, Tensor) and first.dtype.kind == "f":
        for x in operands:
            if not isinstance(x, Tensor) or x.dtype is not first.dtype:
                break
        else:
            return operands
    dtype = device = None
    for x in operands:
        if isinstance(x, Tensor):
            device = x.storage.device
            if x.dtype.kind == "f":
                if dtype is not None and x.dtype != dtype:
                    raise TypeError("cannot mix float32 and float64 tensors; convert one with astype()")
                dtype = x.dtype
    if dtype is None:
        dtype = max(least, *map(_own_dtype, operands), key=_RANK.__getitem__)
    return [_convert(x, dtype, device or near or mode.device) for x in operands]


def _own_dtype(x: Any) -> np.dtype:
    if isinstance(x, Tensor):
        return x.dtype
    return _PYTHON_DTYPES[type(x)] if type(x) in _PYTHON_DTYPES else _natural_dtype(x, _numbers(x))


def _convert(x: Any, dtype: np.dtype, device: str) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.dtype is dtype else x.astype(dtype)
    return scalar(x, dtype, device) if isinstance(x, (int, float)) else tensor(x, dtype, device)


def check_dtype(dtype: DTypeLike) -> np.dtype:
    """One of the four dtypes that tensors have."""
    try:
        return DTYPES[DTYPES.index(np.dtype(dtype))]
    except ValueError:
        raise TypeError(f"dtype must be float32, float64, int64 or bool, not {np.dtype(dtype)}") from None


def as_shape(shape: int | Sequence[int], unknown: bool = False) -> Shape:
    """A size or sizes as a tuple of Python integers. `unknown` allows -1."""
    sizes = tuple(map(operator.index, [shape] if isinstance(shape, (int, np.integer)) else shape))
    if sizes and min(sizes) < -unknown:
        raise ValueError(f"shape {sizes} has a negative size")
    return sizes


def as_axes(axis: Axes, ndim: int) -> Shape:
    """Sorted, non-negative axes. None means all of them."""
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))
