"""`scan`: checks its arguments, traces the step, and picks the step program or the plain loop."""

import math
import operator
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad import tree
from minigrad.backends.layout import INT64
from minigrad.compiler.loop import PER_ROW, SEQUENCE
from minigrad.compiler.schedule import Batch
from minigrad.compiler.trace import Tracer
from minigrad.core.cache import Cache
from minigrad.core.convert import tensor
from minigrad.core.mode import Setting, mode
from minigrad.core.tensor import Tensor
from minigrad.loops.op import apply_loop
from minigrad.loops.plain import Step, noise_keys, plain_loop
from minigrad.loops.purity import checked_trace, code_of
from minigrad.loops.tracing import Trace, trace_step
from minigrad.nn.lookups import Lookup, look_up
from minigrad.ops.elementwise import where
from minigrad.ops.random import source

MOST_INNER_STEPS = 64


def scan(
    step: Step,
    xs: tree.Tree,
    state: tree.Tree,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    initial: tree.Tree = None,
    steps: int | None = None,
    reverse: bool = False,
    checkpoint: bool = False,
    eager: bool = False,
    key: Any = None,
) -> tuple[tree.Tree, tree.Tree]:
    """Run `step(x, state) -> (y, state)` along time, and return `(ys, final_state)`.

    `xs` and `ys` are (batch, time, ...), and the state is (batch, ...). Each may be a tensor, or tuples, lists and
    dicts of tensors.

    lengths: (batch,) real steps in each row. Padding is never read, `ys` is zero there, and the final state is
        each row's own.
    resets: (batch, time) booleans. True cuts a row between steps t - 1 and t, in either direction: the state goes back
        to `initial`, which by default is `state`.
    steps: the number of steps, where `xs` is None. The step's `x` is then None too.
    reverse: go from each row's last real step to its first.
    checkpoint: save only about sqrt(time) states, and compute the rest again during backward.
    eager: run the plain Python loop, which allows side effects.
    key: a promise that, for this key, the step always does the same ops on the same captured tensors, so it
        need not be traced again. Parameters may still change their values.
    """
    xs, state, batch = checked_arguments(xs, state, lengths, steps, reverse)
    if resets is None:
        return _scan(step, xs, state, batch, checkpoint, eager, key)
    # The initial state travels as part of the state, since a keyed step may capture nothing new.
    xs, both, _ = checked_arguments((xs, _cuts(resets, batch)), (state, state if initial is None else initial))
    ys, (state, _) = _scan(partial(_step_with_resets, step), xs, both, batch, checkpoint, eager, key)
    return ys, state


def _scan(
    step: Step, xs: tree.Tree, state: tree.Tree, batch: Batch, checkpoint: bool, eager: bool, key: Any
) -> tuple[tree.Tree, tree.Tree]:
    if mode.tracer is not None:
        if not isinstance(mode.tracer, Tracer):  # the plain loop's
            return Setting(tracer=None).run(_scan, step, xs, state, batch, checkpoint, eager, key)
        if batch.lengths is not None or batch.time > MOST_INNER_STEPS:
            mode.tracer.refuse(f"runs another loop, with lengths or with over {MOST_INNER_STEPS} steps,")
        eager = True  # its steps become part of the outer step
    if eager or not batch.size or not batch.time or (batch.lengths is not None and not batch.lengths.any()):
        return plain_loop(step, xs, state, batch)

    given = step, xs
    if type(xs) is Lookup and not checkpoint and xs.bypass():
        key = None if key is None else (key, id(xs.table))
        step, xs = partial(_step_on_ids, step, xs.table), xs.ids
    if (trace := traced(step, xs, state, batch, checkpoint, key)) is None:
        return plain_loop(*given, state, batch)
    keys = []
    if trace.keys:
        first, times = source.key(), {SEQUENCE: np.arange(batch.time)[None], PER_ROW: None}
        keys = [noise_keys(first, batch.size, times[kind], batch.device) for _, kind in trace.keys]
    results = apply_loop(trace.loop, trace.loop_inputs(tree.leaves((xs, state)), keys), batch, checkpoint)
    return tree.unflatten((trace.outputs, state), results)


_replays = Cache(lambda *key: [], nbytes=lambda *key: 50_000)


