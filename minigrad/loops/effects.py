"""Finds side effects. A traced step runs once instead of once per step, so it must change nothing."""

import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.tensors import Tensor

# The search runs at every call, so it is bounded. Of a larger container only the length is watched.
MOST_OBJECTS, MOST_ITEMS, MOST_ARRAY_BYTES = 5000, 256, 1 << 16
PLAIN = (int, float, bool, str, bytes, type(None), np.dtype, np.generic)
TRUSTED = sys.stdlib_module_names - {"__main__"} | {"minigrad", "numpy"}

Reader = Callable[[Any], dict[Any, Any]]
"""Reads what an object holds now, by name or index."""
Scope = Mapping[str, Any]


class SideEffectError(RuntimeError):
    """A step does something that running it as a step program would not repeat."""

    def __str__(self) -> str:
        return (
            f"the step {self.args[0]}. A step is traced once and not called at every step, so it must have no "
            "side effects: remove them, or pass eager=True to run the plain Python loop"
        )


class Snapshot:
    """What a step can reach through attributes, closures, globals and containers."""

    def __init__(self, step: Any) -> None:
        self._records: list[tuple[Any, Any, Reader, dict[Any, Any]]] = []
        seen, waiting = {id(step)}, [("step", step)]
        reaches: list[CodeReach] = []
        for name, owner in itertools.islice(waiting, MOST_OBJECTS):
            kind: Any = type(owner)
            read = _reader(kind)
            held: Iterable[tuple[Any, Any]] = ()
            if read is _items:  # a tuple cannot change, but what it holds can
                held = enumerate(owner[:MOST_ITEMS])
            elif read is not None:
                self._records.append((name, owner, read, now := read(owner)))
                held = now.items()
            code = owner if kind is FunctionType or isinstance(owner, type) else kind
            if code is owner or id(code) not in seen:
                seen.add(id(code))
                if (reach := _code_reach(code)).names:
                    reaches.append(reach)
                    held = [*held, *((key, scope.get(key)) for scope, key in reach.data)]
            for key, value in held:
                if _is_watched(type(value)) and id(value) not in seen:  # type: ignore[arg-type]
                    seen.add(id(value))
                    waiting.append((key if key and type(key) is str else name, value))
        self._records += [("step", names, _read, _read(names)) for names in _names_by_scope(*reaches)]

    def changes(self) -> list[str]:
        """The names of what has changed since."""
        names = []
        for name, owner, read, old in self._records:
            new = read(owner)
            if len(old) != len(new) or any(map(operator.is_not, old.values(), new.values())):
                keys = [key for key in old | new if not _is_same(old.get(key, ...), new.get(key, ...))]
                names += [key if key and isinstance(key, str) else name for key in keys]
        return names


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, PLAIN) and type(old) is type(new) and old == new)


@lru_cache(maxsize=1024)
def _is_watched(kind: Any) -> bool:
    return not issubclass(kind, (*PLAIN, Array, ModuleType)) and kind.__module__ != "logging"


@lru_cache(maxsize=1024)
def _reader(kind: Any) -> Reader | None:
    """How to read objects of a type."""
    readers: list[tuple[Any, Reader | None]] = [
        (Tensor, lambda x: {"": x.storage}),
        (FunctionType, _function_data),
        (tuple, _items),
        (dict, lambda x: dict(x) if len(x) <= MOST_ITEMS else {"": len(x)}),
        ((list, set, deque), lambda x: _items(x) if len(x) <= MOST_ITEMS else {"": len(x)}),
        (np.ndarray, lambda x: {"": x.tobytes() if x.nbytes <= MOST_ARRAY_BYTES else None}),
        (type, None),
        (partial, lambda x: _items((x.func, x.args, x.keywords))),
        ((np.random.Generator, np.random.RandomState, random.Random, Iterator), _progress),
    ]
    for base, read in readers:
        if issubclass(kind, base):
            return read
    if hasattr(kind, "__self__"):
        return lambda x: _items((x.__self__, getattr(x, "__func__", None)))
    return (lambda x: x.__dict__.copy()) if kind.__dictoffset__ else None


def _items(container: Iterable[Any]) -> dict[Any, Any]:
    return dict(enumerate(tuple(container)))


def _progress(owner: Any) -> dict[Any, Any]:
    return {"": _position(owner), **getattr(owner, "__dict__", {})}


def _function_data(function: FunctionType) -> dict[Any, Any]:
    if _is_trusted(function.__module__):
        return {}
    data: dict[Any, Any] = {0: function.__defaults__, 1: function.__kwdefaults__, **function.__dict__}
    if function.__closure__:
        data.update(zip(function.__code__.co_freevars, map(_contents, function.__closure__)))
    return data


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


@lru_cache(maxsize=1024)
def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in TRUSTED


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@dataclass(eq=False)
class CodeReach:
    """The globals, module members and class attributes that some code, and the code that it names, can use."""

    names: list[tuple[Scope, str]]
    data: list[tuple[Scope, str]]
    """Those that can change inside."""


@lru_cache(maxsize=256)
def _names_by_scope(*reaches: CodeReach) -> list[tuple[Scope, tuple[str, ...]]]:
    """One entry for each scope, however much of the code uses it."""
    scopes: dict[int, tuple[Scope, set[str]]] = {}
    for scope, name in (entry for reach in reaches for entry in reach.names):
        scopes.setdefault(id(scope), (scope, set()))[1].add(name)
    return [(scope, tuple(names)) for scope, names in scopes.values()]


_reaches: dict[Any, CodeReach] = {}


def _code_reach(owner: FunctionType | type) -> CodeReach:
    """Remembered, for a function, by its code: closures are made anew all the time."""
    key = owner if isinstance(owner, type) else (owner.__code__, id(owner.__globals__))
    if (reach := _reaches.get(key)) is None:
        if len(_reaches) > MOST_OBJECTS:
            _reaches.clear()
        reach = _reaches[key] = _follow_code(owner)
    return reach


def _follow_code(root: Any) -> CodeReach:
    reach, code = CodeReach([], []), [root]
    for owner in code:
        if _is_trusted(owner.__module__):
            continue
        if isinstance(owner, type):
            code += [base for base in owner.__bases__ if base not in code]
            scopes: list[Scope] = [vars(owner)]
            private = "_" if issubclass(owner, tuple) else "__"  # a named tuple has machinery of its own
            names = [name for name in vars(owner) if not name.startswith(private) or name == "__call__"]
        else:
            scopes, names = [owner.__globals__], list(_names(owner.__code__))
        for scope in scopes:
            for name in filter(scope.__contains__, names):
                value = scope[name]
                if isinstance(value, ModuleType):
                    if value.__name__ != "minigrad" and all(vars(value) is not known for known in scopes):
                        scopes.append(vars(value))
                elif isinstance(value, type) or (isinstance(value, FunctionType) and _holds_no_data(value)):
                    code += [] if value in code else [value]
                else:
                    reach.names.append((scope, name))
                    if not isinstance(value, PLAIN) and not isinstance(getattr(value, "__self__", None), ModuleType):
                        reach.data.append((scope, name))
    return reach


def _holds_no_data(function: FunctionType) -> bool:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    is_closed = any(name != "__class__" for name in function.__code__.co_freevars)  # super() uses that one
    return not vars(function) and not is_closed and all(isinstance(value, PLAIN) for value in values)


def _read(entry: tuple[Scope, tuple[str, ...]]) -> dict[str, Any]:
    scope, names = entry
    return dict(zip(names, map(scope.get, names)))
