"""Gives a loop's temporary slots their addresses, reusing memory so that a step stays in the cache."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from minigrad.backends.instructions import Arena, Group, Slot
from minigrad.backends.layout import ROWS
from minigrad.backends.memory import CACHE_LINE

BASES = {Arena.STEP: 0, Arena.BLOCK: 1}


def _whole_lines(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE


def _extent(slot: Slot) -> tuple[int, int]:
    return _whole_lines(slot.pitch), _whole_lines(slot.nbytes % ROWS)


class Space:
    """One arena's memory: so many bytes for each row, and so many more."""

    def __init__(self, arena: Arena, slots: Iterable[Slot] = ()) -> None:
        self.arena, self.per_row, self.fixed = arena, 0, 0
        self._free: dict[tuple[int, int], list[Slot]] = defaultdict(list)
        for slot in slots:
            self.place(slot)

    def nbytes(self, rows: int) -> int:
        return self.per_row * rows + self.fixed

    def place(self, slot: Slot) -> None:
        slot.arena, slot.base = self.arena, BASES[self.arena]
        per_row, fixed = extent = _extent(slot)
        if self._free[extent]:
            previous = self._free[extent].pop()
            slot.place, slot.offset = previous.place, previous.offset
        else:
            slot.place, slot.offset = self.per_row, self.fixed
            self.per_row += per_row
            self.fixed += fixed + 5 * CACHE_LINE  # staggered, so that slots do not share cache sets

    def release(self, slot: Slot) -> None:
        self._free[_extent(slot)].append(slot)


def place_temporaries(groups: Sequence[Group], step: Space, block: Space) -> None:
    """Place every slot that has no address yet. One that outlives its step needs room for a whole block."""
    touches: dict[Slot, list[tuple[int, int]]] = defaultdict(list)
    for g, group in enumerate(groups):
        for i, instruction in enumerate(group.instructions):
            for x in instruction.operands:
                if x.buffer.base < 0:
                    touches[x.buffer].append((g, i))

    events = []
    for number, (slot, (first, *_, last)) in enumerate((slot, [at[0], *at]) for slot, at in touches.items()):
        space = step if first[0] == last[0] and groups[first[0]].stepwise else block
        if space is block:  # a stepwise group repeats, so it needs the slot from its start to its end
            first = (first[0], 0) if groups[first[0]].stepwise else first
            last = (last[0], len(groups[last[0]].instructions)) if groups[last[0]].stepwise else last
        events += [(first, False, number, slot, space), (last, True, number, slot, space)]
    for _, is_end, _, slot, space in sorted(events):
        (space.release if is_end else space.place)(slot)
