"""A model on disk: a folder with `model.json` and the safetensors file that it names.

The weights are written first, under a name taken from their hash. Replacing `model.json` then switches the
whole model at once.
"""

import dataclasses
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.numpy

import minigrad as mg
from rnn.text.model import Architecture, Side, TextModel
from rnn.text.tokenizers import TOKENIZERS
from rnn.vocabulary import Vocabulary

FORMAT, VERSION = "minigrad-rnn text model", 1
MANIFEST = "model.json"
WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
MAX_LENGTH_RATIO = 4000


def _weights_name(data: bytes) -> str:
    return f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"


def save(model: TextModel, folder: str | os.PathLike[str]) -> None:
    """Write `model` to `folder`. If that fails, the model that was there before still loads."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weights = safetensors.numpy.save(model.network.state_dict())
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "weights": _weights_name(weights),
        "architecture": dataclasses.asdict(model.architecture),
        "length_ratio": model.length_ratio,
        "source": {"tokenizer": model.source.tokenizer, "tokens": model.source.vocabulary.tokens},
        "target": {"tokenizer": model.target.tokenizer, "tokens": model.target.vocabulary.tokens},
    }
    mg.write_atomically(folder / str(manifest["weights"]), weights)
    mg.write_atomically(folder / MANIFEST, json.dumps(manifest, ensure_ascii=False, indent=1).encode())
    for path in folder.iterdir():
        if WEIGHTS.fullmatch(path.name) and path.name != manifest["weights"]:
            path.unlink()


def _side(entry: dict[str, Any]) -> Side:
    if entry["tokenizer"] not in TOKENIZERS or not all(isinstance(token, str) for token in entry["tokens"]):
        raise ValueError("its tokenizer or tokens are not valid")
    return Side(entry["tokenizer"], Vocabulary.from_tokens(entry["tokens"]))


def load(folder: str | os.PathLike[str], device: str = "cpu") -> TextModel:
    """The model that `python -m rnn train` left in `folder`."""
    path = Path(folder, MANIFEST)
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no model: there is no {MANIFEST}")
    try:
        model = _load(json.loads(path.read_bytes()), path.parent)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it has no {error} entry" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {path}: {cause}") from None
    model.network.to(device)
    return model


def _load(manifest: Any, folder: Path) -> TextModel:
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("it was not written by this library")
    if manifest["version"] != VERSION:
        raise ValueError(f"it has format version {manifest['version']}, and this release reads {VERSION}; upgrade")
    if not WEIGHTS.fullmatch(manifest["weights"]) or not 0 <= manifest["length_ratio"] <= MAX_LENGTH_RATIO:
        raise ValueError("its weights or length_ratio entry is not valid")
    if _weights_name((folder / manifest["weights"]).read_bytes()) != manifest["weights"]:
        raise ValueError(f"{manifest['weights']} is damaged: its contents do not match the hash in its name")
    weights, architecture = mg.load(folder / manifest["weights"]), Architecture(**manifest["architecture"])
    source, target = _side(manifest["source"]), _side(manifest["target"])
    # Sizes are checked against the file before anything of those sizes is allocated.
    embedded = (len(source.vocabulary) + len(target.vocabulary)) * architecture.embedding_size
    if embedded + architecture.layers * architecture.hidden_size**2 > sum(w.size for w in weights.values()):
        raise ValueError("it declares a larger model than its weights hold")
    model = TextModel(architecture, source, target, manifest["length_ratio"])
    model.network.eval().load_state_dict(weights)
    return model
