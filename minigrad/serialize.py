"""State dicts as safetensors or npz files of numbers. Loading one runs no code."""

import glob
import io
import os
import secrets
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from minigrad.core.foreign import as_numpy
from minigrad.core.tensor import TensorLike

ZIP_STARTS = b"PK\x03\x04", b"PK\x05\x06"
ALWAYS_UNPACKED, MOST_COMPRESSION = 1 << 28, 100
PICKLED = "it looks like a pickle, which could run code. Load it in PyTorch, and give its state dict to minigrad.save"


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` with `data`, and keep its permissions. After a crash it holds either the old bytes or
    the new, and the next call removes what the crash left. A pipe or a device is simply written to."""
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(data)
        return
    target, is_replaced = Path(path).resolve(), False
    try:
        while not is_replaced:
            is_replaced = _replace(target, data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            leftover.unlink()


def _replace(target: Path, data: bytes) -> bool:
    """Write a file beside `target` and rename it. False if another save took that file for a leftover meanwhile."""
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    old = target.stat() if target.exists() else None
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as file:
            if old and os.name == "posix":
                with suppress(OSError):  # only root may give a file away, and FAT has no permissions
                    os.fchmod(file.fileno(), old.st_mode & 0o777)
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            partial.replace(target)
            return True
        return False
    finally:
        partial.unlink(missing_ok=True)


def save(state_dict: Mapping[str, TensorLike], path: str | os.PathLike[str]) -> None:
    """Write named arrays or tensors to a safetensors file, or to an npz file if it is named `.npz`. An older file
    survives a failed write."""
    arrays = {name: _numbers(name, np.asarray(as_numpy(value), order="C")) for name, value in state_dict.items()}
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
