import numpy as np
import pytest

import minigrad as mg
import rnn
from tests.helpers import assert_close, assert_fast_equals_plain, is_simulating, normal, python, results_and_gradients

GAIN, SQUASH = 1.0, mg.tanh


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RNN", {}),
        ("RNN", {"nonlinearity": "relu"}),
        ("GRU", {}),
        ("GRU", {"bias": False}),
        ("LSTM", {}),
        ("LSTM", {"proj_size": 3}),
    ],
)
def test_layers_match_pytorch(device, torch, name, options, bidirectional):
    if is_simulating() and (options or not bidirectional):
        pytest.skip("slow in the simulator")
    theirs = getattr(torch.nn, name)(4, 5, 2, batch_first=True, bidirectional=bidirectional, **options).double()
    ours = getattr(rnn, name)(4, 5, 2, bidirectional=bidirectional, **options).astype("float64")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    x, lengths, count = normal(3, 6, 4), [2, 6, 4], 4 if bidirectional else 2
    start = [normal(count, 3, options.get("proj_size", 5)), normal(count, 3, 5, seed=1)][: 1 + (name == "LSTM")]

    mine = [mg.tensor(value, requires_grad=True) for value in (x, *start)]
    y, state = ours(mine[0], rnn.LayerState(**dict(zip("hc", mine[1:]))), lengths=lengths)
    results = (y, state.h, state.c) if name == "LSTM" else (y, state.h)
    sum((r * r).sum() for r in results).backward()

    other = [torch.tensor(value, requires_grad=True) for value in (x, *start)]
    packed = torch.nn.utils.rnn.pack_padded_sequence(other[0], lengths, batch_first=True, enforce_sorted=False)
    y, state = theirs(packed, tuple(other[1:]) if name == "LSTM" else other[1])
    wanted = (torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], *mg.tree.leaves(state))
    sum((r * r).sum() for r in wanted).backward()
    assert_close(results, tuple(r.detach() for r in wanted))
    assert_close(tuple(t.grad for t in mine + ours.parameters()), tuple(t.grad for t in [*other, *theirs.parameters()]))


def test_nan_in_the_padding_has_no_effect():
    layer, lengths = rnn.LSTM(3, 4, 2, bidirectional=True, dropout=0.3), np.array([2, 5, 0])

    def run(filler):
        x = mg.tensor(np.where(np.arange(5)[:, None] < lengths[:, None, None], normal(3, 5, 3), filler), "float32")
        x.requires_grad = True
        return results_and_gradients(lambda: layer(x, lengths=lengths)[0], [x, *layer.parameters()])

    assert_close(run(np.nan), run(0))


def test_any_cells_stack_with_dropout_between_them():
    layer = rnn.Recurrent([rnn.GRUCell(3, 5), rnn.LayerNormLSTMCell(10, 4)], bidirectional=True, dropout=0.5)
    x, resets = normal(2, 4, 3), normal(2, 4) > 0
    assert_fast_equals_plain(
        lambda eager: layer(x, resets=resets, checkpoint=True, eager=eager)[0], layer.parameters(), 1e-4
    )
    assert "norm_c.weight_l1_reverse" in layer.state_dict() and layer.weight_ih_l0 is not layer.weight_ih_l0_reverse
    y, state = layer(x)
    assert y.numpy().all() and not np.allclose(y, layer(x)[0])
    assert_close(rnn.summary(state), mg.concat([y[:, -1, :4], y[:, 0, 4:]], axis=-1))
    assert_close(layer.eval()(x)[0], layer(x)[0])


def test_layer_state():
    layer, x = rnn.LSTM(3, 4, 2), normal(2, 6, 3)
    whole, (_, state) = layer(x)[0], layer(x[:, :2])
    for form in state, rnn.detach(state), (state.h, state.c), rnn.LayerState(h=state.h.numpy(), c=state.c.numpy()):
        assert_close(layer(x[:, 2:], form)[0], whole[:, 2:])
    assert_close(layer(x, (np.zeros((2, 2, 4)),) * 2)[0], whole)
    assert state.h.requires_grad and not rnn.detach(state).h.requires_grad
    with pytest.raises(AttributeError, match="assign"):
        layer.weight_ih_l0 = mg.nn.Parameter(normal(16, 3))
    with pytest.raises(TypeError, match=r"state\.h and state\.c"):
        _, _ = state
    with pytest.raises(ValueError, match=r"\(1, 2, 4\).*\(2, 2, 4\)"):
        layer(x, rnn.LayerState(state.forward[:1]))
    with pytest.raises(ValueError, match=r"\[2, 4\].*\[1, 4\]"):
        layer(x[:1], state)


