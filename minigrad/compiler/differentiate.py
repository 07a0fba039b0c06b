"""The gradient of a loop is a loop that runs the other way.

    (x, h, w) -> (y, h')   ->   (x, w, residuals, dy, dh') -> (dx, dh, dw)

It comes from running the ordinary tape over the step while that is traced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.graph import Input, Node, ancestors, make, rebuild
from minigrad.compiler.liveness import closure, reach
from minigrad.compiler.loop import (
    CARRY,
    EARLIER,
    PACKED,
    PER_ROW,
    SEQUENCE,
    Kind,
    Loop,
    cached_by_loop,
    loop_of,
)
from minigrad.compiler.trace import interpret, placeholders, trace
from minigrad.core.autodiff import Tape
from minigrad.core.op import Derivatives
from minigrad.core.tensor import Tensor
from minigrad.ops.creation import zeros_like


def step_gradient(loop: Loop, needs: Sequence[bool], seeded: Sequence[int]) -> tuple[list[Node], list[Any]]:
    """One step's results, and the gradient, or None, of each of its inputs. The gradients of the `seeded` results
    are `_seeds`."""
    graph, count = loop.graph, len(loop.graph.inputs)
    tracked = [need or kind is CARRY for need, kind in zip(needs, loop.input_kinds)]  # a carry may depend on any input

    def both(*arguments: Tensor) -> Derivatives:
        tape = Tape(
            lambda *inputs: interpret(graph.results, dict(zip(graph.inputs, inputs))), arguments[:count], tracked
        )
        return [*tape.results, *tape.vjp([g if j in seeded else None for j, g in enumerate(arguments[count:])])]

    nodes = trace(both, loop.graph.inputs + _seeds(loop))
    return nodes[: len(loop.graph.results)], nodes[len(loop.graph.results) :]


def _seeds(loop: Loop) -> tuple[Node, ...]:
    return placeholders(loop.graph.results, first=len(loop.graph.inputs))


class Source(NamedTuple):
    """Where an input of a gradient loop comes from: the forward loop's "input" or "result" with this index, the "seed"
    that is that result's gradient, or the "state" that each step began with, given by a result and an input."""

    role: str
    number: Any


class Gradient(NamedTuple):
    loop: Loop
    sources: list[Source]
    """One for each of its inputs."""
    targets: list[int]
    """For each of its results, the input of the forward loop whose gradient that is."""
    unread: set[int]
    """Those that are carries which no step's gradient reaches. They have none, unless a row is empty."""


@cached_by_loop
def gradient(
    loop: Loop, needs: tuple[bool, ...], seeded: tuple[int, ...], live: tuple[int, ...] | None, packs_states: bool
) -> Gradient | None:
    """The loop for the gradients of the inputs in `needs`, or None if the results that `loop` keeps are too few.

    live: for steps at which some of the carried gradients are known to be zero, the results that do have one.
    packs_states: whether a state that the outputs hold comes as an array of its own, as it must to be differentiated.
    """
    graph, seeded = loop.graph, closure[loop, seeded]
    results, gradients = step_gradient(loop, needs, seeded if live is None else live)
    inputs: dict[Source, tuple[Node, Kind]] = {}

    def enter(role: str, number: int, like: Node, kind: Kind) -> Node:
        return inputs.setdefault(Source(role, number), (Node(Input(len(inputs), like.spec)), kind))[0]

    carried = {i: enter("seed", j, results[j], CARRY) for i, j in loop.carries if j in seeded}
    for i in carried:
        gradients[i] = gradients[i] or trace(lambda x: [zeros_like(x)], [graph.inputs[i]])[0]
    targets = [i for i, g in enumerate(gradients) if g and (i in carried or loop.input_kinds[i] is not CARRY)]
    wanted = [gradients[i] for i in targets]

    known = {results[j]: ("result", j, loop.result_kinds[j]) for j in loop.kept}
    known |= {seed: ("seed", j, kind) for j, (seed, kind) in enumerate(zip(_seeds(loop), loop.result_kinds))}
    known |= {x: ("input", i, kind) for i, (x, kind) in enumerate(zip(graph.inputs, loop.input_kinds))}
    replaced = {}
    for node in (node for node in ancestors(wanted, known) if node in known):
        role, number, kind = known[node]
        if role == "input" and kind is CARRY:
            if (found := _state(loop, results, number, enter, packs_states)) is None:
                return None
            replaced[node] = found
        else:
            replaced[node] = enter(role, number, node, kind)
    kinds = [loop.input_kinds[i] for i in targets]
    backward = loop_of(list(inputs.values()), list(zip(rebuild(wanted, replaced), kinds)), not loop.is_backward)
    unread = {i for i, j in loop.carries if j not in reach[loop, seeded].carries}
    return Gradient(backward, list(inputs), targets, unread)


def _state(loop: Loop, results: list[Node], index: int, enter: Any, is_packed: bool) -> Node | None:
    """How a gradient loop reads the carry that is input `index`: from a residual, or from the step before's output."""
    before, after = loop.graph.inputs[index], results[dict(loop.carries)[index]]
    for j in loop.kept:
        if results[j] is before:
            return enter("result", j, before, loop.result_kinds[j])
    for j in loop.kept:
        if results[j] is after and loop.result_kinds[j] is SEQUENCE and not loop.is_backward:
            if is_packed:
                return enter("state", (j, index), before, PACKED)
            outputs, initial = enter("result", j, after, SEQUENCE), enter("input", index, before, PER_ROW)
            return make(EARLIER, outputs, initial)
    return None
