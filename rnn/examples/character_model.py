"""Learns a text letter by letter with a cell of its own, and then writes more of it."""

import argparse
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import minigrad as mg
import rnn

EMBEDDING, SIZE, BATCH, STEPS, EPOCHS, RATE = 32, 256, 32, 64, 4, 5e-3
Chunks = list[tuple[np.ndarray, np.ndarray]]


class MinimalGatedUnit(rnn.Cell):
    """Zhou et al., 2016: a GRU with one gate."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        self.hidden_size = hidden_size
        self.gate = mg.nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = mg.nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x: mg.Tensor, h: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        f = mg.sigmoid(self.gate(mg.concat([x, h], axis=-1)))
        h = (1 - f) * h + f * mg.tanh(self.candidate(mg.concat([x, f * h], axis=-1)))
        return h, h


class CharacterModel(rnn.Cell):
    """The whole model is a cell too, from a character to the next one's logits. So it can be unrolled, sampled from
    and streamed."""

    def __init__(self, characters: int) -> None:
        self.hidden_size = SIZE
        self.embedding, self.cell = mg.nn.Embedding(characters, EMBEDDING), MinimalGatedUnit(EMBEDDING, SIZE)
        self.output = mg.nn.Linear(SIZE, characters)

    def forward(self, ids: mg.Tensor, h: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        y, h = self.cell(self.embedding(ids), h)
        return self.output(y), h


class ChunkLoss:
    """Truncated backpropagation: the state passes from each chunk to the next, and the gradient does not."""

    def __init__(self, model: CharacterModel) -> None:
        self.model, self.state = model, None

    def __call__(self, x: np.ndarray, y: np.ndarray) -> mg.Tensor:
        logits, self.state = rnn.unroll(self.model, x, rnn.detach(self.state))
        return mg.nn.cross_entropy(logits, y)


def load(path: Path) -> tuple[Chunks, Chunks, rnn.Vocabulary]:
    """The first nine tenths of a text to train on, and the rest as one row."""
    text = unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
    if len(text) < 2 * BATCH:
        raise SystemExit(f"{path} has only {len(text)} characters, too few to train on")
    characters, cut = rnn.Vocabulary([text]), len(text) * 9 // 10
    ids = characters.encode(text)
    return rnn.chunks(ids[:cut], BATCH, STEPS), rnn.chunks(ids[cut:], 1, 2000), characters


@mg.no_grad()
def mean_loss(model: CharacterModel, chunks: Chunks) -> float:
    loss = ChunkLoss(model)
    return float(np.average([loss(x, y).item() for x, y in chunks], weights=[y.size for _, y in chunks]))


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--prompt", default="ROMEO:")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    train, held_out, characters = load(options.text)
    mg.seed(options.seed)
    model = CharacterModel(len(characters))
    optimizer = mg.optim.AdamW(model.parameters(), RATE)
    rnn.fit(model, train, epochs=options.epochs, loss=ChunkLoss(model), optimizer=optimizer)
    print(f"held-out loss {(result := mean_loss(model, held_out)):.3f} nats a character\n")

    start, *prefix = characters.encode("\n" + unicodedata.normalize("NFC", options.prompt))
    specials = range(characters.UNKNOWN + 1)
    decoding = rnn.Decoding(
        lambda ids, h, _: model(ids, h), model.initial_state(1), start, max_length=300, banned=specials
    )
    (drawn,) = rnn.sample(decoding, temperature=0.7, prefix=prefix)
    print("".join(characters.decode(drawn.tokens)))

    stream = rnn.Stream(model)  # as a keyboard would use it: one character in, one guess out
    guesses = [stream(np.array([i])).argmax() for i in (start, *prefix)]
    print(f"\nafter each character of {options.prompt!r} it expects {''.join(characters.decode(guesses[1:]))!r}")
    return result


if __name__ == "__main__":
    main()
