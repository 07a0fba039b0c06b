"""Trains with the command line's defaults, or with changes to them, on a sample of CMUdict. Prints dev errors."""

import argparse
import json
import random
import time
from pathlib import Path

import rnn
from rnn.text.recipe import train


def as_ideographs(word):
    """A script with hundreds of symbols: one for each two letters."""
    codes = [ord(letter) % 32 for letter in word + " " * (len(word) % 2)]
    return "".join(chr(0x4E00 + 32 * first + second) for first, second in zip(codes[::2], codes[1::2]))


def as_devanagari(word):
    """Its vowels are combining marks."""
    return word.translate(str.maketrans("abcdefghijklmnopqrstuvwxyz", "ाबचदेफगहिजकलमनोपखरसतुवभषयझ"))


def main():
    scripts = {"latin": str, "devanagari": as_devanagari, "ideographs": as_ideographs}
    parser = argparse.ArgumentParser(prog="python -m bench.settings", description=__doc__)
    parser.add_argument("cmudict", type=Path)
    parser.add_argument("pairs", type=int)
    parser.add_argument("changes", nargs="?", type=json.loads, default={}, help='such as {"dropout": 0.2}')
    parser.add_argument("--script", choices=scripts, default="latin")
    options = parser.parse_args()
    pairs, dev = (
        [(scripts[options.script](word), sounds) for word, sounds in rnn.read_pairs(options.cmudict / f"{part}.tsv")]
        for part in ("train", "dev")
    )
    random.Random(0).shuffle(pairs)
    start = time.perf_counter()
    model = train(pairs[: options.pairs], [], **options.changes)
    print(f"{time.perf_counter() - start:.0f} s, {model.evaluate(dev)}")


if __name__ == "__main__":
    main()
