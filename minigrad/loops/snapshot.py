"""A record of everything that a step can reach, which tells later what has changed."""

from __future__ import annotations

import array
import ctypes
import dis
import gc
import io
import operator
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.layout import Array
from minigrad.core.tensor import Tensor
from minigrad.nn.module import Module, Parameter

PLAIN = (Array, int, float, complex, str, bytes, type(None), type(...), range, slice, np.dtype, np.generic)
TRUSTED = sys.stdlib_module_names - {"__main__"} | {"minigrad", "numpy"}
"""Code that keeps no state of its own between calls, apart from the shared random generators."""
GENERATORS = {"random": random.random.__self__, "np.random": np.random.rand.__self__}  # type: ignore[attr-defined]
HEADER_BYTES = object.__basicsize__

Contents = dict[Any, Any]


class Code(NamedTuple):
    """What a step's code, and all code that it can reach, mentions."""

    names: set[str]
    variables: dict[Any, tuple[Mapping[str, Any], str]]
    """Globals and class attributes that hold data, each as a namespace and a name."""


class Snapshot:
    """Follows closures, containers and those attributes that the step's code names. `code` comes from an earlier
    snapshot of such a step, and saves reading the code again."""

    def __init__(self, step: Any, code: Code | None = None) -> None:
        self.code, self._is_reading_code = code or Code({"forward"}, {}), code is None
        known = -1
        while known < len(self.code.names):  # code that is found late may name attributes of what was found early
            known = len(self.code.names)
            self._walk(step)

    def _walk(self, step: Any) -> None:
        names, variables = self.code.names, self.code.variables.values()
        self._records: list[tuple[str, Any, Callable[[Any], Contents], Contents]] = []
        self.seen, self.nbytes = {id(step)}, 0
        waiting: list[tuple[str, Any]] = [
            ("step", step),
            *GENERATORS.items(),
            *((name, scope.get(name)) for scope, name in variables),
        ]
        for label, owner in waiting:
            read, is_by_name = _reader(type(owner))  # type: ignore[arg-type]
            contents = read(owner) if read else {}
            if read:
                self._records.append((label, owner, read, contents))
                self.nbytes += np.asarray(owner).nbytes if read is _checksum else 1000 + 8 * len(contents)
            held = [item for item in contents.items() if not is_by_name or item[0] in names or _is_unnamed(*item)]
            for key, value in held + self._read_code(owner) if self._is_reading_code else held:
                if id(value) not in self.seen and not isinstance(value, PLAIN):
                    self.seen.add(id(value))
                    waiting.append((key if type(key) is str and key else label, value))
        self._variables = [scope.get(name) for scope, name in variables]

    def _read_code(self, owner: Any) -> list[tuple[Any, Any]]:
        """Note the names that a function uses, and return what it, a class or a module holds under such names."""
        names, variables = self.code
        if not isinstance(owner, type | ModuleType | FunctionType):
            return [(0, type(owner))]
        if _is_trusted(owner):
            return []
        if isinstance(owner, FunctionType):
            mentioned, used_globals = _names(owner.__code__)
            names |= mentioned
            scope: Mapping[str, Any] = owner.__globals__
            found = [(name, scope[name]) for name in used_globals if name in scope]
        else:
            scope, is_class = vars(owner), isinstance(owner, type)
            found = [(name, x) for name, x in list(scope.items()) if name in names or (is_class and _is_hook(name, x))]
        key = id(owner if isinstance(owner, type) else scope)
        variables |= {(key, name): (scope, name) for name, value in found if _is_data(value)}
        return found + [(0, base) for base in getattr(owner, "__bases__", ())]

    def changes(self) -> set[str]:
        """The names of what has changed since the last look."""
        changed: set[str] = set()
        for i, (label, owner, read, old) in enumerate(self._records):
            new = read(owner)
            if len(old) != len(new) or any(map(operator.is_not, old.values(), new.values())):
                keys = [key for key in old | new if not _is_same(old.get(key, self), new.get(key, self))]
                changed.update(key if type(key) is str and key else label for key in keys)
                self._records[i] = label, owner, read, new
        variables = self.code.variables.values()
        old_values, self._variables = self._variables, [scope.get(name) for scope, name in variables]
        pairs = zip(variables, old_values, self._variables)
        return changed | {name for (_, name), old, new in pairs if old is not new and not _is_same(old, new)}

    def quick_check(self, captured: Sequence[Tensor]) -> Callable[[], bool]:
        """A function that tells, in about a microsecond, whether all data that was reached, and the `captured`
        tensors, are still the same."""
        owners = [owner for label, owner, _, _ in self._records if label not in GENERATORS]
        tensors = list({id(x): x for x in (*owners, *captured) if isinstance(x, Parameter)}.values())
        arrays = [x for x in owners if isinstance(x, np.ndarray)]
        holders = [vars(x) if hasattr(x, "__dict__") and _is_plain(type(x)) else x for x in owners if _is_holder(x)]
        variables, storage_of = self.code.variables.values(), operator.attrgetter("storage")

        def read() -> list[Any]:
            found = gc.get_referents(*holders)
            found += map(storage_of, tensors)
            return found + [scope.get(name) for scope, name in variables] if variables else found

        seen, sums = read(), list(map(_checksum, arrays))

        def is_current() -> bool:
            now = read()
            is_same = len(now) == len(seen) and all(map(operator.is_, now, seen))
            return is_same and (not arrays or list(map(_checksum, arrays)) == sums)

        return is_current


