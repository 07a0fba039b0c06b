"""Reads pairs files: a source and a target on each line."""

import csv
import os
import random
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from rnn.text.tokenizers import normalize

Pair = tuple[str, str]

MAX_SYMBOLS = 2000
"""The most characters in one source or target."""
MAX_LINE = 100_000
"""The most characters in a line, counting columns that are ignored."""
ENCODING = {"encoding": "utf-8-sig", "errors": "surrogateescape"}
_QUOTED = re.compile(r'" ?(?:[^" ]|"")(?:[^"]|"")*"')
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


def read_pairs(path: str | os.PathLike[str]) -> list[Pair]:
    """The first two columns of a tab-separated file, or of a CSV file if it is named `.csv`. Blank lines are
    skipped. Quote marks are ordinary text in a tab-separated file, unless an export added them."""
    is_csv = os.fspath(path).lower().endswith(".csv")
    pairs = []
    with open(path, **ENCODING) as file:  # type: ignore[call-overload]
        lines = checked_lines(file, path)
        rows = (
            csv.reader(lines, strict=True, skipinitialspace=True)
            if is_csv
            else csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        )
        try:
            for row in rows:
                if not "".join(row).strip():
                    continue
                where = f"{path}, line {rows.line_num}"
                source, target = (checked_text(text, where) for text in (*row, "")[:2])
                if not source or not target:
                    missing, gap = "target" if source else "source", "a comma" if is_csv else "a tab"
                    raise ValueError(f"{where}: there is no {missing}; each line needs a source, {gap} and a target")
                pairs.append((source, target))
        except csv.Error as error:
            raise ValueError(f"{path}, line {rows.line_num}: {error}") from None
    if not pairs:
        raise ValueError(f"{path} holds no pairs")
    return pairs if is_csv else _without_export_quotes(pairs)


def _without_export_quotes(pairs: list[Pair]) -> list[Pair]:
    """Undo the quoting that only programs write: around every field, or with doubled quote marks inside."""
    is_everywhere = all(_QUOTED.fullmatch(text) for pair in pairs for text in pair)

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
