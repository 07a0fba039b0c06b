"""With no GPU, device "cuda" is tested in Numba's simulator. That must be chosen before Numba is imported."""

import ctypes
import os


def _has_gpu():
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


IS_SIMULATED = os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "0" if _has_gpu() else "1") == "1"