def traced(step: Step, xs: tree.Tree, state: tree.Tree, batch: Batch, checkpoint: bool, key: Any) -> Trace | None:
    """The step's trace, or None if it needs the plain loop. One with a key is kept, and holds parameters weakly."""
    # Rounded, so that few traces serve all lengths.
    tokens = 1 << (batch.size * (math.isqrt(batch.time) if checkpoint else batch.time)).bit_length()
    remembered: list[Any] = []
    if key is not None:
        settings = mode.recording, mode.inferring, mode.precision, batch.device, batch.size, tokens
        remembered = _replays[key, code_of(step), settings, _signature(xs, 2), _signature(state, 1)]
    for trace, captured in remembered:
        known = {node: x for node, get in captured if (x := get()) is not None and x.dtype is node.dtype}
        if len(known) == len(captured):
            return trace._replace(known=known)
    trace = checked_trace(step, partial(trace_step, step, xs, state, batch, tokens), batch.time)
    if key is not None and trace is not None and trace.can_be_replayed:
        captured = [(node, trace.known[node]) for node in trace.outer.inputs if node in trace.known]
        getters = [(node, (lambda x=x: x) if type(x) is Tensor else weakref.ref(x)) for node, x in captured]
        remembered[:] = [(trace._replace(known={}), getters)]
    return trace


def _signature(x: tree.Tree, skipped: int) -> Hashable:
    """How tensors nest, their dtypes, and their shapes after the first `skipped` axes."""
    if isinstance(x, Tensor):
        return x.shape[skipped:], x.dtype
    items = x.items() if isinstance(x, dict) else enumerate(x or ())
    return type(x), *[(name, _signature(branch, skipped)) for name, branch in items]


def _step_on_ids(step: Step, table: Tensor, ids: Tensor, state: tree.Tree) -> tuple[tree.Tree, tree.Tree]:
    return step(look_up(table, ids), state)


def _step_with_resets(step: Step, inputs: tree.Tree, carried: tree.Tree) -> tuple[tree.Tree, tree.Tree]:
    (x, cut), (state, initial) = inputs, carried

    def restart(old: Tensor, fresh: Tensor) -> Tensor:
        return where(cut.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)

    y, state = step(x, tree.map(restart, state, initial))
    return y, (state, initial)


def _cuts(resets: ArrayLike, batch: Batch) -> Tensor:
    """Whether to reset just before computing each step."""
    cuts, shape = np.asarray(resets), (batch.size, batch.time)
    if cuts.shape != shape:
        raise ValueError(f"resets must have shape {shape}, which is (batch, time), not {cuts.shape}")
    cuts = cuts.astype(bool)
    if batch.reverse:
        if batch.lengths is not None:
            cuts &= np.arange(batch.time) < batch.lengths[:, None]
        cuts[:, :1] = False
        cuts = np.roll(cuts, -1, axis=1)
    return tensor(cuts, device=batch.device)


def checked_arguments(
    xs: tree.Tree, state: tree.Tree, lengths: ArrayLike | None = None, steps: int | None = None, reverse: bool = False
) -> tuple[tree.Tree, tree.Tree, Batch]:
    """The sequences and the state as tensors, and the tokens to visit."""
    sequences, states = tree.leaves(xs), tree.leaves(state)
    for x in sequences + states:
        if not isinstance(x, Tensor):
            device = next((t.device for t in sequences + states if isinstance(t, Tensor)), None)
            converted = [t if isinstance(t, Tensor) else tensor(t, device=device) for t in sequences + states]
            xs, state = tree.unflatten((xs, state), converted)
            return checked_arguments(xs, state, lengths, steps, reverse)
    sizes = {x.shape[:2] for x in sequences}
    if not sequences:
        if steps is None or operator.index(steps) < 0 or not states or not states[0].shape:
            raise ValueError("with no sequences, scan needs a state (batch, ...), and steps of 0 or more")
        sizes = {(len(states[0]), int(steps))}
    elif len(sizes) != 1 or len(sequences[0].shape) < 2:
        shapes = [x.shape for x in sequences]
        raise ValueError(f"sequences must be (batch, time, ...) with one batch and time, but have shapes {shapes}")
    (size, time), first = sizes.pop(), (sequences or states)[0]
    if steps not in (None, time):
        raise ValueError(f"steps is {steps}, but the sequences have {time}")
    for x in states:
        if x.shape[:1] != (size,):
            raise ValueError(f"the state has shape {x.shape}, but the input {first.shape} has batch {size}")
    ends = None if lengths is None else check_lengths(lengths, size, time)
    return xs, state, Batch(size, time, ends, reverse, first.device)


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
