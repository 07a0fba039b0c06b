import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_close, normal


class Model(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 3)
        self.more = {"stack": [nn.Sequential(nn.Linear(3, 3, bias=False), mg.relu, nn.Dropout())]}
        self.again = self.first.weight


def test_parameters_are_found_named_and_counted_once():
    model = Model()
    assert [name for name, _ in model.named_parameters()] == ["first.weight", "first.bias", "more.stack.0.0.weight"]
    assert "again" in model.state_dict()
    assert not model.eval().more["stack"][0][2].training
    twin = copy.deepcopy(model).astype("float64")
    assert twin.again is twin.first.weight and (twin.again.dtype, model.again.dtype) == (mg.float64, mg.float32)
    assert "first: Linear(in_features=2, out_features=3, weight: (3, 2), bias: (3,))" in repr(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("first.bias"), "missing key 'first.bias'"),
        (lambda state: state.update(extra=np.ones(1)), "unexpected key 'extra'"),
        (lambda state: state.update({"first.bias": np.ones(4)}), r"\(4,\), not \(3,\)"),
        (lambda state: state.update(again=np.ones((3, 2))), "different values"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message):
    model, state = Model(), Model().state_dict()
    before = model.state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), before)


def test_a_parameter_is_not_silently_rebound():
    model = nn.Linear(2, 1)
    with pytest.raises(TypeError, match="assign"):
        model.weight -= 1


def test_a_kept_state_dict_survives_training(device):
    model = nn.Linear(2, 1)
    best, output = model.state_dict(), model([1.0, 2.0])
    output.backward()
    mg.optim.Adam(model.parameters()).step()
    assert model([1.0, 2.0]).item() != output.item()
    model.load_state_dict(best)
    assert model([1.0, 2.0]).item() == output.item()


@pytest.mark.parametrize(
    ("name", "arguments", "x"),
    [
        ("Linear", (5, 3), normal(2, 4, 5)),
        ("LayerNorm", (5,), normal(2, 4, 5)),
        ("LayerNorm", ((4, 5),), normal(2, 4, 5)),
        ("Embedding", (6, 3, 2), np.array([[0, 2, 5], [2, 5, 5]])),
    ],
)
def test_layers_match_pytorch(device, torch, name, arguments, x):
    ours, theirs = getattr(nn, name)(*arguments).astype("float64"), getattr(torch.nn, name)(*arguments).double()
    for p in ours.parameters():
        nn.init.normal(p)
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    y, wanted = ours(x), theirs(torch.tensor(x))
    y.backward(normal(*y.shape))
    wanted.backward(torch.tensor(normal(*y.shape)))
    assert_close((y, *(p.grad for p in ours.parameters())), (wanted.detach(), *(p.grad for p in theirs.parameters())))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_match_pytorch(device, torch, reduction):
    x, p, labels = normal(7, 19), mg.sigmoid(normal(7, 19, seed=1)).numpy(), np.array([0, 18, -5, 3, 3, -5, 7])
    for name, targets, options in [
        ("cross_entropy", labels, {"ignore_index": -5, "label_smoothing": 0.1}),
        ("cross_entropy", abs(labels), {}),
        ("mse_loss", p, {}),
        ("l1_loss", p, {}),
        ("binary_cross_entropy_with_logits", p, {}),
    ]:
        ours, theirs = mg.tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
        loss = getattr(nn, name)(ours, targets, reduction=reduction, **options)
        wanted = getattr(torch.nn.functional, name)(theirs, torch.tensor(targets), reduction=reduction, **options)
        loss.sum().backward()
        wanted.sum().backward()
        assert_close((loss, ours.grad), (wanted.detach(), theirs.grad))


def test_loss_and_layer_gradients():
    labels, mask = np.array([[0, 3], [2, 9]]), np.array([[True, True], [True, False]])
    mg.check_gradients(lambda x: nn.cross_entropy(x, labels, label_smoothing=0.2, mask=mask), normal(2, 2, 4))
    for loss in nn.mse_loss, nn.l1_loss, nn.binary_cross_entropy_with_logits:
        mg.check_gradients(lambda a, b, loss=loss: loss(a, b, mask=mask), normal(2, 2, 3), normal(2, 2, 3, seed=1))
    model = nn.Sequential(nn.Embedding(10, 4), nn.LayerNorm(4), nn.Linear(4, 2)).astype("float64")
    mg.check_gradients(lambda model: model(labels), model)


def test_ignored_and_masked_rows_have_no_effect(device):
    x = mg.tensor([[-np.inf] * 3, [0, 0, -np.inf]], requires_grad=True)
    assert nn.cross_entropy(x, [9, 9], ignore_index=9).item() == 0
    loss = nn.cross_entropy(x, [9, 1], ignore_index=9)
    loss.backward()
    assert_close((loss, x.grad), (np.log(2), [[0, 0, 0], [0.5, -0.5, 0]]))
    y = mg.tensor([[1.0, 3.0], [np.nan, 0]], requires_grad=True)
    loss = nn.mse_loss(y, [[0, 0], [0, np.nan]], mask=[True, False])
    loss.backward()
    assert_close((loss, y.grad), (5, [[1, 3], [0, 0]]))


@pytest.mark.parametrize(("bad", "error"), [(4, IndexError), (-1, IndexError), (1.5, TypeError)])
def test_a_bad_id_is_named(device, bad, error):
    with pytest.raises(error, match=f" {bad}"):
        nn.Embedding(4, 2)([0, bad]).numpy()
    with pytest.raises(error, match=f" {bad}"):
        nn.cross_entropy(mg.zeros((2, 4)), [0, bad]).item()


def test_losses_do_not_broadcast():
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        nn.mse_loss(mg.zeros((3, 1)), mg.zeros(3))


def test_dropout():
    x, dropout = mg.ones((50, 6, 100), requires_grad=True), nn.Dropout(0.25)
    y = dropout(x)
    y.sum().backward()
    assert_close((np.unique(y.detach()), x.grad), (np.array([0, 4 / 3]), y))
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    locked = nn.Dropout(0.25, per_sequence=True)(x).numpy()
    assert (locked == locked[:, :1]).all() and (locked[0] != locked[1]).any()
    assert not nn.Dropout(1)(x).numpy().any()
    with nn.inference():
        assert dropout(x) is x
    assert dropout.training and dropout.eval()(x) is x


def test_init():
    p = nn.Parameter(np.zeros((300, 100)))
    q = nn.init.orthogonal(p, 2).numpy()
    assert_close(q.T @ q, 4 * np.eye(100))
    assert nn.init.xavier_uniform(p).numpy().var() == pytest.approx(2 / 400, rel=0.05)
    assert nn.init.kaiming_uniform(p).numpy().var() == pytest.approx(2 / 100, rel=0.05)
    assert nn.init.ones(p).min().item() == 1 and nn.init.zeros(p).max().item() == 0


def test_save_and_load(tmp_path):
    path, state = tmp_path / "w.safetensors", {"a": normal(3, 4).T, "b": mg.tensor(2), "c": np.ones(0, bool)}
    mg.save(state, path)
    with pytest.raises(TypeError, match="'a' holds <U4"):
        mg.save({"a": "text"}, path)
    np.testing.assert_equal(mg.load(path), {name: np.asarray(value) for name, value in state.items()})
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="not a readable safetensors"):
        mg.load(path)
