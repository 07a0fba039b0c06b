"""Derivatives of derivatives, forward mode, hand-written rules, and gradients that must not get lost."""

import numpy as np
import pytest

import minigrad as mg
import rnn
from tests.helpers import assert_close, assert_fast_equals_plain, normal
from tests.recurrent.test_unroll import MinimalGatedUnit


def tracked(*shape):
    return mg.tensor(normal(*shape), requires_grad=True)


def test_any_order_and_nested_variables():
    assert mg.grad(mg.grad(mg.grad(lambda x: x**4)))(2.0).item() == 48
    assert mg.grad(lambda x: x * mg.grad(lambda y: x + y)(1.0))(3.0).item() == 1
    assert mg.grad(lambda x: x * mg.grad(lambda y: x * y)(x))(3.0).item() == 6
    assert mg.jvp(lambda x: mg.jvp(mg.sin, (x,), (x,))[1], (0.0,), (2.0,))[1].item() == 2


def test_results_are_tracked_only_where_something_outside_is():
    w = tracked(3)
    value, gradient = mg.value_and_grad(lambda x: (x * x * w).sum())(normal(3))
    (value + gradient.sum()).backward()
    assert_close(w.grad, normal(3) ** 2 + 2 * normal(3))
    with mg.no_grad():
        quiet = mg.value_and_grad(lambda x: (x * w).sum())(w)
    assert not any(t.requires_grad for t in (*quiet, *mg.value_and_grad(mg.sum)(normal(3)), w.grad))


def test_structures_and_modules_as_arguments():
    layer, x = mg.nn.Linear(3, 2).astype("float64"), normal(4, 3)
    layer.bias.requires_grad = False

    def loss(given, scale):
        return (given["layer"](given["x"][0]) ** 2).sum() * scale

    found, by_scale = mg.grad(loss, (0, 1))({"layer": layer, "x": [mg.tensor(x)]}, np.array(2.0))
    y = layer(x).numpy()
    assert list(found["layer"]) == ["weight"] and layer.weight.grad is None
    assert_close((found, by_scale), (4 * y.T @ x, 4 * y @ layer.weight.numpy(), (y**2).sum()))


def test_a_shared_parameter_counts_once():
    first, second, one = mg.nn.Linear(1, 1, bias=False), mg.nn.Linear(1, 1, bias=False), mg.ones((1, 1))
    second.weight = first.weight

    def f(a, b):
        return (a(one) + 2 * b(one)).sum()

    assert [g.item() for g in mg.tree.leaves(mg.grad(f, (0, 1))(first, second))] == [3]
    with pytest.raises(ValueError, match="names an argument twice"):
        mg.grad(f, (1, 1))(first, second)


def test_tokens_that_were_embedded_earlier_are_constants():
    embedding, layer = mg.nn.Embedding(4, 3), rnn.LSTM(3, 4)
    x = embedding(np.arange(160).reshape(8, 20) % 4)
    assert not mg.grad(lambda _: layer(x)[0].sum())(embedding)["weight"].numpy().any()


@pytest.mark.parametrize(
    "step",
    [
        lambda x, t: (x * mg.sqrt(t), t + 1),
        lambda x, h: 2 * (x + h / (mg.sqrt((h * h).sum(-1, keepdims=True)) + 1),),
        lambda x, h: 2 * (h + mg.grad(lambda x: (x**3).sum())(x),),
    ],
)
def test_a_constant_state_with_an_infinite_slope_leaves_tangents_finite(step):
    x = mg.tensor(normal(2, 3, 2))

    def tangent(eager):
        return mg.jvp(lambda x: mg.scan(step, x, x[:, 0].detach() * 0, eager=eager)[0] ** 2, (x,), (x,))[1]

    assert np.isfinite(tangent(False).numpy()).all()
    assert_close(tangent(False), tangent(True))


