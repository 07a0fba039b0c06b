"""Other libraries' arrays coming in, and the protocols through which those libraries read a tensor."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.backends import backend
from minigrad.backends.layout import Array
from minigrad.core.executable import copy
from minigrad.core.mode import mode

# For `array + tensor`, NumPy calls a ufunc. These are the tensor's methods for those.
REFLECTED_OPERATORS: dict[Any, str] = {
    **{np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.divide: "__rtruediv__"},
    **{np.power: "__rpow__", np.matmul: "__rmatmul__", np.equal: "__eq__", np.not_equal: "__ne__"},
    **{np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__", np.greater_equal: "__le__"},
    **{np.bitwise_and: "__rand__", np.bitwise_or: "__ror__", np.bitwise_xor: "__rxor__"},
}
_exported: dict[int, dict[Array, Array]] = {}


def as_numpy(data: Any) -> np.ndarray:
    """The values of `data`, perhaps not copied. Floats that NumPy lacks, such as bfloat16, widen to float32."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        if data.is_floating_point() and data.dtype not in (torch.float16, torch.float64):
            data = data.float()
        return data.numpy(force=True)  # even if it requires gradients or lies on a GPU
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return np.from_dlpack(data)
    try:
        values = np.asarray(data)
    except (TypeError, RuntimeError):  # a list may hold PyTorch tensors that need the conversion above
        if not isinstance(data, list | tuple):
            raise
        values = np.asarray([as_numpy(item) for item in data])
    is_added_dtype = values.dtype.kind == "V" and np.can_cast(values.dtype, np.float32)  # such as JAX's bfloat16
    return values.astype(np.float32) if is_added_dtype else values


def loses_gradient(escapes: int) -> bool:
    """Whether a tracked tensor went into NumPy since `mode.escapes` had this value, where that matters."""
    return mode.escapes != escapes and mode.recording and not mode.may_escape


def _checked(name: str, compute: Callable[[], Any]) -> Any:
    """What NumPy computes, unless that is floats from a tracked tensor. Those would be constants in a later loss."""
    escapes, result = mode.escapes, compute()
    parts = result if isinstance(result, tuple | list) else [result]
    has_floats = any(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc" for x in parts)
    if has_floats and loses_gradient(escapes) and not name.endswith("_like"):
        raise TypeError(
            f"no gradient can flow through np.{name}, but it got a tensor that requires one. Use minigrad's own "
            "function, such as mg.matmul, mg.sum or mg.concat; or if you need only the values, pass t.detach()"
        )
    return result


def array(tensor: Any, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ValueError("a tensor is immutable, so NumPy can only have a copy of it")
    return np.asarray(tensor.numpy(), dtype)


def _values(x: Any) -> Any:
    return x.numpy() if getattr(type(x), "__array__", None) is array else x


def array_function(tensor: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function in (np.shape, np.ndim, np.size):  # these need no values, so they work on traced tensors too
        return function(np.broadcast_to(0, tensor.shape), *args[1:], **kwargs)
    numpys_own = np.empty(0).__array_function__
    return _checked(function.__name__, lambda: numpys_own(function, (), tuple(map(_values, args)), kwargs))


def array_ufunc(tensor: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or method == "at":
        return NotImplemented
    if ufunc in REFLECTED_OPERATORS and method == "__call__" and inputs[1] is tensor and not kwargs:
        return getattr(tensor, REFLECTED_OPERATORS[ufunc])(inputs[0])
    return _checked(ufunc.__name__, lambda: getattr(ufunc, method)(*map(_values, inputs), **kwargs))


def dlpack(tensor: Any, **options: Any) -> Any:
    """For `torch.from_dlpack` and its like. They get a copy, since they may write to it."""
    if options.get("copy") is False:
        raise BufferError("a tensor is immutable, so other libraries can only have a copy of it")
    if tensor.device != "cpu":
        raise BufferError('DLPack needs .to("cpu") first; a tensor on the GPU offers __cuda_array_interface__')
    return tensor.numpy().__dlpack__(**options)


def dlpack_device(tensor: Any) -> tuple[int, int]:
    return np.empty(0).__dlpack_device__()


def cuda_array_interface(tensor: Any) -> dict[str, Any]:
    """For other GPU libraries. They get a copy on the device, which lives as long as the tensor."""
    if tensor.device != "cuda":
        raise AttributeError("only a tensor on 'cuda' has __cuda_array_interface__")
    copies = _exported.setdefault(id(tensor), {})
    if not copies:
        weakref.finalize(tensor, _exported.pop, id(tensor))
    if tensor.storage not in copies:
        copies[tensor.storage] = copy(tensor.storage)
    return backend("cuda").interface_of(copies[tensor.storage])
