"""Initial values. Each function fills a parameter in place and returns it; a matrix is (fan out, fan in)."""

import math

import numpy as np

from minigrad.nn.module import Parameter
from minigrad.ops.creation import full
from minigrad.ops.random import rand, randn


def constant(parameter: Parameter, value: float) -> Parameter:
    """Every element equal to `value`."""
    parameter.assign(full(parameter.shape, value, parameter.dtype))
    return parameter


def zeros(parameter: Parameter) -> Parameter:
    """All 0."""
    return constant(parameter, 0)


def ones(parameter: Parameter) -> Parameter:
    """All 1."""
    return constant(parameter, 1)


def uniform(parameter: Parameter, low: float = 0.0, high: float = 1.0) -> Parameter:
    """Uniform between `low` and `high`."""
    parameter.assign(rand(parameter.shape, parameter.dtype) * (high - low) + low)
    return parameter


def normal(parameter: Parameter, mean: float = 0.0, std: float = 1.0) -> Parameter:
    """Normal with this mean and standard deviation."""
    parameter.assign(randn(parameter.shape, parameter.dtype) * std + mean)
    return parameter


def xavier_uniform(parameter: Parameter, gain: float = 1.0) -> Parameter:
    """Uniform with variance gain**2 * 2 / (fan in + fan out)."""
    fan_out, fan_in = parameter.shape
    bound = gain * math.sqrt(6 / (fan_in + fan_out))
    return uniform(parameter, -bound, bound)


def kaiming_uniform(parameter: Parameter, gain: float = math.sqrt(2)) -> Parameter:
    """Uniform with variance gain**2 / fan in. The default gain suits relu."""
    _, fan_in = parameter.shape
    bound = gain * math.sqrt(3 / fan_in)
    return uniform(parameter, -bound, bound)


def orthogonal(parameter: Parameter, gain: float = 1.0) -> Parameter:
    """Orthonormal rows or columns, whichever are fewer, times `gain`."""
    rows, columns = parameter.shape
    q, r = np.linalg.qr(randn((max(rows, columns), min(rows, columns))).numpy().astype(np.float64))
    q *= gain * np.sign(np.diag(r))
    parameter.assign(q if rows >= columns else q.T)
    return parameter
