import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from itertools import cycle
from types import SimpleNamespace

import minigrad as mg
import rnn
from bench import cases
from bench.equations import CELLS, STOCK

_contexts = ExitStack()


def use(device):
    if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        sys.setswitchinterval(1e-5)  # its barriers wait for thread switches
    _contexts.enter_context(mg.on_device(device))


def wait():
    mg.zeros(()).item()


@cache
def _plain_norm(size):
    return mg.nn.LayerNorm(size, elementwise_affine=False)


FUNCTIONS = SimpleNamespace(
    **{name: getattr(mg, name) for name in ("tanh", "sigmoid", "exp", "maximum")},
    split=partial(mg.split, axis=-1),
    layer_norm=lambda x, gain: _plain_norm(gain.shape)(x) * gain,
)


class UserCell(rnn.Cell):
    def __init__(self, equations, weights, size):
        self.equations, self.size = equations, size
        self.weights = {name: mg.nn.Parameter(value) for name, value in weights.items()}

    def initial_state(self, batch_size):
        return (mg.zeros((batch_size, self.size)),) * self.equations.states

    def forward(self, x, state):
        projected = self.equations.project(FUNCTIONS, self.weights, x)
        state = self.equations.step(FUNCTIONS, self.weights, projected, *state)
        return state[0], state


def _stock(name, weights, size):
    layer = getattr(rnn, name)(size, size)
    layer.load_state_dict({f"{key}_l0": value for key, value in weights.items()})
    return layer


def _as_after_an_update(tracked):
    """No gradients, and no packed copies of the weights."""
    for x in tracked:
        x.grad = None
        if isinstance(x, mg.nn.Parameter):
            x.adopt(x.storage)


def _training(case, layer, weight):
    x, g, orders = cases.sequences(case)
    x, g, orders = mg.tensor(x, requires_grad=True), mg.tensor(g), cycle(orders)
    tracked = [x, *layer.parameters()]

    def run():
        _as_after_an_update(tracked)
        layer(x, lengths=next(orders))[0].backward(g)
        return x.grad, weight.grad

    return mg.precision("bfloat16")(run) if case.is_narrow else run


def train(case):
    weights, size, runs = cases.weights(case), case.shape[2], {}
    if case.name not in STOCK:
        cell = UserCell(CELLS[case.name], weights, size)
        runs["ours"] = _training(case, rnn.Recurrent(cell), cell.weights["weight_hh"])
    if (name := case.name.removeprefix("user ")) in STOCK:
        layer = _stock(name, weights, size)
        runs["ours, stock" if runs else "ours"] = _training(case, layer, layer.weight_hh_l0)
    return runs


def penalty(case):
    (x, g, _), weights, size = cases.sequences(case), cases.weights(case), case.shape[2]
    is_stock, x, g = case.name in STOCK, mg.tensor(x), mg.tensor(g)
    layer = _stock(case.name, weights, size) if is_stock else rnn.Recurrent(UserCell(CELLS[case.name], weights, size))
    slope, tracked = mg.grad(lambda x: (layer(x)[0] * g).sum()), layer.parameters()
    weight = layer.weight_hh_l0 if is_stock else layer.cells[0].weights["weight_hh"]

    def run():
        _as_after_an_update(tracked)
        cases.unit_norm_penalty(slope(x), (1, 2)).backward()
        return (weight.grad,)

    return {"ours": run}


def infer(case):
    layer, x = _stock(case.name, cases.weights(case), case.shape[2]), mg.tensor(cases.sequences(case)[0])
    return {"ours": mg.no_grad()(lambda: layer(x)[:1])}


def stream(case):
    step, x = rnn.Stream(_stock("LSTM", cases.weights(case, "LSTM"), case.shape[2])), cases.normal(*case.shape[1:])
    return {"ours": lambda: (step(x),)}


def decoder(case):
    size, (tokens, memory, g) = case.shape[2], cases.decoder_data(case)
    embedding, attention = mg.nn.Embedding(cases.DECODER_WORDS, size), rnn.GeneralAttention(size, size)
    model = rnn.Decoder(embedding, rnn.LSTM(2 * size, size), attention, input_feeding=True)
    model.load_state_dict(cases.decoder_weights(size))
    memory, g = mg.tensor(memory, requires_grad=True), mg.tensor(g)
    tracked = [memory, *model.parameters()]

    def run():
        _as_after_an_update(tracked)
        model(tokens, memory=memory).logits.backward(g)
        return memory.grad, embedding.weight.grad

    return {"ours": run}


def matmul(case):
    a, b = cases.matrices(case)
    b = mg.nn.Parameter(b, requires_grad=False) if case.name.endswith("w.T") else mg.tensor(b)
    return {"ours": cases.product(case, mg.tensor(a), b)}


def function(case):
    x, apply = mg.tensor(cases.normal(*case.shape)), getattr(mg, case.name)
    return {"ours": lambda: (apply(x),)}


def _gradients(compute, *tracked, g=None):
    def run():
        _as_after_an_update(tracked)
        compute().backward(g)
        return [x.grad for x in tracked]

    return {"ours": run}


def tape(case):
    x = mg.tensor(cases.normal(case.shape[1]), requires_grad=True)
    return _gradients(lambda: cases.chain(mg.tanh, x, case.shape[0]).sum(), x)


def embedding(case):
    count, rows, size = case.shape
    layer, ids = mg.nn.Embedding(rows, size), mg.tensor(cases.ids(count, rows))
    return _gradients(lambda: layer(ids), layer.weight, g=mg.tensor(cases.normal(count, size)))


def cross_entropy(case):
    logits, targets = mg.tensor(cases.normal(*case.shape), requires_grad=True), mg.tensor(cases.ids(*case.shape))
    return _gradients(lambda: mg.nn.cross_entropy(logits, targets), logits)


def projected_loss(case):
    count, size, classes = case.shape
    x, targets = mg.tensor(cases.normal(count, size), requires_grad=True), mg.tensor(cases.ids(count, classes))
    layer = mg.nn.Linear(size, classes, bias=False)
    layer.weight.assign(cases.normal(classes, size) / size)
    return _gradients(lambda: mg.nn.linear_cross_entropy(x, layer, targets), x, layer.weight)


def _model(case):
    model = mg.nn.Module()
    model.weights = list(map(mg.nn.Parameter, cases.normal(*case.shape)))
    for p in model.weights:
        p.grad = mg.tensor(p)
    return model


def optimiser(case):
    optimizer = mg.optim.AdamW(_model(case).weights)
    return {"ours": lambda: optimizer.step() or optimizer.parameters[:1]}


def clipping(case):
    weights, limits = _model(case).weights, cases.falling_limits()
    return {"ours": lambda: (mg.optim.clip_grad_norm(weights, next(limits)), weights[0].grad)}


def files(case):
    model, folder = _model(case), tempfile.TemporaryDirectory()

    def run():
        mg.save(model.state_dict(), path := f"{folder.name}/weights")
        model.load_state_dict(mg.load(path))
        return model.weights[:1]

    return {"ours": run}


def batching(case):
    batches = rnn.Batches([(word,) for word in cases.words(case.shape[0])], case.shape[1])
    return {"ours": lambda: [sum(mg.tensor(ids).size for ids, _ in batches)]}
