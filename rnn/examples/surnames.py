"""Guesses a surname's language from the final state. Names have unequal lengths, and padding costs nothing."""

import argparse
import random
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import minigrad as mg
import rnn

EPOCHS, RATE = 8, 5e-3


def load(folder: Path) -> tuple[list[rnn.Batches], rnn.Vocabulary, list[str]]:
    """Batches of (letters, lengths, language) to train, to choose an epoch, and to test. No name is in two parts."""
    files = sorted(folder.glob("*.[tT][xX][tT]"))
    languages_of: dict[str, set[int]] = {}
    for language, path in enumerate(files):
        for line in unicodedata.normalize("NFC", path.read_text("utf-8-sig")).splitlines():
            if name := line.strip():
                languages_of.setdefault(name, set()).add(language)
    if len(languages_of) < 10:
        raise SystemExit(f"{folder} needs a .txt file of names for each language, with 10 or more in all")
    names, tenth = random.Random(0).sample(sorted(languages_of), len(languages_of)), len(languages_of) // 10
    parts = names[2 * tenth :], names[tenth : 2 * tenth], names[:tenth]
    letters = rnn.Vocabulary(parts[0])
    examples = [[(letters.encode(name), i) for name in part for i in sorted(languages_of[name])] for part in parts]
    return [rnn.Batches(own, 64) for own in examples], letters, [path.stem for path in files]


class Classifier(mg.nn.Module):
    def __init__(self, letters: int, languages: int) -> None:
        self.embedding = mg.nn.Embedding(letters, 32)
        self.layer = rnn.GRU(32, 128, bidirectional=True)
        self.dropout, self.head = mg.nn.Dropout(0.3), mg.nn.Linear(256, languages)

    def forward(self, ids: np.ndarray, lengths: np.ndarray) -> mg.Tensor:
        _, state = self.layer(self.embedding(ids), lengths=lengths)
        return self.head(self.dropout(rnn.summary(state)))

    def loss(self, ids: np.ndarray, lengths: np.ndarray, languages: np.ndarray) -> mg.Tensor:
        return mg.nn.cross_entropy(self(ids, lengths), languages)


def accuracy(model: Classifier, batches: rnn.Batches) -> float:
    with mg.nn.inference():
        hits = [mg.argmax(model(ids, lengths), axis=1) == languages for ids, lengths, languages in batches]
    return mg.concat(hits).mean().item()


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a LANGUAGE.txt for each language, with a name on each line")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    (train, dev, test), letters, languages = load(options.folder)
    mg.seed(options.seed)
    model = Classifier(len(letters), len(languages))
    rnn.fit(model, train, epochs=EPOCHS, validation=dev, optimizer=mg.optim.AdamW(model.parameters(), RATE))
    print(f"test accuracy {(result := accuracy(model, test)):.1%}")
    names = ["Okamoto", "Dostoevsky", "O'Malley", "Papadakis"]
    for name, best in zip(names, mg.argmax(model(*rnn.pad([letters.encode(name) for name in names])), axis=1)):
        print(f"  {name}: {languages[int(best)]}")
    return result


if __name__ == "__main__":
    main()
