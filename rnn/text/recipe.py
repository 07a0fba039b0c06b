"""Trains a `TextModel` from pairs, with settings that suit the amount of data."""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import minigrad as mg
from rnn.data.batching import Batches
from rnn.data.vocabulary import Vocabulary
from rnn.text.columns import Columns
from rnn.text.model import Architecture, Side, TextModel
from rnn.text.pairs import MAX_SYMBOLS, Pair, describe_first
from rnn.text.tokenizers import TOKENIZERS, default_tokenizer, only_case
from rnn.training.fingerprints import digest
from rnn.training.loop import fit

MAX_VOCABULARY, MAX_BATCH_TOKENS = 50_000, 16384
FEW_SYMBOLS = 100
BY_CHARACTER = ("chars", "letters")


@dataclasses.dataclass(frozen=True)
class Settings:
    epochs: int
    batch_size: int
    dropout: float
    attention: str
    embedding_size: int = 32
    lr: float = 8e-3
    weight_decay: float = 0.03
    label_smoothing: float = 0.1
    teacher_forcing: float = 1.0
    precision: str = "float32"
    accumulate: int = 1
    patience: int | None = None

    def __post_init__(self) -> None:
        mg.nn.check_sizes(epochs=self.epochs, batch_size=self.batch_size, accumulate=self.accumulate)
        if not (0 <= self.weight_decay < math.inf and 0 <= self.label_smoothing <= 1):
            raise ValueError(
                f"need weight_decay >= 0 and label_smoothing from 0 to 1, not {self.weight_decay, self.label_smoothing}"
            )
        if not (0 <= self.dropout < 1 and 0 < self.lr < math.inf and 0 <= self.teacher_forcing <= 1):
            raise ValueError(
                "dropout must be at least 0 and below 1, lr above 0, and teacher_forcing from 0 to 1, "
                f"but they are {self.dropout}, {self.lr} and {self.teacher_forcing}"
            )


def default_settings(pairs: int, symbols: int) -> Settings:
    """Less data needs more passes, smaller batches and more regularisation. So do many symbols, each seen seldom."""
    if pairs >= 60_000:
        settings = Settings(epochs=4, batch_size=128, dropout=0.0, attention="dot")
    elif pairs >= 15_000:
        settings = Settings(epochs=8, batch_size=64, dropout=0.05, attention="general")
    elif pairs >= 4_000:
        settings = Settings(epochs=20, batch_size=64, dropout=0.3, attention="general")
    else:
        settings = Settings(epochs=40, batch_size=32, dropout=0.4, attention="general", weight_decay=0.1)
    return settings if symbols <= FEW_SYMBOLS else dataclasses.replace(settings, embedding_size=128, weight_decay=0.1)


def _side(tokenizer: str | None, texts: Sequence[str]) -> Side:
    tokenizer = tokenizer or default_tokenizer(texts)
    return Side(tokenizer, Vocabulary(map(TOKENIZERS[tokenizer].split, texts), max_size=MAX_VOCABULARY))


def _shrink_large_alphabets(model: TextModel) -> None:
    """A rare character gets too few updates to leave a large random start. Tied embeddings are scaled for theirs."""
    encoder, decoder = model.network.encoder, model.network.decoder
    for side, weight in (model.source, encoder.embedding.weight), (model.target, decoder.embedding.weight):
        if side.tokenizer in BY_CHARACTER and len(weight) > FEW_SYMBOLS and weight is not decoder.output.weight:
            weight.assign(0.1 * weight)


