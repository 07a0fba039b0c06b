"""Checks that a step treats each row of the batch on its own, and restates it for any batch size.

    x (3, 4), h (3, 5):  tanh(x @ (2 * w) + h)   ->   outside the loop:  v = 2 * w
                                                      x (ROWS, 4), h (ROWS, 5), shared v:  tanh(x @ v + h)

ROWS is a huge prime, so ordinary shape arithmetic tracks the batch axis and never confuses it with a hidden size.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product

from minigrad.backends.layout import ROWS, Spec, rows_axis
from minigrad.compiler.graph import Graph, Input, Node, make
from minigrad.compiler.loop import CARRY, PER_ROW, SEQUENCE, SHARED, Kind, Loop, loop_of
from minigrad.core.op import Op
from minigrad.ops.shapes import Transpose

MOST_READINGS = 256


class MixesRows(Exception):
    """The `node` that is its argument does not keep the rows of the batch apart."""


def per_row(x: Spec, batch: int) -> Spec | None:
    """A real shape with its first axis taken as the batch, if it can be."""
    size = x.shape[0] if x.shape else 0
    return Spec((size // batch * ROWS, *x.shape[1:]), x.dtype) if size and size % batch == 0 else None


def _readings(inputs: Sequence[Spec], batch: int) -> Iterator[tuple[Spec, ...]]:
    """An input without ROWS may be shared by all rows, which is tried first, or have a part for each row."""
    options = [[x, own] if rows_axis(x.shape) is None and (own := per_row(x, batch)) else [x] for x in inputs]
    return chain(islice(product(*options), MOST_READINGS), [tuple(own[-1] for own in options)])


def separate(op: Op, inputs: Sequence[Spec], batch: int) -> tuple[Op, Sequence[Spec], Spec] | None:
    """The op, its inputs and its result in terms of ROWS, or None if it mixes rows."""
    for reading in _readings(inputs, batch):
        try:
            if (general := op.over_rows(reading, batch)) is not None:
                result = Spec(*general.infer(*reading))
                if sum(size >= ROWS for size in result.shape) == 1:
                    return general, reading, result
        except ValueError:  # the shapes do not fit when they are read in this way
            continue
    return None


def vectorize(graph: Graph, kinds: Sequence[Kind | None], batch: int) -> tuple[Graph, Loop]:
    """A graph that gives a loop's inputs, and that loop. `kinds` has None for an input that the step captured. The
    step's results are its outputs, and then its carries."""
    inputs: dict[tuple[Node, Spec], tuple[Node, Kind]] = {}

    def enter(node: Node, spec: Spec, kind: Kind | None = None) -> Node:
        """The node inside the loop for one outside it."""
        if type(node.op) is Transpose and spec == node.spec:
            # Taking `w` rather than `w.T` lets the loop read it, and write its gradient, as it lies.
            return make(node.op, enter(node.inputs[0], node.inputs[0].spec))
        if (node, spec) not in inputs:
            kind = kind or (SHARED if spec == node.spec else PER_ROW)
            inputs[node, spec] = Node(Input(len(inputs), spec)), kind
        return inputs[node, spec][0]

    def by_row(node: Node) -> Spec:
        return Spec((ROWS, *node.shape[1:]), node.dtype)

    inside = {node: enter(node, by_row(node), kind) for node, kind in zip(graph.inputs, kinds) if kind}
    for node in graph.nodes:
        if any(x in inside for x in node.inputs):
            if (found := separate(node.op, [inside.get(x, x).spec for x in node.inputs], batch)) is None:
                raise MixesRows(node)
            op, reading, _ = found
            inside[node] = make(op, *[inside.get(x) or enter(x, spec) for x, spec in zip(node.inputs, reading)])

    results, first_carry = [], len(graph.results) - kinds.count(CARRY)
    for i, node in enumerate(graph.results):
        result = inside.get(node) or enter(node, by_row(node))
        if result.spec != by_row(node):
            raise MixesRows(node)
        results.append((result, SEQUENCE if i < first_carry else CARRY))
    return Graph(graph.inputs, tuple(node for node, _ in inputs)), loop_of(list(inputs.values()), results)
