"""The ways in which autodiff engines break."""

import copy
import gc
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad.backends.cpu import Buffer
from tests.helpers import assert_close, normal


def tracked(data):
    return mg.tensor(data, requires_grad=True)


def test_a_deep_graph_needs_no_recursion_and_no_collector():
    x = tracked(0.0)
    (x + 1).backward()
    gc.disable()
    try:
        before, x.grad, y = sys.getallocatedblocks(), None, x
        for _ in range(100_000):
            y = y + 1
        y.backward()
        del y
        assert sys.getallocatedblocks() - before < 10_000
    finally:
        gc.enable()
    assert x.grad.item() == 1


def test_backward_twice_is_refused_and_changes_nothing():
    x = tracked(1.0)
    y = (2 * x) * 3
    y.backward()
    with pytest.raises(RuntimeError, match="earlier backward"):
        y.backward()
    assert x.grad.item() == 6


def test_repeated_indices_add_up(device):
    x = tracked([1.0, 2.0])
    x[[0, 0, 1]].sum().backward()
    assert x.grad.numpy().tolist() == [2, 1]


def test_slicing_every_step_costs_linear_memory_traffic(monkeypatch):
    def bytes_allocated(steps):
        x, sizes = tracked(normal(steps, 64)), []
        total = sum(x[t].sum() for t in range(steps))
        with monkeypatch.context() as patch:
            patch.setattr(Buffer.pool, "size_class", lambda n, real=Buffer.pool.size_class: sizes.append(n) or real(n))
            total.backward()
        assert (x.grad.numpy() == 1).all()
        return sum(sizes)

    assert 0 < bytes_allocated(800) <= 4.1 * bytes_allocated(200)


def test_gradients_share_no_buffer():
    x, y = tracked([1.0]), tracked([1.0])
    ((x + y) * 10).sum().backward()
    mg.optim.clip_grad_norm([x, y], np.sqrt(2))
    assert_close((x.grad, y.grad), ([1], [1]))


def test_later_changes_do_not_reach_an_old_graph():
    array, w = np.array([2.0], "float32"), mg.nn.Parameter([3.0])
    factor, view = mg.tensor([5.0]), w.detach()
    old = (w * w * array * factor).sum()
    array[0] = factor.numpy()[0] = 100
    w.grad = mg.ones(1)
    mg.optim.SGD([w], lr=1).step()
    w.grad = None
    old.backward()
    assert (w.item(), w.grad.item(), view.item()) == (2, 60, 3)


def test_numpy_operands_give_tracked_float32(device):
    t = tracked([[1.0, 2.0]])
    for y in np.float64(2) * t, np.ones(2) * t, np.ones((3, 1)) @ t, t + [1, 2], [[1.0]] @ t:  # noqa: RUF005
        assert isinstance(y, mg.Tensor) and y.requires_grad and y.dtype == mg.float32


def test_dtypes():
    data = [1.0], np.ones(1), [1], np.ones(1, "uint8"), [True], np.ones(1, "float16")
    assert [str(mg.tensor(x).dtype) for x in data] == ["float32", "float64", "int64", "int64", "bool", "float32"]
    with pytest.raises(TypeError, match="float32 and float64"):
        mg.ones(1) + mg.ones(1, "float64")
    with pytest.raises(TypeError, match="holds floats"):
        mg.tensor(["a"])
    with pytest.raises(TypeError, match="only float"):
        tracked([1])
    with pytest.raises(ValueError, match="'tpu'"):
        mg.ones(1).to("tpu")


def test_any_numpy_layout_is_read_alike(device):
    x = normal(4, 6)
    frozen = x.copy()
    frozen.flags.writeable = False
    for array in x[:0], x[0, 0], x[::2, ::3], x[::-1], np.asfortranarray(x), frozen, x.astype(">f8"):
        assert_close(mg.tanh(array), np.tanh(array))


def test_softmax_edge_cases(device):
    x = tracked([[1e4, -1e4, 9999], [1, 2, 3]])
    weights = mg.softmax(x, mask=[[True] * 3, [False] * 3])
    (weights * [1, 2, 3]).sum().backward()
    assert_close(weights, np.array([[0.7310586, 0, 0.2689414], [0, 0, 0]]))
    assert np.isfinite(x.grad.numpy()).all() and not x.grad.numpy()[1].any()


def test_python_protocols():
    t = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert (len(t), [row.shape for row in t], bool(t[0, 0]), f"{t[1, 0]:.1f}") == (2, [(2,), (2,)], True, "3.0")
    assert repr(tracked([1.5])) == "tensor([1.5], dtype=float32, requires_grad=True)"
    assert_close(copy.deepcopy(t), t)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(t)
    with pytest.raises(TypeError):
        iter(t[0, 0])


def test_retain_grad_detach_and_no_grad():
    x, unused = tracked(2.0), tracked(1.0)
    y = x * 3
    y.retain_grad()
    (y * y + y.detach()).backward()
    assert (x.grad.item(), y.grad.item(), unused.grad) == (36, 12, None)
    with mg.no_grad():
        assert not (x * 2).requires_grad
    with pytest.raises(ValueError, match="needs a gradient"):
        (x * mg.ones(2)).backward()


def test_grad_of_a_function_leaves_other_gradients_alone():
    w = tracked(3.0)
    value, (da, db) = mg.value_and_grad(lambda a, b: (a * a * w).sum(), argnums=(0, 1))([1.0, 2.0], 5.0)
    assert_close((value, da, db), (15, [6, 12], 0))
    assert w.grad is None


def test_custom_gradients_and_their_check():
    def cube(slope):
        return mg.custom_gradient(lambda x: (x**3, lambda g: g * slope * x * x))

    mg.check_gradients(cube(3), normal(4))
    with pytest.raises(AssertionError, match="input 0 is wrong"):
        mg.check_gradients(cube(3.01), normal(4))
    with pytest.raises(ValueError, match="gave shape"):
        mg.custom_gradient(lambda x: (x.sum(), lambda g: mg.ones(5)))(tracked([1.0, 2.0])).backward()
    with pytest.raises(ValueError, match="no gradient to check"):
        mg.check_gradients(lambda ids: ids * 1.0, np.arange(3))
