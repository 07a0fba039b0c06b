"""Two ways not to build a thing twice: a cache of bounded size, and interning."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

MOST_BYTES = 24 << 20


class Cache(dict[Any, Any]):
    """`cache[a, b]` is `function(a, b)`, computed once. `nbytes(a, b)` estimates the size of that entry, and a cache
    that is full starts again empty."""

    def __init__(self, function: Callable[..., Any], nbytes: Callable[..., int]) -> None:
        self._function, self._nbytes, self._used = function, nbytes, 0

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        value, nbytes = self._function(*key), self._nbytes(*key)
        if self._used + nbytes > MOST_BYTES:
            self.clear()
            self._used = 0
        self._used += nbytes
        return self.setdefault(key, value)


def cached(nbytes: Callable[..., int]) -> Callable[[Callable[..., Any]], Cache]:
    """Decorates a function, which becomes a `Cache`."""
    return partial(Cache, nbytes=nbytes)


_interned: dict[tuple[Any, ...], weakref.ref[Any]] = {}


class Interned(type):
    """Makes living objects of a class with equal arguments one object. So they are compared, and hashed, by address."""

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        known = _interned.get(key)
        if known is not None and (found := known()) is not None:
            return found
        made = super().__call__(*arguments)
        # Unlike a WeakValueDictionary's, this callback runs no Python code, in which a Ctrl-C would be ignored.
        found = _interned.setdefault(key, weakref.ref(made, partial(_interned.pop, key)))()
        return made if found is None else found
