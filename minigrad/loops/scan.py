"""`scan`: checks its arguments, traces the step, and picks the step program or the plain loop."""

import traceback
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad import tree
from minigrad.arrays import INT64
from minigrad.loops.effects import SideEffectError, changes, snapshot
from minigrad.loops.execute import execute
from minigrad.loops.plain import Step, noise_keys, plain_loop
from minigrad.loops.trace import Replay, Trace, Tracer, Untraceable, agree
from minigrad.random import source
from minigrad.tape import mode
from minigrad.tensors import Tensor, tensor

MOST_REMEMBERED = 1024
_replays: dict[Hashable, Replay] = {}
_traced_twice: set[int] = set()


class SlowLoopWarning(UserWarning):
    """A step could not become a step program, and runs as a plain Python loop."""


def scan(
    step: Step,
    xs: tree.Tree,
    state: tree.Tree,
    *,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    checkpoint: bool = False,
    eager: bool = False,
    key: Hashable = None,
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
    given = [x if isinstance(x, Tensor) else tensor(x) for x in tree.leaves((xs, state))]
    xs, state = nested = tree.unflatten((xs, state), given)
    batch, time = _check_shapes(tree.leaves(xs), tree.leaves(state))
    ends = None if lengths is None else check_lengths(lengths, batch, time)
    if eager or not batch or not time or (ends is not None and not ends.any()):
        return plain_loop(step, xs, state, ends, reverse)

    if key is not None:
        shapes = [
            (x.shape[2 if i < len(given) - len(tree.leaves(state)) else 1 :], x.dtype) for i, x in enumerate(given)
        ]
        key = (
            key,
            getattr(step, "__code__", type(step)),
            mode.recording,
            mode.inferring,
            batch,
            tree.structure(nested),
            *shapes,
        )
    replay = _replays.get(key)
    trace = (replay and replay()) or _trace(step, xs, state, batch, key)
    if trace is None:
        return plain_loop(step, xs, state, ends, reverse)

    first_key = source.key() if any(isinstance(x, bool) for x in trace.captured) else 0
    for x in trace.captured:
        given.append(noise_keys(first_key, batch, None if x else np.arange(time)[None]) if isinstance(x, bool) else x)
    return tree.unflatten((trace.output_tree, state), execute(trace.structure, given, ends, reverse, checkpoint))


def _check_shapes(sequences: list[Tensor], state: list[Tensor]) -> tuple[int, int]:
    if not sequences or any(x.ndim < 2 or x.shape[:2] != sequences[0].shape[:2] for x in sequences):
        shapes = [x.shape for x in sequences]
        raise ValueError(f"sequences must be (batch, time, ...) with one batch and time, but have shapes {shapes}")
    batch, time = sequences[0].shape[:2]
    for x in state:
        if x.shape[:1] != (batch,):
            raise ValueError(f"the state has shape {x.shape}, but the input {sequences[0].shape} has batch {batch}")
    return batch, time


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
    return values.astype(INT64, copy=False)


def _trace(step: Step, xs: tree.Tree, state: tree.Tree, batch: int, key: Hashable) -> Trace | None:
    """The step's trace, or None, after a warning, if it needs the plain loop."""

    def attempt() -> tuple[Tracer, Any, list[str]]:
        tracer, before = Tracer(batch), snapshot(step)
        try:
            result: Any = tracer.run(step, xs, state)
        except Untraceable as refusal:
            result = _locate(refusal, step)
        return tracer, result, changes(before, snapshot(step))

    tracer, trace, changed = attempt()
    if changed or (isinstance(trace, Trace) and hash(trace.structure) not in _traced_twice):
        # A change that does not recur is a cache being filled, or another thread's doing.
        _, again, changed_again = attempt()
        if recurring := [name for name in changed if name in changed_again]:
            raise SideEffectError(f"changes {recurring[0]!r}")
        if type(trace) is not type(again) or (isinstance(trace, Trace) and not agree(trace, again)):
            raise SideEffectError(f"changes {changed[0]!r}" if changed else "did different things when traced twice")
    if not isinstance(trace, Trace):
        warnings.warn_explicit(*trace)
        return None
    if max(len(_replays), len(_traced_twice)) >= MOST_REMEMBERED:
        _replays.clear()
        _traced_twice.clear()
    _traced_twice.add(hash(trace.structure))
    if key is not None and not tracer.has_read_values:
        _replays[key] = Replay(tracer, trace)
    return trace


def _locate(refusal: Untraceable, step: Step) -> tuple[Any, ...]:
    """The arguments of a warning at the innermost line of the user's own code."""
    package = str(Path(__file__).parents[1])
    frames = list(traceback.walk_tb(refusal.__traceback__))
    own = [(frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(package + "/")]
    frame, line = (own or frames)[-1]
    path = frame.f_code.co_filename
    message = f"this step runs as a slow Python loop, because it {refusal} at {path}:{line}. eager=True silences this"
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    return message, SlowLoopWarning, path, line, frame.f_globals.get("__name__"), registry
