"""What `@njit` code needs of the machine and Numba does not offer: pointers, atomics and indirect calls."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minigrad.backends.encoding import WORD

I32, I64 = ir.IntType(32), ir.IntType(64)
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
FLUSH_TO_ZERO = 0x8000
STACK_WORDS = 64


def emitted(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *integers)` callable from `@njit` code, which passes it the integers."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(typing_context: Any, *args: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types([types.int64] * len(args))), generate

        return intrinsic(typer)

    return decorate


def call_symbol(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to an LLVM intrinsic, or to a function of the running process."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def stack_bytes(builder: Any, count: int) -> Any:
    """Emit the address of `count` bytes in the function's frame, aligned to a cache line."""
    memory = cgutils.alloca_once(builder, ir.IntType(8), size=count)
    memory.align = 64
    return builder.ptrtoint(memory, I64)


@emitted(types.CPointer(types.int64))
def words(builder: Any, address: Any) -> Any:
    """The int64 values at `address`, for indexing."""
    return builder.inttoptr(address, I64.as_pointer())


@emitted(types.int64)
def stack_words(builder: Any) -> Any:
    return stack_bytes(builder, STACK_WORDS * WORD)


@emitted(types.void)
def call(builder: Any, function: Any, first: Any, second: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64, I64])
    builder.call(builder.inttoptr(function, signature.as_pointer()), [first, second])


def _word(builder: Any, address: Any, index: Any) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(index, I64(WORD))), I64.as_pointer())


@emitted(types.int64)
def atomic_load(builder: Any, address: Any, index: Any) -> Any:
    return builder.load_atomic(_word(builder, address, index), "seq_cst", WORD)


@emitted(types.void)
def atomic_store(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.atomic_rmw("xchg", _word(builder, address, index), value, "seq_cst")


@emitted(types.boolean)
def compare_and_swap(builder: Any, address: Any, index: Any, old: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(_word(builder, address, index), old, new, "seq_cst"), 1)


@emitted(types.void)
def pause(builder: Any) -> None:
    if IS_X86:
        call_symbol(builder, "llvm.x86.sse2.pause", ir.VoidType())


@emitted(types.void)
def yield_core(builder: Any) -> None:
    call_symbol(builder, "SwitchToThread" if platform.system() == "Windows" else "sched_yield", I32)


@emitted(types.void)
def acquire(builder: Any, lock: Any) -> None:
    call_symbol(builder, "PyThread_acquire_lock", I32, lock, I32(1))


@emitted(types.void)
def release(builder: Any, lock: Any) -> None:
    call_symbol(builder, "PyThread_release_lock", ir.VoidType(), lock)


def _set_float_mode(builder: Any, mode: Any) -> None:
    call_symbol(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, mode))


@emitted(types.int64)
def flush_subnormals(builder: Any) -> Any:
    """Round subnormal results, which are slow on x86, to zero. Returns the mode to restore."""
    if not IS_X86:
        return I64(0)
    saved = cgutils.alloca_once(builder, I32)
    call_symbol(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
    mode = builder.load(saved)
    _set_float_mode(builder, builder.or_(mode, I32(FLUSH_TO_ZERO)))
    return builder.zext(mode, I64)


@emitted(types.void)
def restore_float_mode(builder: Any, mode: Any) -> None:
    if IS_X86:
        _set_float_mode(builder, builder.trunc(mode, I32))
