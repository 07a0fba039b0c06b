"""Kernels against NumPy at odd sizes, on one thread and several, and on other vector widths."""

import itertools
import os
import platform

import numpy as np
import pytest

import minigrad as mg
from minigrad.backends.instructions import Builder
from minigrad.backends.layout import FLOAT32
from tests.helpers import ROOT, assert_close, assert_fast_equals_plain, normal, python


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_matmul_tile(dtype):
    for rows, columns in itertools.product([*range(1, 12), 17], [1, 3, 8, 15, 16, 17, 33, 48, 63, 64, 65, 130]):
        a, b = normal(rows, 7, dtype=dtype), normal(7, columns, seed=1, dtype=dtype)
        assert_close(mg.tensor(a) @ b, a @ b)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shape", [(1, 700, 513), (301, 533, 259), (5, 1100, 131), (999, 40, 5), (257, 300, 1)])
def test_large_matmul_in_every_layout(shape, count, threads):
    threads(count)
    a, b = normal(*shape[:2], dtype="float32"), normal(*shape[1:], seed=1, dtype="float32")
    for left, right in itertools.product([mg.tensor(a), mg.tensor(a.T).T], [mg.tensor(b), mg.nn.Parameter(b.T).T]):
        assert_close(left @ right, a @ b)


def test_batched_matmul():
    a, b = normal(20, 9, 70, dtype="float32"), normal(20, 11, 70, dtype="float32")
    assert_close(mg.tensor(a) @ mg.swapaxes(b, 1, 2), a @ b.swapaxes(1, 2))


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-6), ("float64", 2e-15)])
def test_relative_accuracy(dtype, limit):
    small = np.geomspace(1e-30, 1, 5000)
    x = np.concatenate([np.linspace(-80, 80, 100_001), small, -small]).astype(dtype)
    wide, positive = x.astype(np.longdouble), np.concatenate([np.exp(x), [1e-42]]).astype(dtype)
    for ours, exact in [
        (mg.tanh(x), np.tanh(wide)),
        (mg.sigmoid(x), 1 / (1 + np.exp(-wide))),
        (mg.exp(x), np.exp(wide)),
        (mg.softplus(x), np.logaddexp(wide, 0)),
        (mg.log(positive), np.log(positive.astype(np.longdouble))),
    ]:
        np.testing.assert_allclose(ours.numpy(), exact.astype("float64"), rtol=limit, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_values(dtype):
    inf, nan = np.inf, np.nan
    x = np.array([-inf, -1000, 0, 1000, inf, nan], dtype)
    np.testing.assert_array_equal(mg.sigmoid(x), [0, 0, 0.5, 1, 1, nan])
    np.testing.assert_array_equal(mg.tanh(x), [-1, -1, 0, 1, 1, nan])
    np.testing.assert_array_equal(mg.exp(x), [0, 0, 1, inf, inf, nan])
    np.testing.assert_array_equal(mg.relu(x), [0, 0, 0, 1000, inf, nan])
    np.testing.assert_array_equal(mg.log(x[[0, 1, 2, 4, 5]]), [nan, nan, -inf, inf, nan])
    np.testing.assert_array_equal(mg.softplus(x[[0, 1, 3, 4, 5]]), [0, 0, 1000, inf, nan])
    np.testing.assert_array_equal([mg.max(x).item(), mg.min(x).item(), mg.argmax(x).item()], [nan, nan, 5])
    assert np.isfinite(mg.exp(np.array(88.7, dtype)).item())


def test_rows_of_odd_sizes(threads):
    threads(3)
    for shape in (1, 1), (7, 15), (33, 17), (1031, 67), (3, 20_011):
        x = normal(*shape, dtype="float32")
        t, e = mg.tensor(x), np.exp(x.astype(float))
        ours = t.sum(0), t.sum(1), t.max(0), t.min(1), t.T + 0, mg.softmax(t), mg.argmax(t, 1), mg.where(t > 0, t, 0)
        wanted = x.sum(0), x.sum(1), x.max(0), x.min(1), x.T, e / e.sum(1, keepdims=True), x.argmax(1), x.clip(0)
        assert_close(ours, wanted)


def test_long_sums_keep_small_terms():
    x = mg.tensor(np.full(6_000_000, 0.1, "float32"))
    assert [x.sum().item(), 2 * x[::2].sum().item()] == pytest.approx([600_000] * 2, rel=1e-6)


def test_gather_and_scatter():
    table, ids = mg.nn.Embedding(50, 37), np.random.default_rng(0).integers(50, size=(40, 30))
    g, wanted = normal(40, 30, 37), np.zeros((50, 37))
    np.add.at(wanted, ids, g)
    rows = table(ids)
    rows.backward(g)
    assert_close((rows, table.weight.grad), (table.weight.numpy()[ids], wanted))


def test_random_numbers_are_uniform_and_independent():
    a, b, z = mg.rand((400, 501)).numpy(), mg.rand((400, 501)).numpy(), mg.randn(200_000).numpy()
    assert a.min() >= 0 and a.max() < 1
    assert np.histogram(a, 10, (0, 1))[0] == pytest.approx(a.size / 10, rel=0.03)
    for x, y in (a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]):
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 0.01
    assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.01)


