"""Serving a layer one step at a time."""

from typing import Any

import minigrad as mg
from minigrad import tree
from rnn.recurrence.cells import Cell, prepare
from rnn.recurrence.layers import Recurrent, as_layer
from rnn.recurrence.state import LayerState


class Stream:
    """Feeds a one-way layer, or a cell, one NumPy step (batch, features) at a time, and keeps its state.

    Dropout is off and nothing is recorded for gradients. Changed weights and attributes are seen at every step, and
    a step that raises leaves the state as it was. Give each thread its own stream.
    """

    def __init__(self, layer: Recurrent | Cell, state: Any = None) -> None:
        self._layer, self._is_cell = as_layer(layer), isinstance(layer, Cell)
        if self._layer.bidirectional:
            raise ValueError("a bidirectional layer needs the whole sequence, so it cannot be streamed")
        self._layer.check_step()
        self.reset(state)

    def reset(self, state: Any = None) -> None:
        """Start again from `state`, by default the initial one. The batch size may change."""
        self._start = (state,) if self._is_cell else self._layer.checked_state(state).forward
        self._stepper: Any = None

    def _states(self) -> tuple[tree.Tree, ...]:
        return self._start if self._stepper is None else self._stepper.state

    @property
    def state(self) -> Any:
        """A copy of the state: a `LayerState`, or for a cell, its own kind."""
        return self._states()[0] if self._is_cell else LayerState(self._states())

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._layer.cells[0] if self._is_cell else self._layer, self.state)

    def __call__(self, x: tree.Tree) -> tree.Tree:
        """One step: x (batch, features) -> the output (batch, size), both NumPy arrays."""
        if self._stepper is None:
            with mg.nn.inference():
                prepared = [prepare(cell, x, own) for cell, own in zip(self._layer.cells, self._start)]
            self._stepper = mg.Stepper(self._layer.step, prepared[0][0], tuple(state for _, state, _ in prepared))
        return self._stepper(x)
