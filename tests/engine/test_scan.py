"""What `scan` does with steps that cannot be traced, and with traces that go stale."""

import gc
import itertools
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, assert_fast_equals_plain, normal

X, H = mg.tensor(normal(3, 4, 3), requires_grad=True), mg.tensor(normal(3, 3), requires_grad=True)
SCALE = 1.0
CALLS = 0


def loop(step, **options):
    return mg.scan(step, X, H, **options)


UNTRACEABLE = {
    "branch": lambda x, h: (h, x + h if h.sum(1)[0] > 0 else h - x),
    "value": lambda x, h: (h, h + x.numpy().max()),
    "batch mean": lambda x, h: (h, x + h - h.mean(0)),
    "transposed square": lambda x, h: (h, x + h.T),
    "gram matrix": lambda x, h: (h, mg.tanh(x @ h)),
    "flipped rows": lambda x, h: (h, x + h[::-1]),
    "picked rows": lambda x, h: (h, x + h[mg.argmax(x, 1)]),
    "softmax over rows": lambda x, h: (h, mg.softmax(x + h, 0)),
    "weight noise": lambda x, h: (h, x + h @ mg.randn((3, 3), "float64")),
    "inner loop": lambda x, h: (h, mg.scan(lambda x, s: (s, s + x), mg.stack([x, x], 1), h, lengths=[1] * 3)[1]),
    "requires_grad": lambda x, h: (h, x + h if h.requires_grad else h),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_an_untraceable_step_runs_plainly_with_one_warning(name):
    step = UNTRACEABLE[name]
    with pytest.warns(mg.SlowLoopWarning, match=f"test_scan.py:{step.__code__.co_firstlineno}") as warned:
        assert_fast_equals_plain(lambda eager: loop(step, eager=eager, lengths=[4, 2, 3]), [X, H])
    assert len(warned) == 1


class Counter:
    calls = 0

    def __call__(self, x, h):
        self.calls += 1
        return h, h + x


def counts_globally(x, h):
    global CALLS
    CALLS += 1
    return h, h + x


def with_side_effects():
    history, table, rng, numbers, array, count = (
        [],
        {"n": 0},
        np.random.default_rng(0),
        itertools.count(),
        np.zeros(1),
        0,
    )
    weight = mg.nn.Parameter([1.0], "float64")

    def counts_in_a_closure(x, h):
        nonlocal count
        count += 1
        return h, h + x

    return {
        "calls": Counter(),
        "CALLS": counts_globally,
        "count": counts_in_a_closure,
        "history": lambda x, h: (history.append(h), h + x),
        "n": lambda x, h: (table.update(n=table["n"] + 1), h + x),
        "array": lambda x, h: (array.__setitem__(0, array[0] + 1), h + x),
        "weight": lambda x, h: (weight.assign(weight * 2), h + x),
        "rng": lambda x, h: (h, h + x if rng.random() < 1e-9 else h),
        "numbers": lambda x, h: (h, h + x if next(numbers) > 2 else h),
        "np.random": lambda x, h: (h, h + x if np.random.rand() < 1e-9 else h),
        "random": lambda x, h: (h, h + x if random.random() < 1e-9 else h),
    }


@pytest.mark.parametrize("name", with_side_effects())
def test_a_side_effect_is_named_and_allowed_only_eagerly(name):
    step = with_side_effects()[name]
    with pytest.raises(mg.SideEffectError, match=f"changes '{name}.*eager=True"):
        loop(step)
    assert loop(step, eager=True)[1].shape == (3, 3)


def test_hidden_side_effects_are_caught():
    box = SimpleNamespace()
    with pytest.raises(mg.SideEffectError, match="traced twice"):
        loop(lambda x, h: (h, mg.cos(h) + x * random.SystemRandom().random()))
    with pytest.raises(mg.SideEffectError, match="changes 'value'"):
        loop(lambda x, h: (setattr(box, "value", h), h + x))
    for use in box.value.numpy, lambda: box.value + 1, lambda: loop(lambda x, h: (h, h + box.value)):
        with pytest.raises(mg.SideEffectError, match="kept one of its tensors"):
            use()


def test_changed_values_are_used(monkeypatch):
    weight, shift = mg.nn.Parameter(normal(3, 3), "float64"), 0.0

    def step(x, h):
        return h, mg.tanh(h @ weight.T * SCALE + x + shift)

    seen = [loop(step)[1].numpy()]
    for change in range(3):
        if change == 0:
            weight.assign(normal(3, 3, seed=1))
        elif change == 1:
            shift = 0.5
        else:
            monkeypatch.setitem(globals(), "SCALE", 2.0)
        seen.append(loop(step)[1].numpy())
        assert_close(seen[-1], loop(step, eager=True)[1])
        assert not np.allclose(seen[-1], seen[-2])


def test_a_key_skips_tracing_but_sees_new_weights_and_keeps_none_alive(monkeypatch):
    weight = mg.nn.Parameter(normal(3, 3), "float64")

    def run(eager, weight=weight):
        return loop(lambda x, h: (h, mg.tanh(h @ (weight * 2).T + x)), key="a promise", eager=eager)

    with mg.no_grad():
        run(False)
    run(False)
    monkeypatch.setattr("minigrad.loops.scan.checked_trace", None)
    weight.assign(normal(3, 3, seed=1))
    assert_fast_equals_plain(run, [weight, X, H])
    alive = weakref.ref(weight)
    del weight, run
    gc.collect()
    assert alive() is None


def test_states_that_pass_through_swap_or_count():
    def step(x, state):
        a, b, same, count = state
        return (a * x, count, same), (b, a, same, count + 1)

    other = mg.tensor(normal(3, 3, seed=1), requires_grad=True)
    start = H, other, H, mg.zeros(3, "int64")
    results, _ = assert_fast_equals_plain(
        lambda eager: mg.scan(step, X, start, lengths=[3, 4, 0], eager=eager), [X, H, other]
    )
    assert results[-1].numpy().tolist() == [3, 4, 0]


def test_constant_results_and_no_state():
    assert_fast_equals_plain(lambda eager: mg.scan(lambda x, _: ((x * H, H), None), X, None, eager=eager), [X, H])
    assert_fast_equals_plain(lambda eager: loop(lambda x, h: (h, mg.zeros((3, 3), "float64")), eager=eager), [X, H])


def test_a_recomputed_value_rounds_as_it_did_going_forward():
    x, shift = mg.tensor(normal(20, 20, 3), requires_grad=True), mg.tensor(normal(3))

    def step(x, h):  # the gradient of max looks for the element that equals the result
        product = mg.sigmoid(h) * (1 - h)
        return mg.tanh(product) + (product + shift).max(1, keepdims=True), h + x

    start = mg.tensor(normal(20, 3))
    assert_fast_equals_plain(lambda eager: mg.scan(step, x, start, eager=eager), [x])


def test_an_unused_output_gives_no_gradient():
    weight = mg.nn.Parameter(np.zeros(3), "float64")
    (y, _), _ = loop(lambda x, h: ((h, mg.sqrt(x * weight)), h + x))
    y.sum().backward()
    assert weight.grad is None


def test_an_id_out_of_range_inside_a_step_is_named():
    table = mg.nn.Embedding(5, 2)
    with pytest.raises(IndexError, match="index 7"):
        mg.scan(lambda ids, _: (table(ids), None), [[1, 7]], None)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, h: h, r"must return \(output, state\)"),
        (lambda x, h: (h, h[:, :2]), r"got float64\[3, 3\] and returned float64\[3, 2\]"),
        (lambda x, h: (h, (h, h)), "a state like the one it got"),
        (lambda x, h: ([1.0], h), "not list"),
        (lambda x, h: (mg.ones(5), h), "first axis must be the batch"),
        (lambda x, h: (h, h @ mg.ones((4, 3), "float64")), r"\(3, 3\) and \(4, 3\)"),
    ],
)
def test_a_malformed_step_is_explained(step, message, eager):
    with pytest.raises((TypeError, ValueError), match=message):
        loop(step, eager=eager)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_that_takes_several_calls(monkeypatch, reverse):
    monkeypatch.setattr("minigrad.backends.cpu.program.PRODUCTS_PER_CALL", 40_000)
    w, x, h = (mg.nn.Parameter(normal(*shape), "float64") for shape in ((4, 4), (3, 8, 4), (3, 4)))

    def step(x, h):
        h = mg.tanh(x * h + h @ w)
        return h, h

    assert_fast_equals_plain(
        lambda eager: mg.scan(step, x, h, lengths=[8, 2, 5], reverse=reverse, eager=eager), [w, x, h]
    )
