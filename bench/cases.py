"""What is timed, and the data for it. A sequence's shape is length x batch x hidden, with input size = hidden."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from bench.equations import CELLS, PUBLISHED

SHAPES = [(100, 1, 64), (50, 16, 64), (100, 32, 128), (100, 64, 256), (35, 32, 512)]
MIDDLE = (100, 32, 128)
ROWS = [("RNN", False), ("GRU", False), ("LSTM", False), ("LSTM", True), ("LayerNorm LSTM", False)]
OF_A_MODEL = {"optimiser": "AdamW step", "clipping": "clipping", "files": "save and load"}
DECODER_WORDS, LENGTH_ORDERS = 64, 16


class Case(NamedTuple):
    """`kind` names the function that each library's module has for it."""

    kind: str
    name: str
    shape: tuple
    is_ragged: bool = False
    is_narrow: bool = False
    """Whether we use bfloat16 products."""

    def __str__(self):
        return (
            f"{self.name}{', ragged' * self.is_ragged}{', bfloat16' * self.is_narrow} {'x'.join(map(str, self.shape))}"
        )

    @property
    def operations(self):
        """The floating-point operations in its matrix products, where those are nearly all of its work."""
        if self.kind == "matmul":
            return 2 * math.prod(self.shape)
        if self.kind not in ("train", "infer"):
            return None
        time, batch, size = self.shape
        tokens = int(spread_lengths(time, batch).sum()) if self.is_ragged else time * batch
        per_token = sum(math.prod(shape) for shape in CELLS[self.name].shapes(size).values() if len(shape) == 2)
        return tokens * per_token * (6 if self.kind == "train" else 2)


def spread_lengths(time, batch):
    return np.linspace(time, max(time // 4, 1), batch).round().astype(np.int64)


def fresh_shape(rng):
    """Log-uniform sizes, redrawn while one call would take more than about a second."""
    while True:
        time, batch, size = (round(math.exp(rng.uniform(*np.log(span)))) for span in ((5, 2000), (1, 256), (16, 1024)))
        if time * max(batch, 8) * size**2 < 6e8:
            return time, batch, size


def groups(seed):
    rng = np.random.default_rng(seed)
    return {
        "training": [Case("train", name, shape, is_ragged) for name, is_ragged in ROWS for shape in SHAPES],
        "fresh": [
            *(Case("train", name, fresh_shape(rng), is_ragged) for name, is_ragged in ROWS * 2),
            *(Case("infer", name, fresh_shape(rng)) for name in ("GRU", "LSTM") * 2),
        ],
        "cells": [
            *(Case("train", name, MIDDLE) for name in ("user LSTM", *PUBLISHED)),
            Case("decoder", "input-feeding decoder", (30, 32, 128)),
        ],
        "penalty": [
            *(Case("penalty", name, shape) for name in ("LSTM", "MGU") for shape in SHAPES[1:4]),
            *(Case("penalty", name, fresh_shape(rng)) for name in ("GRU", "LayerNorm LSTM")),
        ],
        "inference": [
            *(Case("infer", name, shape) for name in ("GRU", "LSTM") for shape in SHAPES[:4]),
            *(Case("stream", "streamed LSTM step", (1, 1, size)) for size in (64, 128)),
        ],
        "bfloat16": [Case("train", "LSTM", shape, is_narrow=True) for shape in SHAPES[3:]],
        "kernels": [
            *(Case("matmul", "a @ b", (n, n, n)) for n in (256, 1024)),
            *(Case("matmul", "x @ w.T", (rows, 256, 1024)) for rows in (1, 4, 16, 32, 64)),
            *(Case("matmul", "a.T @ b", (256, rows, 1024)) for rows in (16, 64)),
            *(Case("function", name, (n,)) for name in ("tanh", "sigmoid") for n in (4096, 1 << 20)),
        ],
        "parts": [
            Case("tape", "eager ops", (300, 16)),
            *(Case("embedding", "embedding", shape) for shape in ((1024, 50, 64), (4096, 20_000, 256))),
            *(Case("cross_entropy", "cross-entropy", shape) for shape in ((1024, 50), (512, 10_000))),
            Case("projected_loss", "projection and cross-entropy", (2048, 256, 20_000)),
            *(Case(kind, name, (12, size, size)) for kind, name in OF_A_MODEL.items() for size in (64, 512)),
            Case("batching", "an epoch of batches", (20_000, 128)),
        ],
    }


def quick(case):
    """Whether a case belongs to the one-minute pass."""
    return case.shape == SHAPES[1] or case.kind == "stream" or str(case) in ("LSTM 100x32x128", "a @ b 256x256x256")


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
    lengths = spread_lengths(time, batch)
    orders = [np.random.default_rng(i).permutation(lengths) for i in range(LENGTH_ORDERS)]
    return x, g * (np.arange(time) < orders[0][:, None])[..., None], orders


def unit_norm_penalty(slope, axes):
    """How far the norm of each row's gradient is from 1, as in WGAN-GP. `axes` are all but the batch."""
    return (((slope * slope).sum(axes) ** 0.5 - 1) ** 2).sum()


def matrices(case):
    """The two operands, as they lie in memory."""
    rows, depth, columns = case.shape
    a = normal(depth, rows) if case.name.startswith("a.T") else normal(rows, depth)
    return a, normal(columns, depth, seed=1) if case.name.endswith(".T") else normal(depth, columns, seed=1)


def product(case, a, b):
    """A function that multiplies any library's `matrices`. Transposed views are made beforehand."""
    a, b = a.T if case.name.startswith("a.T") else a, b.T if case.name.endswith(".T") else b
    return lambda: (a @ b,)


def chain(tanh, x, count):
    """`count` small ops, each on the result of the last."""
    y = x
    for _ in range(count // 3):
        y = tanh(y * x + x)
    return y


def falling_limits():
    """Norms to clip to, such that every call has to scale the gradients."""
    return (0.9999**call for call in itertools.count())


def ids(count, limit):
    return np.random.default_rng(0).integers(limit, size=count)


def words(count):
    """Lists of 1 to 15 token ids."""
    rng = np.random.default_rng(0)
    return [rng.integers(1, 30, size).tolist() for size in rng.integers(1, 16, count)]
