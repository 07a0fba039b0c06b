"""The training loop."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

import minigrad as mg
from minigrad import distributed
from minigrad.nn import Module
from minigrad.optim import Optimizer, Schedule
from rnn.training import fingerprints
from rnn.training.progress import Epoch, Progress, StateFile
from rnn.training.steps import Batch, Loss, add_gradients, score

STEPS_BETWEEN_GPU_READS = 100  # each read waits for the GPU to finish its queue


class _Bar(tqdm):
    """It is closed by `with`. tqdm's `__del__` is Python code, in which a Ctrl-C would be printed and then ignored."""

    __del__: Any = object  # a built-in that does nothing


if hasattr(os, "register_at_fork"):  # another thread may hold tqdm's lock, or be importing what it needs
    os.register_at_fork(after_in_child=lambda: _Bar.set_lock(threading.RLock()))


def fit(
    model: Module,
    batches: Iterable[Batch],
    *,
    epochs: int = 1,
    loss: Loss | None = None,
    validation: Iterable[Batch] | Callable[[], float] | None = None,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    clip: float | None = 1.0,
    accumulate: int = 1,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | Callable[[], None] | None = None,
    resume: str | os.PathLike[str] | None = None,
    save_every: float = 120.0,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> list[Epoch]:
    """Train `model`, leave it in evaluation mode with its best epoch's weights, and return the history.

    batches: anything with a length that yields tuples afresh on each pass, such as `Batches` or a list. Under MPI,
        every rank gives the same batches and takes its share of each one's rows.
    loss: `loss(*batch)` gives the mean to minimise. By default it is `model.loss`. Where batches or ranks are joined,
        a loss from `minigrad.nn` counts by its terms, a pair `(mean, count)` by that count, and any other by its rows.
    validation: batches, whose mean loss is the score, or a function that returns one. Lower is better. With
        none, the last epoch counts as the best.
    optimizer: by default AdamW at a rate of 3e-3.
    schedule: the rate at each step. By default it rises to the optimiser's rate over the first 5% of the steps,
        then falls linearly to 0.
    clip: the largest norm of the gradients.
    accumulate: how many batches make one step.
    patience: stop after this many epochs in a row with no better score.
    checkpoint: after each best epoch, a path to save the weights to, or a function to call.
    resume: a file that keeps the whole state of the run, after each epoch and every `save_every` seconds. If it
        exists the run goes on from it, provided that the data, these arguments and your own `settings` are the same.
    """
    mg.nn.check_sizes(epochs=epochs, accumulate=accumulate, patience=1 if patience is None else patience)
    for given in batches, *([] if validation is None or callable(validation) else [validation]):
        if not isinstance(given, Sized) or not len(given):
            raise TypeError("batches must be a list, or have a length and be iterable again at every epoch")
    if patience is not None and validation is None:
        raise ValueError("patience needs validation data")
    if (
        isinstance(checkpoint, str | os.PathLike)
        and resume
        and os.path.realpath(checkpoint) == os.path.realpath(resume)
    ):
        raise ValueError("checkpoint and resume need a file each")
    if (loss := loss or getattr(model, "loss", None)) is None:
        raise TypeError(f"{type(model).__name__} has no loss method, so fit needs loss=")
    optimizer = optimizer or mg.optim.AdamW(model.parameters(), lr=3e-3)
    steps = math.ceil(len(batches) / accumulate)  # type: ignore[arg-type]
    schedule = schedule or mg.optim.linear_decay(optimizer.lr, epochs * steps, epochs * steps // 20)
    run = _Run(model, optimizer, loss, schedule, clip or math.inf, steps, epochs, progress and not distributed.rank())

    if resume is not None or distributed.size() > 1:
        described = {
            **(settings or {}),
            "the training data": _repeatable_digest(batches),
            "the validation data": bool(validation)
            if validation is None or callable(validation)
            else _repeatable_digest(validation),
            **{"epochs": epochs, "clip": clip, "accumulate": accumulate, "patience": patience},
            **fingerprints.of_model(model, optimizer),
            "precision": mg.get_precision(),
            "the schedule": fingerprints.digest(f"{schedule(step):.6e}" for step in range(epochs * steps)),
        }
        described = _agree_with_other_ranks(model, fingerprints.as_stored(described))
        run.file, run.save_every = (
            None if resume is None else StateFile(resume, described, model, optimizer),
            save_every,
        )

    initial_rate = optimizer.lr
    try:
        state = run.start()
        while True:
            if state.is_at_best and checkpoint is not None and not distributed.rank():
                # This follows the saving of the state, so a resumed run can make up for it.
                with distributed.alone():
                    checkpoint() if callable(checkpoint) else mg.save(state.best, checkpoint)
            if len(state.history) == epochs or state.epochs_without_gain >= (patience or math.inf):
                break
            run.train_epoch(state, _in_groups(batches, accumulate))
            run.finish_epoch(state, validation)
    finally:
        optimizer.lr = initial_rate
    model.load_state_dict(state.best)
    return state.history


def _repeatable_digest(batches: Iterable[Batch]) -> str:
    if (first := fingerprints.digest(batches)) != fingerprints.digest(batches):
        raise ValueError(
            "to resume or to use several ranks, batches must take any randomness from minigrad, as Batches does; "
            "but two passes from one random state differ"
        )
    return first


def _agree_with_other_ranks(model: Module, settings: dict[str, Any]) -> dict[str, Any]:
    first, *others = distributed.gather(settings)
    for number, own in enumerate(others, 1):
        if changed := fingerprints.difference(first, own):
            raise ValueError(f"ranks train one model together, but rank 0 differs from rank {number} in {changed}")
    distributed.broadcast_parameters(model.parameters())
    mg.set_rng_state(distributed.broadcast(mg.get_rng_state()))
    return first


def _in_groups(batches: Iterable[Batch], size: int) -> Iterator[list[Batch]]:
    remaining = iter(batches)
    while group := list(islice(remaining, size)):
        yield group


@dataclass
class _Run:
    model: Module
    optimizer: Optimizer
    loss: Loss
    schedule: Schedule
    clip: float
    steps_per_epoch: int
    epochs: int
    prints: bool
    file: StateFile | None = None
    save_every: float = math.inf

    def start(self) -> Progress:
        self._infinite_at_first = self._count_infinite()
        self.model.eval()
        if (state := self.file.restore() if self.file else None) is None:
            self._save(state := Progress(mg.get_rng_state()))
        elif state.history or state.steps:
            self._say(f"resuming after {len(state.history)} epochs and {state.steps} steps")
        return state

    def train_epoch(self, state: Progress, groups: Iterator[list[Batch]]) -> None:
        number, now = len(state.history) + 1, mg.get_rng_state()
        if state.steps:  # shuffle as before, and pass over what was done
            mg.set_rng_state(state.epoch_rng)
            next(islice(groups, state.steps - 1, None))
            mg.set_rng_state(now)
        self.model.train()
        saved = time.perf_counter()
        started, unread = saved - state.seconds, []
        title, hide = f"epoch {number}/{self.epochs}", None if self.prints else True
        with _Bar(groups, title, self.steps_per_epoch, leave=False, disable=hide, initial=state.steps) as bar:
            for group in bar:
                step = (number - 1) * self.steps_per_epoch + state.steps
                self.optimizer.lr = self.schedule(step)
                self.optimizer.zero_grad()
                value = add_gradients(self.loss, group, self.optimizer.parameters, step)
                unread.append((value, norm := mg.optim.clip_grad_norm(self.optimizer.parameters, self.clip)))
                state.steps += 1
                is_due = self.file is not None and time.perf_counter() - saved >= self.save_every
                if is_due or norm.device == "cpu" or len(unread) == STEPS_BETWEEN_GPU_READS:
                    _read_losses(unread, state)
                    bar.set_postfix_str(f"loss {state.loss_sum / state.steps:.4f}", refresh=False)
                self.optimizer.step()
                state.seconds = time.perf_counter() - started
                if is_due:
                    self._save(state)
                    saved = time.perf_counter()
        _read_losses(unread, state)
        if not state.steps:
            raise ValueError(f"the batches yielded nothing in epoch {number}; they must start afresh on each pass")

    def finish_epoch(self, state: Progress, validation: Iterable[Batch] | Callable[[], float] | None) -> None:
        started = time.perf_counter()
        self.model.eval()
        result = None if validation is None else score(validation, self.loss)
        state.seconds += time.perf_counter() - started
        state.finish_epoch(result)
        if state.is_at_best:
            state.best = self.model.state_dict()
        self._save(state)
        epoch = state.history[-1]
        scored = "" if result is None else f", validation {result:.4f}{' (best)' * state.is_at_best}"
        self._say(f"epoch {epoch.number}/{self.epochs}: loss {epoch.loss:.4f}{scored}, {epoch.seconds:.1f} s")

    def _count_infinite(self) -> int:
        return sum(p.size - int(np.isfinite(p.numpy()).sum()) for p in self.optimizer.parameters)

    def _save(self, state: Progress) -> None:
        if self._count_infinite() > self._infinite_at_first:
            raise FloatingPointError("training stopped: the weights are no longer finite. Lower the learning rate")
        if self.file:
            self.file.save(state)

    def _say(self, text: str) -> None:
        if self.prints:
            print(text, file=sys.stderr)


def _read_losses(unread: list[tuple[Any, mg.Tensor]], state: Progress) -> None:
    """Empty a list of the latest steps' losses and gradient norms into the epoch's sum."""
    for step, (loss, norm) in enumerate([tuple(map(float, pair)) for pair in unread], state.steps + 1 - len(unread)):
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"training stopped at epoch {len(state.history) + 1}, step {step}: the loss is {loss} and the "
                f"gradient's norm is {norm}. Check the data, or lower the learning rate"
            )
        state.loss_sum += loss
    unread.clear()
