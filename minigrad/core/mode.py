"""Each thread's settings, such as whether the tape records, and the contexts that change them."""

from __future__ import annotations

import inspect
import threading
import types
import weakref
from collections.abc import Callable, Generator
from functools import cache, partial, wraps
from typing import Any


class Mode(threading.local):
    def __init__(self) -> None:
        self.recording, self.inferring = True, False
        self.device = "cpu"
        """Where new tensors go."""
        self.precision = "float32"
        """Of the operands of matrix products."""
        self.is_alone = False
        """Whether to ignore the other ranks of an MPI job."""
        self.tracer: Any = None
        """Whatever is handed this thread's ops, in place of the kernels."""
        self.noise: Any = None
        """Inside a loop's step: where its random numbers come from."""
        self.escapes = 0
        """How often the values of a tracked tensor have been read into NumPy, where no gradient can follow them."""
        self.may_escape = False
        """Whether that is in order, as it is under a hand-written gradient rule."""
        self.tape_start = -1
        """Inside `grad` and its like: when the innermost began, by the tape's clock."""
        self.blocks: tuple[tuple[Setting, dict[str, Any], Any], ...] = ()
        """For each open `with` block: its setting, the values that it replaced, and its guard."""
        self.guard: Any = (None, None)


mode = Mode()


class _GuardedExit:
    """`__exit__`, made safe from a Ctrl-C that arrives before its first line. A `with` statement looks the method up
    just before `__enter__`, and drops it when the block ends. If the block is still open then, the guard closes it."""

    def __get__(self, setting: Setting | None, owner: type[Setting]) -> Any:
        if setting is None:
            return lambda setting, *error: setting._close(None, True)
        token = object()
        method = partial(setting._close, token, True)
        mode.guard = token, weakref.ref(method, partial(setting._close, token, False))
        return method


class Setting:
    """A context, or decorator, in which some of this thread's `mode` has other values. Threads may share one."""

    def __init__(self, **values: Any) -> None:
        self._values = values

    def __enter__(self) -> None:
        state = vars(mode)
        block = self, {name: state[name] for name in self._values}, state["guard"]
        state |= {**self._values, "blocks": (*state["blocks"], block), "guard": (None, None)}

    __exit__ = _GuardedExit()

    def _close(self, token: object, is_exit: bool, *unused: object) -> None:
        """Generators and asyncio tasks may close their blocks in any order. So later blocks are undone too, and then
        opened again."""
        state = vars(mode)
        blocks = state["blocks"]
        found = [i for i, (setting, _, guard) in enumerate(blocks) if setting is self and guard[0] is token]
        if not found and is_exit:  # `__exit__` was called by hand
            found = [i for i, (setting, _, _) in enumerate(blocks) if setting is self]
        if not found:
            return
        index = found[-1]
        changes = {"blocks": blocks[:index]}
        for _, before, _ in reversed(blocks[index:]):
            changes |= before
        for setting, before, guard in blocks[index + 1 :]:
            changes["blocks"] += ((setting, {name: changes[name] for name in before}, guard),)
            changes |= setting._values
        state |= changes

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` with this setting."""
        state = vars(mode)
        before = {}
        for name in self._values:
            before[name] = state[name]
        try:
            state |= self._values
            return function(*args, **kwargs)
        finally:
            state |= before

    def __call__(self, function: Callable[..., Any]) -> Any:
        """The body of a generator or a coroutine runs later, so there the setting applies at each resumption."""

        def plain(*args: Any, **kwargs: Any) -> Any:
            return self.run(function, *args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from self._resuming(function(*args, **kwargs)))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await self._resuming(function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            body, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield await self._resuming(body.asend(sent))
            except StopAsyncIteration:
                return
            finally:
                await self._resuming(body.aclose())

        if inspect.isgeneratorfunction(function):
            return wraps(function)(generator)
        if inspect.isasyncgenfunction(function):
            return wraps(function)(async_generator)
        return wraps(function)(coroutine if inspect.iscoroutinefunction(function) else plain)

    @types.coroutine
    def _resuming(self, body: Any) -> Generator[Any, Any, Any]:
        inside: dict[str, Any] = {**self._values, "blocks": ()}

        def resume(method: Callable[[Any], Any], value: Any) -> Any:
            nonlocal inside
            state = vars(mode)
            state |= inside
            yielded = method(value)
            own = [*self._values, "blocks", *(name for _, before, _ in mode.blocks for name in before)]
            inside = {name: state[name] for name in own}  # the body's own `with` blocks pause with it
            return yielded

        method, value = body.send, None
        while True:
            outside = Setting(**{name: now for name, now in vars(mode).items() if name != "escapes"})
            try:
                yielded = outside.run(resume, method, value)
            except StopIteration as end:
                return end.value
            try:
                method, value = body.send, (yield yielded)
            except BaseException as error:
                method, value = body.throw, error


RECORDING, NOT_RECORDING = Setting(recording=True), Setting(recording=False)


def no_grad() -> Any:
    """A context, or decorator, in which this thread records nothing on the tape."""
    return NOT_RECORDING


@cache
def on_device(device: str) -> Any:
    """A context in which this thread's new tensors go to `device`. A loop's step runs in one for the loop's device.
    Like the other contexts it has `run(function, *args)`, which makes one call inside it."""
    return Setting(device=device)


def precision(name: str) -> Any:
    """A context, or decorator, for the matrix products that this thread starts, and their gradients. With "bfloat16"
    their operands are rounded to it, on CPUs where that is faster. Sums and everything else stay float32."""
    if name not in ("float32", "bfloat16"):
        raise ValueError(f"precision must be 'float32' or 'bfloat16', not {name!r}")
    return Setting(precision=name)


def get_precision() -> str:
    """The `precision` that this thread is in."""
    return mode.precision
