"""Weights, tensors and modules that come from elsewhere or go there."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import minigrad as mg
import rnn
from tests.helpers import assert_close, normal

IDS = np.arange(12).reshape(2, 6) % 7


def build(base, nn, recurrent, **layout):
    """One model, from either library's parts."""

    class Model(base):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(7, 4, padding_idx=0)
            self.lstm = recurrent.LSTM(4, 5, 2, bidirectional=True, proj_size=3, **layout)
            self.gru = recurrent.GRU(6, 4, bias=False, **layout)
            self.plain = recurrent.RNN(4, 4, nonlinearity="relu", **layout)
            self.a, self.b, self.c = recurrent.RNNCell(4, 3), recurrent.GRUCell(3, 3), recurrent.LSTMCell(3, 4)
            self.head = nn.Sequential(nn.LayerNorm(4), nn.Dropout(0.5), nn.Linear(4, 7))
            self.head[2].weight = self.embed.weight

        def forward(self, ids):
            x = self.plain(self.gru(self.lstm(self.embed(ids))[0])[0])[0][:, -1]
            for cell in self.a, self.b, self.c:
                x = y[0] if isinstance(y := cell(x), tuple) else y
            return self.head(x)

    return Model().eval()


@pytest.fixture
def models(torch):
    torch.manual_seed(0)
    return build(mg.nn.Module, mg.nn, rnn), build(torch.nn.Module, torch.nn, torch.nn, batch_first=True)


@pytest.mark.parametrize("form", ["float32", "float16", "bfloat16", "npz", "memory"])
def test_a_pytorch_model_loads(models, torch, tmp_path, form):
    from safetensors.torch import save_model

    ours, theirs = models
    if form == "npz":
        np.savez(tmp_path / "w.npz", **theirs.half().state_dict())
    elif form != "memory":
        save_model(theirs.to(getattr(torch, form)), tmp_path / "w")
    ours.load_state_dict(theirs.state_dict() if form == "memory" else mg.load(next(tmp_path.iterdir())))
    assert_close(ours(IDS), theirs.float()(torch.tensor(IDS)).detach())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_flat_pytorch_weights_of_any_precision_load(torch, tmp_path, dtype, is_saved):
    torch.manual_seed(0)
    ours, theirs = rnn.LSTM(3, 4), torch.nn.LSTM(3, 4).to(getattr(torch, dtype))
    flat = torch.nn.utils.parameters_to_vector(theirs.parameters())
    torch.nn.utils.vector_to_parameters(flat, theirs.parameters())  # views of one storage, as cuDNN keeps them
    for state in theirs.state_dict(), dict(theirs.named_parameters()):
        if is_saved:
            mg.save(state, tmp_path / "w")
        ours.load_state_dict(mg.load(tmp_path / "w") if is_saved else state)
        np.testing.assert_equal(ours.state_dict(), {name: x.detach().float().numpy() for name, x in state.items()})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_tracked_pytorch_tensors_and_lists_of_them_give_their_values(torch, dtype):
    x = torch.tensor([1.5, -2.0], requires_grad=True).to(getattr(torch, dtype))
    assert_close((mg.tensor(x), mg.tensor([[x], [x]]), mg.tensor([x[0], 3])), ([1.5, -2], [[[1.5, -2]]] * 2, [1.5, 3]))


def test_the_bfloat16_of_jax_widens():
    values = np.array([1.5, -2], pytest.importorskip("ml_dtypes").bfloat16)
    np.testing.assert_array_equal(mg.tensor(values).numpy(), np.float32([1.5, -2]), strict=True)


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_pytorch_loads_our_model(models, torch, tmp_path, name):
    from safetensors.torch import load_file

    (ours, theirs), path = models, tmp_path / name
    mg.save(ours.state_dict(), path)
    theirs.load_state_dict({k: torch.tensor(v) for k, v in np.load(path).items()} if "npz" in name else load_file(path))
    assert_close(ours(IDS), theirs(torch.tensor(IDS)).detach())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
def test_tensors_cross_as_copies(torch, dtype):
    values = (normal(3, 4) > 0).astype(dtype).T
    ours, theirs = mg.tensor(values.T).T, torch.tensor(values.T).T
    taken = [mg.from_dlpack(theirs), mg.tensor(theirs), mg.from_dlpack(values)]
    for given in torch.from_dlpack(ours), np.from_dlpack(ours), np.asarray(ours):
        np.testing.assert_array_equal(np.asarray(given), values, strict=True)
    torch.from_dlpack(ours).zero_()
    theirs.zero_()
    for x in ours, *taken:
        np.testing.assert_array_equal(x.numpy(), values, strict=True)


def seq2seq():
    layer = rnn.Recurrent(rnn.Zoneout(rnn.LayerNormLSTMCell(4, 3)), bidirectional=True)
    decoder = rnn.Decoder(mg.nn.Embedding(7, 4), rnn.GRU(4, 5), rnn.AdditiveAttention(5, 6), tie_embeddings=True)
    model = rnn.Seq2Seq(rnn.Encoder(mg.nn.Embedding(7, 4), layer), decoder).eval()
    model.extra = mg.nn.Sequential(mg.nn.Linear(2, 2), mg.relu)
    model.encoder.embedding.weight.requires_grad = False
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    model.loss(IDS, None, IDS, None).backward()
    optimizer.step()
    return model.state_dict()


def test_a_deep_copy_trains_alike_and_apart():
    optimizer = mg.optim.Adam((model := seq2seq()).parameters())
    before = step(model, optimizer)
    after = step(*copy.deepcopy((model, optimizer)))
    np.testing.assert_equal(model.state_dict(), before)
    np.testing.assert_equal(step(model, optimizer), after)


def test_a_model_trains_in_a_spawned_worker():
    optimizer = mg.optim.Adam((model := seq2seq()).parameters())
    step(model, optimizer)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        np.testing.assert_equal(worker.submit(step, model, optimizer).result(), step(model, optimizer))


@pytest.mark.parametrize("kind", ["layer", "cell", "stepper"])
def test_a_copied_stream_has_its_own_state(kind):
    x, cell = normal(3, 1, 2, dtype="float32"), rnn.LSTMCell(2, 3)
    stream = {
        "layer": rnn.Stream(rnn.Recurrent(cell)),
        "cell": rnn.Stream(cell),
        "stepper": mg.Stepper(cell, x[0], cell.initial_state(1)),
    }[kind]
    stream(x[0])
    other = copy.deepcopy(stream)
    np.testing.assert_equal(list(map(other, x)), list(map(stream, x)))
