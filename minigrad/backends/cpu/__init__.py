"""The CPU backend: `@njit` kernels and a thread pool."""

from minigrad.backends.cpu.bfloat16 import HAS_BFLOAT16
from minigrad.backends.cpu.matmul import panel_width
from minigrad.backends.cpu.memory import Buffer
from minigrad.backends.cpu.program import LoopProgram, Program

__all__ = ["HAS_BFLOAT16", "Buffer", "LoopProgram", "Program", "panel_width"]
