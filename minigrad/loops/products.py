"""Two rewrites of a step's products with a weight, which take arithmetic out of the recurrence.

concat([x, h]) @ w   ->  x @ w[:n] + h @ w[n:]     so that the first part can be hoisted
table[ids] @ w       ->  (table @ w)[ids]          so that the product is computed once, before the loop
"""

from collections.abc import Sequence

from minigrad.loops.graph import ancestors
from minigrad.loops.trace import Kind
from minigrad.ops.base import Op
from minigrad.ops.indexing import Gather
from minigrad.ops.shapes import Assemble, Reshape, Slice
from minigrad.tensors import Tensor

Origins = dict[Tensor, tuple[Op, Sequence[Tensor]]]
"""The op and inputs of each tensor whose gradient does reach those inputs."""


def product(op: Op, made: Origins, a: Tensor, weight: Tensor, *addend: Tensor) -> Tensor:
    """`op(a, weight, *addend)`, in its cheapest form."""
    source, inputs = made.get(a, (None, ()))
    if weight.ndim != 2 or weight.storage.has_rows:
        return op(a, weight, *addend)
    if isinstance(source, Reshape) and inputs[0].shape == a.shape:
        return product(op, made, inputs[0], weight, *addend)
    if source is Gather(repeats=True) and a.ndim == 2:
        table, ids = inputs
        if not any(x.storage.has_rows or x.ndim > 1 for x in addend):
            return source(_before_the_loop(op(table, weight, *addend)), ids)
        return source(_before_the_loop(op(table, weight)), ids) + addend[0]
    if isinstance(source, Assemble) and source.tiled_axis() == a.ndim - 1 and len(set(map(_urgency, inputs))) > 1:
        for part, region in sorted(zip(inputs, source.regions), key=lambda pair: _urgency(pair[0])):
            addend = (product(op, made, part, Slice((region[-1], range(weight.shape[1])))(weight), *addend),)
        return addend[0]
    return op(a, weight, *addend)


def _before_the_loop(x: Tensor) -> Tensor:
    x.storage.kind = Kind.SHARED
    return x


def _urgency(x: Tensor) -> int:
    """0 for a look-up, 1 for other work that can be hoisted, and 2 for work that needs the state."""
    if x.storage.op is Gather(repeats=True):
        return 0
    return 1 + any(term.kind is Kind.STATE for term in ancestors([x.storage]))
