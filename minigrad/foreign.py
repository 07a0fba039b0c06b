"""Other libraries' arrays as NumPy arrays."""

import sys
from typing import Any

import numpy as np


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
