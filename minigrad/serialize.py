"""State dicts as safetensors files, which hold only numbers: loading one runs no code."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from minigrad.tensors import TensorLike


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` with `data`. After a crash it holds either the old bytes or the new."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def save(state_dict: Mapping[str, TensorLike], path: str | os.PathLike[str]) -> None:
    """Write named arrays or tensors to a safetensors file. An older file survives a failed write."""
    arrays = {name: np.asarray(value, order="C") for name, value in state_dict.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "fiub":
            raise TypeError(f"cannot save {name!r}: it holds {array.dtype}, not numbers")
    write_atomically(path, safetensors.numpy.save(arrays))


def load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The named NumPy arrays of a safetensors file."""
    try:
        return safetensors.numpy.load_file(path)
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from None
