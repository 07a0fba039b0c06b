"""The thread pool.

The caller offers one part of a job to each worker, runs the first part itself, and then takes back any part
that has not been started. So it never waits for a thread that is asleep, descheduled or lost in a fork.
Numba's own pools abort after a fork or when two threads enter at once.
"""

import ctypes
import operator
import os
import threading

from minigrad.backends.cpu.compiling import helper, native
from minigrad.backends.cpu.cores import usable_cores
from minigrad.backends.cpu.machine import (
    acquire,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    flush_subnormals,
    pause,
    release,
    words,
    yield_core,
)
from minigrad.backends.encoding import WORD

MAX_THREADS = 256
# The board has a seat for each worker, on cache lines of its own. Seat 0 says whether the pool is in use.
SEAT_BYTES = 128
STATE, FUNCTION, ARGUMENT, ASLEEP, LOCK = range(5)
IDLE, OFFERED, TAKEN = range(3)
# A waiting thread spins, then yields its core, and after a millisecond or two a worker sleeps.
SPINS, YIELDS = 1000, 4000

NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


@helper
def _relax(waited: int) -> None:
    if waited < SPINS:
        pause()
    else:
        yield_core()


@helper
def fork_join(board: int, function: int, argument: int, parts: int) -> None:
    """Run function(argument, part) for every part. If another thread has the pool, run them in turn."""
    if parts == 1 or not compare_and_swap(board, STATE, IDLE, TAKEN):
        for part in range(parts):
            call(function, argument, part)
        return
    for part in range(1, parts):
        seat = board + part * SEAT_BYTES
        words(seat)[FUNCTION], words(seat)[ARGUMENT] = function, argument
        atomic_store(seat, STATE, OFFERED)
        if compare_and_swap(seat, ASLEEP, 1, 0):
            release(words(seat)[LOCK])
    call(function, argument, 0)
    for part in range(1, parts):
        if compare_and_swap(board + part * SEAT_BYTES, STATE, OFFERED, IDLE):
            call(function, argument, part)
    for part in range(1, parts):
        waited = 0
        while atomic_load(board + part * SEAT_BYTES, STATE) != IDLE:
            _relax(waited)
            waited += 1
    atomic_store(board, STATE, IDLE)


def _work(seat: int, part: int) -> None:
    flush_subnormals()
    waited = 0
    while True:
        if atomic_load(seat, STATE) == OFFERED and compare_and_swap(seat, STATE, OFFERED, TAKEN):
            call(words(seat)[FUNCTION], words(seat)[ARGUMENT], part)
            atomic_store(seat, STATE, IDLE)
            waited = 0
        elif waited < SPINS + YIELDS:
            _relax(waited)
            waited += 1
        else:
            atomic_store(seat, ASLEEP, 1)
            if not (atomic_load(seat, STATE) == OFFERED and compare_and_swap(seat, ASLEEP, 1, 0)):
                acquire(words(seat)[LOCK])
            waited = 0


class Pool:
    """The board and its workers, which start when a program first has work for them."""

    def __init__(self) -> None:
        self.threads = min(usable_cores(), MAX_THREADS)
        self.reset()

    def reset(self) -> None:
        # Never freed: workers may still be reading it while the interpreter exits.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)
        memory = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(MAX_THREADS + 1, SEAT_BYTES)
        self.board = memory + -memory % SEAT_BYTES
        self._started, self._starting = 1, threading.Lock()

    def ready(self) -> int:
        """Start any missing workers, and return the number of threads to use."""
        if self._started < self.threads:
            work = NativeFunction(native(_work))
            with self._starting:
                while self._started < self.threads:
                    seat = self.board + self._started * SEAT_BYTES
                    ctypes.c_int64.from_address(seat + LOCK * WORD).value = _held_lock()
                    threading.Thread(target=work, args=(seat, self._started), daemon=True).start()
                    self._started += 1
        return self.threads


def _held_lock() -> int:
    """One of Python's own locks, on which native code can sleep without the GIL."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


def set_num_threads(count: int) -> None:
    """Use up to `count` threads in kernels. The default is one for each core that the process may use."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be between 1 and {MAX_THREADS}, not {count}")
    pool.threads = int(count)


def get_num_threads() -> int:
    """The number of threads that kernels may use."""
    return pool.threads
