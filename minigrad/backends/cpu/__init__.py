"""The CPU backend: Numba kernels, a thread pool and a memory pool."""

from minigrad.backends.cpu.matmul import panel_width
from minigrad.backends.cpu.memory import Buffer, address, as_numpy
from minigrad.backends.cpu.program import LoopProgram, Program, Task
from minigrad.backends.cpu.threads import get_num_threads, set_num_threads

__all__ = [
    "Buffer",
    "LoopProgram",
    "Program",
    "Task",
    "address",
    "as_numpy",
    "get_num_threads",
    "panel_width",
    "set_num_threads",
]
