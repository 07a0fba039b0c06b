"""`scan`: checks its arguments, traces the step, and picks the step program or the plain loop."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad import tree
from minigrad.arrays import INT64
from minigrad.lookups import Lookup, look_up
from minigrad.loops.execute import execute
from minigrad.loops.plain import Step, noise_keys, plain_loop
from minigrad.loops.trace import Replay
from minigrad.loops.vetting import checked_trace, code_of
from minigrad.random import source
from minigrad.tape import mode
from minigrad.tensors import Tensor, tensor

MOST_REMEMBERED = 1024
_replays: dict[Hashable, Replay] = {}


def scan(
    step: Step,
    xs: tree.Tree,
    state: tree.Tree,
    *,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    checkpoint: bool = False,
    eager: bool = False,
    key: Any = None,
) -> tuple[tree.Tree, tree.Tree]:
    """Run `step(x, state) -> (y, state)` along time, and return `(ys, final_state)`.

    `xs` and `ys` are (batch, time, ...), and the state is (batch, ...). Each may be nested tuples of tensors.

    lengths: (batch,) real steps in each row. Padding is never read, `ys` is zero there, and the final state is
        each row's own.
    reverse: go from each row's last real step to its first.
    checkpoint: save only about sqrt(time) states, and compute the rest again during backward.
    eager: run the plain Python loop, which allows side effects.
    key: a promise that, for this key, the step always does the same ops on the same captured tensors, so it
        need not be traced again. Parameters may still change their values.
    """
    if mode.tracer is not None:
        mode.tracer.refuse("runs another loop")
    xs, state, leaves, batch, time = checked_arguments(xs, state)
    ends = None if lengths is None else check_lengths(lengths, batch, time)
    if eager or not batch or not time or (ends is not None and not ends.any()):
        return plain_loop(step, xs, state, ends, reverse)

    if type(xs) is Lookup and xs.bypass():
        key = None if key is None else (key, id(xs.table))
        step, xs, leaves[0] = partial(_step_on_ids, step, xs.table), xs.ids, xs.ids
    device, tokens = leaves[0].device, batch * time
    if key is not None:
        tokens = 1 << tokens.bit_length()  # so that the trace does not depend on which call came first
        specs = tree.map(_sequence_spec, xs), tree.map(_spec, state)
        key = (
            key,
            code_of(step),
            mode.recording,
            mode.inferring,
            mode.precision,
            device,
            batch,
            tokens,
            specs,
        )
    replay = _replays.get(key)
    trace = replay() if replay else None
    if trace is None:
        if (traced := checked_trace(step, xs, state, batch, tokens)) is None:
            return plain_loop(step, xs, state, ends, reverse)
        tracer, trace = traced
        if key is not None and not tracer.has_read_values:
            if len(_replays) >= MOST_REMEMBERED:
                _replays.clear()
            _replays[key] = Replay(tracer, trace)

    captured: list[Any] = trace.captured
    if trace.is_random:
        first = source.key()
        captured = [
            noise_keys(first, batch, None if x else np.arange(time)[None], device) if isinstance(x, bool) else x
            for x in captured
        ]
    results = execute(trace.structure, leaves + captured, ends, reverse, checkpoint)
    return tree.unflatten((trace.output_tree, state), results)


def _step_on_ids(step: Step, table: Tensor, ids: Tensor, state: tree.Tree) -> tuple[tree.Tree, tree.Tree]:
    return step(look_up(table, ids), state)


def _spec(x: Tensor) -> Hashable:
    return x.shape, x.dtype


def _sequence_spec(x: Tensor) -> Hashable:
    return x.shape[2:], x.dtype


def checked_arguments(xs: tree.Tree, state: tree.Tree) -> tuple[tree.Tree, tree.Tree, list[Tensor], int, int]:
    """The sequences and the state as tensors, a list of all those tensors, the batch size and the length."""
    sequences, states = tree.leaves(xs), tree.leaves(state)
    for x in sequences + states:
        if not isinstance(x, Tensor):
            device = next((t.device for t in sequences + states if isinstance(t, Tensor)), None)
            converted = [t if isinstance(t, Tensor) else tensor(t, device=device) for t in sequences + states]
            return checked_arguments(*tree.unflatten((xs, state), converted))
    sizes = {x.shape[:2] for x in sequences}
    if len(sizes) != 1 or len(sequences[0].shape) < 2:
        shapes = [x.shape for x in sequences]
        raise ValueError(f"sequences must be (batch, time, ...) with one batch and time, but have shapes {shapes}")
    batch, time = sizes.pop()
    for x in states:
        if x.shape[:1] != (batch,):
            raise ValueError(f"the state has shape {x.shape}, but the input {sequences[0].shape} has batch {batch}")
    return xs, state, sequences + states, batch, time


def check_lengths(lengths: ArrayLike, batch: int, time: int) -> np.ndarray:
    """`lengths` as an int64 array (batch,), or an error that names a bad one."""
    values = np.asarray(lengths)
    if values.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), one for each row, not {values.shape}")
    if values.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be whole numbers, not {values.dtype}")
    bad = (values < 0) | (values > time)
    if values.dtype.kind == "f":
        bad |= values != np.floor(values)
    if bad.any():
        row = bad.argmax()
        raise ValueError(f"lengths[{row}] is {values[row]}, but must be a whole number from 0 to {time}")
    return values.astype(INT64)
