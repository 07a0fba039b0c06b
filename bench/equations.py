"""Cells as equations over a namespace `m` of array functions, so that every library runs the same ones.

`project` is the work on the input alone. The peers get it hoisted out of their loops by hand; minigrad gets it
inside the step, as a user would write it.
"""

from collections.abc import Callable
from typing import NamedTuple


class Equations(NamedTuple):
    step: Callable
    gates: int
    states: int = 1
    extra: Callable = lambda size: {}
    project: Callable = lambda m, p, x: x @ p["weight_ih"].T + p["bias_ih"]

    def shapes(self, size):
        width = self.gates * size
        return {
            "weight_ih": (width, size),
            "weight_hh": (width, size),
            "bias_ih": (width,),
            "bias_hh": (width,),
        } | self.extra(size)


def recur(p, h):
    return h @ p["weight_hh"].T + p["bias_hh"]


def elman(m, p, x, h):
    return (m.tanh(x + recur(p, h)),)


def gru(m, p, x, h):
    (xr, xz, xn), (hr, hz, hn) = m.split(x, 3), m.split(recur(p, h), 3)
    n = m.tanh(xn + m.sigmoid(xr + hr) * hn)
    return (n + m.sigmoid(xz + hz) * (h - n),)


def lstm(m, p, x, h, c):
    i, f, g, o = m.split(x + recur(p, h), 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o) * m.tanh(c), c


def layer_norm_lstm(m, p, x, h, c):
    """Ba et al., 2016."""
    i, f, g, o = m.split(x + m.layer_norm(recur(p, h), p["gain_hh"]), 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o) * m.tanh(m.layer_norm(c, p["gain_c"])), c


def minimal_gated_unit(m, p, x, h):
    """Zhou et al., 2016."""
    size = h.shape[-1]
    (xf, xn), w, b = m.split(x, 2), p["weight_hh"], p["bias_hh"]
    f = m.sigmoid(xf + h @ w[:size].T + b[:size])
    return ((1 - f) * h + f * m.tanh(xn + (f * h) @ w[size:].T + b[size:]),)


def multiplicative_lstm(m, p, x, h, c):
    """Krause et al., 2016."""
    size = h.shape[-1]
    return lstm(m, p, x[:, size:], x[:, :size] * (h @ p["weight_m"].T), c)


def mogrifier_lstm(m, p, x, h, c):
    """Melis et al., 2020, with two rounds."""
    x = 2 * m.sigmoid(h @ p["weight_q"].T) * x
    h = 2 * m.sigmoid(x @ p["weight_r"].T) * h
    return lstm(m, p, x @ p["weight_ih"].T + p["bias_ih"], h, c)


def slstm(m, p, x, h, c, n, peak):
    """The sLSTM of Beck et al., 2024: exponential gates with a stabiliser."""
    i, f, z, o = m.split(x + recur(p, h), 4)
    following = m.maximum(f + peak, i)
    i, f = m.exp(i - following), m.exp(f + peak - following)
    c, n = f * c + i * m.tanh(z), f * n + i
    return m.sigmoid(o) * c / n, c, n, following


def coupled_oscillator(m, p, x, y, z):
    """The coRNN of Rusch and Mishra, 2021."""
    z = z + 0.05 * (m.tanh(x + recur(p, y) + z @ p["weight_z"].T) - 2 * y - 3 * z)
    return y + 0.05 * z, z


STOCK = {"RNN": Equations(elman, 1), "GRU": Equations(gru, 3), "LSTM": Equations(lstm, 4, 2)}
PUBLISHED = {
    "MGU": Equations(minimal_gated_unit, 2),
    "mLSTM": Equations(
        multiplicative_lstm, 4, 2, lambda n: {"weight_ih": (5 * n, n), "bias_ih": (5 * n,), "weight_m": (n, n)}
    ),
    "Mogrifier": Equations(mogrifier_lstm, 4, 2, lambda n: {"weight_q": (n, n), "weight_r": (n, n)}, lambda m, p, x: x),
    "sLSTM": Equations(slstm, 4, 4),
    "coRNN": Equations(coupled_oscillator, 1, 2, lambda n: {"weight_z": (n, n)}),
}
CELLS = {
    **STOCK,
    **PUBLISHED,
    "user LSTM": STOCK["LSTM"],
    "LayerNorm LSTM": Equations(
        layer_norm_lstm,
        4,
        2,
        lambda n: {"gain_ih": (4 * n,), "gain_hh": (4 * n,), "gain_c": (n,)},
        lambda m, p, x: m.layer_norm(x @ p["weight_ih"].T, p["gain_ih"]) + p["bias_ih"],
    ),
}