def _is_holder(x: Any) -> bool:
    return not isinstance(x, Tensor | np.ndarray | tuple | MethodType | FunctionType)


def _is_plain(kind: type) -> bool:
    """Whether its objects hold nothing but their `__dict__`."""
    return kind.__basicsize__ <= Snapshot.__basicsize__ and not kind.__itemsize__


def _is_unnamed(key: Any, value: Any) -> bool:
    """Whether code may well use an attribute without naming it, as `parameters()` does."""
    return type(key) is not str or key.startswith("__") or isinstance(value, Tensor | Module)


def _is_hook(name: str, value: Any) -> bool:
    """Whether it is a method that Python calls unnamed, such as `__call__`."""
    return name.startswith("__") and isinstance(value, FunctionType) and name not in ("__init__", "__repr__")


def _is_data(value: Any) -> bool:
    if isinstance(value, FunctionType):
        cells = [name for name in value.__code__.co_freevars if name != "__class__"]  # super() uses that one
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return bool(cells or vars(value)) or not all(isinstance(x, PLAIN) for x in defaults)
    return not isinstance(value, type | ModuleType) and not hasattr(type(value), "__get__")


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (isinstance(old, PLAIN) and type(old) is type(new) and old == new)


def _is_trusted(owner: type | ModuleType | FunctionType) -> bool:
    if isinstance(owner, FunctionType):  # a decorator's wrapper has another function's `__module__`
        home = owner.__globals__.get("__name__")
    else:
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return (home or "").partition(".")[0] in TRUSTED


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """All names in some code, with its strings, which `getattr` might use; and those of them that are globals."""
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    used_globals = {line.argval for line in dis.get_instructions(code) if line.opname.endswith("_GLOBAL")}
    for inner in (_names(x) for x in code.co_consts if isinstance(x, CodeType)):
        names, used_globals = names | inner[0], used_globals | inner[1]
    return names, used_globals


@lru_cache(maxsize=1024)
def _reader(kind: type) -> tuple[Callable[[Any], Contents] | None, bool]:
    """How to read objects of a type, and whether only those attributes matter that the step's code names."""
    if issubclass(kind, (*PLAIN, type, ModuleType, CodeType, io.IOBase)) or kind.__module__ == "logging":
        return None, False
    readers: list[tuple[Any, Callable[[Any], Contents]]] = [
        (Tensor, lambda x: {"": x.storage}),
        (FunctionType, _function_data),
        (dict, lambda x: dict(dict.items(x))),
        ((list, tuple), lambda x: dict(enumerate(x))),
        ((np.ndarray, bytearray, array.array), _checksum),
    ]
    for base, read in readers:
        if issubclass(kind, base):
            return read, False
    is_users = all(base in (object, Module) or not _is_trusted(base) for base in kind.__mro__)
    if issubclass(kind, Iterator | random.Random | np.random.RandomState | np.random.BitGenerator):
        return _with_position, is_users
    return (lambda x: vars(x).copy()) if kind.__dictoffset__ and _is_plain(kind) else _referents, is_users


def _referents(owner: Any) -> Contents:
    attributes = getattr(owner, "__dict__", {}) if type(owner).__dictoffset__ else {}
    return {**attributes, **dict(enumerate(x for x in gc.get_referents(owner) if x is not attributes))}


def _with_position(owner: Any) -> Contents:
    """Iterators and random generators keep their position in C fields, which only their raw bytes show."""
    raw = ctypes.string_at(id(owner) + HEADER_BYTES, type(owner).__basicsize__ - HEADER_BYTES)
    return {"": raw, **_referents(owner)}


def _checksum(x: Any) -> Contents:
    return {"": zlib.crc32(np.asarray(x).tobytes())}


def _function_data(function: FunctionType) -> Contents:
    data: Contents = {0: function.__defaults__, 1: function.__kwdefaults__, **vars(function)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        data[name] = cell
    return data
