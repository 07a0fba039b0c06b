"""Rows of a table that remember where they came from, so that a loop over them can look them up itself."""

from minigrad.core.mode import mode
from minigrad.core.tensor import Tensor
from minigrad.ops.indexing import GATHER

PICKS_THAT_REPEAT = 2
"""How many times as many picks as rows there must be, for multiplying the table to beat multiplying the picks."""


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """table (count, width) and ids (...) -> (..., width)."""
    return GATHER(table, ids.reshape(ids.size, 1)).reshape(*ids.shape, table.shape[1])


class Lookup(Tensor):
    """The result of `look_up`. A loop that takes `ids` instead turns its input projection into a look-up too."""

    __slots__ = ("_is_bypassed", "_origin", "ids", "table")

    def __init__(self, table: Tensor, ids: Tensor) -> None:
        rows = look_up(table, ids)
        super().__init__(rows.storage, rows.node)
        self.table, self.ids, self._is_bypassed = table, ids, False
        self._origin = table.storage, table.node if rows.node else None, rows.node, mode.tape_start

    def bypass(self) -> bool:
        """Whether looking the rows up again pays, and gives the same values and gradients. If so, the caller does."""
        table = self.table
        if self._origin != (table.storage, table.node if mode.recording else None, self.node, mode.tape_start):
            return False
        if PICKS_THAT_REPEAT * len(table) > self.ids.size or (self.node and self.node.retained):
            return False
        self._is_bypassed = True
        return True

    def retain_grad(self) -> None:
        if self._is_bypassed and self.node:
            raise RuntimeError("call retain_grad() on embedded tokens before they go into a loop")
        super().retain_grad()
