"""The small Penn Treebank language model of Zaremba, Sutskever and Vinyals (2014): two LSTM layers of 200 units."""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import minigrad as mg
import rnn

SIZE, BATCH, STEPS = 200, 20, 20


class WordModel(mg.nn.Module):
    def __init__(self, words: int) -> None:
        self.embedding = mg.nn.Embedding(words, SIZE)
        self.lstm = rnn.LSTM(SIZE, SIZE, num_layers=2)
        self.output = mg.nn.Linear(SIZE, words)
        for parameter in self.parameters():
            mg.nn.init.uniform(parameter, -0.1, 0.1)

    def forward(self, x: np.ndarray, y: np.ndarray, state: rnn.LayerState | None) -> tuple[mg.Tensor, rnn.LayerState]:
        """The summed loss of the next words `y`, and the state for the next chunk, cut from the tape."""
        outputs, state = self.lstm(self.embedding(x), state)
        return mg.nn.linear_cross_entropy(outputs, self.output, y, reduction="sum"), rnn.detach(state)


@mg.no_grad()
def perplexity(model: WordModel, ids: list[int]) -> float:
    total, state = 0.0, None
    for x, y in rnn.chunks(ids, batch_size=1, steps=1000):
        loss, state = model(x, y, state)
        total += loss.item()
    return math.exp(total / (len(ids) - 1))


def read_words(path: Path) -> list[str]:
    sentences = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    if not sentences:
        raise SystemExit(f"{path} has no words")
    return [word for sentence in sentences for word in (*sentence, "<eos>")]


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds ptb.train.txt, ptb.valid.txt and ptb.test.txt")
    parser.add_argument("--epochs", type=int, default=13)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    texts = [read_words(options.folder / f"ptb.{part}.txt") for part in ("train", "valid", "test")]
    words = rnn.Vocabulary(texts[:1])
    train, valid, test = map(words.encode, texts)
    mg.seed(options.seed)
    model = WordModel(len(words))
    optimizer, started = mg.optim.SGD(model.parameters()), time.perf_counter()
    for epoch in range(1, options.epochs + 1):
        optimizer.lr, state = 0.5 ** max(epoch - 4, 0), None
        for x, y in rnn.chunks(train, BATCH, STEPS):
            optimizer.zero_grad()
            loss, state = model(x, y, state)
            (loss / BATCH).backward()
            mg.optim.clip_grad_norm(optimizer.parameters, 5.0)
            optimizer.step()
        score = perplexity(model, valid)
        print(f"epoch {epoch}: validation perplexity {score:.1f}, {time.perf_counter() - started:.0f} s", flush=True)
    print(f"test perplexity {(result := perplexity(model, test)):.1f}")
    return result


if __name__ == "__main__":
    main()
