"""Compiles kernels on first use.

Every native function takes two integers and is called through its address. So kernels compile one at a time, only
when needed, and no caller compiles its callees again.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
from llvmlite.binding import ffi
from numba.core import caching, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from minigrad.backends.caching import cached_jit

OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}
SIGNATURE = types.void(types.int64, types.int64)

helper = numba.njit(forceinline=True, no_cfunc_wrapper=True, **OPTIONS)
"""Decorates a function that kernels call by name."""

_loaded: list[Any] = []

# A fork waits for any thread that is compiling, because the child would inherit its locks and half-imported modules.
# The last lock named here is taken first, which is the order in which Numba takes them.
if hasattr(os, "register_at_fork"):
    for lock in ffi.lib._lock._lock, global_compiler_lock._lock:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class _QuickCache(caching.FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base class first loads all of Numba's implementations, which only compiling needs.
        return self._load_overload(signature, target_context)


@contextmanager
def _postponing_ctrl_c() -> Iterator[None]:
    """LLVM calls back into Python, where a KeyboardInterrupt would be printed and then ignored."""
    handler, presses = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *press: presses.append(press))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(*presses[0])


@cache
@_postponing_ctrl_c()
@global_compiler_lock
def native(function: Callable[[int, int], None], name: str = "") -> int:
    """The address of `function` as machine code. A closure needs a `name` that says what it closes over."""
    jit, target = numba.njit(no_cfunc_wrapper=False, **OPTIONS), cpu_target.target_context.codegen().magic_tuple()
    dispatcher = cached_jit(jit, _QuickCache, function, name or function.__name__, target)
    dispatcher.compile(SIGNATURE)
    _loaded.append(dispatcher)
    return types.CompileResultWAP(dispatcher.overloads[SIGNATURE.args]).__wrapper_address__()
