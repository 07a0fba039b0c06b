"""Finds side effects. A traced step runs once instead of once per step, so it must change nothing."""

import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from minigrad.tensors import Tensor

# The search runs at every call, so it is bounded. Of a larger container only the length is watched.
MOST_OBJECTS, MOST_ITEMS, MOST_ARRAY_BYTES = 5000, 256, 1 << 16
PLAIN = (int, float, bool, str, bytes, type(None), np.dtype, np.generic)
TRUSTED = sys.stdlib_module_names - {"__main__"} | {"minigrad", "numpy"}

Snapshot = dict[tuple[int, Any], tuple[Any, Any]]
"""(owner's id, key) -> (name for messages, value)."""


class SideEffectError(RuntimeError):
    """A step does something that running it as a step program would not repeat."""

    def __str__(self) -> str:
        return (
            f"the step {self.args[0]}. A step is traced once and not called at every step, so it must have no "
            "side effects: remove them, or pass eager=True to run the plain Python loop"
        )


def snapshot(step: Any) -> Snapshot:
    """What the step can reach through attributes, closures, globals and containers."""
    found: Snapshot = {}
    seen, waiting = {id(step): step}, deque([("step", step)])
    while waiting and len(seen) < MOST_OBJECTS:
        name, owner = waiting.popleft()
        for key, value in _contents(owner):
            label = key.rpartition(".")[2] if isinstance(key, str) and key else name
            found[id(owner), key] = label, value
            if not isinstance(value, PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting.append((label, value))
    return found


def changes(before: Snapshot, after: Snapshot) -> list[str]:
    """The names of what differs."""
    names = [name for key, (name, _) in before.items() if key not in after]
    for key, (name, value) in after.items():
        old = before[key][1] if key in before else ...
        if old is not value and not (isinstance(value, PLAIN) and type(old) is type(value) and old == value):
            names.insert(0, name) if key in before else names.append(name)
    return names


def _contents(owner: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(owner, Tensor):
        return [("", id(owner.storage))]
    if isinstance(owner, FunctionType):
        return () if _is_trusted(owner.__module__) else _reach(owner)
    if isinstance(owner, dict | list | tuple | set | deque):
        items = owner.copy().items() if isinstance(owner, dict) else enumerate(owner)
        return [("", len(owner)), *(items if len(owner) <= MOST_ITEMS else ())]
    if isinstance(owner, np.ndarray):
        return [("", owner.tobytes())] if owner.nbytes <= MOST_ARRAY_BYTES else ()
    if isinstance(owner, ModuleType):
        return ()
    if isinstance(owner, type):
        return () if _is_trusted(owner.__module__) else [("", owner.__bases__), *_public(vars(owner))]
    if (position := _position(owner)) is not None:
        return [("", position)]
    if isinstance(owner, partial):
        return enumerate((owner.func, owner.args, owner.keywords))
    if callable(owner) and hasattr(type(owner), "__self__"):
        return enumerate((owner.__self__, getattr(owner, "__func__", None)))
    if type(owner).__module__ == "logging":
        return ()
    return [("", type(owner)), *getattr(owner, "__dict__", {}).copy().items()]


def _position(owner: Any) -> Any:
    """How far a random generator or an iterator has advanced."""
    if isinstance(owner, np.random.Generator | np.random.RandomState):
        state = owner.bit_generator.state if isinstance(owner, np.random.Generator) else owner.get_state(False)
        return repr({key: value for key, value in state["state"].items() if key != "key"}) + str(state.get("gauss"))
    if isinstance(owner, random.Random) and not isinstance(owner, random.SystemRandom):
        return hash(owner.getstate())
    if isinstance(owner, GeneratorType):
        return repr(owner.gi_frame and (owner.gi_frame.f_lasti, list(map(id, owner.gi_frame.f_locals.values()))))
    if isinstance(owner, Iterator):
        return repr(owner) if isinstance(owner, itertools.count) else operator.length_hint(owner)
    return None


def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in TRUSTED


def _public(attributes: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in attributes.items() if name[:2] != "__" or name == "__call__"]


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _reach(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    """A function's closure, defaults and attributes, and the globals and module members that it names."""
    names = _names(function.__code__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    yield from enumerate((function.__defaults__, function.__kwdefaults__))
    yield from function.__dict__.items()
    scopes = [function.__globals__]
    for scope in scopes:
        for name in names:
            value = scope.get(name)
            if not isinstance(value, ModuleType):
                if value is not None:
                    yield name if scope is scopes[0] else f"{scope.get('__name__')}.{name}", value
            elif all(vars(value) is not known for known in scopes) and value.__name__ != "minigrad":
                scopes.append(vars(value))
