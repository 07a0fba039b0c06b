"""Finds which results of a step have a gradient, step by step.

    n' = n + sqrt(h), with a loss that uses only h   ->   n' has none at any step, so sqrt's rule never runs

The plain loop sends nothing through a carry that the loss does not depend on. Sending zeros is not the same: the slope
of sqrt(0) would make NaN of them.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from minigrad.compiler.graph import Node, ancestors
from minigrad.compiler.loop import CARRY, PACKED, Loop, cached_by_loop
from minigrad.compiler.schedule import Schedule
from minigrad.compiler.trace import Custom, Result
from minigrad.ops.shapes import DETACH

Live = tuple[int, ...]
"""The indices of the results that have a gradient."""


class Reach(NamedTuple):
    ops: set[Node]
    """The nodes whose rule could make something else of a zero gradient."""
    carries: set[int]
    """The carried results of the step before."""


def _differentiable_inputs(node: Node) -> Sequence[Node]:
    if type(node.op) is Custom:
        return node.op.parts(node.inputs)[1]
    if type(node.op) is Result:
        return node.inputs[:1]
    return () if node.op is DETACH else [x for x in node.inputs if x.dtype.kind == "f"]


@cached_by_loop
def reach(loop: Loop, live: Live) -> Reach:
    """What gradients reach in one step."""
    nodes = set(ancestors([loop.graph.results[j] for j in live], inputs=_differentiable_inputs))
    ops = {node for node in nodes if node.inputs and node.op.reads_values}
    return Reach(ops, {j for i, j in loop.carries if loop.graph.inputs[i] in nodes})


@cached_by_loop
def closure(loop: Loop, live: Live) -> Live:
    """Those results, and the carries that their gradients reach in any number of steps."""
    while more := reach[loop, live].carries.difference(live):
        live = tuple(sorted({*live, *more}))
    return live


def _before(loop: Loop, live: Live, some_rows_wait: bool) -> Live:
    """What is live at the step before. A row that ends earlier still has its final carries' gradients to come."""
    staying = (j for j in live if some_rows_wait or loop.result_kinds[j] is not CARRY)
    return tuple(sorted({*staying, *reach[loop, live].carries}))


def _reaches_all(loop: Loop, live: Live, seeded: Live) -> bool:
    return reach[loop, live].ops == reach[loop, closure[loop, seeded]].ops


@cached_by_loop
def _is_steady(loop: Loop, seeded: Live) -> bool:
    """Whether gradients reach the same ops at every step, as they do in most cells. Those of residuals are taken to."""
    if not loop.is_backward and any(loop.result_kinds[j] is PACKED for j in seeded):
        return True
    found = [seeded]
    for live in found:
        if not _reaches_all(loop, live, seeded):
            return False
        found += {_before(loop, live, waits) for waits in (False, True)}.difference(found)
    return True


def stretches(loop: Loop, seeded: Live, schedule: Schedule) -> list[tuple[range, Live | None]]:
    """Ranges of steps, in the gradient's order, each with what is live there. None stands for the whole `closure`."""
    if _is_steady[loop, seeded]:
        return [(schedule.steps, None)]
    lives, live = {}, seeded
    for step in schedule.steps if loop.is_backward else reversed(schedule.steps):
        lives[step] = None if _reaches_all(loop, live, seeded) else live
        live = _before(loop, live, some_rows_wait=step >= schedule.shortest and not loop.is_backward)
    runs = ((list(steps), own) for own, steps in groupby(lives, lives.get))
    return [(range(min(steps), max(steps) + 1), own) for steps, own in runs]
