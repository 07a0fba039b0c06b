"""Strided arrays (`layout`), kernel calls over them (`instructions`), and the devices that run those.

A backend is a package with these names:

Buffer        pooled bytes with an `address`, which `write` and `read` copy from and to NumPy
Program       instructions that run once
LoopProgram   a step program, how many tasks to share its rows among, and how many steps to run in one call
panel_width   how the matmul kernel wants a weight packed
HAS_BFLOAT16  whether it has the kernels `narrow_matmul` and `pair`

Beyond those, a CPU buffer has `view`, and the CUDA backend has `borrowed` and `interface_of` for the array interface.
"""

import importlib
from functools import cache
from typing import Any

DEVICES = ("cpu", "cuda")


class DeviceError(RuntimeError):
    """A device cannot be used. The message says what is missing."""


@cache
def backend(device: str) -> Any:
    """The package for a device. Nothing of CUDA is imported before it is asked for."""
    if device not in DEVICES:
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    return importlib.import_module(f"{__name__}.{device}")
