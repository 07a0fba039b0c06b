"""Two rewrites of a step's products with a weight, which take arithmetic out of the recurrence.

concat([x, h]) @ w   ->  x @ w[:n] + h @ w[n:]     so that the first part can be hoisted
table[ids] @ w       ->  (table @ w)[ids]          so that the product is computed once, before the loop
"""

from minigrad.compiler.graph import Graph, Node, make, rebuild
from minigrad.compiler.loop import Loop
from minigrad.core.op import Op, Tensors
from minigrad.core.tensor import Tensor
from minigrad.nn.lookups import PICKS_THAT_REPEAT
from minigrad.ops.elementwise import ADD, FINITE
from minigrad.ops.indexing import GATHER
from minigrad.ops.matmul import MatMul
from minigrad.ops.shapes import Assemble, Slice


class TableProduct(MatMul):
    """The product of a whole table. A row that no token picks has a gradient of 0, and must then add nothing to the
    weight's gradient, even if it holds NaN."""

    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return super().gradient(index, g, y, [FINITE(inputs[0]), *inputs[1:]])


def rewrite(loop: Loop, tokens: int) -> Loop:
    """The loop in its cheapest form, for a run of about this many tokens."""
    graph = loop.graph
    stateful = {graph.inputs[i] for i, _ in loop.carries}

    def is_look_up(x: Node) -> bool:
        if x.op is not GATHER or len(x.shape) != 2:
            return False
        table = x.inputs[0]
        return not table.has_rows and PICKS_THAT_REPEAT * table.shape[0] <= tokens

    def urgency(x: Node) -> int:
        """0 for a look-up, 1 for other work that can be hoisted, and 2 for work that needs the state."""
        return 0 if is_look_up(x) else 1 + (x in stateful)

    def product(op: MatMul, a: Node, weight: Node, *addend: Node) -> Node:
        if is_look_up(a):
            table, ids = a.inputs
            if any(len(x.shape) > 1 for x in addend) or any(x.has_rows for x in addend):
                return make(ADD, product(op, a, weight), *addend)
            return make(GATHER, make(TableProduct(op.is_narrow), table, weight, *addend), ids)
        if type(a.op) is Assemble and a.op.tiled_axis() == len(a.shape) - 1 and len(set(map(urgency, a.inputs))) > 1:
            for part, region in sorted(zip(a.inputs, a.op.regions), key=lambda pair: urgency(pair[0])):
                addend = (product(op, part, make(Slice((region[-1], range(weight.shape[1]))), weight), *addend),)
            return addend[0]
        return make(op, a, weight, *addend)

    def rule(op: Op, *inputs: Node) -> Node:
        has_weight = isinstance(op, MatMul) and len(inputs[1].shape) == 2 and not inputs[1].has_rows
        node = product(op, *inputs) if has_weight else make(op, *inputs)  # type: ignore[arg-type]
        if not stateful.isdisjoint(inputs):
            stateful.add(node)
        return node

    rewritten = Graph(graph.inputs, tuple(rebuild(graph.results, {}, rule)))
    return Loop(rewritten, loop.input_kinds, loop.result_kinds, loop.is_backward, loop.kept)
