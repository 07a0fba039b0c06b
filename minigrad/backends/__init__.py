"""Kernels and memory. The rest of minigrad reaches a backend only through the names that it exports."""

from minigrad.backends import cpu as backend

__all__ = ["backend"]
