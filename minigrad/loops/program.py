"""Lays out a loop as instructions. Views become offsets, and a value is computed where it is wanted."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from minigrad.arrays import INT64, ROWS, Array, Layout, Shape
from minigrad.backends import backend
from minigrad.backends.memory import CACHE_LINE
from minigrad.instructions import Arena, Builder, Group, Instruction, Slot
from minigrad.loops.graph import Loop, Term
from minigrad.loops.hoist import Stage, count_uses, hoist
from minigrad.loops.placement import BASES, Space, place_temporaries
from minigrad.loops.trace import Kind
from minigrad.ops.base import Summation, View
from minigrad.ops.shapes import Assemble, Reshape, Transpose

TOKENS, ORDER, FIRST_ARRAY = range(len(BASES), len(BASES) + 3)
UNCHECKED = 2**62


def _home(term: Term) -> Array:
    """Fresh memory for a term. Rows a power of two apart would share a few cache sets, so they get a gap."""
    size = term.dtype.itemsize
    if len(term.shape) == 2 and term.shape[0] == ROWS and term.shape[1] * size % 1024 == 0:
        pitch = term.shape[1] + CACHE_LINE // size
        return Array(Slot(ROWS * pitch * size), Layout(term.shape, (pitch, 1), term.dtype))
    return Builder().new(term.shape, term.dtype)


def saved_homes(terms: Sequence[Term]) -> tuple[dict[Term, Array], Space]:
    """Where the forward loop leaves these terms, and the backward loop finds them."""
    homes = {term: _home(term) for term in terms}
    return homes, Space(Arena.SEQUENCE, [home.buffer for home in homes.values()])


class StepProgram:
    """A loop that is ready to run. After the arenas and the schedule, its bases are: the arrays of `reads`;
    the outputs, final carries and row totals; the totals; and the `packs`."""

    def __init__(self, loop: Loop, saved: dict[Term, Array], device: str) -> None:
        self.loop = loop
        self.reads: list[Term] = []
        self.recipes, self._build = hoist(loop), Builder(device)
        self._enter, self._leave = Builder(), Builder()
        self._read_slots: list[Slot] = []
        self._lasting: list[Slot] = []
        self._tokens = Array(Slot(ROWS * 8, TOKENS, Arena.SEQUENCE), Layout((ROWS, 1), (1, 1), INT64))
        self._order = Array(Slot(ROWS * 8, ORDER), self._tokens.layout)
        written = [Slot() for _ in (*loop.outputs, *loop.carries, *loop.row_totals, *loop.totals)]
        body = self._lower(saved, written)

        external = [*self._read_slots, *written, *(slot for slot, _ in self._build.packs)]
        for base, slot in enumerate(external, FIRST_ARRAY):
            slot.base = base
        self.packs = [(self.reads[matrix.buffer.base - FIRST_ARRAY], matrix) for _, matrix in self._build.packs]
        self.step, self.block = Space(Arena.STEP, self._lasting), Space(Arena.BLOCK)
        self.groups = [Group(stepwise, [line for _, line in run]) for stepwise, run in groupby(body, lambda x: x[0])]
        place_temporaries(self.groups, self.step, self.block)
        ends = [Group(False, build.instructions) for build in (self._enter, self._leave)]
        self.native = backend(device).LoopProgram([ends[0], *self.groups, ends[1]], loop.is_backward)

    def _lower(self, saved: dict[Term, Array], written: list[Slot]) -> list[tuple[bool, Instruction]]:
        """The instructions of a step, each with whether it must run one step at a time."""
        loop, build, recipes, slots = self.loop, self._build, self.recipes, iter(written)
        outputs = list(zip(loop.outputs, slots))
        carries = {before: self._rows_that_last(before, next(slots)) for before, _ in loop.carries}
        for before, carry in carries.items():
            _gather(self._enter, carry, self._read(before), self._order)
        sums = {term: self._rows_that_last(term, next(slots)) for term in loop.row_totals}
        sums |= {term: Array(next(slots), Layout.dense(term.shape, term.dtype)) for term in loop.totals}
        for total in sums.values():
            self._enter.map("zero", [total])
        homes = self._choose_homes(saved, carries)
        summed_in_place = self._summed_in_place(sums)

        values: dict[Term, Array] = {}
        inside = range(0)
        for stage in Stage:
            start = len(build.instructions)
            for term, (_, op, inputs) in ((t, recipe) for t, recipe in recipes.items() if recipe.stage is stage):
                if term in summed_in_place:
                    if isinstance(op, Summation):
                        op.accumulate(build, summed_in_place[term], *(values[x] for x in inputs[:2]))
                        if inputs[2:]:
                            build.map("add", [summed_in_place[term]], [summed_in_place[term], values[inputs[2]]])
                    continue
                if term in loop.loads:
                    values[term] = saved[term]
                elif isinstance(op, View):
                    values[term] = op.view(build, values[inputs[0]])
                elif op is not None:
                    values[term] = homes[term]
                    op.lower(build, homes[term], *(values[x] for x in inputs))
                elif term in carries:
                    values[term] = homes[term]
                    build.copy(homes[term], carries[term])
                else:
                    values[term] = self._input(term, homes)
                if term in loop.saves:
                    build.copy(saved[term], values[term])
            if stage is Stage.INSIDE:
                for before, after in loop.carries:
                    build.copy(carries[before], values[after])
                inside = range(start, len(build.instructions))
        for term, slot in outputs:
            _scatter(build, slot, values[term], self._tokens)
        for term in loop.row_totals:
            if term not in summed_in_place:
                build.map("add", [sums[term]], [sums[term], values[term]])

        # Memory with one row for each sequence lines up with only one step's tokens.
        lasting = set(self._lasting)
        return [
            (i in inside or any(x.buffer in lasting for x in line.operands), line)
            for i, line in enumerate(build.instructions)
        ]

    def _read(self, term: Term) -> Slot:
        self.reads.append(term)
        self._read_slots.append(Slot(is_constant=term.kind is Kind.SHARED))
        return self._read_slots[-1]

    def _rows_that_last(self, term: Term, result: Slot | None = None) -> Array:
        """Memory with a row for each sequence, which the loop writes to `result` when it ends."""
        rows = self._build.new(term.shape, term.dtype)
        self._lasting.append(rows.buffer)
        if result is not None:
            _scatter(self._leave, result, rows, self._order)
        return rows

    def _input(self, term: Term, homes: dict[Term, Array]) -> Array:
        if term.kind is Kind.SHARED:
            return Array(self._read(term), Layout.dense(term.shape, term.dtype))
        if term.kind is Kind.SEQUENCE:
            _gather(self._build, homes[term], self._read(term), self._tokens)
            return homes[term]
        rows = self._rows_that_last(term)
        _gather(self._enter, rows, self._read(term), self._order)
        return rows

    def _choose_homes(self, saved: dict[Term, Array], carries: dict[Term, Array]) -> dict[Term, Array]:
        """Where to compute each term: in its saved place, its carry, its part of a concatenation, or anew."""
        recipes, loop = self.recipes, self.loop
        homes = {term: saved[term] for term in loop.saves}
        read_later = {*loop.outputs, *loop.row_totals}
        for term, (stage, op, inputs) in reversed(recipes.items()):
            if stage is Stage.AFTER or (isinstance(op, View) and term in read_later):
                read_later.update(inputs)
        in_carry = set()
        for before, after in loop.carries:
            stage, op, _ = recipes[after]
            if stage is Stage.INSIDE and op and after not in homes and after not in read_later:
                homes[after] = carries[before]
                in_carry.add(after)
        for term, (stage, op, inputs) in reversed(recipes.items()):
            if term not in homes:
                homes[term] = _home(term)
            if isinstance(op, Assemble) and op.tiled_axis() is not None and term not in in_carry:
                for part, region in zip(inputs, op.regions):
                    if (
                        recipes[part].op
                        and recipes[part].stage is stage
                        and len(part.shape) == 2
                        and part.shape[0] == ROWS
                    ):
                        homes.setdefault(part, homes[term].sliced(region))
        return homes

    def _summed_in_place(self, sums: dict[Term, Array]) -> dict[Term, Array]:
        """The terms that are never stored, because their op adds them straight into a total."""
        uses = count_uses(self.loop, self.recipes)
        found: dict[Term, Array] = {}
        for term, total in sums.items():
            path = {term: total}
            _, op, inputs = self.recipes[term]
            if isinstance(op, Transpose):
                path[inputs[0]] = total.transposed(op.inverse().axes)
                op = self.recipes[inputs[0]].op
            if isinstance(op, Summation) and all(uses[x] == 1 for x in path):
                found |= path
        return found


def _flat_rows(build: Builder, x: Array) -> tuple[Array, Shape, np.dtype]:
    width = math.prod(x.shape) // ROWS
    return Reshape((ROWS, width)).view(build, x), (1, width), x.dtype


def _gather(build: Builder, out: Array, source: Slot, ids: Array) -> None:
    rows, shape, dtype = _flat_rows(build, out)
    table = Array(source, Layout.dense(shape, dtype))
    build.rows("gather", rows, table, ids, params=(UNCHECKED, shape[1] * dtype.itemsize))


def _scatter(build: Builder, target: Slot, x: Array, ids: Array) -> None:
    rows, shape, dtype = _flat_rows(build, x)
    table = Array(target, Layout.dense(shape, dtype))
    build.rows("scatter", table, rows, ids, params=(UNCHECKED, shape[1] * dtype.itemsize))
