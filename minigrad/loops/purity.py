"""Traces a step, and makes sure that the trace can stand for every call of it.

Two things would make it differ from the plain loop. The step may change something, which a snapshot shows. Or it may
do something else next time, which tracing it again shows, wherever the cause is hidden.
"""

from __future__ import annotations

import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.layout import Array
from minigrad.compiler.trace import SideEffectError, Untraceable
from minigrad.core.cache import Cache
from minigrad.core.mode import mode
from minigrad.core.tensor import Tensor
from minigrad.loops.plain import Step
from minigrad.loops.snapshot import Snapshot
from minigrad.loops.tracing import Trace
from minigrad.nn.module import Module

MOST_RETRACES, TRACES_TO_BLAME, MOST_SETTLED = 32, 6, 256

Attempt = Callable[..., Trace | Untraceable]
"""Traces the step, with an optional watcher."""


class SlowLoopWarning(UserWarning):
    """A step could not become a step program, and runs as a plain Python loop."""


def code_of(step: Any) -> object:
    """What a step has in common with every other that is made from the same source."""
    if type(step) is partial:
        return tuple(map(code_of, (step.func, *step.args)))
    return getattr(step, "__code__", type(step))


class _Settled(NamedTuple):
    """A module that had no side effect. While its data `is_current`, it has none, and needs no new snapshot."""

    is_current: Callable[[], bool]
    seen: set[int]
    remover: Any


_codes = Cache(lambda *key: [None], nbytes=lambda *key: 20_000)
"""For the steps that are made from one source: what their code mentions."""
_checks = Cache(lambda key, loop: [0, None], nbytes=lambda key, loop: loop.graph.nbytes if loop else 1000)
"""For each loop of a source: how often it was traced again, and with which constants."""
_settled: dict[Any, _Settled] = {}


def checked_trace(step: Step, trace_once: Callable[..., Trace], steps: int) -> Trace | None:
    """The trace of a step that is to be called `steps` times; or None, after a warning, if it needs the plain loop."""

    def attempt(watcher: Any = None) -> Trace | Untraceable:
        try:
            return trace_once(watcher)
        except Untraceable as refusal:
            return refusal

    key, own_key = ((identity, mode.recording, mode.inferring) for identity in (code_of(step), id(step)))
    code, settled, before = _codes[key], _settled.get(own_key), None
    if not (settled and settled.is_current()):
        _settled.pop(own_key, None)
        before = Snapshot(step, code[0], is_thorough=False)
    trace = attempt()
    suspects, seen = before.changes() if before else set(), getattr(before or settled, "seen", ())
    loop, captured = (trace.loop, trace.captured) if isinstance(trace, Trace) else (None, [])
    # Constants that no snapshot has seen were made by the step, perhaps from a clock or a new random generator.
    constants = [_fingerprint(x.storage) for x in captured if type(x) is Tensor and not x.node and id(x) not in seen]

    check, wanted = _checks[key, loop], min(max(steps, 2), MOST_RETRACES)
    is_new = check[0] < wanted or bool(before and before.code is not code[0])
    if is_new or suspects or constants != check[1]:
        before = Snapshot(step, before.code if before else code[0], is_thorough=is_new)
        if not _repeats(attempt, trace, wanted if is_new else 1, before, suspects):
            return None
        code[0], before = before.code, Snapshot(step, before.code, is_thorough=False) if is_new else before
        check[:] = max(check[0], wanted), constants
    can_settle = isinstance(step, Module) and len(_settled) < MOST_SETTLED
    if before and can_settle and not before.holds_a_graph:
        _settled[own_key] = _Settled(
            before.quick_check(), before.seen, weakref.ref(step, partial(_settled.pop, own_key))
        )
    if isinstance(trace, Untraceable):
        _warn(trace)
        return None
    return trace


def _fingerprint(x: Array) -> int:
    return hash(x.buffer.read(x).tobytes()) if x.shape else _scalar_fingerprint(x)


_scalar_fingerprint = lru_cache(maxsize=1024)(lambda x: hash(x.buffer.read(x).tobytes()))


def _repeats(attempt: Attempt, first: Any, count: int, before: Snapshot, suspects: set[str]) -> bool:
    """Whether `count` more traces are the same as the first. Raises if the step has a side effect."""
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
    """Raise if the step itself changes something. It then does so between the same two ops in every trace. What
    changes while this thread is inside an op, or asleep, is another thread's doing."""
    always: set[tuple[int, str]] | None = None
    others: set[str] = set()
    for _ in range(TRACES_TO_BLAME):
        gaps: list[set[str]] = []
        start = time.perf_counter()
        attempt(lambda node, gaps=gaps: (gaps.append if node else others.update)(snapshot.changes()))
        gaps.append(snapshot.changes())
        time.sleep(time.perf_counter() - start)
        others.update(snapshot.changes())
        seen = {(i, name) for i, names in enumerate(gaps) for name in names}
        if not (always := {pair for pair in (seen if always is None else always & seen) if pair[1] not in others}):
            return
    raise SideEffectError(_cause({name for _, name in always or ()}))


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
