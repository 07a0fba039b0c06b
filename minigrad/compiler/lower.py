"""Lays out a loop as instructions. Views become offsets, and a value is computed where it is wanted.

concat([tanh(a), b[:, :4]])   ->   tanh  out=v[:, :n]  a
                                   copy  out=v[:, n:]  b[:, :4]
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from minigrad.backends.instructions import Arena, Builder, Group, Slot
from minigrad.backends.layout import INT64, ROWS, Array, Layout
from minigrad.backends.memory import CACHE_LINE
from minigrad.compiler.graph import Node, ancestors, make, rebuild
from minigrad.compiler.hoist import Stage, count_uses, hoist
from minigrad.compiler.loop import CARRY, EARLIER, PACKED, PER_ROW, SEQUENCE, SHARED, Loop
from minigrad.compiler.memory import BASES
from minigrad.compiler.trace import Result
from minigrad.core.op import Op, Summation, View
from minigrad.ops.shapes import DETACH, Assemble, Reshape, Transpose

# After the arenas come three lists of the schedule, and then the totals. Each task has its own of all these.
TOKENS, EARLIER_TOKENS, ORDER, FIRST_TOTALS = range(len(BASES), len(BASES) + 4)
UNCHECKED = 2**62


def home(node: Node) -> Array:
    """Fresh memory for a node. Rows a power of two apart would share a few cache sets, so they get a gap."""
    size = node.dtype.itemsize
    if len(node.shape) == 2 and node.shape[0] == ROWS and node.shape[1] * size % 1024 == 0:
        pitch = node.shape[1] + CACHE_LINE // size
        return Array(Slot(ROWS * pitch * size), Layout(node.shape, (pitch, 1), node.dtype))
    return Builder().new(node.shape, node.dtype)


def _packed_home(node: Node) -> Array:
    packed = home(node)
    packed.buffer.arena = Arena.PACKED
    return packed


def _without_markers(op: Op, *inputs: Node) -> Node:
    """These ops matter only to derivatives."""
    return inputs[-1] if op is DETACH or type(op) is Result else make(op, *inputs)


def _side_by_side(nodes: Sequence[Node]) -> tuple[dict[Node, Array], dict[np.dtype, int]]:
    """A place for each total in one flat array of its dtype, so one op adds up all tasks'; and the arrays' sizes."""
    sizes = dict.fromkeys((node.dtype for node in nodes), 0)
    slots = {dtype: Slot(base=base) for base, dtype in enumerate(sizes, FIRST_TOTALS)}
    places = {}
    for node in nodes:
        places[node] = Array(slots[node.dtype], Layout.dense(node.shape, node.dtype), sizes[node.dtype])
        sizes[node.dtype] += -(-math.prod(node.shape) // CACHE_LINE) * CACHE_LINE
    return places, sizes


class Lowering:
    """A loop as `groups` of instructions: the first runs before the steps, and the last one after them.

    Work that involves no row is left to eager ops. The `prologue` gives what the loop `reads` besides its inputs. The
    loop ends with `totals`, the sums over rows, and the `epilogue` makes the shared results of them: whatever follows
    such a sum is linear, so it can wait.
    """

    def __init__(self, loop: Loop, device: str) -> None:
        self.results = rebuild(loop.graph.results, {}, _without_markers)
        self._kinds = dict(zip(loop.graph.inputs, loop.input_kinds))
        self._carries = [(loop.graph.inputs[i], self.results[j]) for i, j in loop.carries]
        given = set(self._kinds)
        varying: set[Node] = set()
        for node in ancestors(self.results):
            if node.has_rows or not varying.isdisjoint(node.inputs):
                varying.add(node)
            if node.op is EARLIER or not (node in varying or isinstance(node.op, View)):
                given.add(node)
        totals = [x for x in ancestors(self.results) if not x.has_rows and any(own.has_rows for own in x.inputs)]
        self.totals, self.total_sizes = _side_by_side(totals)
        self._by_row = [pair for pair in zip(self.results, loop.result_kinds) if pair[1] is not SHARED]
        self._wanted = [*(node for node, _ in self._by_row), *totals]
        self.recipes = hoist(self._wanted, self._carries, given)

        self.build, self._enter, self._leave = Builder(device), Builder(), Builder()
        self.reads: list[tuple[Node, Slot]] = []
        self.writes = [_packed_home(node) if kind is PACKED else home(node) for node, kind in self._by_row]
        """For each result that is not shared, the caller's array. Only a packed one's layout counts."""
        self.lasting: list[Slot] = []
        """The slots with a row for each sequence, which live through all steps."""
        self._tokens = Array(Slot(ROWS * 8, TOKENS, Arena.PACKED), Layout((ROWS, 1), (1, 1), INT64))
        self._earlier = Array(Slot(ROWS * 8, EARLIER_TOKENS, Arena.PACKED), self._tokens.layout)
        self._order = Array(Slot(ROWS * 8, ORDER), self._tokens.layout)
        inside = self._emit()

        # Memory with one row for each sequence lines up with only one step's tokens.
        lasting, lines = set(self.lasting), self.build.instructions
        stepwise = [i in inside or any(x.buffer in lasting for x in line.operands) for i, line in enumerate(lines)]
        body = [Group(on, [line for _, line in run]) for on, run in groupby(zip(stepwise, lines), lambda pair: pair[0])]
        self.groups = [Group(False, self._enter.instructions), *body, Group(False, self._leave.instructions)]
        self.prologue = [node for node in ancestors(node for node, _ in self.reads) if node not in self._kinds]
        shared = [node for node, kind in zip(self.results, loop.result_kinds) if kind is SHARED]
        self.epilogue = ancestors(shared, self.totals)

    def _emit(self) -> range:
        """Emit all instructions, and return which of them belong to the recurrence."""
        build, recipes = self.build, self.recipes
        carries = {before: self._entering(before) for before, _ in self._carries}
        sums = {node: self._rows_that_last(node) for node, kind in dict.fromkeys(self._by_row) if kind is PER_ROW}
        for rows in sums.values():
            self._enter.map("zero", [rows])
        for base, (dtype, size) in enumerate(self.total_sizes.items(), FIRST_TOTALS):
            self._enter.map("zero", [Array(Slot(base=base), Layout.dense((size,), dtype))])
        homes, summed_in_place = self._choose_homes(carries), self._summed_in_place(sums | self.totals)
        packed: dict[Node, list[Array]] = {}
        for (node, kind), out in zip(self._by_row, self.writes):
            packed.setdefault(node, []).extend([out] if kind is PACKED else [])

        values: dict[Node, Array] = {}
        inside = range(0)
        for stage in Stage:
            start = len(build.instructions)
            for node, (_, op, inputs) in ((x, recipe) for x, recipe in recipes.items() if recipe.stage is stage):
                if node in summed_in_place:
                    if isinstance(op, Summation):
                        op.accumulate(build, summed_in_place[node], *(values[x] for x in inputs[:2]))
                        if inputs[2:]:
                            build.map("add", [summed_in_place[node]], [summed_in_place[node], values[inputs[2]]])
                    continue
                if isinstance(op, View):
                    values[node] = op.emit(build, values[inputs[0]])
                elif op is not None:
                    values[node] = homes[node]
                    op.lower(build, homes[node], *(values[x] for x in inputs))
                elif node in carries:
                    values[node] = homes[node]
                    build.copy(homes[node], carries[node])
                else:
                    values[node] = self._given(node, homes[node])
                for out in packed.get(node, ()):
                    build.copy(out, values[node])
            if stage is Stage.INSIDE:
                for before, after in self._carries:
                    build.copy(carries[before], values[after])
                inside = range(start, len(build.instructions))

        for node, rows in sums.items():
            if node not in summed_in_place:
                build.map("add", [rows], [rows, values[node]])
        final = iter(carries.values())
        for (node, kind), out in zip(self._by_row, self.writes):
            if kind is SEQUENCE:
                _by_row("scatter", build, values[node], [out.buffer], self._tokens)
            elif kind is not PACKED:
                rows = next(final) if kind is CARRY else sums[node]
                _by_row("scatter", self._leave, rows, [out.buffer], self._order)
        return inside

    def _read(self, node: Node, slot: Slot | None = None) -> Slot:
        self.reads.append((node, slot or Slot(is_constant=not node.has_rows)))
        return self.reads[-1][1]

    def _rows_that_last(self, node: Node) -> Array:
        rows = home(node)
        self.lasting.append(rows.buffer)
        return rows

    def _entering(self, node: Node) -> Array:
        """An input with a row for each sequence, sorted as the schedule has them."""
        rows = self._rows_that_last(node)
        _by_row("gather", self._enter, rows, [self._read(node)], self._order)
        return rows

    def _given(self, node: Node, out: Array) -> Array:
        """The value of an input, or of a node of the prologue. If it must be gathered, it goes to `out`."""
        kind = self._kinds.get(node)
        if not node.has_rows:
            return Array(self._read(node), Layout.dense(node.shape, node.dtype))
        if kind is PER_ROW:
            return self._entering(node)
        if kind is PACKED:
            out = _packed_home(node)
            self._read(node, out.buffer)
        elif kind is SEQUENCE:
            _by_row("gather", self.build, out, [self._read(node)], self._tokens)
        else:
            _by_row("gather_earlier", self.build, out, list(map(self._read, node.inputs)), self._earlier)
        return out

    def _choose_homes(self, carries: dict[Node, Array]) -> dict[Node, Array]:
        """Where to compute each node: in its packed result, its carry, its part of a concatenation, or anew."""
        recipes = self.recipes
        homes = {node: out for (node, kind), out in zip(self._by_row, self.writes) if kind is PACKED}
        read_later = {node for node, kind in self._by_row if kind in (SEQUENCE, PER_ROW)}
        for node, (stage, op, inputs) in reversed(recipes.items()):
            if stage is Stage.AFTER or (isinstance(op, View) and node in read_later):
                read_later.update(inputs)
        in_carry = set()
        for before, after in self._carries:
            stage, op, _ = recipes[after]
            if stage is Stage.INSIDE and op and after not in homes and after not in read_later:
                homes[after] = carries[before]
                in_carry.add(after)
        # A carry is read where it lies, if the recurrence alone reads it, and has done so before overwriting it.
        must_be_copied = set(self._wanted)
        written = {after: before for before, after in self._carries if homes.get(after) is carries[before]}
        overwritten: set[Node | None] = set()
        for node, (stage, op, inputs) in recipes.items():
            overwritten.add(written.get(node))
            must_be_copied.update(x for x in inputs if stage is Stage.AFTER or isinstance(op, View) or x in overwritten)
        homes |= {before: rows for before, rows in carries.items() if before not in must_be_copied}
        for node, (stage, op, inputs) in reversed(recipes.items()):
            if node not in homes:
                homes[node] = home(node)
            if isinstance(op, Assemble) and op.tiled_axis() is not None and node not in in_carry:
                for part, region in zip(inputs, op.regions):
                    is_computed_here = recipes[part].op and recipes[part].stage is stage
                    if is_computed_here and len(part.shape) == 2 and part.shape[0] == ROWS:
                        homes.setdefault(part, homes[node].sliced(region))
        return homes

    def _summed_in_place(self, sums: dict[Node, Array]) -> dict[Node, Array]:
        """The nodes that are never stored, because their op adds them straight into a total."""
        uses = count_uses(self._wanted, self.recipes)
        found: dict[Node, Array] = {}
        for node, total in sums.items():
            path = {node: total}
            _, op, inputs = self.recipes[node]
            if isinstance(op, Transpose):
                path[inputs[0]] = total.transposed(op.inverse().axes)
                op = self.recipes[inputs[0]].op
            if isinstance(op, Summation) and all(uses[x] == 1 for x in path):
                found |= path
        return found


def _by_row(kernel: str, build: Builder, x: Array, arrays: Sequence[Slot], ids: Array) -> None:
    """Gather the rows of `x` from a caller's arrays, or scatter them to one."""
    width = math.prod(x.shape) // ROWS
    rows, tables = Reshape((ROWS, width)).emit(build, x), [Array(s, Layout.dense((1, width), x.dtype)) for s in arrays]
    operands = [*tables, rows] if kernel == "scatter" else [rows, *tables]
    build.rows(kernel, *operands, ids, params=(UNCHECKED, width * x.dtype.itemsize))
