"""Short descriptions of a run's data and settings, which tell whether two runs are the same one."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import minigrad as mg

DIGEST = "sha256:"


def digest(values: Iterable[Any]) -> str:
    """A hash of one pass over nested arrays, numbers and text. Any shuffling is done in one fixed way."""
    hasher, state = hashlib.sha256(), mg.get_rng_state()

    def add(value: Any) -> None:
        if isinstance(value, tuple | list | dict):
            hasher.update(b"[%d" % len(value))
            for item in value.items() if isinstance(value, dict) else value:
                add(item)
        elif isinstance(value, str | int | float):
            hasher.update(ascii(value).encode() + b",")
        else:
            array = np.asarray(value)
            hasher.update(f"{array.dtype}{array.shape}".encode() + (b"" if array.dtype.hasobject else array.tobytes()))

    mg.set_rng_state(0)
    try:
        for value in values:
            add(value)
    finally:
        mg.set_rng_state(state)
    return DIGEST + hasher.hexdigest()[:16]


def of_model(model: mg.nn.Module, optimizer: mg.optim.Optimizer) -> dict[str, Any]:
    """What decides how a model trains, apart from its weights and its code."""
    named, trained = model.named_parameters(), {p for p in optimizer.parameters if p.requires_grad}
    plain = {name: v for name, v in vars(optimizer).items() if isinstance(v, int | float | tuple | np.number)}
    return {
        "optimizer": type(optimizer).__name__,
        **plain,
        "dropout rates": [module.p for module in model.modules() if isinstance(module, mg.nn.Dropout)],
        "the model's parameters": digest((name, p.shape, p.dtype.name, p in trained) for name, p in named),
    }


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they come back from JSON."""
    return json.loads(json.dumps(settings, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """The first setting that differs, in words."""
    for name in {**new, **old}:
        if (before := old.get(name)) != (now := new.get(name)):
            return name if str(before).startswith(DIGEST) else f"{name} ({before!r}, not {now!r})"
    return None
