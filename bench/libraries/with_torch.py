"""PyTorch, time-major, which is its fastest layout."""

import os
from itertools import cycle
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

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


def train(case):
    (x, g, orders), (time, batch, size) = cases.sequences(case), case.shape
    x, g, orders = _time_major(x).requires_grad_(), _time_major(g), cycle(orders)

    def training(forward, weight, parameters):
        def run():
            for tensor in x, *parameters:
                tensor.grad = None
            forward().backward(g)
            return x.grad.transpose(0, 1), weight.grad

        return run

    if case.name not in STOCK:
        equations, p = CELLS[case.name], _tracked(cases.weights(case))

        def loop():
            state, outputs = (torch.zeros(batch, size),) * equations.states, []
            for projected in equations.project(FUNCTIONS, p, x).unbind():
                state = equations.step(FUNCTIONS, p, projected, *state)
                outputs.append(state[0])
            return torch.stack(outputs)

        return {"PyTorch": training(loop, p["weight_hh"], list(p.values()))}

    def packed():
        outputs, _ = layer(pack_padded_sequence(x, torch.from_numpy(next(orders)), enforce_sorted=False))
        return pad_packed_sequence(outputs, total_length=time)[0]

    layer = _stock(case.name, cases.weights(case), size)
    forwards = {"PyTorch": lambda: layer(x)[0]} | ({"PyTorch, packed": packed} if case.is_ragged else {})
    return {label: training(f, layer.weight_hh_l0, list(layer.parameters())) for label, f in forwards.items()}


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
    a, w = map(torch.tensor, cases.matrices(case))
    b = w.T if case.name.endswith(".T") else w
    return {"PyTorch": lambda: (a @ b,)}


def function(case):
    x, apply = torch.tensor(cases.normal(*case.shape)), getattr(torch, case.name)
    result = apply(x)

    def copy():
        x.clone()
        return (result,)

    return {"PyTorch": lambda: (apply(x),)} | ({"(a plain copy)": copy} if x.is_cuda else {})
