"""Layers add depth and direction to any cell."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import tree
from minigrad.nn import Module, Parameter
from rnn.recurrence.cells import Cell, GRUCell, LSTMCell, RNNCell
from rnn.recurrence.state import LayerState
from rnn.recurrence.unrolling import unroll


class Recurrent(Module):
    """A stack of any cells, each reading the outputs of the one below, with `dropout` in between.

    `backward` gives each layer a second cell that runs from right to left, and the two outputs are joined
    along the last axis. `bidirectional=True` makes those cells as copies of the first ones.
    """

    def __init__(
        self,
        cells: Cell | Sequence[Cell],
        backward: Cell | Sequence[Cell] = (),
        *,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self.cells = [cells] if isinstance(cells, Cell) else list(cells)
        self.backward_cells = [backward] if isinstance(backward, Cell) else list(backward)
        if not self.cells or not all(isinstance(cell, Cell) for cell in self.cells + self.backward_cells):
            raise TypeError("Recurrent takes one or more rnn.Cell objects")
        if bidirectional and not self.backward_cells:
            self.backward_cells = copy.deepcopy(self.cells)
        if len(self.backward_cells) not in (0, len(self.cells)):
            raise ValueError(f"{len(self.cells)} layers need as many backward cells, not {len(self.backward_cells)}")
        self.dropout = mg.nn.Dropout(dropout)
        if dropout and len(self.cells) == 1:
            warnings.warn(
                f"dropout={dropout} does nothing here: it acts between layers, and there is only one. "
                "To drop a cell's input, state or output, wrap it in rnn.VariationalDropout",
                stacklevel=2 + isinstance(self, _Stock),
            )

    @property
    def num_layers(self) -> int:
        return len(self.cells)

    @property
    def bidirectional(self) -> bool:
        return bool(self.backward_cells)

    def members(self) -> Iterator[tuple[str, Parameter | Module]]:
        for k in range(len(self.cells)):
            for suffix, cell in zip(("", "_reverse"), [self.cells[k], *self.backward_cells[k : k + 1]]):
                yield from ((f"{name}_l{k}{suffix}", p) for name, p in cell.named_parameters())
        own = ("cells", "backward_cells", "dropout")
        yield from ((name, member) for name, member in super().members() if name.partition(".")[0] not in own)

    def _cell_parameter(self, name: str) -> Parameter | Module | None:
        is_possible = "_l" in name and "dropout" in vars(self) and name not in vars(self)
        return dict(self.members()).get(name) if is_possible else None

    def __getattr__(self, name: str) -> Any:
        """A parameter by its state-dict name, such as `weight_ih_l0`."""
        if (parameter := self._cell_parameter(name)) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return parameter

    def __setattr__(self, name: str, value: Any) -> None:
        if self._cell_parameter(name) is not None:
            raise AttributeError(f"{name} belongs to a cell: use {name}.assign(), or set it on the cell in .cells")
        super().__setattr__(name, value)

    def forward(
        self,
        x: tree.Tree,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        checkpoint: bool = False,
        eager: bool = False,
    ) -> tuple[tree.Tree, LayerState]:
        """x (batch, time, features) -> the top layer's outputs (batch, time, directions * size), and the final
        `LayerState`. `state` is a `LayerState`, or PyTorch's stacked h or (h, c). See `unroll` for the rest."""
        start = self.checked_state(state)
        run = partial(unroll, lengths=lengths, resets=resets, checkpoint=checkpoint, eager=eager)
        forward, backward = [], []
        for k, cell in enumerate(self.cells):
            below = tree.map(self.dropout, x) if k else x
            x, final = run(cell, below, start.forward[k])
            forward.append(final)
            if self.backward_cells:
                reversed_x, final = run(self.backward_cells[k], below, start.backward[k], reverse=True)
                backward.append(final)
                x = tree.map(lambda *both: mg.concat(both, axis=-1), x, reversed_x)
        return x, LayerState(forward, backward)

    def step(
        self, x: tree.Tree, states: tuple[tree.Tree, ...] | None = None
    ) -> tuple[tree.Tree, tuple[tree.Tree, ...]]:
        """One step of a one-way stack: x (batch, features) and a state for each layer -> the same."""
        if self.backward_cells:
            raise ValueError("a bidirectional layer needs the whole sequence, so it cannot run step by step")
        following = []
        for k, cell in enumerate(self.cells):
            x, state = cell(tree.map(self.dropout, x) if k else x, states[k] if states else None)
            following.append(state)
        return x, tuple(following)

    def check_step(self) -> None:
        """Raise if `step`, which streams and searches use, would skip a subclass's own `forward`."""
        if not mg.nn.has_forward_of(self, Recurrent) and type(self).step is Recurrent.step:
            raise TypeError(f"{type(self).__name__} has a forward of its own, so it needs a step method to match")

    def checked_state(self, state: Any) -> LayerState:
        """Any form of state that `forward` takes, as a `LayerState`. None stands for each initial state."""
        if state is None:
            return LayerState([None] * len(self.cells), [None] * len(self.backward_cells))
        if not isinstance(state, LayerState):
            h, c = state if isinstance(state, tuple) else (state, None)
            state = LayerState(h=h, c=c)
        if self.backward_cells and not state.knows_directions:
            state = LayerState(state.forward[::2], state.forward[1::2])
        if (len(state.forward), len(state.backward)) != (len(self.cells), len(self.backward_cells)):
            shape = next((np.shape(t) for t in tree.leaves(state.forward)), ())
            given, wanted = len(state.forward + state.backward), len(self.cells + self.backward_cells)
            raise ValueError(
                f"the state has shape {(given, *shape)} with {len(state.backward)} backward layers, "
                f"but this layer needs {(wanted, *shape)} with {len(self.backward_cells)}"
            )
        return state


def as_layer(layer: Cell | Recurrent) -> Recurrent:
    """A layer as it is, or a cell as a layer of one."""
    return layer if isinstance(layer, Recurrent) else Recurrent(layer)


class _Stock(Recurrent):
    cell_type: Callable[..., Cell]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        **cell_options: Any,
    ) -> None:
        mg.nn.check_sizes(num_layers=num_layers)
        self.input_size, self.hidden_size = input_size, hidden_size
        width = (cell_options.get("proj_size") or hidden_size) * (2 if bidirectional else 1)

        def stack() -> list[Cell]:
            sizes = [input_size, *[width] * (num_layers - 1)]
            return [self.cell_type(size, hidden_size, bias=bias, **cell_options) for size in sizes]

        super().__init__(stack(), stack() if bidirectional else (), dropout=dropout)


class RNN(_Stock):
    """`RNNCell`s: (batch, time, input_size) -> (batch, time, directions * hidden_size). Takes `nonlinearity=`."""

    cell_type = RNNCell


class GRU(_Stock):
    """`GRUCell`s: (batch, time, input_size) -> (batch, time, directions * hidden_size)."""

    cell_type = GRUCell


class LSTM(_Stock):
    """`LSTMCell`s: (batch, time, input_size) -> (batch, time, directions * hidden_size). Takes `proj_size=`."""

    cell_type = LSTMCell
