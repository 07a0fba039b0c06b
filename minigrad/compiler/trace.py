"""Tracing turns a function into a graph, and interpreting turns a graph back into a function.

    lambda x, h: tanh(x + h)    ->    tanh(add(input0, input1))

Traced tensors are on the ordinary tape. So tracing a function that takes a gradient gives the graph of that gradient.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from minigrad.backends.layout import Spec, broadcast_shapes, rows_axis
from minigrad.compiler.graph import Input, Literal, Node, ancestors, make
from minigrad.core.mode import Setting, mode
from minigrad.core.op import Derivatives, Op, Tensors, Typed, record
from minigrad.core.tensor import Tensor
from minigrad.derivatives.custom import CustomRule, with_rule


class SideEffectError(RuntimeError):
    """A step does something that running it as a step program would not repeat."""

    def __str__(self) -> str:
        return (
            f"the step {self.args[0]}. A step is traced once and not called at every step, so it must have no "
            "side effects: remove them, or pass eager=True to run the plain Python loop"
        )


class Untraceable(BaseException):
    """The function cannot become a graph. Not an Exception, so that the function's own handlers let it through."""


class Symbol:
    """The storage of a traced tensor."""

    __slots__ = ("dtype", "node", "shape", "tracer")

    def __init__(self, tracer: Tracer, node: Node) -> None:
        self.tracer, self.node, self.shape, self.dtype = tracer, node, node.shape, node.dtype

    @property
    def buffer(self) -> NoReturn:
        raise SideEffectError("kept one of its tensors, which is now used outside that call of the step")

    @property
    def layout(self) -> Symbol:
        return self if mode.tracer is self.tracer else self.buffer

    @property
    def device(self) -> str:
        return self.tracer.device

    @property
    def is_transposed(self) -> bool:
        return self.node.is_transposed


class Tracer:
    """Takes the ops of this thread, and makes nodes of them."""

    def __init__(self, device: str = "cpu") -> None:
        self.device, self._rules = device, itertools.count()

    def tensor(self, node: Node) -> Tensor:
        return Tensor(Symbol(self, node))

    def node_of(self, x: Tensor) -> Node:
        if type(x.storage) is not Symbol:
            return self.capture(x)
        return x.storage.node if x.storage.tracer is self else x.storage.buffer

    def capture(self, x: Tensor) -> Node:
        """The node for a tensor that has real values."""
        return Node(Literal(repr(float(x.storage.buffer.read(x.storage))), x.dtype))

    def apply(self, op: Op, inputs: Tensors) -> Tensor:
        result = Symbol(self, make(op, *map(self.node_of, inputs)))
        return record(op, result, [x.storage for x in inputs], inputs)

    def with_rule(self, results: Tensors, inputs: Tensors, rule: CustomRule) -> tuple[list[Any], CustomRule]:
        """The storage for results that have a hand-written rule, which is traced now; and the rule for the tape."""
        ys = list(map(self.node_of, results))
        seeds = [Node(Seed(next(self._rules)), y) for y in ys]
        pairs = [(x, g) for x, g in zip(inputs, rule(list(map(self.tensor, seeds)))) if g is not None]
        sources, gradients = ([self.node_of(pair[i]) for pair in pairs] for i in range(2))
        custom = Node(Custom(len(ys)), *ys, *sources, *seeds, *gradients)
        return [Symbol(self, Node(Result(i), custom, y)) for i, y in enumerate(ys)], rule

    def read(self, x: Tensor) -> None:
        if type(x.storage) is Symbol and x.storage.tracer is self:
            self.refuse("reads or branches on a tensor's values")

    def refuse(self, reason: str) -> NoReturn:
        raise Untraceable(reason)


def trace(function: Callable[..., Derivatives], inputs: Sequence[Node]) -> list[Any]:
    """The node, or None, for each result of `function`, when it is called with tensors that stand for `inputs`."""
    tracer = Tracer()
    results = Setting(tracer=tracer, recording=True).run(function, *map(tracer.tensor, inputs))
    return [None if y is None else tracer.node_of(y) for y in results]


def placeholders(like: Sequence[Typed], first: int = 0) -> tuple[Node, ...]:
    """Input nodes with these shapes and dtypes."""
    return tuple(Node(Input(i, Spec(x.shape, x.dtype))) for i, x in enumerate(like, first))


def interpret(nodes: Sequence[Node], values: MutableMapping[Node, Any]) -> list[Tensor]:
    """Apply the ops that lead from `values` to `nodes`, and add what they give to `values`."""
    for node in ancestors(nodes, values, operands):
        if node in values:
            continue
        if type(node.op) is Custom:
            ys, sources, seeds, gradients = node.op.parts(node.inputs)
            rule = partial(_interpret_rule, seeds, gradients, values)
            values[node] = with_rule([values[y] for y in ys], [values[x] for x in sources], rule)
        else:
            values[node] = node.op(*[values[x] for x in node.inputs])
    return [values[node] for node in nodes]


def _interpret_rule(seeds: list[Node], gradients: list[Node], values: Any, arriving: Tensors) -> Tensors:
    return interpret(gradients, ChainMap(dict(zip(seeds, arriving)), values))


def operands(node: Node) -> Sequence[Node]:
    """A node's inputs, less those that only spell out a hand-written rule."""
    return node.inputs[: len(node.inputs) // 2] if type(node.op) is Custom else node.inputs


@dataclass(frozen=True, eq=False)
class Seed(Op):
    """Inside a hand-written rule: the gradient of the result that is its input."""

    number: int
    keeps_axes_apart = True


@dataclass(frozen=True, eq=False)
class Result(Op):
    """A `Custom` node and one of its results -> that result, with the rule."""

    index: int
    keeps_axes_apart = True

    def __call__(self, *inputs: Any) -> Tensor:
        return inputs[0][self.index]


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """A hand-written rule for `count` results. With `Seed` and `Result`, it is gone before a graph is lowered."""

    count: int

    def parts(self, inputs: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
        """Its inputs: the results, the sources that their gradients reach, their `Seed`s, and a gradient for each
        source."""
        half = len(inputs) // 2
        return inputs[: self.count], inputs[self.count : half], inputs[half:][: self.count], inputs[half:][self.count :]

    def over_rows(self, inputs: Sequence[Spec], batch: int) -> Op | None:
        _, sources, _, gradients = self.parts(inputs)
        fit = (broadcast_shapes(x.shape, g.shape) == g.shape for x, g in zip(sources, gradients))
        return self if all(fit) and all(rows_axis(g.shape) is not None for g in gradients) else None
