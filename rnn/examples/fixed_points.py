"""How a trained RNN remembers. It learns a 2-bit flip-flop: each output holds the sign of its input's last pulse.

With no input, the state rests at a fixed point. The eigenvalues of the step's Jacobian there tell which kind it is: one
that stores a pair of bits, with all of them inside the unit circle, or a saddle between two such memories
(Sussillo and Barak, 2013).
"""

import argparse
from collections.abc import Sequence

import numpy as np

import minigrad as mg
import rnn

BITS = 2


def make_batch(rng: np.random.Generator, rows: int, length: int = 60) -> tuple[np.ndarray, np.ndarray]:
    """Pulses (rows, length, BITS) of -1 or 1, always at the first step, and the signs to hold."""
    is_pulse = (rng.random((rows, length, BITS)) < 0.1) | (np.arange(length) == 0)[:, None]
    pulses = rng.choice([-1.0, 1.0], is_pulse.shape) * is_pulse
    latest = np.maximum.accumulate(is_pulse * np.arange(length)[:, None], axis=1)
    return pulses, np.take_along_axis(pulses, latest, axis=1)


class FlipFlop(mg.nn.Module):
    def __init__(self, size: int = 24) -> None:
        self.cell, self.head = rnn.RNNCell(BITS, size), mg.nn.Linear(size, BITS)

    def loss(self, pulses: np.ndarray, signs: np.ndarray) -> mg.Tensor:
        return mg.nn.mse_loss(self.head(rnn.unroll(self.cell, pulses)[0]), signs)


def fixed_points(cell: rnn.Cell, guesses: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The distinct points that Newton's method reaches from `guesses` (count, size), each with its eigenvalues."""

    def step(h: mg.Tensor) -> mg.Tensor:
        return cell(np.zeros((len(guesses), BITS)), h)[1]

    # Rows do not mix, so the Jacobian of their sum holds each row's own, as (size, count, size).
    jacobians, h = mg.jacobian(lambda h: step(h).sum(0)), guesses
    with mg.no_grad():
        for _ in range(20):
            slopes, drift = jacobians(h).numpy().swapaxes(0, 1), step(mg.tensor(h)).numpy() - h
            h = h - np.linalg.solve(slopes - np.eye(h.shape[1]), drift[..., None])[..., 0]
    found: list[tuple[np.ndarray, np.ndarray]] = []
    for point, slope, moved in zip(h, slopes, drift):
        if abs(moved).max() < 1e-9 and all(abs(point - known).max() > 1e-4 for known, _ in found):
            found.append((point, np.linalg.eigvals(slope)))
    return found


def draw(spectra: Sequence[np.ndarray], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    turn = np.linspace(0, 2 * np.pi, 200)
    axes.plot(np.cos(turn), np.sin(turn), color="grey", linewidth=1)
    for count in sorted({(abs(values) > 1).sum() for values in spectra}):
        own = np.concatenate([values for values in spectra if (abs(values) > 1).sum() == count])
        axes.scatter(own.real, own.imag, s=14, label=f"{count} unstable" if count else "stable")
    axes.set(xlabel="real part", ylabel="imaginary part", aspect="equal", title="Eigenvalues at the fixed points")
    axes.legend(title="directions")
    figure.savefig(path)


def main(arguments: Sequence[str] | None = None) -> list[int]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the eigenvalues; needs matplotlib")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    mg.seed(options.seed)
    rng, model = np.random.default_rng(options.seed), FlipFlop()
    optimizer = mg.optim.Adam(model.parameters(), lr=0.02)
    rnn.fit(model, [make_batch(rng, 32) for _ in range(600)], optimizer=optimizer, progress=False)
    model.astype(mg.float64)

    # Saddles lie between the states that the network visits.
    visited = rnn.unroll(model.cell, make_batch(rng, 400)[0])[1].numpy()
    share = rng.random((len(visited), 1))
    found = fixed_points(model.cell, share * visited + (1 - share) * rng.permutation(visited))
    found.sort(key=lambda pair: (abs(pair[1]) > 1).sum())
    unstable = [int((abs(values) > 1).sum()) for _, values in found]
    for (point, values), count in zip(found, unstable):
        output = model.head(point).numpy().round(2)
        print(f"output {output}: {count} unstable directions, largest eigenvalue {abs(values).max():.2f}")
    if options.plot:
        draw([values for _, values in found], options.plot)
    return unstable


if __name__ == "__main__":
    main()
