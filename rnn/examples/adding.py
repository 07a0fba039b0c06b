"""Why gates matter. A long sequence holds random numbers, two of them marked, and the answer is their sum.

Guessing the mean gives a squared error of 0.167. To do better, a gradient must reach back to the first mark.
"""

import argparse
import math
from collections.abc import Sequence

import numpy as np

import minigrad as mg
import rnn


def make_batch(rng: np.random.Generator, rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Numbers and marks (rows, length, 2), with one mark in each half, and the sums (rows, 1)."""
    values, marks = rng.random((rows, length), np.float32), np.zeros((rows, length), np.float32)
    for low, high in (0, length // 2), (length // 2, length):
        marks[np.arange(rows), rng.integers(low, high, rows)] = 1
    return np.stack([values, marks], axis=-1), (values * marks).sum(axis=1, keepdims=True)


def make_cells(length: int, size: int = 32) -> dict[str, rnn.Cell]:
    """The gated cells start out as averages over about `length` steps: each step replaces 1 / length of the memory."""
    bias = math.log(length)
    lstm = rnn.LSTMCell(2, size, forget_bias=bias)
    # A GRU lets in only as much as it forgets. An LSTM needs its input gate, the first of four, closed to match:
    # left half open, the memory grows until its tanh is flat, and little gradient gets through.
    assert lstm.bias_ih is not None
    lstm.bias_ih.assign(lstm.bias_ih - np.repeat([bias, 0, 0, 0], size))
    return {"RNN": rnn.RNNCell(2, size), "LSTM": lstm, "GRU": rnn.GRUCell(2, size, forget_bias=bias)}


class Adder(mg.nn.Module):
    def __init__(self, cell: rnn.Cell) -> None:
        self.cell, self.head = cell, mg.nn.Linear(cell.hidden_size, 1)

    def loss(self, x: np.ndarray, sums: np.ndarray) -> mg.Tensor:
        _, state = rnn.unroll(self.cell, x)
        return mg.nn.mse_loss(self.head(rnn.summary(state)), sums)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=200)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", metavar="FILE", help="draw the untrained cells' gradient by step; needs matplotlib")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    mg.seed(options.seed)
    rng = np.random.default_rng(options.seed)
    train, test = (
        [make_batch(rng, 32, options.length) for _ in range(options.steps)],
        make_batch(rng, 2000, options.length),
    )
    cells = make_cells(options.length)
    if options.plot:
        from rnn import plots

        plots.gradient_flow(cells, test[0][:64]).savefig(options.plot)
    errors = {}
    for name, cell in cells.items():
        model = Adder(cell)
        rnn.fit(model, train, optimizer=mg.optim.Adam(model.parameters(), lr=0.01), progress=False)
        with mg.no_grad():
            errors[name] = model.loss(*test).item()
        print(f"{name}: squared error {errors[name]:.4f}")
    return errors


if __name__ == "__main__":
    main()
