"""Reads pairs files: a source and a target on each line."""

import csv
import os
import random
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from rnn.text.headings import count_headings
from rnn.text.tokenizers import normalize

Pair = tuple[str, str]

MAX_SYMBOLS = 2000
"""The most characters in one source or target."""
MAX_LINE = 100_000
"""The most characters in a line, counting columns that are ignored."""
ENCODING = {"encoding": "utf-8-sig", "errors": "surrogateescape"}
_QUOTED = re.compile(r'" ?(?:[^" ]|"")(?:[^"]|"")*"')
_IN_QUOTES = re.compile('"[^"]*"')
_TAB_IN_QUOTES = re.compile(r'(?:[^\t]*\t)?"[^"\t]*\t[^"]*[^"\t]"(?:\t|$)')
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def checked_lines(file: TextIO, name: object) -> Iterator[str]:
    """The lines of a file that was opened with ENCODING. No line is read past the limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if _NOT_TEXT.search(line):
            raise ValueError(f"{name}, line {number}: this is not UTF-8 text; save the file as UTF-8")
        if len(line) > MAX_LINE:
            raise ValueError(f"{name}, line {number}: the line is longer than {MAX_LINE:,} characters")
        yield line


def checked_text(text: str, where: str) -> str:
    """`text` in normal form, or an error if it is too long."""
    text = normalize(text)
    if len(text) > MAX_SYMBOLS:
        raise ValueError(f"{where}: {len(text):,} characters is more than the limit of {MAX_SYMBOLS:,}")
    return text


def is_csv(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".csv")


def read_pairs(path: str | os.PathLike[str], skip_lines: int | None = None) -> list[Pair]:
    """The first two columns of a tab-separated file, or of a CSV file if it is named `.csv`. Blank lines are
    skipped. Quote marks are ordinary text in a tab-separated file, unless an export added them.

    `skip_lines` is how many lines of titles and headers come first. Without it, a line that may be one raises.
    """
    if skip_lines is not None and skip_lines < 0:
        raise ValueError(f"the number of lines to skip must be 0 or more, not {skip_lines}")
    with open(path, **ENCODING) as file:  # type: ignore[call-overload]
        lines = [line if i >= (skip_lines or 0) else "" for i, line in enumerate(checked_lines(file, path))]
    rows = _rows(lines, path)
    if not rows:
        raise ValueError(f"{path} holds no pairs")
    pairs = list(rows.values()) if is_csv(path) else _without_export_quotes(list(rows.values()))
    if skip_lines is None and (count := count_headings(pairs)):
        line, shown = list(rows)[count - 1], " | ".join(filter(None, pairs[count - 1]))[:80]
        keep = ", or --skip-lines 0 if it is data" if all(map(all, pairs[:count])) else ""
        raise ValueError(
            f"{path}, line {line}: {shown!r} looks like a title or a header. Pass --skip-lines {line}{keep}"
        )
    for line, (source, target) in zip(rows, pairs):
        if not source or not target:
            missing, gap = "target" if source else "source", "a comma" if is_csv(path) else "a tab"
            raise ValueError(
                f"{path}, line {line}: there is no {missing}; each line needs a source, {gap} and a target"
            )
    return pairs


def _rows(lines: list[str], path: str | os.PathLike[str]) -> dict[int, Pair]:
    """The first two fields of each row that is not blank, by line number."""
    if is_csv(path):
        # Spreadsheets write semicolons where the decimal mark is a comma.
        delimiter = max(",;\t", key=lambda mark: sum(mark in _IN_QUOTES.sub("", line) for line in lines[:1000]))
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    else:
        reader = csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    rows = {}
    try:
        for row in reader:
            if len(row) > 2 and not is_csv(path) and _TAB_IN_QUOTES.match("\t".join(row)):
                raise csv.Error("a tab stands inside quote marks, so the columns are unclear; make it a space")
            if "".join(row).strip():
                source, target = (checked_text(text, f"{path}, line {reader.line_num}") for text in (*row, "")[:2])
                rows[reader.line_num] = source, target
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    return rows


def _without_export_quotes(pairs: list[Pair]) -> list[Pair]:
    """Undo the quoting that only programs write: around every field, or with doubled quote marks inside."""
    is_everywhere = all(_QUOTED.fullmatch(text) for pair in pairs for text in pair if text)

    def plain(text: str) -> str:
        is_exported = is_everywhere or ('""' in text[1:-1] and _QUOTED.fullmatch(text))
        return text[1:-1].replace('""', '"').strip() if is_exported else text

    return [(plain(source), plain(target)) for source, target in pairs]


def references(pairs: Sequence[Pair]) -> dict[str, list[str]]:
    """Each distinct source, with all of its targets."""
    grouped: dict[str, list[str]] = {}
    for source, target in pairs:
        grouped.setdefault(source, []).append(target)
    return grouped


def hold_out(pairs: Sequence[Pair], share: float = 0.04, most: int = 3000) -> tuple[list[Pair], list[Pair]]:
    """The pairs in two parts that share no source. The second has `share` of the sources, always the same ones."""
    sources = sorted({source for source, _ in pairs})
    held = set(random.Random(0).sample(sources, min(int(share * len(sources)), most)))
    return [pair for pair in pairs if pair[0] not in held], [pair for pair in pairs if pair[0] in held]
