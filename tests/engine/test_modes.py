"""`no_grad` and its like apply to just the code that they wrap, and always end."""

import asyncio
import contextlib
import gc
import signal
import threading

import pytest

import minigrad as mg

W = mg.tensor(1.0, requires_grad=True)
both = pytest.mark.parametrize("setting", [mg.no_grad, mg.nn.inference])


def is_recording():
    return (W * 2).requires_grad


@both
def test_a_decorated_generator(setting):
    seen = []

    @setting()
    def values():
        try:
            seen.append((yield is_recording()))
            with mg.precision("bfloat16"):
                yield is_recording()
                yield mg.get_precision()
        finally:
            seen.append(is_recording())

    body = values()
    assert (next(body), is_recording(), body.send("sent"), mg.get_precision()) == (False, True, False, "float32")
    assert next(body) == "bfloat16"
    body.close()
    assert seen == ["sent", False] and is_recording() and mg.get_precision() == "float32"


@both
def test_decorated_coroutines_and_async_generators(setting):
    @setting()
    async def one():
        await asyncio.sleep(0)
        return is_recording()

    @setting()
    async def many():
        for _ in range(2):
            await asyncio.sleep(0)
            yield is_recording()

    async def other():
        return is_recording()

    async def main():
        return await asyncio.gather(one(), other()), [(own, is_recording()) async for own in many()]

    assert asyncio.run(main()) == ([False, True], [(False, True)] * 2)


@both
def test_one_object_may_be_entered_twice_and_from_two_threads(setting):
    off, entered, left, seen = setting(), threading.Event(), threading.Event(), []
    with off:
        with off:
            pass
        assert not is_recording()
    assert is_recording()

    def other():
        with off, off:
            entered.set()
            left.wait()
        seen.append(is_recording())

    with off:
        (thread := threading.Thread(target=other)).start()
        entered.wait()
    seen.append(is_recording())
    left.set()
    thread.join()
    assert seen == [True, True]


def test_blocks_may_end_in_any_order():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(mg.no_grad())
    second.enter_context(mg.nn.inference())
    first.close()
    assert not is_recording()
    second.close()
    assert is_recording() and mg.nn.Dropout().training


def test_blocks_in_tasks_that_overlap():
    async def task(turns):
        with mg.no_grad():
            for _ in range(turns):
                await asyncio.sleep(0)
            return is_recording()

    async def main():
        return await asyncio.gather(task(1), task(3))

    assert asyncio.run(main()) == [False, False] and is_recording()


def test_no_moment_of_ctrl_c_leaves_a_mode_set():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python ignores an interrupt inside other tests' finalizers
    try:
        for i in range(1000):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + 1e-7 * i)
                for _ in range(1_000_000):
                    with mg.no_grad(), mg.precision("bfloat16"):
                        pass
            assert is_recording() and mg.get_precision() == "float32"
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)
