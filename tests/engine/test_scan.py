"""`scan` gives the plain loop's results in the corners too, or runs as the plain loop."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, assert_fast_equals_plain, normal

X, H = mg.tensor(normal(3, 4, 3), requires_grad=True), mg.tensor(normal(3, 3), requires_grad=True)
SCALE = 1.0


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


def norm(h):
    return mg.sqrt((h * h).sum(1))


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"lengths": [4, 4, 4], "reverse": True}])
@pytest.mark.parametrize(
    ("step", "used"),
    [
        (lambda x, h, n: (h, (h + x, n + norm(h))), "never"),
        (lambda x, h, n: (h, (h + x, norm(h))), "at the end"),
        (lambda x, h, n: (n, (h + x, norm(h + x))), "at the next step"),
    ],
)
def test_a_carry_that_the_loss_does_not_use_gets_no_gradient(step, used, options):
    """The norm's slope is infinite where h is 0: at first, and after the last step."""
    x = mg.tensor(np.tile([1.0, 2, -2, -1], (3, 3, 1)).swapaxes(1, 2), requires_grad=True)
    start = mg.zeros((3, 3), "float64", requires_grad=True)

    def run(eager):
        ys, (_, n) = mg.scan(lambda x, s: step(x, *s), x, (start, mg.zeros(3, "float64")), eager=eager, **options)
        return (ys, n) if used == "at the end" else ys

    _, gradients = assert_fast_equals_plain(run, [x, start])
    assert all(np.isfinite(g).all() for g in gradients)


def test_a_first_state_that_is_never_read_gets_no_gradient():
    zero = mg.zeros((3, 3), "float64", requires_grad=True)
    mg.scan(lambda x, last: (None, x.sum(1)), X, norm(zero))[1].sum().backward()
    assert zero.grad is None


@mg.custom_gradient
def clip_gradient(x):
    return x, lambda g: mg.clip(g, -1, 1)


def test_a_rule_on_a_captured_tensor_runs_at_each_step():
    w = mg.nn.Parameter(normal(3), "float64")
    with pytest.warns(mg.SlowLoopWarning, match="custom gradient"):
        mg.scan(lambda x, h: (h, h + x * clip_gradient(w)), abs(X.detach()) + 1, H)[1].sum().backward()
    assert w.grad.numpy().tolist() == [4] * 3


@pytest.mark.parametrize("eager", [False, True])
def test_a_rule_does_not_run_on_padding(eager):
    pulled = mg.custom_gradient(lambda x: (x, lambda g: g + 0.1 * x))
    w, x = mg.nn.Parameter(normal(2, 2), "float64"), normal(2, 12, 2)

    def run(x, lengths):
        return mg.scan(lambda x, h: (None, mg.tanh(pulled(x @ w) + h)), x, x[:, 0], lengths=lengths, eager=eager)[1]

    run(x, [12, 2]).sum().backward()
    together, w.grad = w.grad, None
    (run(x[:1], None).sum() + run(x[1:, :2], None).sum()).backward()
    assert_close(together, w.grad)


def test_a_branch_on_requires_grad_is_the_plain_loops():
    def step(x, h):
        return h, 5 * (clip_gradient(h) if h.requires_grad else h) + x

    with pytest.warns(mg.SlowLoopWarning, match="requires_grad"):
        assert_fast_equals_plain(lambda eager: mg.scan(step, X, H.detach(), eager=eager), [X])


@pytest.mark.parametrize(
    "pick",
    [
        lambda h: h[:, [2, 0, 1]],
        lambda h: h[..., np.array([True, False, True])][:, mg.tensor([0, -1, 0])],
        lambda h: (h[:, None] * h[..., None])[:, [0, 1, 2], [2, 2, 0]],
    ],
)
def test_picking_features_is_a_step_program(pick):
    assert_fast_equals_plain(lambda eager: loop(lambda x, h: (h, mg.tanh(pick(h) + x)), eager=eager), [X, H])


@pytest.mark.parametrize("eager", [False, True])
def test_dicts_and_lists(eager):
    def step(x, state):
        a, (b, c) = state["a"], state["rest"]
        return {"y": [a * b]}, {"rest": [c, b * x["u"]], "a": a + x["v"][0]}

    ys, final = mg.scan(step, {"u": X, "v": [2 * X]}, {"a": H, "rest": [2 * H, -H]}, lengths=[4, 1, 2], eager=eager)
    wanted = mg.scan(lambda x, s: (s[0] * s[1], (s[0] + 2 * x, s[2], s[1] * x)), X, (H, 2 * H, -H), lengths=[4, 1, 2])
    assert_close((ys["y"][0], final["a"], *final["rest"]), wanted)
    assert type(final["rest"]) is list


@pytest.mark.parametrize("eager", [False, True])
def test_steps_and_resets(eager):
    def run(**options):
        return mg.scan(lambda x, n: (n, n + 1), None, mg.ones(1), eager=eager, **options)[0].numpy().tolist()

    assert run(steps=4) == [[1, 2, 3, 4]] and run(steps=0) == [[]]
    assert run(steps=4, resets=[[0, 0, 1, 0]]) == [[1, 2, 1, 2]]
    assert run(steps=4, resets=[[0, 1, 0, 0]], initial=[7.0], reverse=True) == [[7, 3, 2, 1]]
    with pytest.raises(ValueError, match="needs a state"):
        run()
    with pytest.raises(ValueError, match="steps is 5, but the sequences have 4"):
        loop(lambda x, h: (h, h), steps=5)


def test_planning_takes_work_in_proportion_to_the_step():
    def calls(blocks):
        layer, count = mg.nn.Linear(6, 3).astype("float64"), itertools.count()

        def step(x, h):
            for _ in range(blocks):
                h = mg.tanh(layer(mg.concat([x, h], axis=1)))
            return h, h

        sys.setprofile(lambda *event: next(count))
        try:
            loop(step)[1].sum().backward()
        finally:
            sys.setprofile(None)
        return next(count)

    calls(2)
    assert calls(200) < 4.4 * calls(50)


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
