"""Attention: a weighted mean of a memory, with weights from how well each position matches a query."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor


class Memory(NamedTuple):
    """What attention reads. The keys are computed once, not at every step."""

    keys: Tensor
    """(batch, positions, key size)"""
    values: Tensor
    """(batch, positions, memory_size)"""
    mask: Tensor
    """(batch, 1, positions), True at real positions."""


class Attention(mg.nn.Module):
    """The base of all attention. A subclass defines `scores`, and may define `keys`."""

    memory_size: int | None = None
    """None if the memory is as wide as the queries."""

    def keys(self, values: Tensor) -> Tensor:
        """(batch, positions, memory_size) -> (batch, positions, key size)."""
        return values

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Queries (batch, n, query size) and keys -> (batch, n, positions)."""
        raise NotImplementedError

    def prepare(self, values: mg.TensorLike, lengths: ArrayLike | None = None) -> Memory:
        """The memory for `values` (batch, positions, memory_size). Their padding has no effect."""
        if not isinstance(values, Tensor):
            like = self.first_parameter()
            values = mg.tensor(values) if like is None else mg.tensor(values, like.dtype, like.device)
        batch, positions, _ = values.shape
        ends = np.full(batch, positions) if lengths is None else mg.check_lengths(lengths, batch, positions)
        real = np.arange(positions) < ends[:, None]
        clean = values if real.all() else mg.where(real[..., None], values, 0)
        return Memory(self.keys(clean), clean, mg.tensor(real[:, None], device=values.device))

    def forward(self, query: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """A query (batch, size), or many (batch, n, size) -> the context (batch, [n,] memory_size) and the
        weights (batch, [n,] positions). Queries (batch * n, size), as in a beam, are n for each row in turn."""
        rows, queries = len(memory.values), query
        if query.ndim == 2:
            queries = query.reshape(rows, len(query) // max(rows, 1), query.shape[1])
        weights = mg.softmax(self.scores(queries, memory.keys), mask=memory.mask)
        context = weights @ memory.values
        return context.reshape(*query.shape[:-1], context.shape[-1]), weights.reshape(
            *query.shape[:-1], weights.shape[-1]
        )


class DotAttention(Attention):
    """score = query . value. The memory must be as wide as the queries."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries @ mg.swapaxes(keys, 1, 2)


class ScaledDotAttention(DotAttention):
    """score = query . value / sqrt(size)."""

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return super().scores(queries, keys) * (1 / math.sqrt(keys.shape[-1]))


class GeneralAttention(DotAttention):
    """score = query . W value (Luong et al., 2015)."""

    def __init__(self, query_size: int, memory_size: int) -> None:
        self.memory_size = memory_size
        self.key = mg.nn.Linear(memory_size, query_size, bias=False)

    def keys(self, values: Tensor) -> Tensor:
        return self.key(values)


class AdditiveAttention(Attention):
    """score = v . tanh(W query + U value + b), with `hidden_size` units (Bahdanau et al., 2015)."""

    def __init__(self, query_size: int, memory_size: int, hidden_size: int | None = None) -> None:
        self.memory_size, hidden_size = memory_size, hidden_size or query_size
        self.query = mg.nn.Linear(query_size, hidden_size, bias=False)
        self.key = mg.nn.Linear(memory_size, hidden_size)
        self.energy = mg.nn.Linear(hidden_size, 1, bias=False)

    def keys(self, values: Tensor) -> Tensor:
        return self.key(values)

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return mg.squeeze(self.energy(mg.tanh(self.query(queries)[:, :, None] + keys[:, None])), -1)
