"""The training loop."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

from tqdm import tqdm

import minigrad as mg
from minigrad.nn import Module
from minigrad.optim import Optimizer, Schedule

Batch = tuple[Any, ...]

STEPS_BETWEEN_GPU_READS = 100  # each read waits for the GPU to finish its queue


class Epoch(NamedTuple):
    number: int
    loss: float
    """The mean over the epoch's batches."""
    validation: float | None
    seconds: float


def fit(
    model: Module,
    batches: Iterable[Batch],
    *,
    epochs: int = 1,
    loss: Callable[..., mg.Tensor] | None = None,
    validation: Iterable[Batch] | Callable[[], float] | None = None,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    clip: float | None = 1.0,
    checkpoint: str | os.PathLike[str] | Callable[[], None] | None = None,
    progress: bool = True,
) -> list[Epoch]:
    """Train `model`, leave it in evaluation mode with its best epoch's weights, and return the history.

    batches: anything with a length that yields tuples afresh on each pass, such as `Batches` or a list.
    loss: `loss(*batch)` gives the number to minimise. By default it is `model.loss`.
    validation: batches, whose mean loss is the score, or a function that returns one. Lower is better. With
        none, the last epoch counts as the best.
    optimizer: by default AdamW at a rate of 3e-3.
    schedule: the rate at each step. By default it rises to the optimiser's rate over the first 5% of the steps,
        then falls linearly to 0.
    clip: the largest norm of the gradients.
    checkpoint: after each best epoch, a path to save the weights to, or a function to call.
    """
    mg.nn.check_sizes(epochs=epochs)
    if (
        not isinstance(batches, Sized)
        or not len(batches)
        or not (validation is None or callable(validation) or isinstance(validation, Sized))
    ):
        raise TypeError("batches must be a list, or have a length and be iterable again at every epoch")
    loss = loss or getattr(model, "loss", None)
    if loss is None:
        raise TypeError(f"{type(model).__name__} has no loss method, so fit needs loss=")
    optimizer = optimizer or mg.optim.AdamW(model.parameters(), lr=3e-3)
    steps, initial_rate = epochs * len(batches), optimizer.lr
    rates = map(schedule or mg.optim.linear_decay(optimizer.lr, steps, steps // 20), range(sys.maxsize))
    history: list[Epoch] = []
    best_score, best_weights = math.inf, None
    for number in range(1, epochs + 1):
        started, total = time.perf_counter(), 0.0
        model.train()
        unread: list[tuple[mg.Tensor, mg.Tensor]] = []
        with tqdm(batches, f"epoch {number}/{epochs}", leave=False, disable=None if progress else True) as bar:
            for i, batch in enumerate(bar, 1):
                optimizer.lr = next(rates)
                optimizer.zero_grad()
                (value := loss(*batch)).backward()
                unread.append((value.detach(), mg.optim.clip_grad_norm(optimizer.parameters, clip or math.inf)))
                if value.device == "cpu" or len(unread) == STEPS_BETWEEN_GPU_READS or i == len(batches):
                    total += _read_losses(unread, number, i)
                    bar.set_postfix_str(f"loss {total / i:.4f}", refresh=False)
                optimizer.step()
        model.eval()
        score = None if validation is None else _score(validation, loss)
        is_best = score is None or score <= best_score
        if is_best:
            best_score, best_weights = math.inf if score is None else score, model.state_dict()
            if callable(checkpoint):
                checkpoint()
            elif checkpoint is not None:
                mg.save(best_weights, checkpoint)
        history.append(Epoch(number, total / len(batches), score, time.perf_counter() - started))
        if progress:
            result = "" if score is None else f", validation {score:.4f}{' (best)' * is_best}"
            epoch = history[-1]
            print(f"epoch {number}/{epochs}: loss {epoch.loss:.4f}{result}, {epoch.seconds:.1f} s", file=sys.stderr)
    optimizer.lr = initial_rate
    if best_weights is not None:
        model.load_state_dict(best_weights)
    return history


def _read_losses(unread: list[tuple[mg.Tensor, mg.Tensor]], epoch: int, batch: int) -> float:
    """Empty a list of losses and gradient norms that ends at `batch`, and return the sum of the losses."""
    steps = [(loss.item(), norm.item()) for loss, norm in unread]
    unread.clear()
    for number, (loss, norm) in enumerate(steps, batch + 1 - len(steps)):
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"training stopped at epoch {epoch}, batch {number}: the loss is {loss} and the gradient's norm is "
                f"{norm}. Check the data, or lower the learning rate"
            )
    return sum(loss for loss, _ in steps)


def _score(validation: Any, loss: Callable[..., mg.Tensor]) -> float:
    with mg.no_grad():
        if callable(validation):
            score = float(validation())
        else:
            sized = [(loss(*batch).item(), len(batch[0])) for batch in validation]
            score = sum(value * rows for value, rows in sized) / sum(rows for _, rows in sized)
    if math.isnan(score):
        raise FloatingPointError("training stopped: the validation score is NaN")
    return score
