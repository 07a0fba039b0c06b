"""What an op is: a shape rule, the instructions that compute it, and a gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from minigrad.arrays import Array, Region, Shape
from minigrad.instructions import Builder

if TYPE_CHECKING:
    from minigrad.tensors import Tensor


class Typed(Protocol):
    """Anything with a shape and a dtype."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


Inferred = tuple[Shape, np.dtype]


class Patch(NamedTuple):
    """A gradient that is zero outside `region`. The tape joins all of a tensor's patches at once."""

    region: Region
    values: Tensor


class _Interned(type):
    """Makes ops with the same settings one object, so that traces and cache keys hash at the speed of addresses."""

    living: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()

    @lru_cache(maxsize=4096)  # noqa: B019
    def __call__(cls, *settings: Any, **named: Any) -> Any:
        return cls.living.setdefault((cls, *settings, *named.items()), super().__call__(*settings, **named))


class Op(metaclass=_Interned):
    """An operation with its settings. The same op on equal layouts shares one program."""

    reads_values = True
    """False if the gradient rule needs only shapes, so that the tape keeps no values for it."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].apply(self, inputs)

    def infer(self, *inputs: Typed) -> Inferred:
        """The result's shape and dtype. Raises if the inputs do not fit."""
        raise NotImplementedError

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        """Emit the instructions that write the result into `out`."""
        raise NotImplementedError

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Any:
        """The gradient of input `index`, given the gradient `g` of the result `y`: a tensor, which the tape
        sums back over broadcast axes, or a `Patch`."""
        raise NotImplementedError


class View(Op):
    """An op that rearranges its one input, usually without a copy."""

    reads_values = False

    def view(self, build: Builder, x: Array) -> Array:
        raise NotImplementedError


class Summation(Op):
    """An op that can add its result to what `out` holds, which is how a loop sums gradients over steps."""

    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        raise NotImplementedError

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.map("zero", [out])
        self.accumulate(build, out, *inputs)
