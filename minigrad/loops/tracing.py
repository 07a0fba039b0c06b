"""Traces a step, and hands its graph to the compiler."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad import tree
from minigrad.backends.layout import INT64, Spec
from minigrad.compiler.graph import Graph, Input, Node, ancestors, make
from minigrad.compiler.loop import CARRY, PER_ROW, SEQUENCE, Kind, Loop
from minigrad.compiler.rewrite import rewrite
from minigrad.compiler.rows import MixesRows, vectorize
from minigrad.compiler.schedule import Batch
from minigrad.compiler.trace import Seed, Symbol, Tracer, Untraceable
from minigrad.core.cache import cached
from minigrad.core.executable import evaluate
from minigrad.core.mode import Setting, mode
from minigrad.core.op import Op, Tensors, record
from minigrad.core.tensor import TapeNode, Tensor
from minigrad.derivatives.custom import CustomRule
from minigrad.loops.plain import Step, call_step
from minigrad.ops.random import StepNoise
from minigrad.ops.shapes import DETACH


class StepTracer(Tracer):
    """A tracer for code that captures real tensors. Those become further inputs. Ops on them alone also run at once,
    so the step may read their results, or keep them."""

    def __init__(self, device: str, watcher: Callable[[Node | None], None] | None) -> None:
        super().__init__(device)
        self.inputs: dict[Node, Kind | None] = {}
        self.known: dict[Node, Tensor] = {}
        """The real value of each node that has one."""
        self.can_be_replayed = True
        """Whether the graph tells the whole story, whatever values the parameters take."""
        self._nodes: dict[tuple[Any, Any], Node] = {}
        self._is_recording, self._watcher = mode.recording, watcher

    def input(self, spec: Spec, kind: Kind | None) -> Node:
        node = Node(Input(len(self.inputs), spec))
        self.inputs[node] = kind
        return node

    def capture(self, x: Tensor) -> Node:
        if (node := self._nodes.get((x.storage, x.node))) is None:
            node = self._nodes[x.storage, x.node] = self.input(Spec(x.shape, x.dtype), None)
            self.known[node] = x
            self.can_be_replayed &= x.node is None or not x.node.parents
        return node

    def apply(self, op: Op, inputs: Tensors) -> Tensor:
        node, values = make(op, *map(self.node_of, inputs)), [x.storage for x in inputs]
        if self._watcher:
            self._watcher(node)
        if self._is_recording and not mode.recording and node.dtype.kind == "f":
            node = make(DETACH, node)
        if Symbol in map(type, values):
            y = record(op, Symbol(self, node), values, inputs)
        else:
            y = record(op, evaluate(op, values), values, inputs)
            self._nodes[y.storage, y.node] = node
            self.known.setdefault(node, y)
        if self._watcher:
            self._watcher(None)
        return y

    def read(self, x: Tensor) -> None:
        super().read(x)
        self.can_be_replayed = False

    def with_rule(self, results: Tensors, inputs: Tensors, rule: CustomRule) -> tuple[list[Any], CustomRule]:
        is_traced = [type(x.storage) is Symbol for x in (*results, *inputs)]
        if all(is_traced[: len(results)]):
            return super().with_rule(results, inputs, rule)
        # The rule will run once, on the sum of all steps' gradients. Only for a linear one is that the same.
        if any(is_traced) or (any(x.node for x in inputs) and not self._is_linear(results, rule)):
            self.refuse("has a custom gradient on a tensor that all steps share, whose rule must run at each of them")
        self.can_be_replayed = False
        return [y.storage for y in results], rule

    def _is_linear(self, results: Tensors, rule: CustomRule) -> bool:
        seeds = [Node(Seed(next(self._rules)), self.node_of(y)) for y in results]
        gradients = [self.node_of(g) for g in rule(list(map(self.tensor, seeds))) if g is not None]

        def is_zero(node: Node) -> bool:
            return node in self.known and node.dtype.kind == "f" and not self.known[node].numpy().any()

        for node in ancestors(gradients, {*self.known, *seeds}):
            if node not in self.known and node not in seeds:
                varying = [x not in self.known for x in node.inputs]
                or_zero = (on or is_zero(x) for on, x in zip(varying, node.inputs))
                if not node.op.is_linear_in(varying) and not node.op.is_linear_in(list(or_zero)):
                    return False
        return all(g not in self.known or is_zero(g) for g in gradients)


class Trace(NamedTuple):
    outer: Graph
    """From the step's arguments, random keys and captured tensors, to the loop's inputs."""
    loop: Loop
    outputs: tree.Tree
    """How the step's outputs nest."""
    keys: list[tuple[Node, Kind]]
    """The inputs that are random keys: one for each token, or for each row."""
    known: dict[Node, Tensor]
    """The captured tensors, and what has been computed from them."""
    can_be_replayed: bool

    @property
    def captured(self) -> list[Tensor]:
        return [self.known[node] for node in self.outer.inputs if node in self.known]

    def loop_inputs(self, arguments: Tensors, keys: Tensors = ()) -> list[Tensor]:
        values = self.known | dict(zip(self.outer.inputs, arguments))
        values.update(zip((node for node, _ in self.keys), keys))
        for node in self.outer.nodes:
            if node not in values:
                values[node] = node.op(*[values[x] for x in node.inputs])
        return [values[node] for node in self.outer.results]


@cached(nbytes=lambda graph, *settings: graph.nbytes // 3)
def _compiled(graph: Graph, kinds: tuple[Kind | None, ...], batch: int, tokens: int) -> tuple[Graph, Loop]:
    outer, loop = vectorize(graph, kinds, batch)
    return outer, rewrite(loop, tokens)


def trace_step(step: Step, xs: tree.Tree, state: tree.Tree, batch: Batch, tokens: int, watcher: Any = None) -> Trace:
    """Call the step once. Raises `Untraceable` if it needs the plain loop.

    tokens: about how many go through the loop in one run.
    watcher: it is called with each op's node before the op, and with None after it.
    """
    tracer, first_key = StepTracer(batch.device, watcher), len(tree.leaves((xs, state)))

    def argument(shape: tuple[int, ...], dtype: Any, kind: Kind) -> Tensor:
        x = tracer.tensor(tracer.input(Spec((batch.size, *shape), dtype), kind))
        x.node = TapeNode(x.shape) if mode.recording and dtype.kind == "f" else None
        return x

    def keys(per_sequence: bool) -> Tensor:
        return argument((1,), INT64, PER_ROW if per_sequence else SEQUENCE)

    x = tree.map(lambda t: argument(t.shape[2:], t.dtype, SEQUENCE), xs)
    carried = tree.map(lambda t: argument(t.shape[1:], t.dtype, CARRY), state)
    tracing = Setting(tracer=tracer, noise=StepNoise(batch.size, keys, itertools.count()), device=batch.device)
    y, carried = tracing.run(call_step, step, x, carried, batch.size)
    results = tuple(map(tracer.node_of, tree.leaves((y, carried))))
    try:
        graph = Graph(tuple(tracer.inputs), results)
        outer, loop = _compiled[graph, tuple(tracer.inputs.values()), batch.size, tokens]
    except MixesRows as error:
        if watcher is None:  # tracing again finds the line that made the node
            trace_step(step, xs, state, batch, tokens, lambda node, bad=error.args[0]: node is bad and _refuse_mixing())
        _refuse_mixing()
    random = [(node, kind) for node, kind in list(tracer.inputs.items())[first_key:] if kind]
    return Trace(outer, loop, tree.structure(y), random, tracer.known, tracer.can_be_replayed)


def _refuse_mixing() -> Any:
    raise Untraceable("mixes rows of the batch")
