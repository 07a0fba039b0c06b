"""Traces a step, and makes sure that the trace can stand for every call of it.

Two things would make it differ from the plain loop. The step may change something, which a snapshot shows. Or it may
do something else next time, which tracing it again shows, wherever the cause is hidden.
"""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.compiler.graph import Node
from minigrad.compiler.trace import SideEffectError, Untraceable
from minigrad.core.cache import Cache
from minigrad.core.tensor import Tensor
from minigrad.loops.plain import Step
from minigrad.loops.snapshot import Code, Snapshot
from minigrad.loops.tracing import Trace

MOST_RETRACES, FEWEST_RETRACES, TRACES_TO_BLAME = 32, 2, 6
MOST_BYTES_TO_WATCH_ALWAYS = 1 << 20

Attempt = Callable[..., Trace | Untraceable]
"""Traces the step, with an optional watcher."""


class SlowLoopWarning(UserWarning):
    """A step could not become a step program, and runs as a plain Python loop."""


def code_of(step: Any) -> object:
    """What a step has in common with every other that is made from the same source."""
    if type(step) is partial:
        return tuple(map(code_of, (step.func, *step.args)))
    return getattr(step, "__code__", type(step))


@dataclass
class _Source:
    """What is known of the steps that are made from one source."""

    code: Code | None = None
    reaches_much: bool = False


@dataclass
class _Checked:
    """What is known of one of their loops."""

    retraces: int = 0
    constants: list[Tensor] = field(default_factory=list)


_sources = Cache(lambda code: _Source(), nbytes=lambda code: 20_000)
_checked = Cache(lambda code, loop: _Checked(), nbytes=lambda code, loop: loop.graph.nbytes if loop else 1000)


def checked_trace(step: Step, trace_once: Callable[..., Trace], steps: int) -> Trace | None:
    """The trace of a step that is to be called `steps` times; or None, after a warning, if it needs the plain loop."""

    def attempt(watcher: Any = None) -> Trace | Untraceable:
        try:
            return trace_once(watcher)
        except Untraceable as refusal:
            return refusal

    source = _sources[(code_of(step),)]
    before = None if source.reaches_much else Snapshot(step, source.code)
    trace = attempt()
    suspects = before.changes() if before else set()
    checked = _checked[code_of(step), trace.loop if isinstance(trace, Trace) else None]
    # Constants that the snapshot did not see were made by the step, perhaps from a clock or a new random generator.
    captured = trace.captured if isinstance(trace, Trace) else []
    constants = [x for x in captured if x.node is None and type(x) is Tensor and not (before and id(x) in before.seen)]
    wanted = max(min(steps, MOST_RETRACES), FEWEST_RETRACES)
    if checked.retraces < wanted:
        if not _repeats(step, attempt, trace, wanted, suspects, source):
            return None
        checked.retraces = wanted
    elif (suspects or not _same(constants, checked.constants)) and not _repeats(
        step, attempt, trace, FEWEST_RETRACES, suspects, source
    ):
        return None
    checked.constants = constants if sum(x.size for x in constants) < 10_000 else []
    if isinstance(trace, Untraceable):
        _warn(trace)
        return None
    return trace


def _repeats(step: Step, attempt: Attempt, first: Any, count: int, suspects: set[str], source: _Source) -> bool:
    """Whether `count` more traces are the same as the first. Raises if the step has a side effect."""
    before = Snapshot(step)
    source.code, source.reaches_much = before.code, before.nbytes > MOST_BYTES_TO_WATCH_ALWAYS
    try:
        is_same = _agree(first, attempt())
        if changed := before.changes():
            _blame(before, attempt)
        is_same = is_same and all(_agree(first, attempt()) for _ in range(count - 1))
    except SideEffectError:
        raise
    except Exception as error:  # such as an iterator that has run out
        raise SideEffectError(_cause(suspects | before.changes())) from error
    # What is left of the changes is another thread's. If it is that which alters the trace, the plain loop is right.
    if not is_same and not (changed or before.changes()):
        raise SideEffectError(_cause(suspects))
    return is_same


def _cause(names: set[str]) -> str:
    return f"changes {min(names)!r}" if names else "did different things when traced twice"


def _blame(snapshot: Snapshot, attempt: Attempt) -> None:
    """Raise if the step itself changes something. It then does so between the same two ops in every trace. Another
    thread does so at random moments, or all the time, and so during the ops as well."""
    always: set[tuple[Any, str]] | None = None
    for _ in range(TRACES_TO_BLAME):
        seen: set[tuple[Any, str]] = set()
        ops: list[Node] = []

        def watch(node: Node | None, seen: Any = seen, ops: Any = ops) -> None:
            seen.update((len(ops) if node else "during an op", name) for name in snapshot.changes())
            ops += [node] if node else []

        attempt(watch)
        seen.update((len(ops), name) for name in snapshot.changes())
        if not (always := seen if always is None else always & seen):
            return
    if guilty := {name for _, name in always or () if ("during an op", name) not in (always or ())}:
        raise SideEffectError(_cause(guilty))


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    def is_same(a: Tensor, b: Tensor) -> bool:
        return a is b or a.storage is b.storage or np.array_equal(a.numpy(), b.numpy(), equal_nan=True)

    return len(first) == len(second) and all(map(is_same, first, second))


def _agree(first: Trace | Untraceable, second: Trace | Untraceable) -> bool:
    """Whether two traces do the same ops on the same values."""
    if not isinstance(first, Trace) or not isinstance(second, Trace):
        return type(first) is type(second)
    if first.loop is not second.loop:
        return False
    if first.outer is second.outer and _same(first.captured, second.captured):
        return True
    # The first call may have filled a cache, from which later ones take the same values.
    return _same(*([t.known[node] for node in t.outer.results if node in t.known] for t in (first, second)))


def _warn(refusal: Untraceable) -> None:
    """Warn at the innermost line of the user's own code."""
    package = Path(__file__).parents[1]
    frames = [*reversed(list(traceback.walk_stack(None))), *traceback.walk_tb(refusal.__traceback__)]
    frame, line = [own for own in frames if not Path(own[0].f_code.co_filename).is_relative_to(package)][-1]
    path = frame.f_code.co_filename
    message = f"this step runs as a slow Python loop, because it {refusal} at {path}:{line}. eager=True silences this"
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, SlowLoopWarning, path, line, frame.f_globals.get("__name__"), registry)
