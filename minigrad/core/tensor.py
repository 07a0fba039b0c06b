"""The tensor: immutable storage, and its place on the tape.

Its methods are short forms of functions that are themselves written with tensors. So this file alone refers upward, to
`mg`, and only when a method is called.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad.backends.layout import Array, Shape
from minigrad.core import foreign
from minigrad.core.mode import mode

Axes = int | Sequence[int] | None
clock = itertools.count()


class TapeNode:
    """Where a tracked tensor's gradient arrives. It holds the op that made the tensor, the nodes of that op's inputs
    (None for untracked ones), and what is `saved` of its results and inputs. A leaf has none of these."""

    __slots__ = ("op", "parents", "retained", "saved", "shape", "time")

    def __init__(
        self, shape: Shape | None, op: Any = None, parents: Sequence[TapeNode | None] = (), saved: Any = ()
    ) -> None:
        self.shape, self.op, self.parents, self.saved, self.time = shape, op, parents, saved, next(clock)
        self.retained: weakref.ref[Tensor] | None = None
        """The tensor whose `grad` receives this gradient."""


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None or type(other) is str:
            return NotImplemented
        function = getattr(mg.ops.elementwise, name)
        return function(other, self) if reflected else function(self, other)

    return method


class Tensor:
    """An immutable array that remembers how it was computed. Make one with `minigrad.tensor`."""

    __slots__ = ("__weakref__", "dtype", "grad", "node", "shape", "storage")

    def __init__(self, storage: Any, node: TapeNode | None = None) -> None:
        self.storage, self.node = storage, node
        self.shape: Shape = storage.shape
        self.dtype: np.dtype = storage.dtype
        self.grad: Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """ "cpu" or "cuda"."""
        return self.storage.device

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return mg.transpose(self)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor. It can be set on tensors that no tracked op made."""
        if mode.tracer is not None and not isinstance(self.storage, Array):
            mode.tracer.refuse("looks at requires_grad, or sets it")  # it may differ from step to step
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if self.node is not None and self.node.parents:
            raise RuntimeError("a computed tensor cannot leave the tape; use detach()")
        if self.dtype.kind != "f":
            raise TypeError(f"only float tensors can require gradients, not {self.dtype}")
        self.node = TapeNode(self.shape) if wanted else None
        if wanted:
            self.retain_grad()

    def retain_grad(self) -> None:
        """Make `backward` fill in `grad` although this tensor is not a leaf."""
        if not self.requires_grad or self.node is None:
            raise RuntimeError("this tensor does not require gradients")
        self.node.retained = weakref.ref(self)

    def backward(self, grad: TensorLike | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to the `grad` of every leaf. `grad` has this tensor's shape, and may be
        left out for a single number. The saved values are freed, unless `retain_graph`."""
        mg.core.autodiff.backward(self, grad, retain_graph)

    def detach(self) -> Tensor:
        """The same values, cut from the tape."""
        return mg.ops.shapes.DETACH(self)

    def numpy(self) -> np.ndarray:
        """A NumPy copy of the values."""
        if mode.tracer is not None:
            mode.tracer.read(self)
        if self.node is not None or (mode.may_escape and self.dtype.kind == "f"):
            mode.escapes += 1
        return self.storage.buffer.read(self.storage)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.numpy().item()

    def constant(self, value: float) -> Tensor:
        """A number as a 0-d tensor of this tensor's dtype."""
        return mg.core.convert.scalar(value, self.dtype, self.storage.device)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The values as another dtype. Gradients flow between float dtypes."""
        return mg.ops.elementwise.astype(self, dtype)

    def to(self, device: str) -> Tensor:
        """The tensor on `device`. Gradients flow back to where it was."""
        return self if device == self.device else mg.ops.creation.transfer(self, device)

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape, in which one size may be -1."""
        return mg.reshape(self, shape[0] if len(shape) == 1 else shape)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along `axis`, by default along all axes."""
        return mg.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along `axis`, by default along all axes."""
        return mg.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest value along `axis`. Ties share the gradient."""
        return mg.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The smallest value along `axis`. Ties share the gradient."""
        return mg.min(self, axis, keepdims)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __xor__ = __rxor__ = _operator("logical_xor")
    __hash__ = object.__hash__

    def __invert__(self) -> Tensor:
        return self ^ True

    def __neg__(self) -> Tensor:
        return mg.ops.elementwise.negative(self)

    def __abs__(self) -> Tensor:
        return mg.abs(self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return mg.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return mg.matmul(other, self)

    def __getitem__(self, key: Any) -> Tensor:
        return mg.ops.subscripts.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    __array__, __array_function__, __array_ufunc__ = foreign.array, foreign.array_function, foreign.array_ufunc
    __dlpack__, __dlpack_device__ = foreign.dlpack, foreign.dlpack_device
    __cuda_array_interface__ = property(foreign.cuda_array_interface)

    def __reduce__(self) -> tuple[Any, ...]:
        return mg.tensor, (self.numpy(), None, self.device, self.requires_grad)

    def __repr__(self) -> str:
        name = "parameter" if hasattr(self, "assign") else "tensor"
        if not isinstance(self.storage, Array):
            return f"{name}(traced, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(self.storage.buffer.read(self.storage), separator=", ", prefix=f"{name}(")
        place = f", device={self.device!r}" * (self.device != "cpu")
        return f"{name}({values}, dtype={self.dtype}{place}{', requires_grad=True' * self.requires_grad})"


TensorLike = Tensor | ArrayLike
