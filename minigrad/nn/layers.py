"""Layers, with PyTorch's parameter names, shapes and initial values."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.backends.layout import FLOAT32, INT64
from minigrad.core.convert import beside, promote
from minigrad.core.mode import mode
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.nn import init
from minigrad.nn.lookups import Lookup, look_up
from minigrad.nn.module import Module, Parameter
from minigrad.ops.elementwise import DROPOUT, where
from minigrad.ops.matmul import MATMULS
from minigrad.ops.normalization import standardized
from minigrad.ops.random import noise


def check_sizes(**sizes: int) -> None:
    """Raise unless every named size is a positive integer."""
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def as_ids(ids: TensorLike, other: Tensor) -> Tensor:
    """An int64 tensor beside `other`, or an error that names an id which is not an integer."""
    ids = beside(ids, other)
    if ids.dtype != INT64 and ids.size:
        values = ids.numpy().ravel()
        example = values[(values != np.round(values.astype(float))).argmax()]
        raise TypeError(f"ids must be integers, but got {ids.dtype} values such as {example!s}")
    return ids.astype(INT64)


def linear(x: TensorLike, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x (..., in) @ weight.T + bias -> (..., out), for `weight` (out, in) and `bias` (out,)."""
    x, weight, *addend = promote(x, weight) if bias is None else promote(x, weight, bias)
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"expected {weight.shape[-1]} input features, but the input has shape {x.shape}")
    product = MATMULS[mode.precision]
    return product(x, weight.T, *addend) if x.ndim > 1 else product(x[None], weight.T, *addend)[0]


class Linear(Module):
    """An affine map: (..., in_features) -> (..., out_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        bound = 1 / math.sqrt(in_features)
        self.weight = init.uniform(Parameter(np.zeros((out_features, in_features))), -bound, bound)
        self.bias = init.uniform(Parameter(np.zeros(out_features)), -bound, bound) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors: ids (...) -> (..., embedding_dim). Row `padding_idx` starts at 0 and never learns."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = init.normal(Parameter(np.zeros((num_embeddings, embedding_dim))))
        if padding_idx is not None:
            if not -num_embeddings <= operator.index(padding_idx) < num_embeddings:
                raise ValueError(f"padding_idx {padding_idx} is out of range for {num_embeddings} embeddings")
            self.padding_idx = padding_idx % num_embeddings
            self.weight.assign(where(np.arange(num_embeddings)[:, None] == self.padding_idx, 0, self.weight))

    def forward(self, ids: TensorLike) -> Tensor:
        ids = as_ids(ids, self.weight)
        if self.padding_idx is not None and mode.recording:
            rows = look_up(self.weight, ids)
            return where(ids.reshape(*ids.shape, 1) == self.padding_idx, rows.detach(), rows)
        is_sequence = ids.ndim == 2 and mode.tracer is None and isinstance(self.weight, Parameter)
        return (Lookup if is_sequence else look_up)(self.weight, ids)


class LayerNorm(Module):
    """Brings the last axes to mean 0 and variance 1, then scales and shifts them: (..., *shape) -> the same."""

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = tuple(np.atleast_1d(normalized_shape).tolist()), eps
        self.weight = Parameter(np.ones(normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(np.zeros(normalized_shape)) if elementwise_affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        x = promote(x, least=FLOAT32)[0] if self.weight is None else promote(x, self.weight)[0]
        shape, count = self.normalized_shape, len(self.normalized_shape)
        if x.shape[-count:] != shape:
            raise ValueError(f"expected an input that ends in shape {shape}, but got {x.shape}")
        rows = x if count == 1 else x.reshape(*x.shape[:-count], math.prod(shape))
        y = standardized(rows, self.eps)
        y = y if count == 1 else y.reshape(x.shape)
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p).

    With `per_sequence`, one mask serves all time steps: those of axis 1 for a (batch, time, features) input,
    and inside a cell, those of one call of `unroll`.
    """

    def __init__(self, p: float = 0.5, per_sequence: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"the dropout probability must be between 0 and 1, not {p}")
        self.p, self.per_sequence = p, per_sequence

    def forward(self, x: TensorLike) -> Tensor:
        (x,) = promote(x)
        if not self.training or not self.p:
            return x
        x, rate = promote(x, self.p, least=FLOAT32)
        has_time = self.per_sequence and mode.noise is None and x.ndim > 2
        shape = (x.shape[0], 1, *x.shape[2:]) if has_time else x.shape
        return DROPOUT(x, noise(shape, x.dtype, x.device, self.per_sequence), rate)


class Sequential(Module):
    """Modules, or plain functions such as `minigrad.relu`, applied in turn."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self.layers = list(layers)

    def members(self) -> Iterator[tuple[str, Parameter | Module]]:
        return ((name.removeprefix("layers."), member) for name, member in super().members())

    def __getitem__(self, index: int) -> Callable[[Any], Any]:
        return self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
