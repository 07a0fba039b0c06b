"""Lays out a loop as instructions. Views become offsets, and a value is computed where it is wanted."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from minigrad.arrays import INT64, ROWS, Array, Layout
from minigrad.backends import backend
from minigrad.backends.memory import CACHE_LINE
from minigrad.instructions import Arena, Builder, Group, Instruction, Slot
from minigrad.loops.graph import Loop, Recall, Term, ancestors
from minigrad.loops.hoist import Stage, count_uses, hoist
from minigrad.loops.placement import BASES, Space, place_temporaries
from minigrad.loops.trace import Kind
from minigrad.ops.base import Summation, View
from minigrad.ops.shapes import Assemble, Reshape, Transpose

TOKENS, EARLIER, ORDER, FIRST_TOTALS = range(len(BASES), len(BASES) + 4)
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


def _side_by_side(terms: Sequence[Term]) -> tuple[dict[Term, Array], dict[np.dtype, int]]:
    """A place for each total in one flat array of its dtype, so one op adds up all tasks'; and the arrays' sizes."""
    sizes = dict.fromkeys((term.dtype for term in terms), 0)
    slots = {dtype: Slot(base=base) for base, dtype in enumerate(sizes, FIRST_TOTALS)}
    places = {}
    for term in terms:
        places[term] = Array(slots[term.dtype], Layout.dense(term.shape, term.dtype), sizes[term.dtype])
        sizes[term.dtype] += -(-math.prod(term.shape) // CACHE_LINE) * CACHE_LINE
    return places, sizes


class StepProgram:
    """A loop that is ready to run. After the arenas and the schedule, its bases are: the task's totals of
    each dtype; the arrays of `reads`; the `packs`; and the outputs, final carries and row totals."""

    def __init__(self, loop: Loop, saved: dict[Term, Array], device: str) -> None:
        self.loop = loop
        self.reads: list[Term] = []
        self.recipes, self._build = hoist(loop), Builder(device)
        self._enter, self._leave = Builder(), Builder()
        self._read_slots: list[Slot] = []
        self._lasting: list[Slot] = []
        self._tokens = Array(Slot(ROWS * 8, TOKENS, Arena.SEQUENCE), Layout((ROWS, 1), (1, 1), INT64))
        self._earlier = Array(Slot(ROWS * 8, EARLIER, Arena.SEQUENCE), self._tokens.layout)
        self._order = Array(Slot(ROWS * 8, ORDER), self._tokens.layout)
        self.totals, self.total_sizes = _side_by_side(loop.totals)
        written = [Slot() for _ in (*loop.outputs, *loop.carries, *loop.row_totals)]
        body = self._lower(saved, written)

        first = FIRST_TOTALS + len(self.total_sizes)
        for base, slot in enumerate([*self._read_slots, *(slot for slot, *_ in self._build.packs), *written], first):
            slot.base = base
        self.packs = [(self.reads[matrix.buffer.base - first], matrix, pack) for _, matrix, pack in self._build.packs]
        self.befores = [x for x, _ in loop.carries]
        self.prologue = [term for term in ancestors(self.reads) if term.op or term.literal]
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
            _by_row("gather", self._enter, carry, [self._read(before)], self._order)
        sums = {term: self._rows_that_last(term, next(slots)) for term in loop.row_totals}
        sums |= self.totals
        for term in loop.row_totals:
            self._enter.map("zero", [sums[term]])
        for base, (dtype, size) in enumerate(self.total_sizes.items(), FIRST_TOTALS):
            self._enter.map("zero", [Array(Slot(base=base), Layout.dense((size,), dtype))])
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
                elif term in loop.recalls:
                    values[term] = self._recalled(homes[term], loop.recalls[term])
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
            _by_row("scatter", build, values[term], [slot], self._tokens)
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
            _by_row("scatter", self._leave, rows, [result], self._order)
        return rows

    def _input(self, term: Term, homes: dict[Term, Array]) -> Array:
        if term.kind is Kind.SHARED:
            return Array(self._read(term), Layout.dense(term.shape, term.dtype))
        if term.kind is Kind.SEQUENCE:
            _by_row("gather", self._build, homes[term], [self._read(term)], self._tokens)
            return homes[term]
        rows = self._rows_that_last(term)
        _by_row("gather", self._enter, rows, [self._read(term)], self._order)
        return rows

    def _recalled(self, home: Array, recall: Recall) -> Array:
        if recall.initial is None:
            _by_row("gather", self._build, home, [self._read(recall.outputs)], self._tokens)
        else:
            _by_row("gather_earlier", self._build, home, list(map(self._read, recall)), self._earlier)  # type: ignore[arg-type]
        return home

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


def _by_row(kernel: str, build: Builder, x: Array, arrays: Sequence[Slot], ids: Array) -> None:
    """Gather the rows of `x` from a caller's arrays, or scatter them to one."""
    width = math.prod(x.shape) // ROWS
    rows, tables = Reshape((ROWS, width)).view(build, x), [Array(s, Layout.dense((1, width), x.dtype)) for s in arrays]
    operands = [*tables, rows] if kernel == "scatter" else [rows, *tables]
    build.rows(kernel, *operands, ids, params=(UNCHECKED, width * x.dtype.itemsize))
