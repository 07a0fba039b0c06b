"""Reverse mode: the walk that carries gradients back along the tape."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from minigrad.backends.layout import Shape
from minigrad.core.convert import promote
from minigrad.core.executable import filled
from minigrad.core.mode import NOT_RECORDING, RECORDING, Setting, mode
from minigrad.core.op import Derivatives, Linear, MultipleResults, Part, Tensors, results_of
from minigrad.core.tensor import TapeNode, Tensor, TensorLike, clock


def operands(node: TapeNode) -> tuple[Any, list[Tensor]]:
    """The result, or results, and the inputs of a node's op, as they were on the tape."""
    if node.saved is None:
        raise RuntimeError(
            "this graph's saved values were freed by an earlier backward(); "
            "run the forward pass again, or pass retain_graph=True to that call"
        )
    result, *inputs = node.saved
    if node.shape is not None:
        return Tensor(result, node), list(map(Tensor, inputs, node.parents))
    results = results_of(node, result) if mode.recording else list(map(Tensor, result))
    return results, list(map(Tensor, inputs, node.parents))


def sum_to(g: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting: sum `g` down to `shape`."""
    padded = (1,) * (len(g.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    g = g.sum(axes, keepdims=True) if axes else g
    return g if g.shape == shape else g.reshape(shape)


def _by_result(shape: None, parts: list[Part]) -> dict[int, Tensor]:
    joined: dict[int, Tensor] = {}
    for index, g, _ in parts:
        joined[index] = joined[index] + g if index in joined else g
    return joined


def backpropagate(
    seeds: Iterable[tuple[TapeNode | None, Tensor | None]],
    retain_graph: bool,
    targets: Container[TapeNode | None] = (),
    within: Container[TapeNode | None] | None = None,
) -> dict[TapeNode, Tensor]:
    """Carry gradients back from `seeds`, newest node first, and return those of the leaves, the `targets` and the
    retained tensors. The walk stops at targets, and keeps to the nodes `within`."""
    sums: dict[TapeNode, Any] = {}
    parts: dict[TapeNode, list[Part]] = {}
    waiting: list[tuple[int, TapeNode]] = []
    found: dict[TapeNode, Tensor] = {}
    arriving: Iterable[tuple[Any, Any]] = seeds
    while True:
        for node, g in arriving:
            if node is None or g is None:
                continue
            if node not in sums:
                sums[node] = None
                heapq.heappush(waiting, (-node.time, node))
            if type(g) is Part:
                parts.setdefault(node, []).append(g)
            else:
                g = g if g.shape == node.shape else sum_to(g, node.shape)
                sums[node] = g if sums[node] is None else sums[node] + g
        if not waiting:
            return found
        node = heapq.heappop(waiting)[1]
        g, op = sums.pop(node), node.op
        if node in parts:
            joined = parts[node][0].join(node.shape, parts.pop(node))
            g = joined if g is None else g + joined
        is_end = op is None or node in targets
        if is_end or node.retained:
            found[node] = g
        if is_end:
            arriving = ()
        elif type(op) is int:  # one of several results
            arriving = [(node.parents[0], Part(op, g, _by_result))]
        else:
            needs = node.parents if within is None else [x if x in within else None for x in node.parents]
            arriving = zip(needs, op.vjp(g, *operands(node), needs))
            if op.reads_values and not retain_graph:
                node.op, node.saved = FREED, None


class _Identity(Linear):
    def gradient(self, index: int, g: Tensor, y: Tensor, inputs: Tensors) -> Tensor:
        return g

    def jvp(self, tangents: Derivatives, y: Tensor, inputs: Tensors) -> Any:
        return tangents[0]


IDENTITY, FREED = _Identity(), MultipleResults()


def backward(y: Tensor, grad: TensorLike | None, retain_graph: bool) -> None:
    """`y.backward(grad, retain_graph)`."""
    if mode.tracer is not None:
        mode.tracer.refuse("calls backward()")
    if y.node is None:
        raise RuntimeError("backward() needs a tensor that was computed from one with requires_grad=True")
    if grad is None and y.size != 1:
        raise ValueError(f"backward() needs a gradient for a tensor of shape {y.shape}")
    seed = Tensor(filled(y.shape, 1, y.dtype, y.device) if grad is None else promote(y, grad)[1].storage)
    if seed.shape != y.shape:
        raise ValueError(f"the gradient has shape {seed.shape}, but the tensor has {y.shape}")
    for node, g in NOT_RECORDING.run(backpropagate, [(y.node, seed)], retain_graph).items():
        if node.retained and (x := node.retained()) is not None and x.node is node:
            g = g if g.node is None else Tensor(g.storage)
            x.grad = g if x.grad is None else x.grad + g


class Tape:
    """One call of `function(*inputs) -> tensors`, recorded so that it can be differentiated with respect to the float
    inputs that `needs` marks, and to `parameters`, which it uses directly. Those together are the `variables`."""

    def __init__(
        self, function: Callable[..., Tensors], inputs: Tensors, needs: Sequence[Any] = (), parameters: Tensors = ()
    ) -> None:
        start, is_recording = next(clock), mode.recording
        needs = needs or [True] * len(inputs)
        inputs = [_variable(x) if need and x.dtype.kind == "f" else x for x, need in zip(inputs, needs)]
        self.variables = [x.node if need else None for x, need in zip(inputs, needs)] + [p.node for p in parameters]
        self.results = Setting(recording=True, tape_start=start).run(function, *inputs)

        recorded: set[TapeNode] = set()
        older: set[TapeNode] = set()
        waiting = [y.node for y in self.results]
        while waiting:
            if (node := waiting.pop()) is not None and node not in recorded:
                (recorded if node.time > start else older).add(node)
                waiting += node.parents if node.time > start else ()
        self.path = dict.fromkeys(filter(None, self.variables))
        """The nodes between the variables and the results, oldest first."""
        for node in sorted(recorded, key=lambda node: node.time):
            if any(parent in self.path for parent in node.parents):
                self.path[node] = None
        has_own_leaves = any(node.retained and not node.parents for node in recorded)
        self.is_tracked = is_recording and bool(older or has_own_leaves or mode.tracer)
        """Whether the results depend on anything on the caller's tape. While tracing, they may come to."""

    def records_derivatives(self, seeds: Derivatives) -> bool:
        return self.is_tracked or (mode.recording and any(seed is not None and seed.node for seed in seeds))

    def vjp(self, cotangents: Derivatives, retain_graph: bool = False) -> list[Tensor | None]:
        """The gradient of each variable, given those of the results."""
        is_tracked = self.records_derivatives(cotangents)
        seeds = [(y.node, g) for y, g in zip(self.results, cotangents) if y.node in self.path]
        walk = RECORDING if is_tracked else NOT_RECORDING
        found = walk.run(backpropagate, seeds, retain_graph or is_tracked, set(self.variables), self.path)
        return [found.get(node) if node else None for node in self.variables]

    def forget_variables(self) -> None:
        """Spare a later `backward` the gradients of inputs that only this tape tracked."""
        own = {node for node in self.variables if node and not node.parents and not node.retained}
        for node in self.path if self.is_tracked and own else ():
            node.parents = [None if parent in own else parent for parent in node.parents]


def _variable(x: Tensor) -> Tensor:
    """`x` under a node of its own, so that other uses of `x` count as constants."""
    if x.node is None or not mode.recording:
        return Tensor((x if x.node is None else x.detach()).storage, TapeNode(x.shape))
    return Tensor(x.storage, TapeNode(x.shape, IDENTITY, [x.node], [x.storage.layout] * 2))


class Rule(MultipleResults):
    """Results whose gradients reach the inputs through a function: `rule(g, inputs, needs)`, which is as `vjp`."""

    def __init__(self, rule: Callable[..., Derivatives]) -> None:
        self._rule = rule

    def vjp(self, g: dict[int, Tensor], y: list[Tensor], inputs: Tensors, needs: Sequence[Any]) -> Derivatives:
        return self._rule([g.get(i) for i in range(len(y))], inputs, needs)


def defined_by(definition: Callable[..., Tensors]) -> Rule:
    """For results that were computed in some cheaper way: they have the derivatives of `definition(*inputs)`, which
    is called only if those are asked for."""
    return Rule(lambda g, inputs, needs: Tape(definition, inputs, needs).vjp(g))
