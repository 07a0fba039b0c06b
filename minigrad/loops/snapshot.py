"""A record of everything that a step can reach, which tells later what has changed."""

from __future__ import annotations

import array
import ctypes
import dis
import gc
import io
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from operator import attrgetter, is_, is_not
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.layout import Array
from minigrad.core.tensor import Tensor
from minigrad.nn.module import Module, Parameter

PLAIN = (Array, int, float, complex, str, bytes, type(None), type(...), range, slice, np.dtype, np.generic)
TRUSTED = sys.stdlib_module_names - {"__main__"} | {"minigrad", "numpy"}
"""Code that keeps no state of its own between calls, apart from these generators."""
GENERATORS = {"random": random.random.__self__, "np.random": np.random.rand.__self__}  # type: ignore[attr-defined]

MOST_ITEMS, MOST_ARRAY_BYTES, MOST_OBJECTS = 256, 1 << 16, 2000
"""Beyond these, a quick look skips what something holds. A thorough one has no limit."""

Contents = dict[Any, Any]
"""What an object holds, by name or by number."""


class Code(NamedTuple):
    """What a step's code, and all code that it can reach, mentions."""

    names: set[str]
    variables: dict[Any, tuple[Mapping[str, Any], str]]
    """Globals and class attributes that hold data, each as a namespace and a name."""
    covered: set[Any]
    """The classes and the functions' code that have been read."""


class Snapshot:
    """Follows closures, containers and those attributes that the step's code names. `code` comes from an earlier
    snapshot of such a step, and saves reading the code again, unless this step reaches other code."""

    def __init__(self, step: Any, code: Code | None = None, is_thorough: bool = True) -> None:
        self.code, self._is_thorough = code or Code({"forward"}, {}, set()), is_thorough
        if code is None or not self._walk(step, reads_code=False):
            self.code, known = Code(*[own.copy() for own in self.code]), -1  # type: ignore[arg-type]
            while known < len(self.code.names):  # code that is found late may name attributes of what was found early
                known = len(self.code.names)
                self._walk(step, reads_code=True)

    def _walk(self, step: Any, reads_code: bool) -> bool:
        """Record what is reached, and return whether its code had all been read."""
        names, variables, covered = self.code.names, self.code.variables.values(), self.code.covered
        self._records: list[tuple[str, Any, Callable[[Any], Contents], Contents]] = []
        self.seen = {id(step), *map(id, GENERATORS.values())}
        waiting: list[tuple[str, Any]] = [("step", step), *GENERATORS.items()]
        waiting += [(name, scope.get(name)) for scope, name in variables if not reads_code]
        for label, owner in waiting if self._is_thorough else islice(waiting, MOST_OBJECTS):
            if reads_code:
                covered.add(_code_key(owner))
            elif _code_key(owner) not in covered:
                return False
            read, is_by_name = _reader(type(owner))  # type: ignore[arg-type]
            if _is_large(owner) and not (self._is_thorough and (label == "step" or label in names)):
                continue
            contents = read(owner)
            if not isinstance(owner, tuple | MethodType | FunctionType | type | ModuleType):
                self._records.append((label, owner, read, contents))
            held = [item for item in contents.items() if not is_by_name or self._is_used(*item)]
            for key, value in held + self._read_code(owner) if reads_code else held:
                if not isinstance(value, PLAIN) and id(value) not in self.seen:
                    self.seen.add(id(value))
                    waiting.append((key if type(key) is str else label, value))
        self._variables = [scope.get(name) for scope, name in variables]
        return True

    def _is_used(self, key: Any, value: Any) -> bool:
        """Whether the step may use an attribute. Code such as `parameters()` uses some without naming them."""
        return key in self.code.names or type(key) is not str or isinstance(value, Tensor | Module)

    def _read_code(self, owner: Any) -> list[tuple[Any, Any]]:
        """Note the names that a function uses, and return what it, a class or a module holds under such names."""
        names, variables, _ = self.code
        if not isinstance(owner, type | ModuleType | FunctionType):
            return [(0, type(owner))]
        if _is_trusted(owner):
            return []
        if isinstance(owner, FunctionType):
            scope: Mapping[str, Any] = owner.__globals__
            mentioned, used = _names(owner.__code__)
            names |= mentioned
        else:
            scope, used = vars(owner), names.copy()
            if isinstance(owner, type):  # Python calls special methods unnamed
                used |= {name for name, x in scope.items() if name[:2] == "__" and isinstance(x, FunctionType)}
                used -= {"__init__", "__repr__"}
        found = [(name, scope[name]) for name in used.intersection(scope)]
        key = id(owner if isinstance(owner, type) else scope)
        variables |= {(key, name): (scope, name) for name, value in found if _may_change(name, value)}
        return found + [(0, base) for base in getattr(owner, "__bases__", ())]

    @property
    def holds_a_graph(self) -> bool:
        """Whether it keeps a computed tensor alive, and so all that the tape saved for that."""
        return any(isinstance(x, Tensor) and x.node and x.node.parents for _, x, _, _ in self._records)

    def changes(self, only_used: bool = False) -> set[str]:
        """The names of what has changed since the last look. With `only_used`, not attributes that no code names."""
        changed: set[str] = set()
        for i, (label, owner, read, old) in enumerate(self._records):
            new = read(owner)
            if len(old) != len(new) or any(map(is_not, old.values(), new.values())):
                keys = [key for key in old | new if not _is_same(old.get(key, self), new.get(key, self))]
                if only_used and _reader(type(owner))[1]:  # type: ignore[arg-type]
                    keys = [key for key in keys if self._is_used(key, old.get(key)) or self._is_used(key, new.get(key))]
                changed.update(key if type(key) is str else label for key in keys)
                self._records[i] = label, owner, read, new
        variables = self.code.variables.values()
        old_values, self._variables = self._variables, [scope.get(name) for scope, name in variables]
        pairs = zip(variables, old_values, self._variables)
        return changed | {name for (_, name), old, new in pairs if not _is_same(old, new)}

    def quick_check(self, tensors: Sequence[Tensor] | None = None) -> Callable[[], bool]:
        """A function that tells, in under a microsecond, whether the step's data is still the same. The values of
        parameters count only if `tensors` is given, which may name more of them."""
        owners = [owner for label, owner, _, _ in self._records if label not in GENERATORS]
        parameters = [] if tensors is None else list({x for x in (*tensors, *owners) if isinstance(x, Parameter)})
        arrays = [x for x in owners if isinstance(x, np.ndarray)]
        others = [x for x in owners if not isinstance(x, Tensor | np.ndarray)]
        holders = [vars(x) if _reader(type(x))[0] is _attributes else x for x in others]  # type: ignore[arg-type]
        variables, storage_of = list(self.code.variables.values()), attrgetter("storage")
        dicts = [x for x in others if isinstance(x, dict)]  # `gc` does not show keys that are strings
        seen = [*gc.get_referents(*holders), *map(storage_of, parameters), *chain(*dicts)]
        values, copies = [scope.get(name) for scope, name in variables], list(map(_bytes, arrays))

        def is_current() -> bool:
            now = gc.get_referents(*holders)
            now += map(storage_of, parameters)
            for keys in dicts:
                now += keys
            if len(now) != len(seen) or not all(map(is_, now, seen)):
                return False
            if variables and any(scope.get(name) is not old for (scope, name), old in zip(variables, values)):
                return False
            return not arrays or list(map(_bytes, arrays)) == copies

        return is_current