def test_jvp_and_jacobian():
    a, x, v = normal(2, 3), normal(3), normal(3, seed=1)
    slope = 1 - np.tanh(a @ x) ** 2
    assert_close(mg.jvp(lambda x: mg.tanh(a @ x), (x,), (v,)), (np.tanh(a @ x), slope * (a @ v)))
    by_a, by_x = mg.jacobian(lambda a, x: mg.tanh(a @ x), (0, 1))(a, x)
    assert_close((by_a, by_x), (np.diag(slope)[:, :, None] * x, slope[:, None] * a))
    assert_close(mg.jacobian(mg.grad(lambda x: ((a @ x) ** 2).sum()))(x), 2 * a.T @ a)
    assert mg.jacobian(lambda x: x[:0])(x).shape == (0, 3)
    mg.check_gradients(mg.jacobian(mg.softmax), x)
    with pytest.raises(ValueError, match=r"shape \(3,\) has a tangent of shape \(2,\)"):
        mg.jvp(mg.sin, (x,), (v[:2],))
    with pytest.raises(TypeError, match="tuple"):
        mg.jvp(mg.sin, x, v)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_retain_graph(checkpoint):
    x = tracked(2, 5, 3)
    loss = rnn.LSTM(3, 4).astype("float64")(x, checkpoint=checkpoint)[0].sum()
    loss.backward(retain_graph=True)
    once = x.grad
    loss.backward()
    assert_close(x.grad, 2 * once)
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


@pytest.mark.parametrize("name", ["LSTM", "user's"])
def test_a_gradient_penalty_matches_pytorch(torch, name):
    cell = (rnn.LSTMCell if name == "LSTM" else MinimalGatedUnit)(3, 4).astype("float64")
    x, lengths = normal(3, 5, 3), [5, 2, 4]
    value, slope = mg.value_and_grad(lambda x: (rnn.unroll(cell, x, lengths=lengths)[0] ** 2).sum())(x)
    (value + ((mg.sqrt((slope**2).sum((1, 2))) - 1) ** 2).sum()).backward()

    p = {key: torch.tensor(own, requires_grad=True) for key, own in cell.state_dict().items()}
    x, value, linear = torch.tensor(x, requires_grad=True), 0, torch.nn.functional.linear
    for row, length in zip(x, lengths):
        h = c = torch.zeros(1, 4, dtype=torch.float64)
        for token in row[:length, None]:
            if name == "LSTM":
                h, c = torch.lstm_cell(token, (h, c), *p.values())
            else:
                f = linear(torch.cat([token, h], 1), p["gate.weight"], p["gate.bias"]).sigmoid()
                new = linear(torch.cat([token, f * h], 1), p["candidate.weight"], p["candidate.bias"]).tanh()
                h = (1 - f) * h + f * new
            value = value + (h**2).sum()
    (slope,) = torch.autograd.grad(value, x, create_graph=True)
    (value + ((slope.norm(dim=(1, 2)) - 1) ** 2).sum()).backward()
    assert_close(tuple(own.grad for own in cell.parameters()), tuple(own.grad for own in p.values()))


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("make", [rnn.GRUCell, rnn.LayerNormLSTMCell])
def test_third_derivatives_through_a_loop(make, checkpoint):
    cell = rnn.VariationalDropout(make(2, 3), state=0.3).astype("float64")

    def run(x):
        mg.seed(0)
        options = {"lengths": [4, 1], "resets": [[0, 0, 1, 0]] * 2, "reverse": True, "checkpoint": checkpoint}
        return rnn.unroll(cell, x, **options)[0]

    mg.check_gradients(run, normal(2, 4, 2), order=3, rtol=1e-4)


@pytest.mark.parametrize("batch", [1, 3])
def test_test_time_training_is_a_step_program(batch):
    key, x = mg.nn.Linear(3, 3).astype("float64"), tracked(batch, 5, 3)

    def step(x, fast):
        def predict(fast):
            return (mg.tanh(key(x)[:, None] @ fast["w"]))[:, 0] + fast["b"]

        slopes = mg.grad(lambda fast: ((predict(fast) - x) ** 2).mean())(fast)
        fast = mg.tree.map(lambda w, slope: w - 0.3 * slope, fast, slopes)
        return predict(fast), fast

    def run(eager):
        return mg.scan(step, x, {"w": normal(batch, 3, 3), "b": normal(batch, 3)}, eager=eager)

    results, _ = assert_fast_equals_plain(run, [x, *key.parameters()])
    with mg.no_grad():
        assert_close(run(False), results)


