"""What is timed, and the data for it. A sequence's shape is length x batch x hidden, with input size = hidden."""

import math
from typing import NamedTuple

import numpy as np

from bench.equations import CELLS, PUBLISHED

SHAPES = [(100, 1, 64), (50, 16, 64), (100, 32, 128), (100, 64, 256), (35, 32, 512)]
MIDDLE = (100, 32, 128)
ROWS = [("RNN", False), ("GRU", False), ("LSTM", False), ("LSTM", True), ("LayerNorm LSTM", False)]
DECODER_WORDS, LENGTH_ORDERS = 64, 16


class Case(NamedTuple):
    """`kind` names the function that each library's module has for it."""

    kind: str
    name: str
    shape: tuple
    is_ragged: bool = False

    def __str__(self):
        return f"{self.name}{', ragged' * self.is_ragged} {'x'.join(map(str, self.shape))}"


def fresh_shape(rng):
    """Log-uniform sizes, redrawn while one call would take more than about a second."""
    while True:
        time, batch, size = (round(math.exp(rng.uniform(*np.log(span)))) for span in ((5, 2000), (1, 256), (16, 1024)))
        if time * max(batch, 8) * size**2 < 6e8:
            return time, batch, size


def groups(seed):
    rng = np.random.default_rng(seed)
    return {
        "kernels": [
            *(Case("matmul", "a @ b", (n, n, n)) for n in (256, 1024)),
            *(Case("matmul", "x @ w.T", (rows, 256, 1024)) for rows in (1, 16, 64)),
            *(Case("function", name, (n,)) for name in ("tanh", "sigmoid") for n in (4096, 1 << 20)),
        ],
        "training": [Case("train", name, shape, is_ragged) for name, is_ragged in ROWS for shape in SHAPES],
        "fresh": [Case("train", name, fresh_shape(rng), is_ragged) for name, is_ragged in ROWS * 2],
        "cells": [
            *(Case("train", name, MIDDLE) for name in ("user LSTM", *PUBLISHED)),
            Case("decoder", "input-feeding decoder", (30, 32, 128)),
        ],
        "inference": [
            *(Case("infer", name, shape) for name in ("GRU", "LSTM") for shape in SHAPES[:4]),
            *(Case("stream", "streamed LSTM step", (1, 1, size)) for size in (64, 128)),
        ],
    }


def gpu_groups(tiny):
    """With `tiny`, sizes that the simulator can run."""
    count, side, shapes = (64, 9, [(2, 2, 2)]) if tiny else (1 << 26, 4096, [*SHAPES[:3], (100, 256, 128), SHAPES[3]])
    own = shapes[0] if tiny else MIDDLE
    return {
        "kernels": [
            *(Case("function", name, (count,)) for name in ("tanh", "sigmoid")),
            Case("matmul", "a @ b", (side,) * 3),
        ],
        "training": [Case("train", name, shape) for name in ("LSTM", "GRU") for shape in shapes],
        "cells": [Case("train", name, own) for name in ("MGU", "LayerNorm LSTM")],
    }


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _filled(shapes, size):
    rng = np.random.default_rng(0)
    return {
        name: (rng.uniform(-1, 1, shape) / math.sqrt(size) + name.startswith("gain")).astype(np.float32)
        for name, shape in shapes.items()
    }


def weights(case, name=None):
    return _filled(CELLS[name or case.name].shapes(case.shape[2]), case.shape[2])


def decoder_weights(size):
    """An LSTM decoder with general attention and input feeding, by the names that `rnn.Decoder` uses."""
    shapes = {f"layer.{name}_l0": shape for name, shape in CELLS["LSTM"].shapes(size).items()}
    shapes |= {"layer.weight_ih_l0": (4 * size, 2 * size), "attention.key.weight": (size, size)}
    shapes |= {"embedding.weight": (DECODER_WORDS, size), "combine.weight": (size, 2 * size), "combine.bias": (size,)}
    return _filled(shapes | {"output.weight": (DECODER_WORDS, size), "output.bias": (DECODER_WORDS,)}, size)


def decoder_data(case):
    """Tokens (batch, time), a memory with as many positions, and a gradient for the logits."""
    time, batch, size = case.shape
    tokens = np.random.default_rng(0).integers(DECODER_WORDS, size=(batch, time))
    return tokens, normal(batch, time, size), normal(batch, time, DECODER_WORDS)


def sequences(case):
    """The input and the outputs' gradient (batch, time, size), and lengths in several orders, or None. Calls take
    the orders in turn, so that nothing derived from them can be reused. The gradient is zero at the first's padding."""
    time, batch, size = case.shape
    x, g = normal(batch, time, size), normal(batch, time, size, seed=1)
    if not case.is_ragged:
        return x, g, [None]
    lengths = np.linspace(time, max(time // 4, 1), batch).round().astype(np.int64)
    orders = [np.random.default_rng(i).permutation(lengths) for i in range(LENGTH_ORDERS)]
    return x, g * (np.arange(time) < orders[0][:, None])[..., None], orders


def matrices(case):
    rows, depth, columns = case.shape
    return normal(rows, depth), normal(columns, depth, seed=1)
