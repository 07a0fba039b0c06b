"""Traces a step, and makes sure that the trace can stand for every call of it."""

import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from minigrad import tree
from minigrad.loops.effects import SideEffectError, Snapshot
from minigrad.loops.plain import Step
from minigrad.loops.trace import Trace, Tracer, Untraceable, agree

_traced_twice: set[int | None] = set()


class SlowLoopWarning(UserWarning):
    """A step could not become a step program, and runs as a plain Python loop."""


def code_of(step: Step) -> object:
    """What a step has in common with every other that is made from the same source."""
    if type(step) is partial:
        return tuple(map(code_of, (step.func, *step.args)))
    return getattr(step, "__code__", type(step))


def checked_trace(step: Step, xs: tree.Tree, state: tree.Tree, batch: int, tokens: int) -> tuple[Tracer, Trace] | None:
    """The step's trace, or None, after a warning, if it needs the plain loop."""

    def attempt() -> tuple[Tracer, Any, list[str]]:
        tracer, before = Tracer(batch, tokens, tree.leaves(xs)[0].device), Snapshot(step)
        try:
            result: Any = tracer.run(step, xs, state)
        except Untraceable as refusal:
            result = _locate(refusal, step)
        return tracer, result, before.changes()

    tracer, trace, changed = attempt()
    sighting = hash((code_of(step), trace.structure)) if isinstance(trace, Trace) else None
    if changed or (sighting is not None and sighting not in _traced_twice):
        # A change that does not recur is a cache being filled, or another thread's doing.
        _, again, changed_again = attempt()
        if recurring := [name for name in changed if name in changed_again]:
            raise SideEffectError(f"changes {recurring[0]!r}")
        if type(trace) is not type(again) or (isinstance(trace, Trace) and not agree(trace, again)):
            raise SideEffectError(f"changes {changed[0]!r}" if changed else "did different things when traced twice")
    if not isinstance(trace, Trace):
        warnings.warn_explicit(*trace)
        return None
    _traced_twice.add(sighting)
    return tracer, trace


def _locate(refusal: Untraceable, step: Step) -> tuple[Any, ...]:
    """The arguments of a warning at the innermost line of the user's own code."""
    package = Path(__file__).parents[1]
    frames = list(traceback.walk_tb(refusal.__traceback__))
    own = [(frame, line) for frame, line in frames if not Path(frame.f_code.co_filename).is_relative_to(package)]
    frame, line = (own or frames)[-1]
    path = frame.f_code.co_filename
    message = f"this step runs as a slow Python loop, because it {refusal} at {path}:{line}. eager=True silences this"
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    return message, SlowLoopWarning, path, line, frame.f_globals.get("__name__"), registry
