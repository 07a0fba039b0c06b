"""The tape: a node for each tracked result, and the walk that carries gradients back through them."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad.ops.base import Op, Patch
from minigrad.ops.elementwise import ADD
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
    tracer: Any = None
    """While a step is traced: what takes its ops in place of the kernels."""
    noise: Any = None
    """Inside a step: where its random numbers come from."""

    @contextmanager
    def set_to(self, name: str, value: Any) -> Iterator[None]:
        """A context in which one of the settings has another value."""
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


mode = Mode()
clock = itertools.count()


def on_device(device: str) -> Any:
    """A context in which this thread's new tensors go to `device`. A loop's step runs in one for the loop's device."""
    return mode.set_to("device", device)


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
        super().__init__((), parents)
        self.rule: Rule | None = rule

    def backward(self, g: dict[int, Tensor]) -> Sequence[Any]:
        rule, self.rule = self.rule, None
        if rule is None:
            raise RuntimeError(ALREADY_USED)
        return rule(g)


class HubOutput(Node):
    __slots__ = ("output",)

    def __init__(self, hub: Hub, output: int, shape: tuple[int, ...]) -> None:
        super().__init__(shape, (hub,))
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
    found = {}

    def deliver(node: Node, g: Any) -> None:
        if node not in dense:
            dense[node] = None
            heapq.heappush(waiting, (node.order, node))
        if isinstance(g, (Patch, Port)):
            parts.setdefault(node, []).append(g)
        else:
            g = g if g.shape == node.shape else sum_to(g, node.shape)
            dense[node] = g if dense[node] is None else ADD(dense[node], g)

    recording, mode.recording = mode.recording, False
    try:
        for node, g in seeds:
            deliver(node, g)
        while waiting:
            order, node = heapq.heappop(waiting)
            g = _join(node, dense.pop(node), parts.pop(node)) if node in parts else dense.pop(node)
            is_leaf = not node.parents or -order < since
            if is_leaf or node.keeper:
                found[node] = g
            if not is_leaf:
                for parent, gradient in zip(node.parents, node.backward(g)):
                    if parent is not None and gradient is not None:
                        deliver(parent, gradient)
    finally:
        mode.recording = recording
    return found
