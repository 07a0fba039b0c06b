"""Moves work out of the recurrence, where it runs on a block of steps at once, and fuses what is left.

    h' = tanh(x @ w + h @ u)   ->   before: a = x @ w     inside: h' = tanh(matmul(h, u, addend=a))

This one pass is what turns input projections and weight gradients into large matrix products.
"""

from collections import Counter
from collections.abc import Container, Sequence
from enum import IntEnum
from typing import NamedTuple

from minigrad.compiler.graph import Node, ancestors
from minigrad.core.op import Op
from minigrad.ops.elementwise import ADD, MULTIPLY, MULTIPLY_ADD
from minigrad.ops.matmul import MATMULS

FUSED_WITH_ADDITION: dict[Op, Op] = {**{op: op for op in MATMULS.values()}, MULTIPLY: MULTIPLY_ADD}


class Stage(IntEnum):
    BEFORE = 0  # the next state needs it, and it does not need the state
    INSIDE = 1
    AFTER = 2  # the next state does not need it


class Recipe(NamedTuple):
    """When and how a loop gets a node. With no op, it is given."""

    stage: Stage
    op: Op | None
    inputs: tuple[Node, ...]


def hoist(results: Sequence[Node], carries: Sequence[tuple[Node, Node]], given: Container[Node]) -> dict[Node, Recipe]:
    """A recipe for each node that the results need, in an order that can be run. A carry is a node before a step and
    one after it."""
    dependent = {before for before, _ in carries}
    feeding = {*ancestors([after for _, after in carries], given), *dependent}
    recipes = {}
    for node in ancestors([*(before for before, _ in carries), *results], given):
        op, inputs = (None, ()) if node in given else (node.op, node.inputs)
        if dependent.intersection(inputs):
            dependent.add(node)
        stage = Stage.AFTER if node not in feeding else Stage.INSIDE if node in dependent else Stage.BEFORE
        recipes[node] = Recipe(stage, op, inputs)
    _fold_additions(recipes, count_uses(results, recipes))
    return dict(sorted(recipes.items(), key=lambda item: item[1].stage))


def count_uses(results: Sequence[Node], recipes: dict[Node, Recipe]) -> Counter[Node]:
    return Counter([*results, *(x for recipe in recipes.values() for x in recipe.inputs)])


def _fold_additions(recipes: dict[Node, Recipe], uses: Counter[Node]) -> None:
    """Make `a @ b + c` and `a * b + c` one instruction each, where nothing else reads the product."""
    for node, (stage, op, inputs) in list(recipes.items()):
        if op is not ADD:
            continue
        options = [
            (fused, product, other)
            for inner, fused in FUSED_WITH_ADDITION.items()
            for product, other in (inputs[::-1], inputs)
            if recipes[product][:2] == (stage, inner) and len(recipes[product].inputs) == 2
            if uses[product] == 1 and product.shape == node.shape
        ]
        if options:
            fused, product, other = options[0]
            recipes[node] = Recipe(stage, fused, (*recipes.pop(product).inputs, other))
