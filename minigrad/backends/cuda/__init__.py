"""The GPU backend: `numba.cuda` kernels, with no other GPU library underneath."""

from minigrad.backends.cuda.matmul import panel_width
from minigrad.backends.cuda.memory import Buffer, borrowed, interface_of
from minigrad.backends.cuda.program import LoopProgram, Program

HAS_BFLOAT16 = False

__all__ = ["HAS_BFLOAT16", "Buffer", "LoopProgram", "Program", "borrowed", "interface_of", "panel_width"]
