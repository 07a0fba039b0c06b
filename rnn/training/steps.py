"""The loss and gradient of several batches together, with their rows shared among the ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor, distributed, tree

Batch = Sequence[Any]
Loss = Callable[..., Tensor | tuple[Tensor, float]]


def _row_fields(batch: Batch) -> list[Any]:
    return [x for x in tree.leaves(tuple(batch)) if isinstance(x, list) or len(getattr(x, "shape", ()))]


def _own_rows(batches: Iterable[Batch]) -> Iterator[Batch]:
    """This rank's rows of each batch in which it has any."""
    rank, size = distributed.rank(), distributed.size()
    for batch in batches:
        if size == 1:
            yield batch
            continue
        fields = {id(x): x[rank::size] for x in _row_fields(batch)}
        if len(rows := set(map(len, _row_fields(batch)))) != 1:
            raise ValueError(f"ranks share a batch by rows, so its arrays need one length, not {sorted(rows)}")
        if rows.pop() > rank:
            yield tree.map(lambda x, fields=fields: fields.get(id(x), x), tuple(batch))


def _counted(loss: Loss, batch: Batch) -> tuple[Tensor, float]:
    """A batch's loss, and how many terms it is the mean of: 0 for a sum."""
    value = loss(*batch)
    if isinstance(value, tuple):
        return value[0], float(value[1])
    return value, float(value.count if isinstance(value, mg.nn.Loss) else next(map(len, _row_fields(batch)), 1))


def _mean(parts: list[tuple[Tensor, float]]) -> float:
    """The mean over all ranks' terms."""
    own = sum(value.item() * (count or 1) for value, count in parts), sum(count for _, count in parts)
    total, count = np.sum(distributed.gather(own), axis=0)
    return float(total / (count or 1))


@contextmanager
def _own_noise(step: int) -> Iterator[None]:
    """Gives each rank other dropout masks, and leaves alone the shared stream that shuffles the batches."""
    if distributed.size() == 1:
        yield
        return
    shared = mg.get_rng_state()
    mg.seed(hash((shared, step, distributed.rank())))
    try:
        yield
    finally:
        mg.set_rng_state(shared)


def add_gradients(loss: Loss, batches: list[Batch], parameters: list[mg.nn.Parameter], step: int) -> Tensor | float:
    """Run the backward pass of the loss that all rows of `batches` have as one batch, and return that loss."""
    if len(batches) == distributed.size() == 1:
        value = tree.leaves(loss(*batches[0]))[0]
        value.backward()
        return value.detach()
    parts = []
    with _own_noise(step):
        for batch in _own_rows(batches):
            value, count = _counted(loss, batch)
            value.backward(mg.full(value.shape, count or 1, value.dtype, value.device))
            parts.append((value.detach(), count))
    distributed.all_reduce_gradients(parameters, sum(count for _, count in parts), is_sum=True)
    return _mean(parts)


def score(validation: Iterable[Batch] | Callable[[], float], loss: Loss) -> float:
    """The mean loss of some batches, or what a function returns. All ranks get the same number."""
    with mg.no_grad():
        if callable(validation):
            result = distributed.broadcast(float(validation()))
        else:
            result = _mean([_counted(loss, batch) for batch in _own_rows(validation)])
    if math.isnan(result):
        raise FloatingPointError("training stopped: the validation score is NaN")
    return result