@pytest.mark.parametrize(
    "make",
    [lambda: rnn.LSTM(3, 4, 2, dropout=0.5), lambda: rnn.Recurrent(rnn.Zoneout(rnn.LayerNormLSTMCell(3, 4)))],
)
def test_a_stream_equals_the_layer_and_never_has_stale_weights(make):
    layer, x, state = make(), normal(2, 12, 3), None
    stream, outputs = rnn.Stream(layer), []
    cell = getattr(layer.cells[0], "cell", layer.cells[0])

    def train():
        layer(x)[0].sum().backward()
        mg.optim.SGD(layer.parameters(), lr=0.1).step()

    def replace():
        cell.weight_hh = mg.nn.Parameter(normal(16, 4))

    for i, change in enumerate([stream.reset, train, lambda: layer.load_state_dict(make().state_dict()), replace]):
        change()
        chunk = x[:, 3 * i : 3 * i + 3]
        with mg.nn.inference():
            wanted, state = layer(chunk, state)
        outputs = [stream(chunk[:, t]) for t in range(3)]
        assert_close((np.stack(outputs, axis=1), stream.state.forward), (wanted, state.forward))
    with pytest.raises(ValueError, match=r"\(1, 3\).*\(2, 3\)"):
        stream(x[:1, 0])
    stream.reset()
    assert_close(stream(x[:1, 0]), layer.eval()(x[:1, :1])[0][:, 0])


def test_a_stream_sees_whatever_its_cell_reads(monkeypatch):
    class Masked(rnn.RNNCell):
        def forward(self, x, h):
            return super().forward(SQUASH(x) * self.mask * self.extra.get("gain", 3) * GAIN, h)

    cell, x, state = Masked(3, 4), normal(2, 3), None
    cell.mask, cell.extra = np.ones(3), {"gain": 1.0}
    stream = rnn.Stream(cell)
    for change in [
        lambda: None,
        lambda: setattr(cell, "weight_ih", cell.weight_ih * [1, 0, 1]),
        lambda: setattr(cell, "nonlinearity", "relu"),
        lambda: cell.mask.fill(2),
        lambda: cell.extra.update(gain=-1.0),
        lambda: cell.extra.update(loss=cell.extra.pop("gain")),
        lambda: monkeypatch.setitem(globals(), "GAIN", 0.5),
        lambda: monkeypatch.setitem(globals(), "SQUASH", mg.sin),
    ]:
        change()
        wanted, state = cell(x, state)
        assert_close(stream(x), wanted)


def test_a_stream_traces_only_when_something_has_changed(monkeypatch):
    layers = rnn.Recurrent([rnn.LayerNormLSTMCell(3, 4), rnn.GRUCell(4, 2)])
    stream, x = rnn.Stream(layers), normal(2, 3)
    stream(x)
    layers.requests_served = 1
    monkeypatch.setattr("minigrad.loops.stepper.traced", None)
    rnn.LSTM(2, 2)(normal(1, 1, 2))[0].sum().backward()
    assert stream(x).shape == (2, 2)


def test_a_step_that_raises_leaves_the_stream_as_it_was(device):
    class Reader(rnn.Cell):
        hidden_size = 2

        def __init__(self):
            self.table = mg.nn.Embedding(3, 2)

        def forward(self, ids, h):
            return h, h + self.table(ids)

    stream = rnn.Stream(Reader())
    stream(np.array([1, 2]))
    before = stream.state
    with pytest.raises(IndexError, match="index 9"):
        stream(np.array([0, 9]))
    assert_close((stream.state, stream(np.array([0, 0]))), (before, before))


def test_dropout_with_one_layer_is_pointed_out():
    with pytest.warns(UserWarning, match="VariationalDropout") as warned:
        rnn.LSTM(2, 8, dropout=0.5)
    assert warned[0].filename == __file__


def test_a_dict_or_a_list_as_a_cells_state():
    class Averaging(rnn.Cell):
        def initial_state(self, batch_size):
            return {"sum": mg.zeros((batch_size, 3)), "more": [mg.zeros((batch_size, 1))]}

        def forward(self, x, state):
            total, count = state["sum"] + x, state["more"][0] + 1
            return total / count, {"more": [count], "sum": total}

    x, layer = normal(2, 4, 3), rnn.Recurrent(Averaging())
    stream, (y, state) = rnn.Stream(layer), layer(x[:, :3])
    assert_close(layer(x[:, 3:], rnn.detach(state))[0][:, 0], x.mean(1))
    assert_close(np.stack([stream(x[:, t]) for t in range(3)], axis=1), y)
    model = rnn.Seq2Seq(rnn.Encoder(mg.nn.Embedding(6, 3), rnn.GRU(3, 2)), rnn.Decoder(mg.nn.Embedding(6, 3), layer))
    assert len(rnn.beam_search(model.decoding([[4, 5]], max_length=3), 2, nbest=2)[0]) == 2


def test_streaming_a_cell_that_branches():
    class Branching(rnn.Cell):
        hidden_size = 1

        def forward(self, x, h):
            return (h + x,) * 2 if x.item() > 0 else (h, h)

    stream = rnn.Stream(Branching())
    with pytest.warns(mg.SlowLoopWarning):
        assert [stream([[v]]).item() for v in (1.0, -1.0, 2.0)] == [1, 1, 3]
    with pytest.raises(ValueError, match="bidirectional"):
        rnn.Stream(rnn.GRU(1, 1, bidirectional=True))


def test_the_hidden_state_example():
    output = python("-m", "rnn.examples.hidden_state").stdout
    assert "h0 = [ 0.0000  0.0000  0.0000  0.0000]" in output and "h3 = " in output
    assert "same states: True" in output and "(1, 7, 4)" in output
