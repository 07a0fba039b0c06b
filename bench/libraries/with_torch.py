"""PyTorch, time-major, which is its fastest layout."""

import os
import random
import tempfile
from itertools import cycle
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from bench import cases
from bench.equations import CELLS, STOCK

FUNCTIONS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "exp", "maximum")},
    split=lambda x, parts: x.chunk(parts, -1),
    layer_norm=lambda x, gain: functional.layer_norm(x, gain.shape, gain),
)


def use(device):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_default_device("cpu" if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1" else device)


def wait():
    if torch.get_default_device().type == "cuda":
        torch.cuda.synchronize()


def _time_major(x):
    return torch.tensor(x).transpose(0, 1).contiguous()


def _stock(kind, weights, size, suffix="_l0"):
    layer = getattr(torch.nn, kind)(size, size)
    layer.load_state_dict({key + suffix: torch.tensor(value) for key, value in weights.items()})
    return layer


def _tracked(weights):
    return {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}


def _loop(case, p, x):
    equations, outputs = CELLS[case.name], []
    state = (torch.zeros(x.shape[1:]),) * equations.states
    for projected in equations.project(FUNCTIONS, p, x).unbind():
        state = equations.step(FUNCTIONS, p, projected, *state)
        outputs.append(state[0])
    return torch.stack(outputs)


def train(case):
    (x, g, orders), (time, _, size) = cases.sequences(case), case.shape
    x, g, orders = _time_major(x).requires_grad_(), _time_major(g), cycle(orders)

    def training(forward, weight, parameters):
        def run():
            for tensor in x, *parameters:
                tensor.grad = None
            forward().backward(g)
            return x.grad.transpose(0, 1), weight.grad

        return run

    if case.name not in STOCK:
        p = _tracked(cases.weights(case))
        return {"PyTorch": training(lambda: _loop(case, p, x), p["weight_hh"], list(p.values()))}

    def packed():
        outputs, _ = layer(pack_padded_sequence(x, torch.from_numpy(next(orders)), enforce_sorted=False))
        return pad_packed_sequence(outputs, total_length=time)[0]

    layer = _stock(case.name, cases.weights(case), size)
    forwards = {"PyTorch": lambda: layer(x)[0]} | ({"PyTorch, packed": packed} if case.is_ragged else {})
    if case.is_narrow:
        forwards["(PyTorch, bfloat16)"] = torch.autocast("cpu", torch.bfloat16)(forwards["PyTorch"])
    return {label: training(f, layer.weight_hh_l0, list(layer.parameters())) for label, f in forwards.items()}


def penalty(case):
    x, g = (_time_major(own) for own in cases.sequences(case)[:2])
    x, p = x.requires_grad_(), _tracked(cases.weights(case))

    def penalised(forward, weight, parameters):
        def run():
            (slope,) = torch.autograd.grad((forward() * g).sum(), x, create_graph=True)
            gradients = torch.autograd.grad(cases.unit_norm_penalty(slope, (0, 2)), parameters)
            return [own for own, parameter in zip(gradients, parameters) if parameter is weight]

        return run

    runs = {"PyTorch, loop": penalised(lambda: _loop(case, p, x), p["weight_hh"], list(p.values()))}
    if case.name in STOCK:
        layer = _stock(case.name, cases.weights(case), case.shape[2])
        runs["PyTorch"] = penalised(lambda: layer(x)[0], layer.weight_hh_l0, list(layer.parameters()))
    return runs


def infer(case):
    layer, x = _stock(case.name, cases.weights(case), case.shape[2]), _time_major(cases.sequences(case)[0])
    return {"PyTorch": torch.inference_mode()(lambda: (layer(x)[0].transpose(0, 1),))}


def stream(case):
    cell = _stock("LSTMCell", cases.weights(case, "LSTM"), case.shape[2], "").requires_grad_(False)
    x, state = torch.tensor(cases.normal(*case.shape[1:])), None

    def run():
        nonlocal state
        state = cell(x, state)
        return state[:1]

    return {"PyTorch": run}


def decoder(case):
    (_, batch, size), (tokens, memory, g) = case.shape, cases.decoder_data(case)
    p, memory = _tracked(cases.decoder_weights(size)), torch.tensor(memory, requires_grad=True)
    tokens, g = _time_major(tokens), _time_major(g)
    cell = [p[f"layer.{name}_l0"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    def run():
        for tensor in memory, *p.values():
            tensor.grad = None
        keys, features = memory @ p["attention.key.weight"].T, []
        h = c = fed = torch.zeros(batch, size)
        for embedded in functional.embedding(tokens, p["embedding.weight"]).unbind():
            h, c = torch.lstm_cell(torch.cat([embedded, fed], 1), (h, c), *cell)
            context = torch.bmm(torch.bmm(h[:, None], keys.mT).softmax(-1), memory)[:, 0]
            fed = torch.tanh(functional.linear(torch.cat([h, context], 1), p["combine.weight"], p["combine.bias"]))
            features.append(fed)
        functional.linear(torch.stack(features), p["output.weight"], p["output.bias"]).backward(g)
        return memory.grad, p["embedding.weight"].grad

    return {"PyTorch": run}


def matmul(case):
    return {"PyTorch": cases.product(case, *map(torch.tensor, cases.matrices(case)))}


def function(case):
    x, apply = torch.tensor(cases.normal(*case.shape)), getattr(torch, case.name)
    result = apply(x)

    def copy():
        x.clone()
        return (result,)

    return {"PyTorch": lambda: (apply(x),)} | ({"(a plain copy)": copy} if x.is_cuda else {})


def _gradients(compute, *tracked, g=None):
    def run():
        for x in tracked:
            x.grad = None
        compute().backward(g)
        return [x.grad for x in tracked]

    return {"PyTorch": run}


def _leaf(values):
    return torch.tensor(values, requires_grad=True)


def tape(case):
    x = _leaf(cases.normal(case.shape[1]))
    return _gradients(lambda: cases.chain(torch.tanh, x, case.shape[0]).sum(), x)


def embedding(case):
    count, rows, size = case.shape
    layer, ids = torch.nn.Embedding(rows, size), torch.tensor(cases.ids(count, rows))
    return _gradients(lambda: layer(ids), layer.weight, g=torch.tensor(cases.normal(count, size)))


def cross_entropy(case):
    logits, targets = _leaf(cases.normal(*case.shape)), torch.tensor(cases.ids(*case.shape))
    return _gradients(lambda: functional.cross_entropy(logits, targets), logits)


def projected_loss(case):
    count, size, classes = case.shape
    x, w = _leaf(cases.normal(count, size)), _leaf(cases.normal(classes, size) / size)
    targets = torch.tensor(cases.ids(count, classes))
    return _gradients(lambda: functional.cross_entropy(functional.linear(x, w), targets), x, w)


def _model(case):
    model = torch.nn.ParameterList(map(torch.tensor, cases.normal(*case.shape)))
    for p in model:
        p.grad = p.detach().clone()
    return model


def optimiser(case):
    optimizer, first = torch.optim.AdamW(model := _model(case), fused=True), model[0].detach()
    return {"PyTorch": lambda: optimizer.step() or [first]}


def clipping(case):
    weights, limits = list(_model(case)), cases.falling_limits()
    return {"PyTorch": lambda: (torch.nn.utils.clip_grad_norm_(weights, next(limits), foreach=True), weights[0].grad)}


def files(case):
    model, folder = _model(case), tempfile.TemporaryDirectory()

    def run():
        with open(path := f"{folder.name}/weights", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())  # as ours does
        model.load_state_dict(torch.load(path))
        return [model[0].detach()]

    return {"PyTorch": run}


def batching(case):
    words, size = list(map(torch.tensor, cases.words(case.shape[0]))), case.shape[1]

    def run():
        order = sorted(random.sample(words, len(words)), key=torch.numel)
        return [sum(pad_sequence(order[i : i + size]).numel() for i in range(0, len(order), size))]

    return {"PyTorch": run}
