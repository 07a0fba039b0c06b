"""Moves work out of the recurrence, where it runs on a block of steps at once, and fuses what is left.

This one pass is what turns input projections and weight gradients into large matrix products.
"""

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from minigrad.loops.graph import Loop, Term, ancestors
from minigrad.ops.base import Op
from minigrad.ops.elementwise import ADD, MULTIPLY, MULTIPLY_ADD
from minigrad.ops.matmul import MATMULS

FUSED_WITH_ADDITION: dict[Op, Op] = {**{op: op for op in MATMULS.values()}, MULTIPLY: MULTIPLY_ADD}


class Stage(IntEnum):
    BEFORE = 0  # the next state needs it, and it does not need the state
    INSIDE = 1
    AFTER = 2  # the next state does not need it


class Recipe(NamedTuple):
    """When and how a loop gets a term. With no op, the term is an input or was saved."""

    stage: Stage
    op: Op | None
    inputs: tuple[Term, ...]


def hoist(loop: Loop) -> dict[Term, Recipe]:
    """A recipe for each term that the loop needs, in an order that can be run."""
    given = {*loop.loads, *loop.recalls, *(term for term in ancestors(loop.results) if term.kind is not None)}
    dependent = {before for before, _ in loop.carries}
    feeding = {*ancestors([after for _, after in loop.carries], given), *dependent}
    recipes = {}
    for term in ancestors([*loop.results, *dependent], given):
        op, inputs = (None, ()) if term in given else (term.op, term.inputs)
        if dependent.intersection(inputs):
            dependent.add(term)
        stage = Stage.AFTER if term not in feeding else Stage.INSIDE if term in dependent else Stage.BEFORE
        recipes[term] = Recipe(stage, op, inputs)
    _fold_additions(recipes, count_uses(loop, recipes))
    return dict(sorted(recipes.items(), key=lambda item: item[1].stage))


def count_uses(loop: Loop, recipes: dict[Term, Recipe]) -> Counter[Term]:
    return Counter([*loop.results, *(x for recipe in recipes.values() for x in recipe.inputs)])


def _fold_additions(recipes: dict[Term, Recipe], uses: Counter[Term]) -> None:
    """Make `a @ b + c` and `a * b + c` one instruction each, where nothing else reads the product."""
    for term, (stage, op, inputs) in list(recipes.items()):
        if op is not ADD:
            continue
        options = [
            (fused, product, other)
            for inner, fused in FUSED_WITH_ADDITION.items()
            for product, other in (inputs[::-1], inputs)
            if recipes[product][:2] == (stage, inner) and len(recipes[product].inputs) == 2
            if uses[product] == 1 and product.shape == term.shape
        ]
        if options:
            fused, product, other = options[0]
            recipes[term] = Recipe(stage, fused, (*recipes.pop(product).inputs, other))
