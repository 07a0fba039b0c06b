"""Derives the backward step by running the tape over a traced step, and decides what must be saved for it."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from minigrad.functions.creation import zeros_like
from minigrad.gradients import recording, with_rule
from minigrad.loops.graph import Graph, Loop, Recall, Term, ancestors
from minigrad.loops.products import Origins, product
from minigrad.loops.rows import Spec
from minigrad.loops.trace import Custom, Input, Kind, Seed, Structure
from minigrad.ops import elementwise
from minigrad.ops.base import View
from minigrad.ops.elementwise import Cast, Uniform
from minigrad.ops.indexing import Gather
from minigrad.ops.matmul import MatMul
from minigrad.ops.shapes import Assemble, Slice
from minigrad.tape import Node, backpropagate, mode
from minigrad.tensors import Tensor

CHEAP = (elementwise.ADD, elementwise.SUBTRACT, elementwise.MULTIPLY, elementwise.NEGATIVE, elementwise.WHERE)
MOST_RECOMPUTED = 2


class Backward(NamedTuple):
    loop: Loop
    seeds: dict[int, Term]
    """The sequence that holds each output's gradient, by output."""
    gradients: list[Term | None]
    """For each input: the term whose result is its gradient. For a state that is the carry."""


class Derivation:
    """The graph of one step. `tracked` says which of its inputs need gradients, and `keeps_outputs` whether the
    backward loop may read the forward loop's outputs."""

    def __init__(self, structure: Structure, tracked: Sequence[bool], keeps_outputs: bool) -> None:
        self._structure, self._graph = structure, Graph()
        self.inputs = [Term(line.spec, kind=line.kind) for line in structure.lines if isinstance(line, Input)]
        self._tracked = [
            term.dtype.kind == "f" and (wanted or term.kind is Kind.STATE) for term, wanted in zip(self.inputs, tracked)
        ]
        with self._graph.tracing():
            _, outputs, state = self._replay()
        self.outputs: list[Term] = [y.storage for y in outputs]
        states = [term for term in self.inputs if term.kind is Kind.STATE]
        self.carries = [(before, after.storage) for before, after in zip(states, state)]
        self.saves: list[Term] = []
        self.recalls: dict[Term, Recall] = {}
        self.output_arrays = [Term(Spec(y.shape, y.dtype)) for y in self.outputs]
        if any(tracked):
            forward = set(ancestors([*self.outputs, *(after for _, after in self.carries)])) | set(states)
            recalls = self._recallable() if keeps_outputs else {}
            kept = _worth_keeping(self.backward(range(len(outputs))).loop, forward, recalls)
            self.saves = [term for term in kept if term not in recalls]
            self.recalls = {term: recalls[term] for term in kept if term in recalls}

    def _recallable(self) -> dict[Term, Recall]:
        arrays = dict(zip(self.outputs, self.output_arrays))
        states = {before: Recall(arrays[after], before) for before, after in self.carries if after in arrays}
        return states | {y: Recall(array) for y, array in arrays.items()}

    def backward(self, present: Sequence[int]) -> Backward:
        """The backward loop, given which outputs have a gradient."""
        with self._graph.tracing():
            inputs, outputs, state = self._replay()
            seeds = {i: _like(outputs[i], Kind.SEQUENCE) for i in present if outputs[i].node}
            carried = [_like(after, Kind.STATE) for after in state if after.dtype.kind == "f"]
            starts = [(outputs[i], seed) for i, seed in seeds.items()]
            starts += zip([after for after in state if after.dtype.kind == "f"], carried)
            found = backpropagate([(y.node, Tensor(seed)) for y, seed in starts if y.node])
            gradients: list[Term | None] = []
            carries: list[tuple[Term, Term]] = []
            for x in inputs:
                g = found.get(x.node) if x.node else None
                if x.node and x.storage.kind is Kind.STATE:
                    carries.append((carried[len(carries)], (zeros_like(x) if g is None else g).storage))
                    gradients.append(carries[-1][0])
                else:
                    gradients.append(None if g is None else g.storage)

        def of_kind(kind: Kind) -> list[Term]:
            return list(dict.fromkeys(g for x, g in zip(self.inputs, gradients) if g and x.kind is kind))

        # Whatever follows a sum over rows is linear, so it can wait until the loop has ended.
        sums = _sums_over_rows(of_kind(Kind.SHARED))
        loop = Loop(carries, of_kind(Kind.SEQUENCE), of_kind(Kind.PER_ROW), sums, (), self.saves, self.recalls, True)
        return Backward(loop, seeds, gradients)

    def _replay(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The step's inputs, outputs and next state, on a fresh tape."""
        inputs = [Tensor(term, Node(term.shape) if on else None) for term, on in zip(self.inputs, self._tracked)]
        values: list[Tensor] = []
        self._extend(values, len(self._structure.lines), iter(inputs))
        return inputs, [values[i] for i in self._structure.outputs], [values[i] for i in self._structure.state]

    def _extend(self, values: list[Tensor], stop: int, inputs: Iterator[Tensor]) -> None:
        """Append the value of each further line, up to `stop`."""
        made: Origins = {}
        for line in self._structure.lines[len(values) : stop]:
            if isinstance(line, Input):
                values.append(next(inputs))
            elif isinstance(line, Seed):
                values.append(Tensor(Term(line.spec)))
            elif isinstance(line, Custom):
                parents = [values[i].node for i in line.inputs]
                values += with_rule([values[line.value].storage], parents, partial(self._custom_rule, line, values))
            else:
                operands = [values[i] for i in line.inputs]
                with recording(line.is_tracked and mode.recording):
                    is_product = isinstance(line.op, MatMul)
                    values.append(product(line.op, made, *operands) if is_product else line.op(*operands))
                    if line.is_tracked or not any(x.node for x in operands):
                        made[values[-1]] = line.op, operands

    def _custom_rule(self, line: Custom, forward: list[Tensor], arriving: dict[int, Tensor]) -> list[Tensor]:
        """Run a hand-written rule's lines again, on the real gradient."""
        later = zip(self._structure.lines[line.seed :], forward[line.seed :])
        values = [*forward[: line.seed], arriving[0]]
        self._extend(values, max(line.gradients) + 1, (x for known, x in later if isinstance(known, Input)))
        return [values[i] for i in line.gradients]


def _like(x: Tensor, kind: Kind) -> Term:
    return Term(Spec(x.shape, x.dtype), kind=kind)


def _sums_over_rows(gradients: list[Term]) -> list[Term]:
    with_rows = {term for term in ancestors(gradients) if term.has_rows}
    return [term for term in ancestors(gradients, with_rows) if not term.has_rows and with_rows & set(term.inputs)]


def _cost(term: Term) -> int:
    """How dear it is to compute a term again, next to reading it back from memory."""
    op, too_dear = term.op, MOST_RECOMPUTED + 1
    if isinstance(op, View):
        return 0
    if isinstance(op, Gather):
        return 0 if term.inputs[0].kind else 1
    if op is elementwise.ADD and any(x.op is elementwise.MULTIPLY for x in term.inputs):
        # It might fuse in one loop and not in the other, and rules such as max's need the very same bits.
        return too_dear
    return 1 if op in CHEAP or isinstance(op, Assemble | Cast | Uniform) else too_dear


def _worth_keeping(loop: Loop, forward: set[Term], recallable: Container[Term]) -> list[Term]:
    """The forward terms that the backward loop reads, less those that it can cheaply compute again."""
    reached = ancestors(loop.results, forward)
    needed = {term for term in reached if term in forward}
    costs: dict[Term, int] = {}
    saves = []
    for term in ancestors(needed)[::-1]:
        # Save what a view looks at, unless it looks at only a part.
        if term in needed and isinstance(term.op, View) and not isinstance(term.op, Slice):
            needed.add(term.inputs[0])
    for term in ancestors(needed):
        if term.kind is not None or not term.has_rows:
            costs[term] = MOST_RECOMPUTED + 1 if term.kind is Kind.STATE else 0
        else:
            costs[term] = _cost(term) + sum(costs[x] for x in set(term.inputs))
        if term in needed and costs[term] > (0 if term in recallable else MOST_RECOMPUTED):
            saves.append(term)
            costs[term] = 0
    return saves
