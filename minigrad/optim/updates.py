"""The optimisers' kernels. Each takes a parameter, its gradient and its moments, and gives their next values."""

from minigrad.backends.row_kernels import Value, add_formula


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


for formula in sgd, sgd_momentum, adam, rmsprop:
    add_formula(formula.__name__, formula)
