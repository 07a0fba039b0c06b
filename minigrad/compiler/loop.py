"""What a loop computes. A user's loop and its gradients of every order all have this one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from minigrad.compiler.graph import Graph, Node
from minigrad.core.cache import Cache, Interned
from minigrad.core.op import Op


class Kind(Enum):
    """How an input reaches the steps, and how a result leaves them. An input's gradient is a result of the same kind.

    CARRY     (batch, ...)        passed from step to step: the k-th such result is the next k-th such input
    SEQUENCE  (batch, time, ...)  one value for each token
    PACKED    (tokens, width)     the same, with no padding and in the order of the schedule, so used in place
    PER_ROW   (batch, ...)        the same at every step, such as attention memory; a result is summed over steps
    SHARED    (...)               the same for all rows too, such as a weight; a result is summed over both
    """

    CARRY, SEQUENCE, PACKED, PER_ROW, SHARED = auto(), auto(), auto(), auto(), auto()

    __hash__ = object.__hash__


CARRY, SEQUENCE, PACKED, PER_ROW, SHARED = Kind  # an enum's attributes are slow to look up


class Loop(metaclass=Interned):
    """The graph of one step, with ROWS for the batch size, and the kind of each of its inputs and results.

    is_backward: whether it takes the steps from last to first.
    kept: the results that the tape must keep for the gradient, which are its residuals.
    """

    def __init__(
        self,
        graph: Graph,
        input_kinds: tuple[Kind, ...],
        result_kinds: tuple[Kind, ...],
        is_backward: bool,
        kept: tuple[int, ...],
    ) -> None:
        self.graph, self.input_kinds, self.result_kinds = graph, input_kinds, result_kinds
        self.is_backward, self.kept = is_backward, kept
        carried = ([i for i, kind in enumerate(kinds) if kind is CARRY] for kinds in (input_kinds, result_kinds))
        self.carries: list[tuple[int, int]] = list(zip(*carried, strict=True))
        """For each carry, the index of its input and of its result."""


def loop_of(
    inputs: Sequence[tuple[Node, Kind]],
    results: Sequence[tuple[Node, Kind]],
    is_backward: bool = False,
    kept: Sequence[int] = (),
) -> Loop:
    graph = Graph(tuple(node for node, _ in inputs), tuple(node for node, _ in results))
    return Loop(graph, tuple(kind for _, kind in inputs), tuple(kind for _, kind in results), is_backward, tuple(kept))


def cached_by_loop(function: Callable[..., Any]) -> Cache:
    """Decorates a pass whose first argument is a loop. Call it with square brackets."""
    return Cache(function, nbytes=lambda loop, *settings: loop.graph.nbytes)


class Earlier(Op):
    """A sequence of a loop's outputs, and its initial state -> the state that each step began with."""


EARLIER = Earlier()
