"""Cells that wrap any other cell, to regularise it or to show its insides."""

import minigrad as mg
from minigrad import Tensor, tree
from rnn.recurrence.cells import Cell, GatedCell

Stepped = tuple[tree.Tree, tree.Tree]


class Wrapper(Cell):
    """A cell with the state of the `cell` inside it."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell

    def initial_state(self, batch_size: int) -> tree.Tree:
        return self.cell.initial_state(batch_size)


class VariationalDropout(Wrapper):
    """Dropout on the input, the state's first tensor and the output, each with one mask for a whole sequence
    (Gal and Ghahramani, 2016). In a stock cell only the gates see the dropped state: its memory stays whole."""

    def __init__(self, cell: Cell, *, input: float = 0.0, state: float = 0.0, output: float = 0.0) -> None:
        super().__init__(cell)
        self.on_input, self.on_state, self.on_output = (
            mg.nn.Dropout(p, per_sequence=True) for p in (input, state, output)
        )

    def forward(self, x: tree.Tree, state: tree.Tree) -> Stepped:
        x = _on_floats(self.on_input, x)
        first, *rest = tree.leaves(state)
        dropped = tree.unflatten(state, [self.on_state(first), *rest])
        if isinstance(self.cell, GatedCell) and mg.nn.has_forward_of(self.cell, GatedCell):
            y, state = self.cell.update(self.cell.gates(x, dropped), state)
        else:
            y, state = self.cell(x, dropped)
        return _on_floats(self.on_output, y), state


def _on_floats(dropout: mg.nn.Dropout, values: tree.Tree) -> tree.Tree:
    return tree.map(lambda t: dropout(t) if t.dtype.kind == "f" else t, values)


class Zoneout(Wrapper):
    """In training, each unit of the state keeps its old value with probability `p`. In evaluation it takes
    the expected mix (Krueger et al., 2017). An output that is part of the state follows the state."""

    def __init__(self, cell: Cell, p: float = 0.1) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"the zoneout probability must be between 0 and 1, not {p}")
        super().__init__(cell)
        self.p = p

    def _mix(self, old: Tensor, new: Tensor) -> Tensor:
        if new.dtype.kind != "f":
            return new
        if self.training:
            return mg.where(mg.rand(new.shape, new.dtype) < self.p, old, new)
        return new + self.p * (old - new)

    def forward(self, x: tree.Tree, state: tree.Tree) -> Stepped:
        y, proposed = self.cell(x, state)
        mixed = tree.map(lambda new, old: self._mix(old, new), proposed, state)
        replaced = {id(new): kept for new, kept in zip(tree.leaves(proposed), tree.leaves(mixed))}
        return tree.map(lambda t: replaced.get(id(t), t), y), mixed


class WithState(Wrapper):
    """Outputs (output, state), so that `unroll` returns the state at every step, as (batch, time, ...)."""

    def forward(self, x: tree.Tree, state: tree.Tree) -> Stepped:
        y, state = self.cell(x, state)
        return (y, state), state


class WithGates(Wrapper):
    """Outputs (output, gates) for a stock cell: a named tuple, (batch, time, hidden_size) each after `unroll`."""

    cell: GatedCell

    def __init__(self, cell: GatedCell) -> None:
        if not mg.nn.has_forward_of(cell, GatedCell):
            raise TypeError(f"{type(cell).__name__} has a forward of its own; return its gates as outputs instead")
        super().__init__(cell)

    def forward(self, x: Tensor, state: tree.Tree) -> Stepped:
        y, following = self.cell(x, state)
        return (y, self.cell.gates(x, state)), following  # a step program computes the gates only once
