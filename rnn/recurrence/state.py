"""The state of a stack of cells."""

from collections.abc import Sequence
from typing import Any, NoReturn

import minigrad as mg
from minigrad import Tensor, TensorLike, tree
from rnn.recurrence.cells import LSTMState


class LayerState:
    """`forward[k]` and `backward[k]` are the cell states of layer `k`.

    Build one from those, or from PyTorch's stacked (layers * directions, batch, size) arrays as
    `LayerState(h=h, c=c)`. The layer that receives those knows their directions; give `bidirectional` to read
    `forward` and `backward` before that.
    """

    def __init__(
        self,
        forward: Sequence[tree.Tree] = (),
        backward: Sequence[tree.Tree] = (),
        *,
        h: TensorLike | None = None,
        c: TensorLike | None = None,
        bidirectional: bool | None = None,
    ) -> None:
        self.knows_directions = h is None or bidirectional is not None
        if h is not None or c is not None:
            if h is None or forward or backward:
                raise ValueError("give a LayerState either cell states, or h with an optional c")
            stacked: Any = (h,) if c is None else (h, c)
            if len(set(map(len, stacked))) > 1:
                raise ValueError(f"h and c must have one number of layers, not {len(stacked[0])} and {len(stacked[1])}")
            cells = [parts[0] if c is None else LSTMState(*parts) for parts in zip(*stacked)]
            forward, backward = (cells[::2], cells[1::2]) if bidirectional else (cells, [])
        self.forward, self.backward = tuple(forward), tuple(backward)

    def _stacked(self, name: str) -> Tensor:
        cells = [s for pair in zip(self.forward, self.backward) for s in pair] if self.backward else self.forward
        parts: list[Any] = [getattr(s, name, None) if isinstance(s, tuple) or name == "c" else s for s in cells]
        if any(part is None for part in parts):
            raise AttributeError(f"these cells' states have no {name}; use .forward and .backward")
        return mg.stack(parts)

    @property
    def h(self) -> Tensor:
        """The hidden states as PyTorch stacks them: (layers * directions, batch, size)."""
        return self._stacked("h")

    @property
    def c(self) -> Tensor:
        """An LSTM's memories as PyTorch stacks them: (layers * directions, batch, hidden_size)."""
        return self._stacked("c")

    def __iter__(self) -> NoReturn:
        raise TypeError("a LayerState cannot be unpacked as (h, c): use state.h and state.c, or state.forward[k]")

    def __repr__(self) -> str:
        forward, backward = tree.map(lambda t: list(t.shape), (self.forward, self.backward))
        return f"LayerState(forward={forward}, backward={backward})"


def detach(state: Any) -> Any:
    """Any state, cut from the tape. Between chunks of a long sequence, this truncates backpropagation."""
    if isinstance(state, LayerState):
        cut = LayerState(detach(state.forward), detach(state.backward))
        cut.knows_directions = state.knows_directions
        return cut
    if isinstance(state, list):
        return list(map(detach, state))
    return tree.map(
        lambda t: t.detach() if isinstance(t, Tensor) else detach(t) if isinstance(t, LayerState) else t, state
    )


def summary(state: Any) -> Tensor:
    """The first tensor of the top layer's state, directions joined: (batch, directions * size)."""
    tops = [*state.forward[-1:], *state.backward[-1:]] if isinstance(state, LayerState) else [state]
    return mg.concat([tree.leaves(top)[0] for top in tops], axis=-1)
