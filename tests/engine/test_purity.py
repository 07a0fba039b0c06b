"""A step that is not the same at every call is refused, wherever its state hides; another thread's doing is not."""

import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
import rnn
from tests.helpers import assert_close, normal

X, H = mg.tensor(normal(3, 4, 3), requires_grad=True), mg.tensor(normal(3, 3), requires_grad=True)
CALLS = 0


def loop(step, **options):
    return mg.scan(step, X, H, **options)


class Counter:
    calls = 0

    def __call__(self, x, h):
        self.calls += 1
        return h, h + x


class Shared:
    total = 0

    def __call__(self, x, h):
        type(self).total += 1
        return h, h + x


def counts_globally(x, h):
    global CALLS
    CALLS += 1
    return h, h + x


def with_side_effects():
    history, table, array, count = [], {"n": 0}, np.zeros(1), 0
    rng, numbers, weight = np.random.default_rng(0), itertools.count(), mg.nn.Parameter([1.0], "float64")

    def counts_in_a_closure(x, h):
        nonlocal count
        count += 1
        return h, h + x

    return {
        "calls": Counter(),
        "total": Shared(),
        "CALLS": counts_globally,
        "count": counts_in_a_closure,
        "history": lambda x, h: (history.append(h), h + x),
        "n": lambda x, h: (table.update(n=table["n"] + 1), h + x),
        "array": lambda x, h: (array.__setitem__(0, array[0] + 1), h + x),
        "weight": lambda x, h: (weight.assign(weight * 2), h + x),
        "rng": lambda x, h: (h, h + x if rng.random() < 1e-9 else h),
        "numbers": lambda x, h: (h, h + x if next(numbers) > 1000 else h),
        "np.random": lambda x, h: (h, h + x if np.random.normal() > 100 else h),
        "random": lambda x, h: (h, h + x if random.random() < 1e-9 else h),
    }


@pytest.mark.parametrize("name", with_side_effects())
def test_a_side_effect_is_named_and_allowed_only_eagerly(name):
    step = with_side_effects()[name]
    for _ in range(2):
        with pytest.raises(mg.SideEffectError, match=f"changes '{name}.*eager=True"):
            loop(step)
    assert loop(step, eager=True)[1].shape == (3, 3)


class Slotted:
    __slots__ = ("t",)


class Coin:
    def __init__(self):
        self.rng = np.random

    @staticmethod
    def toss():
        return random.random() < 0.9


def hidden_decisions(period):
    """Functions that now and then say no."""
    slotted, items, array, coin = Slotted(), [0] * 300, np.zeros(1 << 20), Coin()
    slotted.t, cycle, finite = 0, itertools.cycle(range(period)), iter([True] * 4)
    generator = (t for _ in itertools.count() for t in range(period))
    list(itertools.islice(cycle, period))  # from now on, only an index in C moves

    def counted(read, write):
        write(read() + 1)
        return read() % period

    return {
        "static method": lambda: Coin.toss(),
        "module in an attribute": lambda: coin.rng.random() < 0.9,
        "slots": lambda: counted(lambda: slotted.t, lambda t: setattr(slotted, "t", t)),
        "long list": lambda: counted(lambda: items[-1], lambda t: items.__setitem__(-1, t)),
        "large array": lambda: counted(lambda: array[-1], lambda t: array.__setitem__(-1, t)),
        "cycle": lambda: next(cycle) != period - 1,
        "generator": lambda: next(generator) != period - 1,
        "an item for each step": lambda: next(finite),
    }


@pytest.mark.parametrize("period", [4, 1000])
@pytest.mark.parametrize("name", hidden_decisions(4))
def test_a_hidden_decision_is_not_frozen(name, period):
    decide = hidden_decisions(period)[name]
    random.seed(1)
    np.random.seed(1)
    with pytest.raises(mg.SideEffectError):
        loop(lambda x, h: (h, h + x if decide() else h))


@pytest.mark.parametrize("draw", [lambda: np.random.normal(), lambda: np.random.default_rng().normal(), time.time_ns])
def test_noise_that_is_turned_on_later(draw):
    def run(scale):
        return loop(lambda x, h: (h, h + x + scale * draw() if scale else h + x + 0.0))

    assert_close(run(0)[1], H + X.sum(1))
    with pytest.raises(mg.SideEffectError):
        run(1)


def test_noise_whose_scale_starts_at_zero():
    noise = SimpleNamespace(scale=0, source=np.random)

    def step(x, h):
        return h, h + x + noise.scale * noise.source.normal(size=3)

    for noise.scale in 0, 1:
        with pytest.raises(mg.SideEffectError, match=r"np\.random"):
            loop(step)


