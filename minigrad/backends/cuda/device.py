"""The only module that imports `numba.cuda`: launching, and what device code needs of the machine.

Operands are plain addresses, so that one kernel can run a table of them. The simulator has no pointers, so there an
address is looked up among the live allocations, which also checks its bounds.
"""

import importlib.util
import itertools
import math
import threading
import weakref
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np

from minigrad.backends import DeviceError
from minigrad.backends.caching import cached_jit
from minigrad.backends.layout import FLOAT32, FLOAT64, INT64

IS_SIMULATED = bool(numba.config.ENABLE_CUDASIM)
INSTALL = 'run pip install -e ".[cuda]" in your clone'
if not IS_SIMULATED and importlib.util.find_spec("numba_cuda") is None:
    raise DeviceError(f"device 'cuda' needs numba-cuda: {INSTALL}")
if not hasattr(np, "row_stack"):
    np.row_stack = np.vstack  # type: ignore[attr-defined]  # numba-cuda 0.30 looks for it, and NumPy 2.5 has removed it

from numba import cuda  # noqa: E402

# A block is SIDE x SIDE threads. The simulator starts a Python thread for each, so there everything is small.
SIDE, FEWEST_BLOCKS, MOST_BLOCKS = (2, 1, 2) if IS_SIMULATED else (16, 128, 4096)
THREADS = SIDE * SIDE
SCRATCH_DTYPES = (FLOAT32, FLOAT64, INT64)
BYTE = np.dtype("uint8")
MATH = ("exp", "expm1", "log", "sqrt", "sin", "cos", "pow")


@cache
def processor_count() -> int:
    """The number of blocks that can each have a multiprocessor. Raises if there is no usable GPU."""
    if IS_SIMULATED:
        return MOST_BLOCKS
    try:
        return cuda.get_current_device().MULTIPROCESSOR_COUNT
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise DeviceError(
            f"device 'cuda' needs an NVIDIA GPU and its driver; check that nvidia-smi lists one, or use 'cpu' ({cause})"
        ) from error


def allocate(size: int) -> tuple[Any, int]:
    """A device array of bytes, and its address."""
    processor_count()
    if IS_SIMULATED:
        return _simulated_allocation(size)
    memory = cuda.device_array(size, np.uint8)
    return memory, memory.__cuda_array_interface__["data"][0]


def synchronize() -> None:
    cuda.synchronize()


def device_function(function: Callable[..., Any]) -> Any:
    # The simulator's own wrapper swaps module globals at every call, which races between its threads.
    return function if IS_SIMULATED else cuda.jit(device=True)(function)


def kernel(body: Any, name: str, needs_all_registers: bool = False) -> Any:
    """A kernel around `body(line, report, dims, addresses, thread, block, blocks, scratch)`. `scratch` is the block's
    shared memory, seen as each of SCRATCH_DTYPES. `name` must tell `body` from all others."""

    def run(line: int, report: int, dims: tuple[int, ...], addresses: tuple[int, ...]) -> None:
        scratch = cuda.shared.array(0, FLOAT32), cuda.shared.array(0, FLOAT64), cuda.shared.array(0, INT64)
        thread, block, blocks = np.int64(cuda.threadIdx.x), np.int64(cuda.blockIdx.x), np.int64(cuda.gridDim.x)
        body(line, report, dims, addresses, thread, block, blocks, scratch)

    if IS_SIMULATED:
        body = np.errstate(all="ignore")(body)
        return cuda.jit(run)
    from numba.cuda.dispatcher import CUDACache

    target = (
        importlib.import_module("numba_cuda").__version__,
        tuple(cuda.dispatcher.get_current_device().compute_capability),
    )
    bounds = THREADS, 1 if needs_all_registers else 2  # threads in a block, and blocks on a multiprocessor
    return cached_jit(cuda.jit(launch_bounds=bounds), CUDACache, run, name, target)


def grid_size(wanted: int) -> int:
    """Kernels loop over their work, so any number of blocks is right. Numba warns about fewer than 128."""
    return min(max(wanted, FEWEST_BLOCKS), MOST_BLOCKS)


def launch(compiled: Any, blocks: int, scratch_bytes: int, *arguments: Any) -> None:
    compiled[blocks, THREADS, 0, scratch_bytes](*arguments)


_allocations: dict[int, weakref.ref[np.ndarray]] = {}
_atomics, _regions = threading.Lock(), itertools.count(1)


def _simulated_allocation(size: int) -> tuple[Any, int]:
    values, address = np.full(size, 0xFF, np.uint8), next(_regions) << 36  # reads as NaN until it is written
    _allocations[address] = weakref.ref(values, lambda _: _allocations.pop(address))
    return cuda.devicearray.FakeCUDAArray(values), address


def _simulated_pointer(dtype: np.dtype) -> Callable[[int], np.ndarray]:
    def at(address: int) -> np.ndarray:
        offset = address % (1 << 36)
        return _allocations[address - offset]()[offset:].view(dtype)  # type: ignore[index]

    return at


def _simulated_add(dtype: np.dtype) -> Callable[[int, Any], None]:
    def add(address: int, value: Any) -> None:
        with _atomics:
            POINTERS[dtype](address)[0] += value

    return add


def _pointer(dtype: np.dtype) -> Any:
    from numba.cuda import extending, types

    kind = types.CPointer(numba.from_dtype(dtype))

    @extending.intrinsic
    def at(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(kind))

        return kind(types.int64), generate

    return at


def _atomic_add(dtype: np.dtype) -> Any:
    from llvmlite import ir
    from numba.cuda import extending, types

    suffix, register = {FLOAT32: ("f32", "f"), FLOAT64: ("f64", "d"), INT64: ("u64", "l")}[dtype]

    @extending.intrinsic
    def add(typing_context: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = ir.FunctionType(ir.VoidType(), [v.type for v in values])
            builder.asm(kind, f"red.add.{suffix} [$0], $1;", f"l,{register},~{{memory}}", values, side_effect=True)
            return context.get_dummy_value()

        return types.void(types.int64, numba.from_dtype(dtype)), generate

    return add


POINTERS = {dtype: (_simulated_pointer if IS_SIMULATED else _pointer)(dtype) for dtype in (*SCRATCH_DTYPES, BYTE)}
"""For each dtype, a device function from an address to the values there, for indexing."""
ATOMIC_ADDS = {dtype: (_simulated_add if IS_SIMULATED else _atomic_add)(dtype) for dtype in SCRATCH_DTYPES}
words = POINTERS[INT64]

barrier: Any = (lambda: threading.current_thread().syncthreads()) if IS_SIMULATED else cuda.syncthreads  # type: ignore[attr-defined]
thread_memory = SimpleNamespace(local=SimpleNamespace(array=np.empty)) if IS_SIMULATED else cuda
"""`thread_memory.local.array` makes an array that lives in a thread's registers."""
FUNCTIONS = {name: getattr(np if IS_SIMULATED else math, name) for name in MATH}
