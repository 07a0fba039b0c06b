"""Every elementwise kernel, written once for all dtypes and backends.

A formula uses operators and a few methods of the backend's values: `exp`, `expm1`, `log`, `sqrt`, `sin`,
`cos`, `clamp` and `select`. Results are cast to the dtype of the output. Keyword-only parameters are single numbers.
"""

from collections.abc import Callable
from typing import Any

Value = Any
"""One or more numbers in a backend's registers."""


def tanh(x: Value) -> Value:
    e = (2 * x.clamp(-20, 20)).expm1()
    return e / (e + 2)


def maximum(a: Value, b: Value) -> Value:
    return ((a > b) | (a != a)).select(a, b)


def minimum(a: Value, b: Value) -> Value:
    return ((a < b) | (a != a)).select(a, b)


def softplus(x: Value) -> Value:
    small = (-abs(x)).exp()
    rounded = 1 + small
    return maximum(x, 0) + (rounded.log() + (small - (rounded - 1)) / rounded)


def sgd(p: Value, g: Value, *, lr: Value, decay: Value) -> Value:
    return p - lr * (g + decay * p)


def sgd_momentum(
    p: Value, g: Value, velocity: Value, *, lr: Value, decay: Value, momentum: Value, gain: Value, ahead: Value
) -> tuple[Value, Value]:
    g = g + decay * p
    velocity = momentum * velocity + gain * g
    return p - lr * (ahead > 0).select(g + momentum * velocity, velocity), velocity


def adam(
    p: Value,
    g: Value,
    mean: Value,
    square: Value,
    *,
    step: Value,
    decay: Value,
    shrink: Value,
    rate1: Value,
    rate2: Value,
    unbias: Value,
    eps: Value,
) -> tuple[Value, Value, Value]:
    g = g + decay * p
    mean = mean + rate1 * (g - mean)
    square = square + rate2 * (g * g - square)
    return shrink * p - step * mean / (square.sqrt() * unbias + eps), mean, square


def rmsprop(
    p: Value,
    g: Value,
    square: Value,
    velocity: Value,
    *,
    lr: Value,
    decay: Value,
    rate: Value,
    momentum: Value,
    eps: Value,
) -> tuple[Value, Value, Value]:
    g = g + decay * p
    square = square + rate * (g * g - square)
    velocity = momentum * velocity + g / (square.sqrt() + eps)
    return p - lr * velocity, square, velocity


FORMULAS: dict[str, Callable[..., Value]] = {
    "zero": lambda: 0,
    "copy": lambda x: x,
    "negative": lambda x: -x,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "multiply_add": lambda a, b, c: a * b + c,
    "divide": lambda a, b: a / b,
    "power": lambda a, b: a**b,
    "abs": abs,
    "exp": lambda x: x.exp(),
    "log": lambda x: x.log(),
    "sqrt": lambda x: x.sqrt(),
    "sin": lambda x: x.sin(),
    "cos": lambda x: x.cos(),
    "tanh": tanh,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "relu": lambda x: (x < 0).select(0, x),
    "softplus": softplus,
    "maximum": maximum,
    "minimum": minimum,
    "where": lambda condition, a, b: condition.select(a, b),
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
    "not_equal": lambda a, b: a != b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "tanh_gradient": lambda g, y: g * (1 - y * y),
    "sigmoid_gradient": lambda g, y: g * y * (1 - y),
    "relu_gradient": lambda g, y: (y > 0).select(g, 0),
    "dropout": lambda x, noise, rate: (noise >= rate).select(x / (1 - rate), 0),
    "sgd": sgd,
    "sgd_momentum": sgd_momentum,
    "adam": adam,
    "rmsprop": rmsprop,
}