def test_a_gradient_summed_over_rows_needs_the_plain_loop():
    w, x = mg.nn.Parameter(normal(3), "float64"), tracked(2, 4, 3)

    def step(x, h):
        return h, h + mg.grad(lambda w: mg.tanh(x * w).sum())(w)

    with pytest.warns(mg.SlowLoopWarning, match="mixes rows"):
        assert_fast_equals_plain(lambda eager: mg.scan(step, x, x[:, 0], eager=eager), [w, x])


def test_a_custom_function_with_two_results():
    @mg.custom_gradient
    def both(x):
        return (x * x, x.sum()), lambda g: 2 * x * g[0] + g[1]

    square, total = both(x := tracked(3))
    assert (square.shape, total.shape) == ((3,), ())
    total.backward()
    assert x.grad.numpy().tolist() == [1, 1, 1]
    mg.check_gradients(both, x, order=2)


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.detach().numpy()])
def test_a_rule_in_numpy_has_a_first_derivative_and_refuses_a_second(read):
    @mg.custom_gradient
    def sinh(x):
        return np.sinh(read(x)), lambda g: g * np.cosh(read(x))

    mg.check_gradients(sinh, normal(3))
    for differentiate in mg.grad(mg.grad(sinh)), lambda x: mg.jvp(sinh, (x,), (1.0,)):
        with pytest.raises(NotImplementedError, match="sinh or its rule reads tensors into NumPy"):
            differentiate(1.0)


def test_a_rule_sees_the_values_that_a_parameter_had():
    w = mg.nn.Parameter([3.0])
    y = mg.custom_gradient(lambda x: (x * x, lambda g: 2 * g * x))(w)
    w.assign([100.0])
    y.backward()
    assert w.grad.item() == 6


def test_the_check_finds_a_wrong_tangent_and_a_wrong_second_derivative(monkeypatch):
    square = mg.custom_gradient(lambda x: (x * x, lambda g: 2 * g * x.detach()))
    mg.check_gradients(square, normal(3))
    with pytest.raises(AssertionError, match="gradient's gradient of input 0"):
        mg.check_gradients(square, normal(3), order=2)
    monkeypatch.setattr("minigrad.ops.elementwise.Elementwise.jvp", lambda op, tangents, *rest: tangents[0])
    with pytest.raises(AssertionError, match="the tangent of input 0"):
        mg.check_gradients(mg.sin, normal(3))


@pytest.mark.parametrize(
    "use",
    [
        lambda b: mg.mean([b.sum(), (b * b).sum()]),
        lambda b: mg.tensor((1.0, b[0])),
        lambda b: b + [[b[0], b[1]]],  # noqa: RUF005
        lambda b: mg.concat([[b[0]], b]),
        lambda b: mg.nn.mse_loss([b[0], b[1]], np.ones(2)),
    ],
)
def test_a_list_of_tracked_tensors_is_not_taken_for_data(use):
    with pytest.raises(TypeError, match=r"mg\.stack"):
        use(tracked(2))
    with mg.no_grad():
        assert_close(use(tracked(2)), use(mg.tensor(normal(2))), 1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: np.einsum("bi,ij->bj", np.ones((1, 2)), w),
        lambda w: np.dot(np.ones(2), w),
        lambda w: np.concatenate([w, w]),
        lambda w: np.where(w > 0, w, 0),
        lambda w: np.linalg.norm(w),
        lambda w: np.tanh(w),
        lambda w: np.maximum(np.zeros(2), w),
        lambda w: rnn.pad([w, w[:1]])[0],
    ],
)
def test_numpy_does_not_compute_with_a_tracked_tensor(use):
    w = tracked(2, 2)
    with pytest.raises(TypeError, match=r"minigrad's own.*detach"):
        use(w)
    assert_close(use(w.detach()), use(w.numpy()))


def test_numpy_may_copy_and_compare_a_tracked_tensor():
    w = tracked(2, 2)
    assert np.allclose(w, np.asarray(w)) and np.array_equal(w, w) and np.isfinite(w).all()
    assert (np.shape(w), np.argmax(w), np.zeros_like(w).sum()) == ((2, 2), normal(2, 2).argmax(), 0)
    mg.full((3,), w[0, 0]).sum().backward()
    assert w.grad.numpy().tolist() == [[3, 0], [0, 0]]
