"""Runs a model that was trained in PyTorch: the GRU encoder-decoder of the package g2p_en, which pronounces words."""

import argparse
from collections.abc import Sequence
from string import ascii_lowercase

import minigrad as mg
import rnn

VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
LETTERS = ["<pad>", "<unk>", "</s>", *ascii_lowercase]
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>"]
PHONEMES += sorted([vowel + stress for vowel in VOWELS.split() for stress in "012"] + UNSTRESSED.split())

NAMES = {"fc_w": "decoder.output.weight", "fc_b": "decoder.output.bias"}
for theirs, ours in ("enc", "encoder"), ("dec", "decoder"):
    NAMES[f"{theirs}_emb"] = f"{ours}.embedding.weight"
    for kind in "ih", "hh":
        NAMES[f"{theirs}_w_{kind}"] = f"{ours}.layer.weight_{kind}_l0"
        NAMES[f"{theirs}_b_{kind}"] = f"{ours}.layer.bias_{kind}_l0"


def build(size: int = 256) -> rnn.Seq2Seq:
    return rnn.Seq2Seq(
        rnn.Encoder(mg.nn.Embedding(len(LETTERS), size), rnn.GRU(size, size)),
        rnn.Decoder(mg.nn.Embedding(len(PHONEMES), size), rnn.GRU(size, size), start=2, end=3),
    )


def main(arguments: Sequence[str] | None = None) -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="g2p_en's checkpoint20.npz")
    parser.add_argument("words", nargs="+")
    options = parser.parse_args(arguments)

    model = build()
    model.load_state_dict({NAMES.get(name, name): value for name, value in mg.load(options.weights).items()})
    spelled = [[*(c if c in LETTERS else "<unk>" for c in word.lower()), "</s>"] for word in options.words]
    found = rnn.greedy(model.decoding(*rnn.pad([list(map(LETTERS.index, word)) for word in spelled])))
    pronunciations = [" ".join(PHONEMES[i] for i in hypothesis.tokens) for hypothesis in found]
    for word, phonemes in zip(options.words, pronunciations):
        print(f"{word}\t{phonemes}")
    return pronunciations


if __name__ == "__main__":
    main()
