"""Compiles kernels on first use and keeps them on disk.

Every native function takes two integers and is called through its address. So kernels compile one at a
time, only when needed, and no caller compiles its callees again.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import caching, types
from numba.core.registry import cpu_target

OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}
SIGNATURE = types.void(types.int64, types.int64)

helper = numba.njit(forceinline=True, no_cfunc_wrapper=True, **OPTIONS)
"""Decorates a function that kernels call by name."""

_loaded: list[Any] = []


@cache
def _fingerprint() -> str:
    """Changes with anything that shapes the machine code. Numba's own stamp sees one file only."""
    digest = hashlib.sha256(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class _Cache(caching.FunctionCache):
    """Numba's cache, keyed on the function's name, and treating every failure as a miss."""

    def _index_key(self, signature: Any, codegen: Any) -> str:
        return self._py_func.__qualname__

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            # The base class first loads all of Numba's implementations, which only compiling needs.
            return self._load_overload(signature, target_context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, data)


@cache
def native(function: Callable[[int, int], None], name: str = "") -> int:
    """The address of `function` as machine code. A closure needs a `name` that says what it closes over."""
    label = f"{name or function.__name__}_{_fingerprint()}"
    named = FunctionType(function.__code__, function.__globals__, label, closure=function.__closure__)
    named.__qualname__ = label
    dispatcher = numba.njit(no_cfunc_wrapper=False, **OPTIONS)(named)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher._cache = _Cache(named)
    dispatcher.compile(SIGNATURE)
    _loaded.append(dispatcher)
    return types.CompileResultWAP(dispatcher.overloads[SIGNATURE.args]).__wrapper_address__()
