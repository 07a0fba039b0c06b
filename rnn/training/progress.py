"""How far a run has come, and the one file from which it can go on."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from rnn.training.fingerprints import difference

FORMAT, VERSION = "minigrad-rnn training state", 2
Arrays = dict[str, np.ndarray]


class Epoch(NamedTuple):
    """One entry of the history that `fit` returns."""

    number: int
    loss: float
    """The mean over the epoch's steps."""
    validation: float | None
    seconds: float


@dataclass
class Progress:
    """The finished epochs, and the position in the current one."""

    epoch_rng: int
    """The random state with which the epoch began, and so the order of its batches."""
    history: list[Epoch] = field(default_factory=list)
    steps: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    best: Arrays = field(default_factory=dict)
    """The weights after the best epoch."""

    def finish_epoch(self, score: float | None) -> None:
        self.history.append(Epoch(len(self.history) + 1, self.loss_sum / self.steps, score, self.seconds))
        self.epoch_rng, self.steps, self.loss_sum, self.seconds = mg.get_rng_state(), 0, 0.0, 0.0

    @property
    def is_at_best(self) -> bool:
        """Whether the weights are those of the best epoch. Of equal epochs, the last counts."""
        scores = [epoch.validation or 0.0 for epoch in self.history]
        return bool(scores) and not self.steps and scores[-1] <= min(scores)

    @property
    def epochs_without_gain(self) -> int:
        scores = [epoch.validation or 0.0 for epoch in self.history]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0


@dataclass
class StateFile:
    """Holds everything about a run that changes, with the `settings` that must not. Only rank 0 touches the file."""

    path: str | os.PathLike[str]
    settings: dict[str, Any]
    model: mg.nn.Module
    optimizer: mg.optim.Optimizer

    def save(self, progress: Progress) -> None:
        if mg.distributed.rank():
            return
        position = {name: value for name, value in vars(progress).items() if name != "best"}
        record = {"format": FORMAT, "version": VERSION, "settings": self.settings, "rng": mg.get_rng_state()}
        parts = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "best": progress.best}
        arrays = {f"{part}/{name}": value for part, own in parts.items() for name, value in own.items()}
        text = json.dumps(record | {"progress": position}).encode()
        mg.save(arrays | {"record": np.frombuffer(text, np.uint8)}, self.path)

    def restore(self) -> Progress | None:
        """Bring the model, the optimiser and the random state to the saved moment, if there is one."""
        is_there = not mg.distributed.rank() and Path(self.path).exists()
        arrays = mg.distributed.broadcast(mg.load(self.path) if is_there else None)
        try:
            return None if arrays is None else self._restore(arrays)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"it has no {error} entry" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot resume from {self.path}: {cause}") from None

    def _restore(self, arrays: Arrays) -> Progress:
        record = json.loads(arrays["record"].tobytes()) if "record" in arrays else {}
        if record.get("format") != FORMAT:
            raise ValueError("it is not a training state")
        if (version := record["version"]) not in (1, VERSION):  # in version 1 the optimiser's state has no settings
            raise ValueError(f"it has format version {version}, and this release reads up to {VERSION}; upgrade")
        if changed := difference(record["settings"], self.settings):
            raise ValueError(f"that run differs in {changed}")

        def part(prefix: str) -> Arrays:
            return {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}

        progress = Progress(**record["progress"], best=part("best/"))
        progress.history = [Epoch(*entry) for entry in progress.history]
        self.model.load_state_dict(part("model/"))
        self.optimizer.load_state_dict(part("optimizer/"))
        mg.set_rng_state(record["rng"])
        return progress
