"""Decides what a loop saves for its gradient, and what the gradient computes again.

y = tanh(x @ w + h); h' = 2 * y   ->   the same, with `y` as a further result, packed by token
"""

from collections.abc import Container, Sequence

from minigrad.compiler.differentiate import step_gradient
from minigrad.compiler.graph import Input, Node, ancestors
from minigrad.compiler.liveness import closure
from minigrad.compiler.loop import PACKED, SEQUENCE, Loop, cached_by_loop, loop_of
from minigrad.compiler.trace import operands
from minigrad.core.op import View
from minigrad.ops.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT, WHERE, Cast
from minigrad.ops.indexing import GATHER
from minigrad.ops.random import Uniform
from minigrad.ops.shapes import Assemble, Slice

MOST_RECOMPUTED = 2
TOO_DEAR = MOST_RECOMPUTED + 1


@cached_by_loop
def with_residuals(loop: Loop, needs: tuple[bool, ...], seeded: tuple[int, ...] | None, keeps_outputs: bool) -> Loop:
    """The loop with the further results that give the gradients of the inputs in `needs`, from those of the `seeded`
    results, by default all. With `keeps_outputs`, a value that the outputs hold is not saved a second time."""
    if seeded is None:
        seeded = tuple(j for j, node in enumerate(loop.graph.results) if node.dtype.kind == "f")
    results, gradients = step_gradient(loop, needs, closure[loop, seeded])
    inputs = loop.graph.inputs
    outputs = {node: j for j, node in enumerate(results) if keeps_outputs and loop.result_kinds[j] is SEQUENCE}
    if not loop.is_backward:
        outputs |= {inputs[i]: outputs[results[j]] for i, j in loop.carries if results[j] in outputs}
    forward = {node for node in (*inputs, *ancestors(results, inputs=operands)) if node.has_rows}
    carries = {inputs[i] for i, _ in loop.carries}
    needed = _worth_keeping(list(filter(None, gradients)), forward, carries, outputs)
    saved = [(node, PACKED) for node in needed if node not in outputs]
    kept = {outputs[node] for node in needed if node in outputs} | set(range(len(results), len(results) + len(saved)))
    return loop_of(
        list(zip(inputs, loop.input_kinds)), [*zip(results, loop.result_kinds), *saved], loop.is_backward, sorted(kept)
    )


@cached_by_loop
def only_residuals(loop: Loop) -> Loop:
    """The loop with no results but its carries, and after them those that are kept."""
    results = list(zip(loop.graph.results, loop.result_kinds))
    wanted = [results[j] for _, j in loop.carries] + [results[j] for j in loop.kept]
    return loop_of(list(zip(loop.graph.inputs, loop.input_kinds)), wanted, loop.is_backward)


def _cost(node: Node) -> int:
    """How dear it is to compute a node again, next to reading it back from memory."""
    op = node.op
    if isinstance(op, View | Input):
        return 0
    if op is GATHER:
        table = node.inputs[0]
        return int(table.has_rows and not isinstance(table.op, Input))
    if op is ADD and any(x.op is MULTIPLY for x in node.inputs):
        # It might fuse in one loop and not in the other, and rules such as max's need the very same bits.
        return TOO_DEAR
    is_cheap = op in (ADD, SUBTRACT, MULTIPLY, NEGATIVE, WHERE) or isinstance(op, Assemble | Cast | Uniform)
    return 1 if is_cheap else TOO_DEAR


def _worth_keeping(
    gradients: Sequence[Node], forward: set[Node], carries: set[Node], free: Container[Node]
) -> list[Node]:
    """The `forward` nodes that the gradients read, less those that are cheap to compute again and not `free` to
    keep."""
    needed = dict.fromkeys(node for node in ancestors(gradients, forward) if node in forward)
    for node in reversed(ancestors(needed, inputs=operands)):
        if node in needed and isinstance(node.op, View) and not isinstance(node.op, Slice):
            needed[node.inputs[0]] = None  # save what a view looks at, unless it looks at only a part
    costs: dict[Node, int] = {}
    kept = []
    for node in ancestors(needed, inputs=operands):
        own = TOO_DEAR if node in carries else _cost(node)
        costs[node] = own + sum(costs[x] for x in set(operands(node))) if node.has_rows else 0
        if node in needed and costs[node] > (0 if node in free else MOST_RECOMPUTED):
            kept.append(node)
            costs[node] = 0
    return kept
