"""Every op against NumPy, over shapes and layouts. Its derivatives, in both modes and to second order, are checked
against finite differences."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import minigrad as mg
from minigrad.compiler.rewrite import TableProduct
from minigrad.core import autodiff
from minigrad.core.cache import _interned
from minigrad.core.op import Op
from minigrad.ops import elementwise
from tests.helpers import assert_close, given_on_each_device, is_simulating, normal, results_and_gradients

shapes = arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4) | st.sampled_from([(3, 37), (19, 17)])
full_shapes = arrays.array_shapes(min_dims=1, max_dims=4, max_side=4) | st.sampled_from([(3, 37), (19, 17)])
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: (x.T * 1).T,
    "reversed": lambda x: mg.flip(mg.flip(x) * 1),
    "strided": lambda x: mg.stack([x, x * 3], axis=-1)[..., 0],
}
layouts = st.sampled_from(list(LAYOUTS)).map(LAYOUTS.get)


def check(ours, reference, values, arrangements):
    def arranged(*tensors):
        return ours(*(arrange(x) for arrange, x in zip(arrangements, tensors)))

    def on(device):
        with mg.on_device(device):
            tensors = [mg.tensor(x, "float32", requires_grad=True) for x in values]
            return results_and_gradients(lambda: arranged(*tensors), tensors)

    if is_simulating():  # too slow for finite differences, so the CPU's gradients stand in for them
        return assert_close(*(on(device) for device in ("cuda", "cpu")))
    for dtype in "float32", "float64":
        result = arranged(*(mg.tensor(x, dtype) for x in values))
        assert_close(result, reference(*(np.asarray(x, dtype) for x in values)))
        assert all(y.dtype.kind != "f" or y.dtype == dtype for y in mg.tree.leaves(result))
    mg.check_gradients(arranged, *map(np.asarray, values), order=2)


UNARY = {
    **{name: getattr(np, name) for name in ("tanh", "exp", "log", "sqrt", "abs", "sin", "cos")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("name", UNARY)
@given_on_each_device(shapes, layouts)
def test_unary(name, shape, layout):
    x = normal(*shape)
    check(getattr(mg, name), UNARY[name], [np.abs(x) + 0.1 if name in ("log", "sqrt") else x], [layout])


BINARY = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")},
    "divide": (lambda a, b: a / (b * b + 0.5),) * 2,
    "power": (lambda a, b: (abs(a) + 0.5) ** b,) * 2,
    "scalars": (lambda a, b: -(2 - a) * 3 + 1 / (b**2 + 1) + 2**b + a**3,) * 2,
    "maximum": (mg.maximum, np.maximum),
    "minimum": (mg.minimum, np.minimum),
    "where": (lambda a, b: mg.where((a > 0) & ~(b > 1), a, b), lambda a, b: np.where((a > 0) & ~(b > 1), a, b)),
    "clip": (lambda a, b: mg.clip(a, -0.5, abs(b)), lambda a, b: np.clip(a, -0.5, abs(b))),
}


@pytest.mark.parametrize("name", BINARY)
@given_on_each_device(
    arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=6, min_side=0, max_side=3), layouts, layouts
)
def test_binary(name, pair, left, right):
    check(*BINARY[name], [normal(*shape, seed=i) for i, shape in enumerate(pair.input_shapes)], [left, right])


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "min", "logsumexp"])
@given_on_each_device(st.data(), full_shapes, layouts, st.booleans())
def test_reductions(name, data, shape, layout, keepdims):
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1) | arrays.valid_tuple_axes(len(shape)))
    options = {"axis": axis, "keepdims": keepdims}
    reference = getattr(np, name, lambda x, **options: np.log(np.exp(x).sum(**options)))
    check(lambda x: getattr(mg, name)(x, **options), lambda x: reference(x, **options), [normal(*shape)], [layout])


@given_on_each_device(st.data(), full_shapes, layouts)
def test_softmax_and_argmax(data, shape, layout):
    axis, mask = data.draw(st.integers(-len(shape), len(shape) - 1)), normal(*shape, seed=1) > -0.5

    def ours(x):
        return mg.softmax(x, axis, mask), mg.log_softmax(x, axis), mg.argmax(x, axis), mg.argmax(x)

    def reference(x):
        kept = np.exp(x) * mask
        weights = kept / np.maximum(kept.sum(axis, keepdims=True), 1e-30)
        return weights, x - np.log(np.exp(x).sum(axis, keepdims=True)), x.argmax(axis), x.argmax()

    check(ours, reference, [normal(*shape)], [layout])


@given_on_each_device(
    arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=3, min_side=0, max_side=4),
    layouts,
    layouts,
)
def test_matmul(pair, left, right):
    check(mg.matmul, np.matmul, [normal(*shape, seed=i) for i, shape in enumerate(pair.input_shapes)], [left, right])


@given_on_each_device(st.data(), full_shapes, layouts)
def test_shape_functions(data, shape, layout):
    axis, order = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.permutations(range(len(shape))))
    picks = np.random.default_rng(0).integers(-shape[axis], shape[axis], shape)

    def using(m):
        return lambda x: (
            m.transpose(x, order),
            m.reshape(m.transpose(x, order), (-1, shape[axis])),
            m.swapaxes(x, axis, 0),
            m.flip(x, axis),
            m.squeeze(x),
            m.expand_dims(x, (0, axis - 1 if axis < 0 else axis + 1)),
            m.broadcast_to(x, (2, *shape)),
            m.concat([x, x * 2, x], axis=axis),
            m.stack([x, -x], axis=axis),
            *m.split(x, [1, 3], axis=axis),
            *m.split(x, shape[axis], axis=axis),
            m.take_along_axis(x, picks, axis),
        )

    check(using(mg), using(np), [normal(*shape)], [layout])


@given_on_each_device(st.data(), shapes, layouts)
def test_basic_indexing(data, shape, layout):
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    check(lambda x: x[key], lambda x: x[key], [normal(*shape)], [layout])


KEYS = [
    [0, 0, -1],
    [],
    (slice(None), [1, 1]),
    ([0, 2], slice(1, None), [1, -1]),
    (1, slice(None), [[0], [4]]),
    (slice(None), [[0], [3]], [1, 2]),
    (Ellipsis, None, [2]),
    ([1], None, [2]),
    ([1], Ellipsis, [2], [0]),
    normal(3, 4) > 0,
    (slice(None), normal(4) > 0, 2),
    True,
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_advanced_indexing(key, layout):
    check(lambda x: x[key], lambda x: x[key], [normal(3, 4, 5)], [LAYOUTS[layout]])


def test_tensors_as_indices(device):
    x = normal(3, 4)
    t = mg.tensor(x)
    assert_close((t[mg.tensor([2, -1])], t[t > 0], t[mg.arange(3), mg.argmax(t, 1)]), (x[[2, -1]], x[x > 0], x.max(1)))


@pytest.mark.parametrize(
    "key",
    [3, -4, [3], [0.5], (0, 0, 0), ([0], [4]), np.ones(2, bool), mg.tensor([-4]), (mg.tensor([0]), mg.tensor([4]))],
)
def test_bad_indices(key):
    with pytest.raises(IndexError):
        mg.zeros((3, 4))[key]


def test_integers_and_booleans(device):
    values = np.array([[3, -1, 2], [0, 5, 5]])
    x = mg.tensor(values)
    results = x * 2 - 1, -x, abs(x), x.sum(0), x.max(1), x.min(), (x > 0).sum(), mg.argmax(x, 1), x.T * 1
    assert {y.dtype for y in results} == {mg.int64}
    v = values
    assert_close(results, (v * 2 - 1, -v, abs(v), v.sum(0), v.max(1), v.min(), (v > 0).sum(), v.argmax(1), v.T))
    assert [y.dtype for y in (x / 2, x * 0.5, x.mean(), mg.tanh(x), (x > 0) * mg.ones(3))] == [mg.float32] * 5
    assert_close((((x > 0) | (x < 0)).T ^ True, (x * 0.9).astype("int64")), (v.T == 0, (v * 0.9).astype(int)))


def _dropped(x):
    mg.seed(0)
    return mg.nn.Dropout(0.4)(x)


def _ids(x):
    return np.arange(len(x)) % x.shape[1]


# Functions of two matrices of one shape. The squares give linear ops a second derivative to get wrong.
ON_MATRICES = {
    "reductions": lambda a, b: ((a * b).sum(0) ** 2, a.max(1) * b.min(1), mg.logsumexp(a * b, 0)),
    "softmax": lambda a, b: (mg.softmax(a * b), mg.log_softmax(a + b, 0)),
    "layer norm": lambda a, b: mg.nn.LayerNorm(a.shape[1], eps=0.1, elementwise_affine=False)(a) * b,
    "cross-entropy": lambda a, b: mg.nn.cross_entropy(a, _ids(a), 0, 0.2, reduction="none") * b[:, 0],
    "dropout": lambda a, b: _dropped(a * b) ** 2,
    "products": lambda a, b: (mg.nn.linear(a, b, b[:, 0]) ** 2, TableProduct(False)(a, b.T, a[:, 0]) ** 2),
    "picks": lambda a, b: (a[_ids(a) * 0] * b[:, _ids(a.T) * 0]) ** 2,
    "shapes": lambda a, b: mg.concat([a.T[::-1], b.reshape(a.shape[::-1]), mg.broadcast_to(a[0], a.shape).T]) ** 2,
}


@pytest.mark.parametrize("name", ON_MATRICES)
@given(arrays.array_shapes(min_dims=2, max_dims=2, max_side=5), layouts)
def test_derivatives_on_matrices(name, shape, layout):
    mg.check_gradients(lambda a, b: ON_MATRICES[name](layout(a), b), normal(*shape), normal(*shape, seed=1), order=2)


def test_every_op_with_a_rule_has_had_it_checked(monkeypatch):
    def kind(op):
        return op if isinstance(op, elementwise.Elementwise) else type(op)

    def subclasses(base):
        return {own for child in base.__subclasses__() for own in (child, *subclasses(child))}

    checked, operands = set(), autodiff.operands
    monkeypatch.setattr(autodiff, "operands", lambda node: checked.add(kind(node.op)) or operands(node))
    a, b = abs(normal(3, 4)) + 0.1, normal(3, 4, seed=1)
    for name in UNARY:
        mg.check_gradients(lambda x, name=name: getattr(mg, name)(x) ** 2, a, order=2)
    for function in *ON_MATRICES.values(), *(ours for ours, _ in BINARY.values()):
        mg.check_gradients(function, a, b, order=2)
    mg.check_gradients(lambda x: x.astype("float32").astype("float64") ** 2, a, order=2, step=1e-2, rtol=1e-3)
    mg.check_gradients(mg.grad(lambda x: (x**3).sum()), a)

    living = [ref() for ref in list(_interned.values())]
    with_rules = {op for op in living if isinstance(op, elementwise.Elementwise) and any(op.rules)}
    with_rules |= {own for own in subclasses(Op) if own.gradient is not Op.gradient}
    abstract = {own for own in with_rules if isinstance(own, type) and subclasses(own) & checked}
    assert len(with_rules) > 40 and with_rules - abstract - checked == set()


def test_an_op_keeps_rows_apart_only_if_it_says_so(monkeypatch):
    monkeypatch.delattr(elementwise.Elementwise, "keeps_axes_apart")
    with pytest.warns(mg.SlowLoopWarning, match="mixes rows"):
        mg.scan(lambda x, h: (h, mg.cos(mg.sin(x))), normal(2, 3, 11), normal(2, 11))


def test_large_integers_do_not_wrap():
    stamps = np.arange(6) + 1_700_000_000_000_000_000
    assert mg.mean(stamps).item() == pytest.approx(1.7e18)
    assert mg.var(np.arange(6) + 10**12).item() == pytest.approx(np.arange(6).var())
    assert mg.tensor(np.array([2**63 - 1], np.uint64)).item() == 2**63 - 1
    for data, dtype in (
        ([2**63], None),
        (np.array([2**64 - 1], np.uint64), None),
        ([1e30], "int64"),
        ([np.nan], "int64"),
    ):
        with pytest.raises(OverflowError, match="does not fit int64"):
            mg.tensor(data, dtype)


def test_nan_limits_and_empty_axes():
    x = mg.tensor([0.0, 1.0, 2.0, np.nan], requires_grad=True)
    assert np.isnan(mg.clip(x, np.nan, 1).numpy()).all() and np.isnan(mg.clip(x, 0, np.nan).numpy()).all()
    mg.clip(x, 0, 1)[:3].sum().backward()
    assert x.grad.numpy().tolist() == [1, 1, 0, 0]
    assert mg.logsumexp(mg.zeros((2, 0)), 1).numpy().tolist() == [-np.inf] * 2


def test_casts_pass_gradients(device):
    x = mg.tensor([1.0, 2.0], requires_grad=True)
    (x.astype("float64") * 3).sum().backward()
    assert x.grad.dtype == mg.float32
    assert x.grad.numpy().tolist() == [3, 3]
