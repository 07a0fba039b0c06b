"""Calls a step once on tensors that hold no data, and writes down its ops."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minigrad import eager, tree
from minigrad.arrays import INT64, ROWS, Shape, rows_axis
from minigrad.gradients import recording
from minigrad.loops.effects import SideEffectError
from minigrad.loops.plain import Step, call_step
from minigrad.loops.rows import Spec, over_rows, sized
from minigrad.ops.base import Op
from minigrad.ops.indexing import GATHER, PICKS_THAT_REPEAT, Gather
from minigrad.ops.shapes import Reshape, Transpose
from minigrad.random import StepNoise
from minigrad.tape import Setting, mode
from minigrad.tensors import Tensor, apply, record


class Kind(Enum):
    SEQUENCE = auto()  # new at every step
    STATE = auto()  # carried from step to step
    SHARED = auto()  # one value for all rows and steps, such as a weight
    PER_ROW = auto()  # one value for each row, such as attention memory

    __hash__ = object.__hash__


class Input(NamedTuple):
    kind: Kind
    spec: Spec


class Line(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    is_tracked: bool


class Seed(NamedTuple):
    """The gradient that a hand-written rule receives. The rule's own lines follow it."""

    spec: Spec


class Custom(NamedTuple):
    """The value of line `value`, whose gradient reaches `inputs` by the rule that starts at line `seed`."""

    value: int
    seed: int
    inputs: tuple[int, ...]
    gradients: tuple[int, ...]


class Structure(NamedTuple):
    """All that a plan depends on. It holds no values, and no batch size or length."""

    lines: tuple[Input | Line | Seed | Custom, ...]
    outputs: tuple[int, ...]
    state: tuple[int, ...]


class Untraceable(BaseException):
    """The step needs the plain loop. Not an Exception, so that the step's own handlers let it through."""


class Identity:
    """Stands for a tracer in its symbols, which must not keep the tracer alive."""

    def __init__(self, device: str) -> None:
        self.device = device


class Symbol:
    """The storage of a traced tensor."""

    __slots__ = ("dtype", "line", "shape", "spec", "tracer")

    def __init__(self, tracer: Identity, line: int, spec: Spec, shape: Shape) -> None:
        self.tracer, self.line, self.spec, self.shape, self.dtype = tracer, line, spec, shape, spec.dtype

    @property
    def layout(self) -> NoReturn:
        raise SideEffectError("kept one of its tensors, which is now used outside that call of the step")

    buffer = strides = layout

    @property
    def device(self) -> str:
        return self.tracer.device


class Trace(NamedTuple):
    """A step's structure, and what to bind to it after the sequences and the state."""

    structure: Structure
    output_tree: tree.Tree
    captured: list[Tensor | bool]
    """Tensors, or for random keys, whether they are per sequence."""

    @property
    def is_random(self) -> bool:
        return bool in map(type, self.captured)


