"""State dicts as safetensors or npz files of numbers. Loading one runs no code."""

import io
import os
import secrets
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from minigrad.tensors import TensorLike

ZIP_STARTS = b"PK\x03\x04", b"PK\x05\x06"
ALWAYS_UNPACKED, MOST_COMPRESSION = 1 << 28, 100
PICKLED = "it looks like a pickle, which could run code. In PyTorch, save it with safetensors.torch.save_model"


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
    """Write named arrays or tensors to a safetensors file, or to an npz file if it is named `.npz`. An older file
    survives a failed write."""
    arrays = {name: _numbers(name, np.asarray(value, order="C")) for name, value in state_dict.items()}
    write_atomically(path, _as_npz(arrays) if Path(path).suffix == ".npz" else safetensors.numpy.save(arrays))


def load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The named NumPy arrays of a safetensors or npz file. bfloat16 widens to float32. No pickle is ever loaded."""
    with open(path, "rb") as file:
        start = file.read(4)
        try:
            arrays = _read_npz(file) if start in ZIP_STARTS else _read_safetensors(path)
            return {name: _numbers(name, array) for name, array in arrays.items()}
        except FileNotFoundError:  # it was removed just now
            raise
        except Exception as error:  # zipfile, zlib and NumPy's header parser each raise several kinds
            cause = PICKLED if start.startswith(b"\x80") and "header" in str(error).lower() else error
            raise ValueError(f"{path} is not a readable safetensors or npz file: {cause}") from None


def _numbers(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name!r} holds {array.dtype}, not numbers")
    return array


def _read_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        arrays = {name: file.get_tensor(name) for name in names if file.get_slice(name).get_dtype() != "BF16"}
    # NumPy has no bfloat16, which is the upper half of a float32.
    for name, entry in safetensors.deserialize(Path(path).read_bytes()) if len(arrays) < len(names) else ():
        if name not in arrays:
            bits = np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16
            arrays[name] = bits.view(np.float32).reshape(entry["shape"])
    return arrays


def _read_npz(file: BinaryIO) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.filename.endswith(".pkl") for member in members):
            raise ValueError(PICKLED)
        unpacked, size = sum(member.file_size for member in members), os.fstat(file.fileno()).st_size
        if unpacked > max(ALWAYS_UNPACKED, MOST_COMPRESSION * size):
            raise ValueError(f"it would unpack to {unpacked:,} bytes, over {MOST_COMPRESSION} times its size")
        return {
            member.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(member), allow_pickle=False)
            for member in members
        }


def _as_npz(arrays: dict[str, np.ndarray]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return data.getvalue()
