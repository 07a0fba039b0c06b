"""Forward mode: the walk that carries tangents along a tape, from its variables to its results."""

from collections import defaultdict
from typing import Any

from minigrad.core.autodiff import Tape, operands, sum_to
from minigrad.core.mode import Setting
from minigrad.core.op import Derivatives, Tensors
from minigrad.core.tensor import TapeNode, Tensor
from minigrad.ops.creation import zeros
from minigrad.ops.shapes import broadcast_to


def push_forward(tape: Tape, tangents: Derivatives) -> list[Tensor | None]:
    """The tangent of each result, given those of the variables."""
    found: dict[TapeNode | None, Any] = {node: t for node, t in zip(tape.variables, tangents) if node}
    wanted = defaultdict(set)
    for node in tape.path:
        if type(node.op) is int:
            wanted[node.parents[0]].add(node.op)
    with Setting(recording=tape.records_derivatives(tangents)):
        for node in tape.path:
            given = [found.get(parent) for parent in node.parents]
            if node not in found and any(t is not None for t in given):
                found[node] = _tangent(node, given, sorted(wanted.get(node, ())))
    return [found.get(y.node) for y in tape.results]


def _tangent(node: TapeNode, given: list[Any], wanted: list[int]) -> Any:
    if type(node.op) is int:  # one of several results
        return given[0].get(node.op)
    y, inputs = operands(node)
    if wanted:
        found = _transposed(lambda g, needs: node.op.vjp(dict(zip(wanted, g)), y, inputs, needs), y, given, wanted)
        return dict(zip(wanted, found))
    t = node.op.jvp(given, y, inputs)
    if t is NotImplemented:
        (t,) = _transposed(lambda g, needs: node.op.vjp(g[0], y, inputs, needs), [y], given, [0])
    return t if t is None or t.shape == y.shape else broadcast_to(t, y.shape)


def _transposed(vjp: Any, results: Tensors, tangents: Derivatives, wanted: list[int]) -> Derivatives:
    """A gradient rule is linear in the gradient that it gets. So its own gradient rule carries tangents."""
    given = {i: t for i, t in enumerate(tangents) if t is not None}
    reached: list[int] = []

    def pull_back(*g: Tensor) -> Tensors:
        gradients = vjp(g, [i in given for i in range(len(tangents))])
        reached.extend(i for i in given if gradients[i] is not None)
        return [sum_to(gradients[i], given[i].shape) for i in reached]

    device = next(iter(given.values())).device
    tape = Tape(pull_back, [zeros(results[i].shape, results[i].dtype, device) for i in wanted])
    return tape.vjp([given[i] for i in reached])
