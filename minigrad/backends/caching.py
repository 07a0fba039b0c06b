"""A disk cache of compiled kernels that is never stale and never fails."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from minigrad.backends.row_kernels import KERNEL_SOURCES


@cache
def _sources() -> bytes:
    """Numba's own stamp sees one file only, and misses edits to helpers."""
    paths = sorted({*Path(__file__).parent.rglob("*.py"), *map(Path, KERNEL_SOURCES)})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def cached_jit(jit: Callable[..., Any], cache_type: type, function: Any, name: str, target: object) -> Any:
    """`jit(function)`, kept on disk under `name`, which must say what the function closes over."""
    label = f"{name}_{hashlib.sha256(_sources() + repr(target).encode()).hexdigest()[:16]}"
    named = FunctionType(function.__code__, function.__globals__, label, closure=function.__closure__)
    named.__qualname__ = label
    dispatcher = jit(named)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher._cache = _forgiving(cache_type)(named)
    return dispatcher


@cache
def _forgiving(cache_type: Any) -> Any:
    class Cache(cache_type):
        """Keyed on the function's name alone, and treating every failure as a miss."""

        def _index_key(self, signature: Any, codegen: Any) -> str:
            return self._py_func.__qualname__

        def load_overload(self, signature: Any, target_context: Any) -> Any:
            try:
                return super().load_overload(signature, target_context)
            except Exception:
                with contextlib.suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, signature: Any, data: Any) -> None:
            with contextlib.suppress(Exception):
                super().save_overload(signature, data)

    return Cache
