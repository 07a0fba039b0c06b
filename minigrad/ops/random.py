"""Random numbers. Each is a hash of a key and its position, so a loop's masks need no storage and do not
depend on the order in which rows and steps are computed."""

from __future__ import annotations

import itertools
import math
import operator
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import FLOAT32, Array, Shape
from minigrad.backends.row_kernels import Loops, Position, Row, Value, fill, row_kernel
from minigrad.core.convert import as_shape, check_dtype, tensor
from minigrad.core.mode import mode
from minigrad.core.op import Inferred, Op, Typed
from minigrad.core.tensor import Tensor
from minigrad.ops.elementwise import cos, log, sqrt

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")
KEYS = 2**62


def _scramble(number: int) -> int:
    for _ in range(3):
        number = (number ^ number >> 31) * 0x9E3779B97F4A7C15 % KEYS
    return number


class Source:
    """The process's stream of keys."""

    def __init__(self) -> None:
        self.restart(secrets.randbits(62))

    def restart(self, seed: int) -> None:
        self.counter = itertools.count(_scramble((seed + 1) % KEYS))

    def key(self) -> int:
        """A fresh key. Its user may also take the keys that follow it, one for each row."""
        if mode.tracer is not None:
            mode.tracer.refuse("runs a loop that draws random numbers")
        return _scramble(next(self.counter) % KEYS)


source = Source()


def seed(value: int) -> None:
    """Make initial weights, dropout masks, `rand` and `randn` repeat from here."""
    source.restart(operator.index(value))


def get_rng_state() -> int:
    """The position in the stream of random numbers, for `set_rng_state`."""
    set_rng_state(state := next(source.counter))
    return state


def set_rng_state(state: int) -> None:
    """Go back to a position that `get_rng_state` gave."""
    source.counter = itertools.count(operator.index(state))


@row_kernel
def uniform(loops: Loops, out: Row, key: Row) -> None:
    seed = key.scalar.astype(UINT64) + loops.params[0].astype(UINT64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64's finaliser
        seed = (seed ^ (seed >> shift)) * factor
    seed = seed ^ (seed >> 31)
    halves = [half.astype(UINT32) for half in (seed, seed >> 32)]

    def draw(at: Position) -> Value:
        bits = loops.columns(at, UINT32)
        for half in halves:
            bits = bits + half
            for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # MurmurHash3's finaliser
                bits = (bits ^ (bits >> shift)) * factor
        return (bits >> 8).astype(out.dtype) * 2.0**-24

    fill(loops, out, draw)


@dataclass(frozen=True, eq=False)
class Uniform(Op):
    """Keys (..., 1) -> `width` random numbers in [0, 1) for each. They depend only on the key, salt and column."""

    width: int
    dtype: np.dtype
    salt: int
    keeps_axes_apart = True

    def infer(self, *inputs: Typed) -> Inferred:
        return (*inputs[0].shape[:-1], self.width), self.dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.rows(uniform, out, *inputs, params=(self.salt, 0))


class StepNoise(NamedTuple):
    """The randomness of one call of a loop's step."""

    batch: int
    keys: Callable[[bool], Tensor]
    """Keys (batch, 1): those of the whole sequences if its argument is true, and else those of this step."""
    sites: itertools.count

    def uniform(self, shape: Shape, dtype: np.dtype, per_sequence: bool) -> Tensor:
        keys, salt = self.keys(per_sequence), _scramble(next(self.sites) + 1)
        if shape[:1] != (self.batch,):
            keys, shape_of_row = keys[:1], shape
        else:
            shape_of_row = shape[1:]
        return Uniform(math.prod(shape_of_row), dtype, salt)(keys).reshape(shape)


def noise(shape: Shape, dtype: np.dtype, device: str, per_sequence: bool = False) -> Tensor:
    """Numbers in [0, 1). Inside a loop's step, `per_sequence` gives the same ones at every step."""
    if mode.noise is not None:
        return mode.noise.uniform(shape, dtype, per_sequence)
    size = math.prod(shape)
    rows = math.gcd(size, 64) if size >= 1 << 14 else 1  # rows can go to different threads
    keys = tensor(source.key() + np.arange(rows)[:, None], device=device)
    return Uniform(size // rows, dtype, 0)(keys).reshape(shape)


def rand(
    shape: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape`, uniform in [0, 1)."""
    dtype = FLOAT32 if dtype is None else check_dtype(dtype)
    if dtype.kind != "f":
        raise TypeError(f"random tensors are float32 or float64, not {dtype}")
    result = noise(as_shape(shape), dtype, device or mode.device)
    if requires_grad:
        result.requires_grad = True
    return result


def randn(
    shape: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape`, normal with mean 0 and variance 1."""
    radius, turn = rand(shape, dtype, device), rand(shape, dtype, device)
    result = sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * turn)
    if requires_grad:
        result.requires_grad = True
    return result
