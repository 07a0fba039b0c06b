"""Compiles kernels on first use.

Every native function takes two integers and is called through its address. So kernels compile one at a time, only
when needed, and no caller compiles its callees again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba.core import caching, types
from numba.core.registry import cpu_target

from minigrad.backends.caching import cached_jit

OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}
SIGNATURE = types.void(types.int64, types.int64)

helper = numba.njit(forceinline=True, no_cfunc_wrapper=True, **OPTIONS)
"""Decorates a function that kernels call by name."""

_loaded: list[Any] = []


class _QuickCache(caching.FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base class first loads all of Numba's implementations, which only compiling needs.
        return self._load_overload(signature, target_context)


@cache
def native(function: Callable[[int, int], None], name: str = "") -> int:
    """The address of `function` as machine code. A closure needs a `name` that says what it closes over."""
    jit, target = numba.njit(no_cfunc_wrapper=False, **OPTIONS), cpu_target.target_context.codegen().magic_tuple()
    dispatcher = cached_jit(jit, _QuickCache, function, name or function.__name__, target)
    dispatcher.compile(SIGNATURE)
    _loaded.append(dispatcher)
    return types.CompileResultWAP(dispatcher.overloads[SIGNATURE.args]).__wrapper_address__()
