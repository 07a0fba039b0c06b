"""The graph: what a trace records, what caches are keyed by, and what every pass reads and writes.

Nodes and graphs are interned. So equal work is one node, and two traces of one function give the very same graph.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from minigrad.backends.layout import Spec, rows_axis
from minigrad.core.cache import Interned
from minigrad.core.convert import scalar
from minigrad.core.op import Inferred, Op, Typed
from minigrad.core.tensor import Tensor
from minigrad.ops.shapes import DETACH, Reshape, Slice, Transpose, swap_of_last_axes

BYTES_PER_NODE = 3000
"""Roughly what a cache holds for each node of a graph that a pass has worked on."""


class Node(metaclass=Interned):
    """An op on other nodes."""

    __slots__ = ("__weakref__", "dtype", "has_rows", "inputs", "op", "shape")

    def __init__(self, op: Any, *inputs: Node) -> None:
        self.op, self.inputs = op, inputs
        self.shape, self.dtype = op.infer(*inputs)
        self.has_rows = rows_axis(self.shape) is not None

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def is_transposed(self) -> bool:
        if type(self.op) is Slice:
            return self.inputs[0].is_transposed
        return type(self.op) is Transpose and self.op is swap_of_last_axes(len(self.shape))


def make(op: Op, *inputs: Node) -> Node:
    """The node for an op, or an existing one if the op changes nothing."""
    kind = type(op)
    if (kind is Reshape and op.shape == inputs[0].shape) or (op is DETACH and inputs[0].op is op):  # type: ignore[attr-defined]
        return inputs[0]
    if kind is Transpose and type(inputs[0].op) is Transpose and inputs[0].op.inverse() is op:
        return inputs[0].inputs[0]
    return Node(op, *inputs)


@dataclass(frozen=True, eq=False)
class Input(Op):
    """A graph's argument."""

    index: int
    spec: Spec

    def infer(self, *inputs: Typed) -> Inferred:
        return self.spec


@dataclass(frozen=True, eq=False)
class Literal(Op):
    """A number that a derivative's rule brought in. It is held as text, since 0.0 and -0.0 are equal as keys."""

    text: str
    dtype: np.dtype

    def __call__(self, *inputs: Tensor, device: str = "cpu") -> Tensor:
        return scalar(float(self.text), self.dtype, device)

    def infer(self, *inputs: Typed) -> Inferred:
        return (), self.dtype


def ancestors(
    nodes: Iterable[Node], given: Container[Node] = (), inputs: Callable[[Node], Sequence[Node]] = attrgetter("inputs")
) -> list[Node]:
    """The nodes and all that they are computed from, each after its `inputs`. The search stops at `given` nodes."""
    found: dict[Node, None] = {}
    waiting = [(node, False) for node in reversed(list(nodes))]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready or node in given:
            found[node] = None
        elif node not in found:
            waiting.append((node, True))
            waiting += [(x, False) for x in reversed(inputs(node))]
    return list(found)


def rebuild(nodes: Sequence[Node], replaced: dict[Node, Node], rule: Callable[..., Node] = make) -> list[Node]:
    """The nodes, with some of their ancestors `replaced`, and each other one made anew by `rule(op, *inputs)`."""
    new = dict(replaced)
    for node in ancestors(nodes, replaced):
        if node not in new:
            new[node] = rule(node.op, *[new[x] for x in node.inputs])
    return [new[node] for node in nodes]


class Graph(metaclass=Interned):
    """A function from `inputs` to `results`."""

    def __init__(self, inputs: tuple[Node, ...], results: tuple[Node, ...]) -> None:
        self.inputs, self.results, self.nodes = inputs, results, ancestors(results)
        self.nbytes = BYTES_PER_NODE * len(self.nodes)
