"""The command line. Results go to standard output, and everything else to standard error."""

import argparse
import dataclasses
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import minigrad as mg
from rnn.text import demo, storage, version_1
from rnn.text.columns import Column
from rnn.text.formats import FORMATS
from rnn.text.model import ATTENTIONS, LAYERS
from rnn.text.pairs import Pair, describe_first, hold_out, read_pairs_and_columns, references
from rnn.text.recipe import train
from rnn.text.sources import SourceLayout, source_chunks
from rnn.text.table import Layout
from rnn.text.tokenizers import TOKENIZERS, normalize


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _claim(folder: Path, overwrite: bool, resume: bool) -> None:
    """Make sure that training in `folder` loses nothing that is there."""
    has_model, has_state = ((folder / name).exists() for name in (storage.MANIFEST, storage.TRAINING_STATE))
    if has_model and resume and not has_state:
        raise FileExistsError(f"{folder} holds a model but no {storage.TRAINING_STATE} to resume from")
    if (has_model or has_state) and not overwrite and not resume:
        held = "a model" if has_model else "an unfinished run"
        raise FileExistsError(f"{folder} already holds {held}: choose another folder, or pass --resume or --overwrite")
    folder.mkdir(parents=True, exist_ok=True)


def _take_file_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the options that say how to read a file."""
    return {field.name: options.pop(field.name) for field in dataclasses.fields(Layout) if field.name in options}


def _train(
    pairs: str,
    out: Path,
    dev: str | None = None,
    dev_skip_lines: int | None = None,
    overwrite: bool = False,
    resume: bool = False,
    **options: Any,
) -> None:
    state, layout_type = out / storage.TRAINING_STATE, Layout
    if resume and (old_options := version_1.run_options(state)):
        options, layout_type = old_options | options, version_1.OldLayout
    layout = layout_type(**_take_file_options(options))
    given, columns = read_pairs_and_columns(pairs, layout)
    if dev is None:
        rest, held = hold_out(given)
    else:
        dev_layout = layout_type(encoding=layout.encoding, format=layout.format, remembered=columns)
        if dev_skip_lines is not None:
            dev_layout = dataclasses.replace(dev_layout, skip_lines=dev_skip_lines)
        rest, held = given, _read_dev(dev, dev_layout)
    if is_first := not mg.distributed.rank():
        _claim(out, overwrite, resume)
    save = partial(storage.save, folder=out)
    model = train(rest, held, columns=columns, on_best=save, state=state, resume=resume, **options)
    print(f"saved the model in {out}", file=sys.stderr)
    if held and is_first:
        print(f"dev: {model.evaluate(held, quiet=True)}")


def _read_dev(path: str, layout: Layout) -> list[Pair]:
    try:
        return read_pairs_and_columns(path, layout)[0]
    except ValueError as error:
        raise ValueError(str(error).replace("--skip-lines", "--dev-skip-lines")) from None


def _on_all_ranks(run: Callable[..., None], **options: Any) -> None:
    """Under MPI, only rank 0 prints."""
    if not mg.distributed.rank():
        return run(**options)
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        run(**options)


def _predict(
    model: str, file: str, beam: int | None, nbest: int | None, length_penalty: float, device: str, **file_options: Any
) -> None:
    loaded, wanted = storage.load(model, device), 1 if nbest is None else nbest
    unknown = cut_off = 0
    layout = SourceLayout(**file_options, remembered=loaded.columns, has_seen=loaded.source.has_seen)
    for chunk in source_chunks(file, layout):
        texts = [clean for _, clean in chunk]
        unknown += len(loaded.source.unknown(texts))
        results = loaded.search(texts, wanted if beam is None else beam, wanted, length_penalty, quiet=True)
        for (source, _), found in zip(chunk, results):
            cut_off += found[0].cut_off
            for target, score, _ in found:
                print(f"{source}\t{target}" + ("" if nbest is None else f"\t{score:.4f}"))
        sys.stdout.flush()
    if unknown:
        print(f"unknown symbols in the input: {unknown:,}", file=sys.stderr)
    if cut_off:
        print(f"predictions cut off at the length limit: {cut_off:,}", file=sys.stderr)


def _evaluate(model: str, pairs: str, beam: int, length_penalty: float, device: str, **file_options: Any) -> None:
    loaded = storage.load(model, device)
    given, _ = read_pairs_and_columns(pairs, Layout(**file_options, remembered=loaded.columns))
    sources, rates = list(references(given)), loaded.evaluate(given, beam, length_penalty, quiet=True)
    print(describe_first(given), file=sys.stderr)
    if unknown := len(loaded.source.unknown(sources)):
        print(f"unknown symbols in the input: {unknown:,}", file=sys.stderr)
    print(f"{len(sources):,} sources: {rates}")


def _align(model: str, text: str, out: str, device: str) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise OSError("drawing needs matplotlib: install the extra plot")
    from rnn import plots

    with warnings.catch_warnings(record=True) as caught:
        alignment = storage.load(model, device).align(text)
    for warning in caught:
        print(warning.message, file=sys.stderr)
    plots.alignment(*alignment).savefig(out)


def _column(text: str) -> Column:
    return int(text) if text.isdecimal() else text


def _add_file_options(command: argparse.ArgumentParser, *sides: str) -> None:
    add = command.add_argument_group("reading the file").add_argument
    for side in sides:
        add(f"--{side}-column", type=_column, metavar="COLUMN", help="a number from 1, or a name in the header")
    add("--encoding", metavar="NAME", help="of a file that is not UTF-8 and has no byte-order mark, such as cp1252")
    add("--format", choices=FORMATS, help="default: told from the file's name and first lines")
    add("--skip-lines", type=int, metavar="N", help="lines of titles and headers at the top")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m rnn", description="Train and use a model that maps text to text.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    pairs_help = "a source and a target on each line: TSV, CSV, JSON Lines or a lexicon"

    command = commands.add_parser("demo", help="learn to pronounce English words")
    command.set_defaults(run=partial(_on_all_ranks, demo.run))
    command.add_argument("--epochs", type=int, default=3)

    command = commands.add_parser("train", help="train a model", argument_default=argparse.SUPPRESS)
    command.set_defaults(run=partial(_on_all_ranks, _train))
    add = command.add_argument
    add("pairs", metavar="PAIRS", help=pairs_help)
    add("--out", type=Path, metavar="DIR", required=True, help="the folder for the model")
    add("--dev", metavar="PAIRS", help="pairs for choosing the best epoch (default: 4%% of the sources)")
    add("--dev-skip-lines", type=int, metavar="N", help="as --skip-lines, for --dev")
    _add_file_options(command, "source", "target")
    either = command.add_mutually_exclusive_group().add_argument
    either("--overwrite", action="store_true", help="replace a model that is already in DIR")
    either("--resume", action="store_true", help="go on with the run in DIR, or start it if there is none")
    add("--save-every", type=float, metavar="SECONDS", help="how often to save for --resume (default: 120)")
    add("--seed", type=int, help="default: 0")
    for side in "source", "target":
        add(f"--{side}-tokens", choices=TOKENIZERS, help="default: by what held-out text would leave unknown")
    add = command.add_argument_group(
        "training (defaults that are not given here follow the amount of data)"
    ).add_argument
    add("--epochs", type=int, metavar="N")
    add("--batch-size", type=int, metavar="N")
    add("--lr", type=float, help="the peak learning rate (default: 0.008)")
    add("--dropout", type=float, metavar="P")
    add("--weight-decay", type=float, metavar="X")
    add("--label-smoothing", type=float, metavar="P", help="default: 0.1")
    add("--accumulate", type=int, metavar="N", help="batches in each step (default: 1)")
    add("--patience", type=int, metavar="N", help="stop after N epochs with no gain on the dev pairs")
    add("--teacher-forcing", type=float, metavar="P", help="how often the decoder sees the true token (default: 1)")
    add("--precision", choices=("float32", "bfloat16"), help="of matrix products while training (default: float32)")
    add = command.add_argument_group("model").add_argument
    add("--cell", choices=LAYERS, help="default: lstm")
    add("--attention", choices=ATTENTIONS, help="default: scaled-dot for sentences, else by the amount of data")
    add("--layers", type=int, metavar="N", help="default: 1")
    add("--hidden-size", type=int, metavar="N", help="of the decoder, and of both encoder directions (default: 256)")
    add("--embedding-size", type=int, metavar="N", help="default: 32, or 128 with over 100 symbols")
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
    _add_file_options(predict, "source")
    _add_file_options(evaluate, "source", "target")

    command = commands.add_parser("align", help="draw what the model attends to for one source")
    command.set_defaults(run=_align)
    command.add_argument("model", metavar="DIR", help="a folder that train wrote")
    command.add_argument("text", metavar="TEXT")
    command.add_argument("--out", metavar="FILE", required=True, help="a .png, .svg or .pdf file")
    for command in commands.choices.values():
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("run")(**options)
    except KeyboardInterrupt:
        mg.distributed.leave("interrupted")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except (OSError, ValueError, FloatingPointError, MemoryError, mg.DeviceError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        mg.distributed.leave(f"error: {normalize(cause) or 'out of memory'}")
        return 1
    return 0
