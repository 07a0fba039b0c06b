"""Runs a cell along a batch of sequences."""

from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, tree
from rnn.recurrence.cells import Cell, GatedCell, prepare


def unroll(
    cell: Cell,
    x: tree.Tree,
    state: tree.Tree = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    checkpoint: bool = False,
    eager: bool = False,
) -> tuple[tree.Tree, tree.Tree]:
    """Merge each step of `x` (batch, time, ...) into the state. Returns the outputs (batch, time, ...) and
    the final state.

    state: where to start; by default `cell.initial_state`.
    lengths: (batch,) real steps in each row. Outputs at padded steps are zero, and the final state is each
        row's state at its own last step.
    resets: (batch, time) booleans. True cuts a row between steps t - 1 and t: the state goes back to
        `initial_state` there, in either direction.
    reverse: go from each row's last real step to its first.
    checkpoint: keep about sqrt(time) states for backward, and compute the rest again.
    eager: run the plain Python loop, which allows side effects and breakpoints.
    """
    x, state, initial = prepare(cell, x, state)
    if isinstance(cell, GatedCell) and isinstance(x, Tensor) and x.ndim < 3 and x.dtype.kind == "f":
        raise ValueError(f"the input must have shape (batch, time, {cell.input_size}), not {x.shape}")
    return mg.scan(
        cell,
        x,
        state,
        lengths=lengths,
        resets=resets,
        initial=initial,
        reverse=reverse,
        checkpoint=checkpoint,
        eager=eager,
        key=cell.trace_key(),
    )


def explain(cell: Cell, x: tree.Tree, state: tree.Tree = None) -> str:
    """The plan for unrolling `cell` on input like `x` (batch, time, ...): what was hoisted out of the
    recurrence, and what runs at every step."""
    x, state, _ = prepare(cell, x, state)
    return mg.explain(cell, x, state)