def test_an_effect_that_is_turned_on_later_and_leaves_the_trace_alone():
    class Logging(rnn.RNNCell):
        is_logging, calls = False, 0

        def forward(self, x, h):
            if self.is_logging:
                self.calls += 1
            return super().forward(x, h)

    cell = Logging(3, 3)
    rnn.unroll(cell, normal(2, 2, 3))
    cell.is_logging = True
    with pytest.raises(mg.SideEffectError, match="changes 'calls'"):
        rnn.unroll(cell, normal(2, 2, 3))


def test_an_effect_inside_an_array_of_objects():
    records = np.array([{"calls": 0}])
    with pytest.raises(mg.SideEffectError, match="changes 'calls'"):
        loop(lambda x, h: (records[0].update(calls=records[0]["calls"] + 1), h + x))


def test_an_effect_beside_a_large_table():
    class Warming(mg.nn.Module):
        def __init__(self):
            self.table, self.is_on, self.calls = np.ones((100_000, 3)), False, 0

        def forward(self, x, h):
            self.calls += self.is_on
            return h, h + x * self.table[0]

    loop(step := Warming())
    step.is_on = True
    with pytest.raises(mg.SideEffectError, match="changes 'calls'"):
        loop(step)


def test_an_effect_inside_a_wrapper_that_was_pure_before():
    class Skipping(rnn.RNNCell):
        def forward(self, x, h):
            return super().forward(x, h if self.coin.random() < 0.9999 else h * 0)

    cell = Skipping(3, 3)
    cell.coin = np.random.default_rng(0)
    rnn.unroll(rnn.WithState(rnn.RNNCell(3, 3)), normal(2, 4, 3))
    with pytest.raises(mg.SideEffectError, match="changes 'coin'"):
        rnn.unroll(rnn.WithState(cell), normal(2, 4, 3))


def test_what_no_snapshot_can_see_and_a_kept_tensor():
    box = SimpleNamespace()
    with pytest.raises(mg.SideEffectError, match="traced twice"):
        loop(lambda x, h: (h, mg.cos(h) + x * random.SystemRandom().random()))
    with pytest.raises(mg.SideEffectError, match="changes 'value'"):
        loop(lambda x, h: (setattr(box, "value", h), h + x))
    for use in box.value.numpy, lambda: box.value + 1, lambda: loop(lambda x, h: (h, h + box.value)):
        with pytest.raises(mg.SideEffectError, match="kept one of its tensors"):
            use()


def test_filling_a_cache_and_printing_are_allowed(capsys):
    cache = {}

    def step(x, h):
        if not cache:
            cache["table"] = mg.sin(mg.arange(3.0, dtype="float64"))
        print("traced", file=sys.stderr)
        return h, h + x * cache["table"]

    assert_close(loop(step), loop(step, eager=True))


def test_a_known_step_is_traced_once(capsys):
    def run(memory):
        loop(lambda x, h: (print("traced"), h * 0.5 + x * memory))
        return capsys.readouterr().out.count("traced")

    assert [run(mg.tensor(normal(3, 3, seed=seed))) for seed in range(3)] == [5, 1, 1]


def test_another_threads_changes_are_not_the_steps():
    class Served(rnn.GRUCell):
        requests = 0

        def forward(self, x, h):
            return super().forward(x * (self.requests >= 0), h)

    cell, x, done = Served(8, 8), normal(2, 3, 8), threading.Event()

    def keep_changing():
        optimizer = mg.optim.SGD(cell.parameters(), lr=1e-9)
        while not done.is_set():
            cell.requests += 1
            np.random.rand()
            optimizer.zero_grad()
            rnn.unroll(cell, x, eager=True)[0].sum().backward()
            optimizer.step()

    def serve(_):
        stream = rnn.Stream(cell)
        return [(rnn.unroll(cell, x)[0][:, 0], stream.reset() or stream(x[:, 0])) for _ in range(40)]

    wanted, interval = cell(x[:, 0])[0], sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(3) as pool:
        trainer = pool.submit(keep_changing)
        try:
            results = [y for own in pool.map(serve, range(2)) for pair in own for y in pair]
        finally:
            done.set()
            sys.setswitchinterval(interval)
    trainer.result()
    assert_close(tuple(results), (wanted,) * 160, 1e-3)


@pytest.mark.parametrize("busy_traces", [1, 2, 3])
def test_another_threads_changes_in_the_middle_of_a_trace(busy_traces):
    served = SimpleNamespace(requests=0)

    def count_a_request(frame, event, _):
        if frame.f_code is step.__code__ and served.requests < busy_traces:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(setattr, served, "requests", served.requests + 1)

    def step(x, h):
        return h, h * (0.1 * busy_traces) + x * (served.requests >= 0)

    sys.settrace(count_a_request)  # stands for a switch of threads as the step starts
    try:
        result = loop(step)
    finally:
        sys.settrace(None)
    assert served.requests
    assert_close(result, loop(step, eager=True))
