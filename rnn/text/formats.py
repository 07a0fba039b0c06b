"""The formats of a table, each a way to split lines into rows of fields."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from rnn.text.lines import MAX_LINE, NOT_TEXT

Row = list[str]
FORMATS = ("tsv", "quoted-tsv", "csv", "semicolons", "lexicon", "jsonl")
DELIMITERS = {"csv": ",", "semicolons": ";", "quoted-tsv": "\t"}
QUOTED = re.compile(r'"\s*(?:[^"\s]|"")(?:[^"]|"")*"')

_TAB_IN_QUOTES = re.compile(r'(?:[^\t]*\t)?"[^"\t]*\t[^"]*[^"\t]"(?:\t|$)')
_OPENS_QUOTE = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*$')
_CLOSES_QUOTE = re.compile(r'(?:[^"\t]|"")*"(?:\t|$)')
_COMMENT = re.compile(r";;;|#+\s")
_NOTE = re.compile(r"\s#(?:\s|$)")
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_PROBABILITIES = re.compile(r"(?:\d*\.\d+\s+)+")


class FormatError(ValueError):
    """The line that was read last does not fit the format."""


def split_rows(lines: Iterable[str], format: str, keys: Sequence[str] = ()) -> Iterator[Row | None]:
    """A row for each record, as soon as its last line is read, and None for a comment. JSON's columns are `keys`."""
    if format in DELIMITERS:
        return _csv_rows(lines, format)
    if format == "jsonl":
        return (_json_row(line, keys) for line in lines)
    return _tsv_rows(lines) if format == "tsv" else map(_lexicon_row, lines)


def sample_rows(lines: Iterable[str], format: str) -> list[Row]:
    """The rows that are not blank, up to any that does not fit the format."""
    rows = []
    with suppress(FormatError):
        for row in split_rows(lines, format):
            if row and "".join(row).strip():
                rows.append(row)
    return rows


def json_keys(lines: Iterable[str]) -> list[str]:
    """The keys of the records in order of appearance, up to any line that is not JSON."""
    keys: dict[str, str] = {}
    with suppress(FormatError):
        for line in lines:
            keys |= _json_fields(line)
    return list(keys)


def _csv_rows(lines: Iterable[str], format: str) -> Iterator[Row]:
    size = 0

    def measured_lines() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_LINE:
                raise csv.Error(f"a quoted record is longer than {MAX_LINE:,} characters")
            yield line

    try:
        for row in csv.reader(measured_lines(), delimiter=DELIMITERS[format], strict=True, skipinitialspace=True):
            size = 0
            yield row
    except csv.Error as error:
        raise FormatError(f"{error}. Check the quote marks, or pass another --format than {format}") from None


def _tsv_rows(lines: Iterable[str]) -> Iterator[Row]:
    """Quote marks are text, so each line is a row. Signs that they were meant as quoting raise."""
    opening = ""  # a recent line that left a quote mark open
    for line in lines:
        line = line.rstrip("\r\n")
        row = line.split("\t")
        if '"' in line:
            has_tab = len(row) > 2 and _TAB_IN_QUOTES.match(line)
            has_break = opening and _CLOSES_QUOTE.match(line) and ("\t" in opening) != ("\t" in line)
            if has_tab or has_break:
                raise FormatError(
                    f"a {'tab' if has_tab else 'line break'} stands inside quote marks, so the columns are unclear; "
                    "make it a space, or pass --format quoted-tsv"
                )
            opening = line if _OPENS_QUOTE.search(line) else ""
            row = [_without_export_quotes(field) for field in row]
        elif len(row) > 1:
            opening = ""
        yield row


def _without_export_quotes(field: str) -> str:
    """Only programs put quote marks around a field and double those inside it."""
    text = field.strip()
    return text[1:-1].replace('""', '"') if '""' in text[1:-1] and QUOTED.fullmatch(text) else field


def _lexicon_row(line: str) -> Row | None:
    """`word(2) 0.5 PH ON ES # note` has the columns `word`, `0.5` and `PH ON ES`."""
    if _COMMENT.match(line):
        return None
    entry = _NOTE.split(line, maxsplit=1)[0].strip()
    row = re.split(r"\t\s*", entry) if "\t" in entry else entry.split(maxsplit=1)
    if len(row) == 2 and (probabilities := _PROBABILITIES.match(row[1])):
        row[1:] = probabilities[0], row[1][probabilities.end() :]
    return [_VARIANT.sub("", row[0]), *row[1:]] if row else []


def _json_row(line: str, keys: Sequence[str]) -> Row:
    fields = _json_fields(line)
    if fields and fields.keys().isdisjoint(keys):
        raise FormatError("this record has none of the keys that the first ones have")
    return [fields.get(key, "") for key in keys]


def _json_fields(line: str) -> dict[str, str]:
    """A record's values by key. The items of an array are numbered from 1."""
    if not line.strip():
        return {}
    try:
        record = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda name: None)
        if not isinstance(record, dict):
            record = {str(i): item for i, item in enumerate(record if isinstance(record, list) else [record], 1)}
        fields = dict(_flattened(record))
    except (ValueError, RecursionError):
        raise FormatError("this is not JSON Lines, which has one whole JSON object on each line") from None
    if any(map(NOT_TEXT.search, [*fields, *fields.values()])):
        raise FormatError("a JSON escape stands for something that is not text")
    return fields


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """`{"a": {"b": ["x", "y"]}}` has the text "x y" under the key "a.b"."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            items = value if isinstance(value, list) else [] if value is None else [value]
            yield prefix + key, " ".join(item if isinstance(item, str) else json.dumps(item) for item in items)
