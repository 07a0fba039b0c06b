"""The promise of `scan`, on random cells: a step program gives the plain loop's outputs and derivatives."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_fast_equals_plain, given_on_each_device, is_simulating, normal


@dataclass
class Captures:
    """Makes the tensors that a step captures."""

    batch: int
    dtype: str
    tensors: list

    def __call__(self, *shape):
        self.tensors.append(nn.Parameter(0.5 * normal(*shape, seed=len(self.tensors)), self.dtype))
        return self.tensors[-1]


@mg.custom_gradient
def doubled_back(x, scale):
    return mg.tanh(x) * scale, lambda g: (2 * g * mg.cos(x), g * x)


@mg.custom_gradient
def pulled_to_zero(x):
    """Its rule gives a gradient even where none arrives."""
    return x, lambda g: mg.clip(g, -0.7, 0.7) + 0.1 * x


@mg.custom_gradient
def polar(x):
    return (mg.sin(x), mg.cos(x)), lambda g: g[0] * mg.cos(x) - g[1] * mg.sin(x)


@mg.custom_gradient
def sign_straight_through(w):
    return mg.where(w > 0, 1, -w.constant(1)), lambda g: mg.where(abs(w) < 0.6, g, 0)


def attention(new, m, n, k):
    keys, values, mask = new(new.batch, 3, m), new(new.batch, 3, k), normal(new.batch, 1, 3) > -1
    return k, lambda a, b: (mg.softmax(a[:, None] @ mg.swapaxes(keys, 1, 2), mask=mask) @ values)[:, 0]


def additive_attention(new, m, n, k):
    keys, v = new(new.batch, k, m), new(m)
    return m, lambda a, b: (mg.softmax(mg.tanh(keys + a[:, None]) @ v)[..., None] * keys).sum(1)


def capturing(width, function, *captured):
    return width, lambda a, b: function(a, b, *captured)


# Each takes the widths m and n of two values and a free size k, and gives a width and a function of the values.
PIECES = {
    "tanh": lambda new, m, n, k: (m, lambda a, b: mg.tanh(a)),
    "gate": lambda new, m, n, k: (m, lambda a, b: mg.sigmoid(a) * (1 - a)),
    "smooth": lambda new, m, n, k: (m, lambda a, b: mg.log(mg.softplus(a) + 1) + mg.sqrt(mg.exp(mg.sin(a)))),
    "kinks": lambda new, m, n, k: (m, lambda a, b: mg.relu(a - 0.123) + mg.clip(abs(a + 0.321), 0.21, 0.93)),
    "mix": lambda new, m, n, k: (m, lambda a, b: a * (b if m == n else b[:, :1]) + a),
    "divide": lambda new, m, n, k: (m, lambda a, b: a / (1 + (b * b).mean(-1, keepdims=True))),
    "where": lambda new, m, n, k: (m, lambda a, b: mg.where(b[:, -1:] > 0.111, a, -2 * a)),
    "linear": lambda new, m, n, k: capturing(k, lambda a, b, w, c: nn.linear(a, w, c), new(k, m), new(k)),
    "sum of products": lambda new, m, n, k: capturing(k, lambda a, b, w, u: a @ w + b @ u.T, new(m, k), new(k, n)),
    "joined": lambda new, m, n, k: capturing(k, lambda a, b, w: mg.concat([a, b], -1) @ w.T, new(k, m + n)),
    "columns": lambda new, m, n, k: capturing(k, lambda a, b, w, c: mg.tanh(w @ a.T + c).T, new(k, m), new(k, 1)),
    "one weight twice": lambda new, m, n, k: capturing(m, lambda a, b, w: (a @ w) @ w.T, new(m, k)),
    "derived weight": lambda new, m, n, k: capturing(m, lambda a, b, w, s: a * mg.tanh(w * s) + s, new(m), new()),
    "per row": lambda new, m, n, k: capturing(m, lambda a, b, r: a * r + r, new(new.batch, m)),
    "per row matrix": lambda new, m, n, k: capturing(
        k, lambda a, b, r: (r @ a[..., None])[..., 0], new(new.batch, k, m)
    ),
    "concat": lambda new, m, n, k: (2 * m + n, lambda a, b: mg.concat([a, mg.tanh(b), a], axis=1)),
    "slice": lambda new, m, n, k: (len(range(m)[:: -k % 3 + 1]), lambda a, b: mg.flip(a[:, :: -k % 3 + 1], 1)),
    "stack": lambda new, m, n, k: (m, lambda a, b: mg.stack([a, a * a]).mean(0)),
    "outer": lambda new, m, n, k: (m * min(n, 2), lambda a, b: (a[:, None] * b[:, :2, None]).reshape(len(a), -1)),
    "heads": lambda new, m, n, k: capturing(
        2 * k, lambda a, b, w: (mg.concat([a, -a * a], 1).reshape(-1, m) @ w).reshape(len(a), -1), new(m, k)
    ),
    "softmax": lambda new, m, n, k: (m, lambda a, b: mg.softmax(a) + mg.log_softmax(a) / 4),
    "reductions": lambda new, m, n, k: (m, lambda a, b: a - mg.logsumexp(b, 1, True) + mg.var(b, 1, True)),
    "max": lambda new, m, n, k: capturing(1, lambda a, b, c: (a + c).max(1, keepdims=True), new(m)),
    "lookup": lambda new, m, n, k: capturing(k, lambda a, b, c, t: t[mg.argmax(a + c, 1)], new(m), new(m, k)),
    "pick": lambda new, m, n, k: capturing(1, lambda a, b, c: mg.take_along_axis(a, mg.argmax(a + c, 1, True)), new(m)),
    "dropout": lambda new, m, n, k: (m, lambda a, b: nn.Dropout(0.3, per_sequence=k % 2 == 0)(a)),
    "noise": lambda new, m, n, k: (m, lambda a, b: a + mg.randn(a.shape, a.dtype)),
    "detach": lambda new, m, n, k: (m, lambda a, b: a + mg.tanh(a).detach()),
    "custom": lambda new, m, n, k: capturing(m, lambda a, b, s: doubled_back(a, s), new(m)),
    "affine rule": lambda new, m, n, k: (m, lambda a, b: pulled_to_zero(a.T).T if k == 2 else pulled_to_zero(a)),
    "two results": lambda new, m, n, k: (m, lambda a, b: polar(a)[0] * polar(a)[k % 2]),
    "rule on a weight": lambda new, m, n, k: capturing(m, lambda a, b, w: a * sign_straight_through(w), new(m)),
    "features": lambda new, m, n, k: (k, lambda a, b: a[:, [(3 * i + 1) % m - m * (i % 2) for i in range(k)]]),
    "layer norm": lambda new, m, n, k: (m, lambda a, b: nn.LayerNorm(m, 0.1, elementwise_affine=False)(a)),
    "inner gradient": lambda new, m, n, k: capturing(
        m, lambda a, b, w: mg.grad(lambda u: mg.softplus(u[:, : m // 2 + 1] @ w).sum())(a), new(m // 2 + 1, k)
    ),
    "inner loop": lambda new, m, n, k: (
        m,
        lambda a, b: mg.scan(lambda _, u: (None, mg.sin(u) * a), None, a, steps=2)[1],
    ),
    "attention": attention,
    "additive attention": additive_attention,
}
NOT_TRUE_DERIVATIVES = {"detach", "custom", "rule on a weight"}
sizes = st.sampled_from([1, 2, 3, 4, 5, 17])


def random_loop(draw, dtype):
    """A function of `eager` that runs a random cell, the tensors that it reads, and the names of its pieces."""
    batch, time = draw(st.integers(1, 5)), draw(st.integers(1, 6))
    new = Captures(batch, dtype, [])
    widths = draw(st.lists(sizes, min_size=2, max_size=4))
    count = draw(st.integers(1, len(widths) - 1))
    xs, state = tuple(new(batch, time, m) for m in widths[:count]), tuple(new(batch, m) for m in widths[count:])

    def any_value():
        return len(widths) - 1 - draw(st.integers(0, len(widths) - 1))

    lines, names = [], draw(st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=8))
    for name in names:
        a, b = any_value(), any_value()
        width, function = PIECES[name](new, widths[a], widths[b], draw(sizes))
        lines.append((function, a, b))
        widths.append(width)
    outputs = [any_value() for _ in range(draw(st.integers(0, 2)))]
    sources = [any_value() for _ in state]
    resizers = [None if widths[i] == s.shape[1] else new(widths[i], s.shape[1]) for i, s in zip(sources, state)]
    for x in new.tensors:
        x.requires_grad = draw(st.integers(0, 4)) < 4

    def step(x, state):
        values = [*x, *state]
        for function, a, b in lines:
            values.append(function(values[a], values[b]))
        following = (values[i] if w is None else mg.tanh(values[i] @ w) for i, w in zip(sources, resizers))
        return tuple(values[i] for i in outputs), tuple(following)

    lengths = draw(st.none() | st.lists(st.integers(0, time), min_size=batch, max_size=batch))
    options = {"lengths": lengths, "reverse": draw(st.booleans()), "checkpoint": draw(st.booleans())}
    used = [i for i in range(len(state)) if draw(st.booleans()) or not (outputs or i)]

    def run(eager):
        mg.seed(1)
        with warnings.catch_warnings():
            if batch == 1 and "stack" in names:  # which of two axes of size 1 is the batch cannot be told
                warnings.simplefilter("ignore", mg.SlowLoopWarning)
            ys, final = mg.scan(step, xs, state, eager=eager, **options)
        return (*ys, *(final[i] for i in used))

    with mg.no_grad():  # a cell that blows up magnifies rounding beyond any tolerance, so it does not count
        assume(all(np.abs(y.numpy()).max() < 100 for y in run(True)))
    return run, new.tensors, names


def check_random_cell(data):
    dtype = data.draw(st.sampled_from(["float64", "float32"]))
    run, tensors, _ = random_loop(data.draw, dtype)
    assert_fast_equals_plain(run, tensors, 2e-3 if dtype == "float32" else 1e-8)


def check_higher_derivatives(data):
    run, tensors, names = random_loop(data.draw, "float64")
    model = nn.Module()
    model.tensors = [x for x in tensors if x.requires_grad]
    assume(model.tensors and "affine rule" not in names)  # a rule that is not linear has no transpose
    direction = {name: normal(*x.shape, seed=2) for name, x in model.named_parameters()}

    def derivatives(eager):
        gradient = mg.grad(lambda _: sum(mg.sin(y).sum() for y in run(eager)))
        tangent = mg.jvp(lambda _: run(eager), (model,), (direction,))[1]
        return tangent, gradient(model), mg.jvp(gradient, (model,), (direction,))[1]

    assert_fast_equals_plain(derivatives, tensors, 1e-7)  # which takes one more gradient of each
    if NOT_TRUE_DERIVATIVES.isdisjoint(names) and not is_simulating():
        mg.check_gradients(lambda *_: run(False), *model.tensors[:3], order=2, rtol=1e-4, atol=1e-5)


@pytest.fixture
def small_blocks_on_three_threads(monkeypatch, threads):
    threads(3)
    monkeypatch.setattr("minigrad.backends.cpu.program.PRODUCTS_PER_TASK", 1)
    monkeypatch.setattr("minigrad.compiler.executable.tokens_per_block", lambda size: 3)


@given_on_each_device(st.data(), examples=150, simulated=4)
def test_random_cells(data):
    check_random_cell(data)


@settings(max_examples=150)
@given(st.data())
def test_random_cells_across_blocks_and_threads(small_blocks_on_three_threads, data):
    check_random_cell(data)


@given_on_each_device(st.data(), examples=60, simulated=1)
def test_higher_derivatives_of_random_cells(small_blocks_on_three_threads, data):
    check_higher_derivatives(data)


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.data())
def test_higher_derivatives_of_many_random_cells(data):
    check_higher_derivatives(data)


@pytest.mark.slow
@given_on_each_device(st.data(), examples=5000, simulated=40)
def test_many_random_cells(small_blocks_on_three_threads, data):
    check_random_cell(data)
