"""The tape: a node for each tracked result, and the walk that carries gradients back through them."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad.ops.base import Op
from minigrad.ops.elementwise import ADD
from minigrad.ops.matmul import MATMULS
from minigrad.ops.reductions import sum_to
from minigrad.ops.shapes import Assemble, swapped

if TYPE_CHECKING:
    from minigrad.tensors import Tensor


class Mode(threading.local):
    """What happens to the ops of this thread."""

    recording: bool = True
    inferring: bool = False
    device: str = "cpu"
    """Where new tensors go."""
    precision: str = "float32"
    """Of the operands of matrix products."""
    is_alone: bool = False
    """Whether to ignore the other ranks of an MPI job."""
    tracer: Any = None
    """While a step is traced: what takes its ops in place of the kernels."""
    noise: Any = None
    """Inside a step: where its random numbers come from."""


mode = Mode()
clock = itertools.count()


class Setting:
    """A context, or decorator, in which one of this thread's `mode` settings has another value."""

    __slots__ = ("_before", "_name", "_value")

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def __enter__(self) -> None:
        self._before = getattr(mode, self._name)
        setattr(mode, self._name, self._value)

    def __exit__(self, *error: object) -> None:
        setattr(mode, self._name, self._before)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with Setting(self._name, self._value):
                return function(*args, **kwargs)

        return wrapped


def on_device(device: str) -> Any:
    """A context in which this thread's new tensors go to `device`. A loop's step runs in one for the loop's device."""
    return Setting("device", device)


def precision(name: str) -> Any:
    """A context, or decorator, for the matrix products that this thread starts, and their gradients. With "bfloat16"
    their operands are rounded to it, on CPUs where that is faster. Sums and everything else stay float32."""
    if name not in MATMULS:
        raise ValueError(f"precision must be 'float32' or 'bfloat16', not {name!r}")
    return Setting("precision", name)


def get_precision() -> str:
    """The `precision` that this thread is in."""
    return mode.precision


ALREADY_USED = "this graph's saved values were freed by an earlier backward(); run the forward pass again"


class Node:
    """A place where a gradient arrives. On its own it is a leaf. Nodes point only to older nodes."""

    __slots__ = ("keeper", "order", "parents", "shape")

    def __init__(self, shape: tuple[int, ...], parents: Sequence[Node | None] = ()) -> None:
        self.shape, self.parents, self.order = shape, parents, -next(clock)
        self.keeper: weakref.ref[Tensor] | None = None
        """The tensor whose `grad` receives this gradient."""

    def backward(self, g: Any) -> Sequence[Any]:
        """One gradient, `Patch`, `Port` or None for each parent."""
        return ()


class OpNode(Node):
    __slots__ = ("op", "saved")

    def __init__(self, op: Op, result: Any, inputs: list[Any], parents: Sequence[Node | None]) -> None:
        self.shape, self.parents, self.order, self.keeper = result.shape, parents, -next(clock), None
        self.op = op
        # Storage is saved rather than tensors, so a parameter that changes later does not change it.
        self.saved = [result, *inputs] if op.reads_values else [x.layout for x in (result, *inputs)]

    def backward(self, g: Tensor) -> Sequence[Any]:
        if not self.saved:
            raise RuntimeError(ALREADY_USED)
        op, (y, *inputs) = self.op, map(g.untracked, self.saved)
        if op.reads_values:
            self.saved = []
        return [parent and op.gradient(i, g, y, inputs) for i, parent in enumerate(self.parents)]


class Transfer(Node):
    """A copy on another device."""

    __slots__ = ("source",)

    def __init__(self, parent: Node, source: str) -> None:
        super().__init__(parent.shape, (parent,))
        self.source = source

    def backward(self, g: Tensor) -> Sequence[Any]:
        return (g.to(self.source),)


class Port(NamedTuple):
    """The gradient of one output of a `Hub`."""

    output: int
    values: Tensor


Rule = Callable[[dict[int, "Tensor"]], Sequence[Any]]


class Hub(Node):
    """A function with several outputs. Its rule maps the gradients that arrive, by output, to its parents'."""

    __slots__ = ("rule",)

    def __init__(self, rule: Rule, parents: Sequence[Node | None]) -> None:
        self.shape, self.parents, self.order, self.keeper = (), parents, -next(clock), None
        self.rule: Rule | None = rule

    def backward(self, g: dict[int, Tensor]) -> Sequence[Any]:
        rule, self.rule = self.rule, None
        if rule is None:
            raise RuntimeError(ALREADY_USED)
        return rule(g)


class HubOutput(Node):
    __slots__ = ("output",)

    def __init__(self, hub: Hub, output: int, shape: tuple[int, ...]) -> None:
        self.shape, self.parents, self.order, self.keeper = shape, (hub,), -next(clock), None
        self.output = output

    def backward(self, g: Tensor) -> Sequence[Any]:
        return (Port(self.output, g),)


def _join(node: Node, dense: Tensor | None, parts: list[Any]) -> Any:
    if isinstance(node, Hub):
        return dict(parts)
    regions, values = zip(*parts)
    if len(node.shape) == 2 and all(x.storage.is_transposed for x in values):
        flipped = Assemble(node.shape[::-1], tuple(region[::-1] for region in regions))
        joined = swapped(flipped(*map(swapped, values)))
    else:
        joined = Assemble(node.shape, regions)(*values)
    return joined if dense is None else ADD(dense, joined)


def backpropagate(seeds: Iterable[tuple[Node, Tensor]], since: int = -1) -> dict[Node, Tensor]:
    """Carry gradients back from `seeds`, newest node first, and return those of the leaves and of nodes with
    a keeper. Nodes made before the `clock` read `since` count as leaves."""
    dense: dict[Node, Any] = {}
    parts: dict[Node, list[Any]] = {}
    waiting: list[tuple[int, Node]] = []
    found: dict[Node, Tensor] = {}
    arriving: Iterable[tuple[Node | None, Any]] = seeds
    recording, mode.recording = mode.recording, False
    try:
        while True:
            for node, g in arriving:
                if node is None or g is None:
                    continue
                if node not in dense:
                    dense[node] = None
                    heapq.heappush(waiting, (node.order, node))
                if isinstance(g, tuple):  # a Patch or a Port
                    parts.setdefault(node, []).append(g)
                else:
                    g = g if g.shape == node.shape else sum_to(g, node.shape)
                    dense[node] = g if dense[node] is None else ADD(dense[node], g)
            if not waiting:
                return found
            order, node = heapq.heappop(waiting)
            g = _join(node, dense.pop(node), parts.pop(node)) if node in parts else dense.pop(node)
            is_leaf = not node.parents or -order < since
            if is_leaf or node.keeper:
                found[node] = g
            arriving = () if is_leaf else zip(node.parents, node.backward(g))
    finally:
        mode.recording = recording