def _is_trusted(owner: type | ModuleType | FunctionType) -> bool:
    if isinstance(owner, FunctionType):  # a decorator's wrapper has another function's `__module__`
        home = owner.__globals__.get("__name__")
    else:
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return (home or "").partition(".")[0] in TRUSTED


def _code_key(owner: Any) -> Any:
    return owner.__code__ if type(owner) is FunctionType else owner if isinstance(owner, type) else type(owner)


def _is_large(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.nbytes > MOST_ARRAY_BYTES
    return isinstance(x, dict | list | tuple | set | deque | bytearray) and len(x) > MOST_ITEMS


def _may_change(name: str, value: Any) -> bool:
    """Whether a global or a class attribute is a variable, rather than a library's code under its own name."""
    if isinstance(value, FunctionType):
        has_data = any(not isinstance(x, PLAIN) for x in _function_data(value).values())
        return has_data or value.__name__ != name or value.__module__ == "__main__"
    return not isinstance(value, type | ModuleType) and not hasattr(type(value), "__get__")


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (isinstance(old, PLAIN) and type(old) is type(new) and old == new)


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """All names in some code, with its strings, which `getattr` might use; and those of them that are globals."""
    names = {*code.co_names, *code.co_freevars, *(x for x in code.co_consts if isinstance(x, str))}
    used_globals = {line.argval for line in dis.get_instructions(code) if line.opname.endswith("_GLOBAL")}
    for inner in (_names(x) for x in code.co_consts if isinstance(x, CodeType)):
        names, used_globals = names | inner[0], used_globals | inner[1]
    return names, used_globals


@lru_cache(maxsize=1024)
def _reader(kind: type) -> tuple[Callable[[Any], Contents], bool]:
    """How to read objects of a type, and whether only those attributes matter that the step's code names."""
    readers: list[tuple[Any, Callable[[Any], Contents]]] = [
        ((*PLAIN, type, ModuleType, CodeType, io.IOBase), lambda x: {}),
        (Tensor, lambda x: {0: x.storage}),
        (FunctionType, _function_data),
        (weakref.ref, lambda x: {0: x()}),
        (dict, lambda x: {**dict(dict.items(x)), ...: tuple(x)}),  # the keys' order counts too
        ((list, tuple), lambda x: dict(enumerate(x))),
        ((np.ndarray, bytearray, array.array), _bytes),
        (np.random.BitGenerator, _raw_bytes),
        ((Iterator, random.Random, np.random.RandomState), lambda x: _raw_bytes(x) | _referents(x)),
    ]
    for base, read in readers:
        if issubclass(kind, base) or kind.__module__ == "logging":
            return read, False
    is_by_name = all(base in (object, Module) or not _is_trusted(base) for base in kind.__mro__)
    has_only_a_dict = kind.__dictoffset__ and kind.__basicsize__ <= Snapshot.__basicsize__
    return _attributes if has_only_a_dict else _referents, is_by_name


def _attributes(owner: Any) -> Contents:
    return vars(owner).copy()


def _referents(owner: Any) -> Contents:
    attributes = vars(owner) if type(owner).__dictoffset__ else {}
    return {**attributes, **dict(enumerate([x for x in gc.get_referents(owner) if x is not attributes]))}


def _raw_bytes(owner: Any) -> Contents:
    """Iterators and random generators keep their position in C fields, which nothing else shows."""
    header = object.__basicsize__
    return {-1: ctypes.string_at(id(owner) + header, type(owner).__basicsize__ - header)}


def _bytes(x: Any) -> Contents:
    values = np.asarray(x)
    return dict(enumerate([values.tobytes(), *(values.flat if values.dtype == object else ())]))


def _function_data(function: FunctionType) -> Contents:
    data: Contents = {0: vars(function) or None}  # where a decorator leaves the function that it wraps
    if not _is_trusted(function):
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        data.update([*enumerate(defaults, 1), *zip(function.__code__.co_freevars, function.__closure__ or ())])
        data.pop("__class__", None)  # super() uses that one
    return data
