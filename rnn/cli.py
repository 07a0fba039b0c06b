"""The command line. Results go to standard output, and everything else to standard error."""

import argparse
import os
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NoReturn

import minigrad as mg
from rnn.text import demo, storage
from rnn.text.model import ATTENTIONS, LAYERS
from rnn.text.pairs import ENCODING, checked_lines, checked_text, hold_out, read_pairs, references
from rnn.text.recipe import train
from rnn.text.tokenizers import TOKENIZERS, normalize

LINES_AT_ONCE = 8192


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _train(pairs: str, out: str, dev: str | None = None, overwrite: bool = False, **options: object) -> None:
    if Path(out, storage.MANIFEST).exists() and not overwrite:
        raise FileExistsError(f"{out} already holds a model: choose another folder, or pass --overwrite")
    rest, held = hold_out(read_pairs(pairs)) if dev is None else (read_pairs(pairs), read_pairs(dev))
    Path(out).mkdir(parents=True, exist_ok=True)  # fail now rather than after an epoch
    model = train(rest, held, on_best=lambda best: storage.save(best, out), **options)  # type: ignore[arg-type]
    print(f"saved the model in {out}", file=sys.stderr)
    if held:
        print(f"dev: {model.evaluate(held)}")


def _predict(model: str, file: str, beam: int | None, nbest: int | None, length_penalty: float, device: str) -> None:
    loaded, name = storage.load(model, device), "standard input" if file == "-" else file
    unknown = cut_off = 0
    with open(sys.stdin.fileno() if file == "-" else file, closefd=file != "-", **ENCODING) as text:  # type: ignore[call-overload]
        # Only a line's first column is read, so a pairs file serves as input.
        firsts = (line.rstrip("\n").partition("\t")[0] for line in checked_lines(text, name))
        sources = ((first, checked_text(first, f"{name}, line {i}")) for i, first in enumerate(firsts, 1))
        while chunk := list(islice(sources, 1 if text.isatty() else LINES_AT_ONCE)):
            texts = [clean for _, clean in chunk]
            unknown += loaded.source.count_unknown(texts)[0]
            wanted = 1 if nbest is None else nbest
            for (source, _), found in zip(
                chunk, loaded.search(texts, wanted if beam is None else beam, wanted, length_penalty)
            ):
                cut_off += found[0].cut_off
                for target, score, _ in found:
                    print(f"{source}\t{target}" + ("" if nbest is None else f"\t{score:.4f}"))
            sys.stdout.flush()
    if unknown:
        print(f"unknown symbols in the input: {unknown:,}", file=sys.stderr)
    if cut_off:
        print(f"predictions cut off at the length limit: {cut_off:,}", file=sys.stderr)


def _evaluate(model: str, pairs: str, beam: int, length_penalty: float, device: str) -> None:
    loaded, given = storage.load(model, device), read_pairs(pairs)
    print(f"{len(references(given)):,} sources: {loaded.evaluate(given, beam, length_penalty)}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m rnn", description="Train and use a model that maps text to text.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    pairs_help = "a source and a target on each line: tab-separated, or CSV if named .csv"

    command = commands.add_parser("demo", help="learn to pronounce English words")
    command.set_defaults(run=demo.run)
    command.add_argument("--epochs", type=int, default=3)

    command = commands.add_parser("train", help="train a model", argument_default=argparse.SUPPRESS)
    command.set_defaults(run=_train)
    add = command.add_argument
    add("pairs", metavar="PAIRS", help=pairs_help)
    add("--out", metavar="DIR", required=True, help="the folder for the model")
    add("--dev", metavar="PAIRS", help="pairs for choosing the best epoch (default: 4%% of the sources)")
    add("--overwrite", action="store_true", help="replace a model that is already in DIR")
    add("--seed", type=int, help="default: 0")
    for side in "source", "target":
        add(f"--{side}-tokens", choices=TOKENIZERS, help="default: spaces if most rows have one, else chars")
    add = command.add_argument_group("training (the first four default by the amount of data)").add_argument
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    add("--lr", type=float, help="the peak learning rate")
    add("--dropout", type=float, metavar="P")
    add("--teacher-forcing", type=float, metavar="P", help="how often the decoder sees the true token (default: 1)")
    add("--precision", choices=("float32", "bfloat16"), help="of matrix products while training (default: float32)")
    add = command.add_argument_group("model").add_argument
    add("--cell", choices=LAYERS, help="default: lstm")
    add("--attention", choices=ATTENTIONS, help="default: general below 60,000 pairs, else dot")
    add("--layers", type=int, metavar="N", help="default: 1")
    add("--hidden-size", type=int, metavar="N", help="of the decoder, and of both encoder directions (default: 256)")
    add("--embedding-size", type=int, metavar="N", help="default: 32")
    add("--feature-size", type=int, metavar="N", help="of the vector that attention yields (default: 128)")
    add("--input-feeding", action="store_true", help="feed that vector to the decoder's next step")
    add("--tie-embeddings", action="store_true", help="share the target embeddings with the output layer")

    predict = commands.add_parser("predict", help="print source<TAB>target for each line")
    predict.set_defaults(run=_predict)
    evaluate = commands.add_parser("evaluate", help="print error rates on a pairs file")
    evaluate.set_defaults(run=_evaluate, beam=1)
    for command in predict, evaluate:
        command.add_argument("model", metavar="DIR", help="a folder that train wrote")
        command.add_argument(
            "--beam",
            type=int,
            metavar="K",
            default=command.get_default("beam"),
            help="the beam's width (default: greedy)",
        )
        command.add_argument(
            "--length-penalty", type=float, metavar="A", default=0.0, help="divide scores by length**A"
        )
    predict.add_argument("file", metavar="FILE", nargs="?", default="-", help="default: standard input")
    predict.add_argument("--nbest", type=int, metavar="N", help="print up to N targets, each with its score")
    evaluate.add_argument("pairs", metavar="PAIRS", help=pairs_help)
    for command in commands.choices.values():
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("run")(**options)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except (OSError, ValueError, FloatingPointError, MemoryError, mg.DeviceError) as error:
        named = isinstance(error, OSError) and error.filename
        print(f"error: {normalize(f'{error.filename}: {error.strerror}' if named else str(error))}", file=sys.stderr)  # type: ignore[union-attr]
        return 1
    return 0
