"""A step as a graph of terms, on which the ordinary ops and the ordinary tape can run."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

from minigrad.arrays import Array, rows_axis
from minigrad.gradients import recording
from minigrad.loops.rows import Spec
from minigrad.loops.trace import Kind
from minigrad.ops.base import Op
from minigrad.ops.shapes import Reshape, Slice, Transpose
from minigrad.tape import Setting
from minigrad.tensors import Tensor, record

_numbers = itertools.count()


class Term:
    """One value of a step: an input of some kind, or an op on older terms. One that is both precedes the loop."""

    device = "cpu"  # a graph serves any device, and a plan moves its literals

    def __init__(self, spec: Spec, op: Op | None = None, inputs: Sequence[Term] = (), kind: Kind | None = None) -> None:
        self.shape, self.dtype = spec
        self.op, self.inputs, self.kind, self.number = op, tuple(inputs), kind, next(_numbers)
        self.literal: Array | None = None
        """The value of a number that a gradient rule brought in."""

    @property
    def layout(self) -> Term:
        return self

    @property
    def has_rows(self) -> bool:
        return rows_axis(self.shape) is not None

    @property
    def is_transposed(self) -> bool:
        if isinstance(self.op, Slice):
            return self.inputs[0].is_transposed
        return isinstance(self.op, Transpose) and self.op.swaps_last


def ancestors(terms: Iterable[Term], given: Container[Term] = ()) -> list[Term]:
    """The terms and all that they are computed from, oldest first. The search stops at `given` terms."""
    found, waiting = set(), list(terms)
    while waiting:
        term = waiting.pop()
        if term not in found:
            found.add(term)
            waiting += () if term in given else term.inputs
    return sorted(found, key=lambda term: term.number)


class Graph:
    """A tracer that makes terms. The same op on the same terms gives the same term."""

    def __init__(self) -> None:
        self._terms: dict[object, Term] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with Setting("tracer", self), recording(True):
            yield

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> Tensor:
        terms = [self.term_of(x) for x in inputs]
        return record(op, self._simplified(op, terms), terms, inputs)

    def term_of(self, x: Tensor) -> Term:
        if isinstance(x.storage, Term):
            return x.storage
        if x.storage not in self._terms:
            self._terms[x.storage] = Term(Spec(x.shape, x.dtype), kind=Kind.SHARED)
            self._terms[x.storage].literal = x.storage
        return self._terms[x.storage]

    def _simplified(self, op: Op, inputs: list[Term]) -> Term:
        first = inputs[0]
        if isinstance(op, Reshape) and op.shape == first.shape:
            return first
        if isinstance(op, Transpose) and first.op == op.inverse():
            return first.inputs[0]
        if (op, *inputs) not in self._terms:
            self._terms[op, *inputs] = Term(Spec(*op.infer(*inputs)), op, inputs)
        return self._terms[op, *inputs]


class Recall(NamedTuple):
    """Where a backward loop finds a forward value that needs no saving. The terms stand for whole arrays."""

    outputs: Term
    initial: Term | None = None
    """Given if the value is a state: the output of the step before, or at first this."""


class Loop(NamedTuple):
    """What a loop computes. The forward and the backward loop both have this form."""

    carries: Sequence[tuple[Term, Term]]
    """Each state before and after a step."""
    outputs: Sequence[Term] = ()
    row_totals: Sequence[Term] = ()
    """Summed over steps."""
    totals: Sequence[Term] = ()
    """Summed over steps and rows."""
    saves: Sequence[Term] = ()
    """Kept for the backward loop."""
    loads: Sequence[Term] = ()
    """Kept by the forward loop."""
    recalls: Mapping[Term, Recall] = MappingProxyType({})
    is_backward: bool = False

    @property
    def results(self) -> list[Term]:
        return [
            *(after for _, after in self.carries),
            *self.outputs,
            *self.row_totals,
            *self.totals,
            *self.saves,
        ]