class Tracer:
    """Takes the ops of a step. Those that involve no traced tensor run at once: they are the same at every
    step, so this hoists them."""

    def __init__(self, batch: int, tokens: int, device: str) -> None:
        self.batch, self.tokens, self.identity = batch, tokens, Identity(device)
        self.lines: list[Input | Line | Seed | Custom] = []
        self.captured: list[Tensor | bool] = []
        self.invariants: dict[Tensor, tuple[Op, Sequence[Tensor], bool]] = {}
        self.has_read_values = False
        self._known: dict[tuple[int, Spec], int] = {}
        self._computed: dict[tuple[Any, ...], Tensor] = {}

    def run(self, step: Step, xs: tree.Tree, state: tree.Tree) -> Trace:
        x = tree.map(lambda t: self._input(Kind.SEQUENCE, Spec((ROWS, *t.shape[2:]), t.dtype)), xs)
        state = tree.map(lambda t: self._input(Kind.STATE, Spec((ROWS, *t.shape[1:]), t.dtype)), state)
        with Setting("tracer", self), Setting("noise", StepNoise(self.batch, self._keys, itertools.count())):
            y, state = call_step(step, x, state, self.batch)
        outputs, state = (tuple(map(self._result, tree.leaves(t))) for t in (y, state))
        return Trace(Structure(tuple(self.lines), outputs, state), tree.structure(y), self.captured)

    def apply(self, op: Op, inputs: Sequence[Tensor]) -> Tensor:
        values = [x.storage for x in inputs]
        if Symbol not in map(type, values):
            key = (op, mode.recording, *map(_identity, inputs))
            if key not in self._computed:
                self._computed[key] = record(op, eager.evaluate(op, values), values, inputs)
                self.invariants[self._computed[key]] = op, inputs, mode.recording
            return self._computed[key]
        specs = tuple([x.spec if type(x) is Symbol else (x.shape, x.dtype) for x in values])
        general, readings, spec, shape = over_rows(op, specs, self.batch) or self.refuse("mixes rows of the batch")
        if (
            general is GATHER
            and len(readings[0].shape) == 2
            and PICKS_THAT_REPEAT * readings[0].shape[0] <= self.tokens
        ):
            general = Gather(repeats=True)
        self.lines.append(Line(general, tuple(map(self._line_of, inputs, readings)), mode.recording))
        return Tensor(Symbol(self.identity, len(self.lines) - 1, spec, shape))

    def detach(self, x: Tensor) -> Tensor:
        with recording(False):
            return self.apply(Reshape(x.shape), [x])

    def attach_rule(
        self, y: Tensor, inputs: Sequence[Tensor], rule: Callable[[Tensor], Sequence[Tensor | None]]
    ) -> Tensor | None:
        """`y` with a hand-written gradient rule, which is traced now; or None if `y` is not traced."""
        if type(y.storage) is not Symbol:
            self.has_read_values = True  # a replay would not know the rule
            return None
        seed, spec = len(self.lines), y.storage.spec
        self.lines.append(Seed(spec))
        with recording(False):
            gradients = rule(Tensor(Symbol(self.identity, seed, spec, y.shape)))
        lines = []
        for x, g in zip(inputs, gradients):
            if g is not None:
                if type(g.storage) is not Symbol:
                    self.refuse("has a custom gradient that does not depend on the step")
                is_per_row = x.ndim == g.ndim and x.shape[0] != 1
                shape = (g.storage.spec.shape[0], *x.shape[1:]) if is_per_row else x.shape
                lines.append((self._line_of(x, Spec(shape, x.dtype)), g.storage.line))
        self.lines.append(Custom(y.storage.line, seed, tuple(x for x, _ in lines), tuple(g for _, g in lines)))
        return Tensor(Symbol(self.identity, len(self.lines) - 1, spec, y.shape))

    def read(self, x: Tensor) -> None:
        if type(x.storage) is Symbol and x.storage.tracer is self.identity:
            self.refuse("reads or branches on a tensor's values")
        self.has_read_values = True

    def refuse(self, reason: str) -> NoReturn:
        raise Untraceable(reason)

    def _input(self, kind: Kind, spec: Spec) -> Tensor:
        self.lines.append(Input(kind, spec))
        return Tensor(Symbol(self.identity, len(self.lines) - 1, spec, sized(spec.shape, self.batch)))

    def _keys(self, per_sequence: bool) -> Tensor:
        self.captured.append(per_sequence)
        return self._input(Kind.PER_ROW if per_sequence else Kind.SEQUENCE, Spec((ROWS, 1), INT64))

    def _line_of(self, x: Tensor, spec: Spec) -> int:
        if type(x.storage) is Symbol:
            return x.storage.line if x.storage.tracer is self.identity else x.storage.layout
        if (key := (_identity(x), spec)) not in self._known:
            op, inputs, is_tracked = self.invariants.get(x, (None, (), False))
            if isinstance(op, Transpose) and op.swaps_last and max(spec.shape[-2:]) < ROWS:
                # Capturing `w` rather than `w.T` lets the program read it, and write its gradient, as it lies.
                source = self._line_of(inputs[0], Spec(*op.infer(spec)))
                self.lines.append(Line(op, (source,), is_tracked))
            else:
                self.captured.append(x)
                self.lines.append(Input(Kind.SHARED if rows_axis(spec.shape) is None else Kind.PER_ROW, spec))
            self._known[key] = len(self.lines) - 1
        return self._known[key]

    def _result(self, y: Tensor) -> int:
        spec = Spec((ROWS, *y.shape[1:]), y.dtype)
        if type(y.storage) is Symbol and y.storage.spec != spec:
            self.refuse("returns a tensor whose first axis is not the batch")
        return self._line_of(y, spec)


def _identity(x: Tensor) -> int:
    """Equal for one tensor, and for constants with one storage, such as a number that is used twice."""
    return id(x.storage if type(x) is Tensor and x.node is None else x)


def agree(first: Trace, second: Trace) -> bool:
    """Whether two traces do the same ops on the same values."""
    pairs = zip(first.captured, second.captured)
    return first.structure == second.structure and all(a is b or np.array_equal(a, b, equal_nan=True) for a, b in pairs)


class Replay:
    """Gives a trace again without calling the step. It holds parameters weakly and reads them afresh."""

    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self._trace = trace._replace(captured=[])
        self._steps: list[tuple[Any, ...]] = []
        numbers: dict[Tensor, int] = {}
        self._captured = [x if isinstance(x, bool) else self._number(x, tracer, numbers) for x in trace.captured]

    def _number(self, x: Tensor, tracer: Tracer, numbers: dict[Tensor, int]) -> int:
        """The index of the step that gives `x`, which is added if need be."""
        if x not in numbers:
            if x in tracer.invariants:
                op, inputs, is_tracked = tracer.invariants[x]
                self._steps.append((op, [self._number(y, tracer, numbers) for y in inputs], is_tracked))
            else:
                self._steps.append((None, (lambda: x) if type(x) is Tensor else weakref.ref(x), (x.shape, x.dtype)))
            numbers[x] = len(self._steps) - 1
        return numbers[x]

    def sources(self) -> list[Tensor]:
        """The tensors that the step captured, before any op on them."""
        return [source() for op, source, _ in self._steps if op is None]

    def __call__(self) -> Trace | None:
        """The trace, or None if a captured parameter is gone or has another dtype."""
        values: list[Tensor] = []
        for op, source, detail in self._steps:
            if op is None:
                x = source()
                if x is None or (x.shape, x.dtype) != detail:
                    return None
            elif detail == mode.recording:
                x = apply(op, [values[i] for i in source])
            else:
                x = apply(op, [values[i].detach() for i in source])
            values.append(x)
        captured = [i if isinstance(i, bool) else values[i] for i in self._captured]
        return Trace(self._trace.structure, self._trace.output_tree, captured)