def test_the_float_mode_is_restored():
    assert (mg.tensor(1e-30) * 1e-10).item() == (0 if platform.machine() == "x86_64" else pytest.approx(1e-40))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


TARGETS = {
    "generic": {"NUMBA_CPU_NAME": "generic"},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
}


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="already on another target")
@pytest.mark.parametrize("target", TARGETS)
def test_other_targets(target):
    if target == "avx2" and platform.machine() != "x86_64":
        pytest.skip("needs an x86 CPU")
    loop = "tests/recurrent/test_unroll.py::test_wide_batches_on_any_number_of_threads"
    result = python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, loop, env=TARGETS[target], cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("shape", "view", "axis"),
    [
        ((1000, 1001, 4), lambda x: x[:, :, :3], None),
        ((1_000_003, 3), lambda x: x, 0),
        ((1_000_003, 3), lambda x: x.T, 1),
        ((1_000_003, 4), lambda x: x[::-1, ::2], 0),
        ((2, 500_000, 3), lambda x: x, 1),
        ((1100, 2, 900, 2), lambda x: x, (0, 2)),
        ((20, 21, 22, 23, 24), lambda x: x[1:, 1:, 1:, 1:, 1:], None),
    ],
)
def test_sums_of_many_rows_keep_small_terms(shape, view, axis):
    """Equal terms are the worst case, since their rounding errors do not cancel."""
    for x in np.full(shape, 0.1, "float32"), np.random.default_rng(0).random(shape, "float32"):
        ours, exact = view(mg.tensor(x)), view(x).astype(float)
        np.testing.assert_allclose(ours.sum(axis), exact.sum(axis), rtol=5e-5)
        np.testing.assert_allclose(mg.var(ours, axis), exact.var(axis), rtol=5e-5, atol=1e-9)


def test_sums_in_runs_and_long_rows_on_each_device(device):
    x = np.full((9001, 2), 0.1, "float32")
    x[0] = 2**21  # which rounds away any single term that is added to it
    assert_close(mg.tensor(x).sum(0) - x[0], np.full(2, 900.0), 0.15)
    x = np.full(40_001, 0.1, "float32")
    assert (mg.tensor(x) @ np.ones_like(x)).item() == pytest.approx(4000.1, rel=2e-5)


@pytest.mark.parametrize("shape", [(10**9 + 7, 3), (7,) * 11, (61,) * 5 + (3,), (3, 5000, 3, 5000, 3)])
def test_a_huge_sum_takes_few_instructions(shape):
    build = Builder()
    summed = tuple(1 if axis % 2 == 0 or size == 7 else size for axis, size in enumerate(shape))
    build.add_up(build.new(summed, FLOAT32), build.new(shape, FLOAT32))
    assert 0 < len(build.instructions) < 500


def test_bias_gradients_over_many_tokens(threads):
    threads(1)
    x, bias = mg.zeros((2000, 500, 2)), mg.nn.Parameter([0.0, 0.0])
    for y in x + bias, mg.scan(lambda x, h: (x + 0 * h + bias,) * 2, x, mg.zeros((2000, 2)))[0]:
        bias.grad = None
        (y * 0.1).sum().backward()
        np.testing.assert_allclose(bias.grad, 100_000, rtol=1e-4)


def test_a_long_sum_inside_a_step():
    xs, w = normal(3, 4, 5000, 2), mg.nn.Parameter(normal(2), "float64")

    def step(x, h):
        return (mg.tanh((x * w + h[:, None]).mean(1)),) * 2

    assert_fast_equals_plain(lambda eager: mg.scan(step, xs, normal(3, 2), lengths=[4, 1, 3], eager=eager), [w])


def test_very_long_rows():
    x = np.full(5_000_003, 0.1, "float32")
    x[::2] = 0.4
    ours, exact = mg.tensor(x), x.astype(float)
    assert mg.softmax(ours).numpy().sum(dtype=float) == pytest.approx(1, rel=5e-5)
    assert mg.logsumexp(ours).item() == pytest.approx(np.log(np.exp(exact).sum()), abs=5e-5)
    assert (ours @ ours).item() == pytest.approx(exact @ exact, rel=5e-5)
    assert_close(mg.nn.LayerNorm(len(x))(ours), (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5), 1e-4)


def test_layer_norm_ignores_a_large_offset(device):
    for value in 1234.567, -3.3e20:
        assert not mg.nn.LayerNorm(650)(np.full((2, 650), value, "float32")).numpy().any()
    x = (normal(2, 650) + 1234.567).astype("float32")
    exact = (x - x.mean(1, float, keepdims=True)) / np.sqrt(x.var(1, float, keepdims=True) + 1e-5)
    assert_close(mg.nn.LayerNorm(650)(x), exact, 3e-5)