def _report(model: TextModel, settings: Settings, pairs: Sequence[Pair], dev: Sequence[Pair]) -> None:
    lines = [describe_first(pairs)]
    for column, (name, side) in enumerate({"source": model.source, "target": model.target}.items()):
        texts = [pair[column] for pair in dev]
        unknown, total = len(side.unknown(texts)), sum(len(side.split(text)) for text in texts)
        rate = f", {unknown / total:.2%} unknown on the dev set" if total else ""
        case = f" in {side.case} case" if side.case else ""
        lines.append(f"{name} tokens: {side.tokenizer}{case}, {len(side.vocabulary.tokens):,} distinct{rate}")
    weights = sum(p.size for p in model.network.parameters())
    lines.append(
        f"{len(pairs):,} pairs, {len(dev):,} dev pairs, {weights:,} parameters, "
        f"batches of {settings.batch_size}, dropout {settings.dropout}; validation is the token error rate"
    )
    print("\n".join(lines), file=sys.stderr)


def train(
    pairs: Sequence[Pair],
    dev: Sequence[Pair],
    *,
    seed: int = 0,
    device: str = "cpu",
    source_tokens: str | None = None,
    target_tokens: str | None = None,
    columns: Columns = Columns(),  # noqa: B008
    version: int = 2,
    on_best: Callable[[TextModel], None] | None = None,
    state: Path | None = None,
    resume: bool = False,
    save_every: float = 120.0,
    **options: Any,
) -> TextModel:
    """The model of the epoch with the lowest token error on `dev`. `options` override fields of `Settings` and
    `Architecture`. The run is kept in the file `state`, and with `resume` goes on from it. `version` is that of the
    model format with which the run began, and `columns` are for the model to remember."""
    mg.zeros((), device=device)  # a missing GPU should fail before any work
    source, target = _side(source_tokens, [s for s, _ in pairs]), _side(target_tokens, [t for _, t in pairs])
    examples = [(source.encode(s), target.encode(t)) for s, t in pairs]
    if version > 1:
        source = source._replace(case=only_case([s for s, _ in pairs]))
    own = {field.name: options.pop(field.name) for field in dataclasses.fields(Settings) if field.name in options}
    defaults = default_settings(len(pairs), max(len(source.vocabulary), len(target.vocabulary)))
    if source.tokenizer not in BY_CHARACTER and len(source.vocabulary) > FEW_SYMBOLS:
        # On sentences, unscaled attention saturates on the final full stop and never learns to align.
        defaults = dataclasses.replace(defaults, attention="scaled-dot")
    settings = dataclasses.replace(defaults, **own)
    if settings.patience is not None and (settings.patience < 1 or not dev):
        raise ValueError("patience must be 1 or more, and needs dev pairs")
    architecture = Architecture(
        dropout=settings.dropout, attention=settings.attention, embedding_size=settings.embedding_size, **options
    )
    length_ratio = max(1.0, *((len(t) - 5) / len(s) for s, t in examples))
    mg.seed(seed)
    model = TextModel(architecture, source, target, min(length_ratio, MAX_SYMBOLS) * 1.5)
    model.columns = columns
    _shrink_large_alphabets(model)
    parameters = model.network.to(device).parameters()
    _report(model, settings, pairs, dev)
    if state is not None and not resume and not mg.distributed.rank():
        state.unlink(missing_ok=True)
    mg.precision(settings.precision)(fit)(
        model.network,
        Batches(examples, settings.batch_size, max_tokens=MAX_BATCH_TOKENS),
        epochs=settings.epochs,
        loss=partial(
            model.network.loss, label_smoothing=settings.label_smoothing, teacher_forcing=settings.teacher_forcing
        ),
        validation=(lambda: model.evaluate(dev, quiet=True).token) if dev else None,
        optimizer=mg.optim.AdamW(parameters, settings.lr, betas=(0.9, 0.98), weight_decay=settings.weight_decay),
        accumulate=settings.accumulate,
        patience=settings.patience,
        resume=state,
        save_every=save_every,
        settings={
            "the training pairs": digest(map("\t".join, pairs)),
            "the dev pairs": digest(map("\t".join, dev)),
            **{"seed": seed, "source_tokens": source.tokenizer, "target_tokens": target.tokenizer},
            **({"model_version": version} if version > 1 else {}),
            **dataclasses.asdict(architecture),
            **dataclasses.asdict(settings),
        },
        checkpoint=None if on_best is None else partial(on_best, model),
    )
    return model
