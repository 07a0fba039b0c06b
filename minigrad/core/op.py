"""What an op is, and how applying one runs it and puts it on the tape."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import Array, Shape, Spec
from minigrad.core.cache import Interned
from minigrad.core.executable import evaluate
from minigrad.core.mode import mode
from minigrad.core.tensor import TapeNode, Tensor


class Typed(Protocol):
    """Anything with a shape and a dtype."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


Inferred = tuple[Shape, np.dtype]
Tensors = Sequence[Tensor]
Derivatives = Sequence[Tensor | None]
"""A gradient or a tangent for each of some tensors. None stands for zero."""


class Op(metaclass=Interned):
    """An operation with its settings. A subclass states all that is true of it."""

    reads_values = True
    """False if its derivatives need only shapes, so that the tape keeps no values for it."""
    keeps_axes_apart = False
    """True if it combines no elements along any axis, and its settings hold no sizes."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return apply(self, inputs)

    def infer(self, *inputs: Typed) -> Inferred:
        """The result's shape and dtype, by default the last input's. Raises ValueError if the inputs do not fit."""
        return inputs[-1].shape, inputs[-1].dtype

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        """Emit the instructions that write the result into `out`."""
        raise NotImplementedError

    def emit(self, build: Builder, *inputs: Array) -> Array:
        """Emit the instructions for the result, and return it."""
        out = build.new(*self.infer(*inputs))
        self.lower(build, out, *inputs)
        return out

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Any:
        """The gradient of input `index`, given the gradient `g` of the result `y`: None, a tensor, which the tape sums
        back over broadcast axes, or a `Part`. It is written in tensor ops, so it can be differentiated in turn."""
        raise NotImplementedError

    def vjp(self, g: Tensor, y: Tensor, inputs: Tensors, needs: Sequence[Any]) -> Sequence[Any]:
        """The `gradient` of each input that needs one."""
        return [self.gradient(i, g, y, inputs) if need else None for i, need in enumerate(needs)]

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Any:
        """The tangent of `y`, before broadcasting. By default it is derived from `vjp`, whose transpose it is."""
        return NotImplemented

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        """Whether it is linear in the `varying` inputs together, with the others held fixed."""
        return False

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        """The op for any batch size, if it treats each row of the batch separately. Some `inputs` have ROWS for the
        size of their batch axis, which was `batch` when the op was made. By default it refuses."""
        return self if self.keeps_axes_apart else None


class Linear(Op):
    """An op that is linear in all of its inputs."""

    reads_values = False

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Any:
        return self(*tangents)  # type: ignore[arg-type]

    def is_linear_in(self, varying: Sequence[bool]) -> bool:
        return True


class View(Linear):
    """An op that rearranges its one input, usually without a copy. It defines `emit` in place of `lower`."""


class Summation(Op):
    """An op that can add its result to what `out` holds, which is how a loop sums gradients over steps."""

    def accumulate(self, build: Builder, out: Array, *inputs: Array) -> None:
        raise NotImplementedError

    def lower(self, build: Builder, out: Array, *inputs: Array) -> None:
        build.map("zero", [out])
        self.accumulate(build, out, *inputs)


class MultipleResults:
    """An op with several results, which computes them in its own way and then calls `record`. Its `vjp` has a list
    for `y`, and the results' gradients in a dict by index. Its tangents are derived from that."""

    reads_values = True

    def record(
        self, results: Sequence[Any], inputs: Tensors, kept: Container[int] = (), count: int | None = None
    ) -> list[Tensor]:
        """Tensors for the storage in `results`, or for the first `count`. The tape saves the inputs, and the results
        whose index is `kept`."""
        parents = [x.node for x in inputs]
        if not (mode.recording and any(parents)):
            return list(map(Tensor, results[:count]))
        saved = [y if i in kept else y.layout for i, y in enumerate(results)]
        return results_of(TapeNode(None, self, parents, (saved, *[x.storage for x in inputs])), results[:count])

    def vjp(self, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors, needs: Sequence[Any]) -> Derivatives:
        raise NotImplementedError


def results_of(node: TapeNode, results: Sequence[Any]) -> list[Tensor]:
    """A tensor for each result of a node with several. In place of an op, its own node holds its index."""
    return [Tensor(y, TapeNode(y.shape, i, (node,)) if y.dtype.kind == "f" else None) for i, y in enumerate(results)]


class Part(NamedTuple):
    """A gradient for only one `place` of its node. The tape waits for all parts, and calls `join(shape, parts)`."""

    place: Any
    values: Tensor
    join: Callable[[Any, list[Part]], Any]


def apply(op: Op, inputs: Tensors) -> Tensor:
    """Run an op now, or hand it to the tracer."""
    if mode.tracer is not None:
        return mode.tracer.apply(op, inputs)
    values = [x.storage for x in inputs]
    return record(op, evaluate(op, values), values, inputs)


def record(op: Op, result: Any, values: list[Any], inputs: Tensors) -> Tensor:
    """The tensor for an op's result, on the tape if any input is. `values` is the inputs' storage."""
    if mode.recording:
        parents = [x.node for x in inputs]
        if any(parents) and result.dtype.kind == "f":
            # Storage is saved rather than tensors, so a parameter that changes later does not change it.
            saved = (result, *values) if op.reads_values else [x.layout for x in (result, *values)]
            return Tensor(result, TapeNode(result.shape, op, parents, saved))
    return Tensor(result)
