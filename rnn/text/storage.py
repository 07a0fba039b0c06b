"""A model on disk: a folder with `model.json` and the safetensors file that it names.

The weights are written first, under a name taken from their hash. Replacing `model.json` then switches the
whole model at once.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import stat
from pathlib import Path
from typing import Any

import safetensors.numpy

import minigrad as mg
from rnn.data.vocabulary import Vocabulary
from rnn.text.columns import Columns
from rnn.text.model import Architecture, Side, TextModel
from rnn.text.tokenizers import CASES, TOKENIZERS

FORMAT, VERSION = "minigrad-rnn text model", 2
MANIFEST, TRAINING_STATE = "model.json", "training.safetensors"
WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
UNFINISHED = re.compile(rf"\.({MANIFEST}|{TRAINING_STATE}|{WEIGHTS.pattern})\.[0-9a-f]+\.partial")
MAX_LENGTH_RATIO, MAX_MANIFEST_BYTES, MAX_WEIGHTS_BYTES = 4000, 64 << 20, 16 << 30


def _weights_name(data: bytes) -> str:
    return f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size:,} bytes, and the limit is {limit:,}")


def save(model: TextModel, folder: str | os.PathLike[str]) -> None:
    """Write `model` to `folder`. If that fails, the model that was there before still loads."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weights = safetensors.numpy.save(model.network.state_dict())
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "weights": (name := _weights_name(weights)),
        "architecture": dataclasses.asdict(model.architecture),
        "length_ratio": model.length_ratio,
        "columns": model.columns._asdict(),
        **{
            name: {"tokenizer": side.tokenizer, "case": side.case, "tokens": side.vocabulary.tokens}
            for name, side in {"source": model.source, "target": model.target}.items()
        },
    }
    text = json.dumps(manifest, ensure_ascii=False, indent=1).encode()
    _check_size(MANIFEST, len(text), MAX_MANIFEST_BYTES)
    _check_size(name, len(weights), MAX_WEIGHTS_BYTES)
    if modes := [stat.S_IMODE(old.stat().st_mode) for old in folder.iterdir() if WEIGHTS.fullmatch(old.name)]:
        (folder / name).touch(min(modes))  # private weights stay private, although their name changes
    mg.write_atomically(folder / name, weights)
    mg.write_atomically(folder / MANIFEST, text)
    for path in folder.iterdir():  # older weights, and what a killed run left
        if UNFINISHED.fullmatch(path.name) or (WEIGHTS.fullmatch(path.name) and path.name != name):
            path.unlink(missing_ok=True)


def load(folder: str | os.PathLike[str], device: str = "cpu") -> TextModel:
    """The model that `python -m rnn train` left in `folder`, or is still training there."""
    path = Path(folder, MANIFEST)
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no model: there is no {MANIFEST}")
    try:
        model = _load_latest(path)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it has no {error} entry" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {path}: {cause}") from None
    model.network.to(device)
    return model


def _read(path: Path, limit: int) -> bytes:
    _check_size(path.name, path.stat().st_size, limit)
    if not path.is_file():
        raise ValueError(f"{path.name} is not a regular file")
    return path.read_bytes()


def _load_latest(path: Path) -> TextModel:
    """A save may remove the weights after the manifest was read. The new manifest then names others."""
    tried = None
    while (text := _read(path, MAX_MANIFEST_BYTES)) != tried:
        with contextlib.suppress(FileNotFoundError):
            return _load(json.loads(text), path.parent)
        tried = text
    raise ValueError("the weights file that it names is missing")


def _load(manifest: Any, folder: Path) -> TextModel:
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("it was not written by this library")
    if (version := manifest["version"]) not in (1, VERSION):
        raise ValueError(f"it has format version {version}, and this release reads up to {VERSION}; upgrade")
    if not WEIGHTS.fullmatch(manifest["weights"]) or not 0 <= manifest["length_ratio"] <= MAX_LENGTH_RATIO:
        raise ValueError("its weights or length_ratio entry is not valid")
    if _weights_name(_read(folder / manifest["weights"], MAX_WEIGHTS_BYTES)) != manifest["weights"]:
        raise ValueError(f"{manifest['weights']} is damaged: its contents do not match the hash in its name")
    weights, architecture = mg.load(folder / manifest["weights"]), Architecture(**manifest["architecture"])
    source, target = _side(manifest["source"]), _side(manifest["target"])
    # Sizes are checked against the file before anything of those sizes is allocated.
    if architecture.fewest_weights(len(source.vocabulary), len(target.vocabulary)) > sum(
        w.size for w in weights.values()
    ):
        raise ValueError("it declares a larger model than its weights hold")
    state = mg.get_rng_state()
    model = TextModel(architecture, source, target, manifest["length_ratio"])
    mg.set_rng_state(state)  # loading should not change a run's random numbers
    model.columns = Columns(numbers=(1, 2)) if version == 1 else _columns(manifest["columns"])
    model.network.eval().load_state_dict(weights)
    return model


def _side(entry: dict[str, Any]) -> Side:
    tokenizer, tokens = entry["tokenizer"], entry["tokens"]
    if tokenizer not in TOKENIZERS or not isinstance(tokens, list) or re.search(r"[^\S ]", "".join(tokens)):
        raise ValueError("its tokenizer or tokens are not valid")
    if (case := entry.get("case")) not in (None, *CASES):  # version 1 has none
        raise ValueError("its case entry is not valid")
    return Side(tokenizer, Vocabulary.from_tokens(tokens), case)


def _columns(entry: dict[str, Any]) -> Columns:
    numbers, names = tuple(entry["numbers"]), tuple(entry["names"])
    are_numbers = len(numbers) in (0, 2) and all(isinstance(number, int) and number >= 1 for number in numbers)
    are_names = len(names) in (0, 2) and all(isinstance(name, str) for name in names)
    if not are_numbers or not are_names:
        raise ValueError("its columns entry is not valid")
    return Columns(numbers, names)
