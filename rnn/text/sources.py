"""Reads the input of `predict` in chunks, so that any amount of it takes the same memory."""

import csv
import os
import select
import sys
from collections.abc import Iterator
from typing import TextIO

from rnn.text.pairs import ENCODING, checked_lines, checked_text, is_csv

MOST_LINES, MOST_CHARACTERS = 8192, 1 << 20


def _is_idle(file: TextIO) -> bool:
    """Whether the writer has paused, perhaps to wait for our answers."""
    return not select.select([file], [], [], 0)[0] if os.name == "posix" else file.isatty()


def source_chunks(path: str) -> Iterator[list[tuple[str, str]]]:
    """Each line's first column, as typed and in normal form. "-" is standard input. The lines before a bad one are
    yielded before its error is raised."""
    name, chunk, size = "standard input" if path == "-" else path, [], 0
    with open(sys.stdin.fileno() if path == "-" else path, closefd=path != "-", **ENCODING) as file:  # type: ignore[call-overload]
        try:
            for number, line in enumerate(checked_lines(file, name), 1):
                source = line.rstrip("\n").partition("\t")[0]
                source = "".join(next(csv.reader([source]))[:1]) if is_csv(path) else source
                chunk.append((source, checked_text(source, f"{name}, line {number}")))
                size += len(source)
                if len(chunk) == MOST_LINES or size >= MOST_CHARACTERS or _is_idle(file):
                    yield chunk
                    chunk, size = [], 0
        except ValueError:
            yield chunk
            raise
    yield chunk
