"""Recognises a header, and finds the columns of the source and the target."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rnn.text.formats import Row
from rnn.text.tokenizers import normalize

Column = int | str
"""A number from 1, or a name in the header."""
OPTIONS = ("--source-column", "--target-column")

_COMMON_NAME = re.compile(
    r"(?:(?:source|target|src|tgt|trg|input|output|word|text|sentence|phrase|grapheme|phoneme|phone|ipa|spelling"
    r"|pronunciation|transcription|transliteration|translation|label|category|question|answer|lemma|form|original"
    r"|id|index|column|col|english|french|german|spanish|en|fr|de|es)s?[ _\d]{0,3}){1,3}"
)
_ROLE_NAMES = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("input", "output")]
_ROW_NUMBER_NAMES = ("", "id", "index", "unnamed: 0")


class Columns(NamedTuple):
    """What a model remembers of where its source and its target stood."""

    numbers: tuple[int, ...] = ()
    """Empty unless the columns were chosen."""
    names: tuple[str, ...] = ()
    """Empty unless there was a header."""


def name_key(name: str) -> str:
    """Names are compared without regard to case and spacing."""
    return normalize(name).casefold()


def count_names(row: Row, known_names: Sequence[str]) -> int:
    """How many distinct fields are common column names, or among `known_names`."""
    known = set(map(name_key, known_names))
    return sum(key in known or bool(_COMMON_NAME.fullmatch(key)) for key in set(map(name_key, row)) - {""})


def is_header(row: Row, known_names: Sequence[str]) -> bool:
    return count_names(row, known_names) >= 2


def describe(row: Row) -> str:
    """The fields of a row, numbered."""
    return ", ".join(f"{i} {field.strip()[:40]!r}" for i, field in enumerate(row[:12], 1))


def choose_columns(
    header: Row, rows: Sequence[Row], asked: Sequence[Column | None], remembered: Columns
) -> tuple[list[int], bool]:
    """An index for the source, and for the target if `asked` has two entries; and whether any was chosen, as opposed
    to being simply the next in use. What is `asked` comes first, and then what is `remembered`."""
    if not header and not rows:  # nothing but blank lines so far
        if names := [column for column in asked if isinstance(column, str)]:
            raise ValueError(f"there is no header with a column {names[0]!r}")
        return [column - 1 if isinstance(column, int) else role for role, column in enumerate(asked)], True
    keys = list(map(name_key, header))
    in_use = sorted({i for row in rows for i, field in enumerate(row[: len(header) or None]) if field.strip()})
    first = header or max(rows, key=lambda row: sum(bool(field.strip()) for field in row))
    width = max(map(len, [header, *rows]))

    def refusal(cause: str) -> ValueError:
        options = " and ".join(OPTIONS[: len(asked)])
        return ValueError(f"{cause}. The columns are {describe(first)}. Choose with {options}")

    def index(column: Column) -> int:
        if isinstance(column, str) and keys.count(name_key(column)) == 1:
            return keys.index(name_key(column))
        if isinstance(column, int) and column <= width:
            return column - 1
        is_repeated = isinstance(column, str) and name_key(column) in keys
        raise refusal(f"there is {'more than one' if is_repeated else 'no'} column {column!r}")

    chosen = [None if column is None else index(column) for column in asked]
    if len(chosen) == 2 and chosen[0] is not None and chosen[0] == chosen[1]:
        raise refusal("the source and the target need a column each")
    for role, column in enumerate(_default_columns(keys, in_use, len(asked), remembered)):
        if chosen[role] is None and index(column) not in chosen:
            chosen[role] = index(column)

    free = [i for i in (in_use if len(in_use) >= len(asked) else range(2)) if i not in chosen]
    if len(chosen) == 2 and chosen[1] is None and len(free) > chosen.count(None):
        raise refusal(f"{len(in_use)} columns are in use" if len(in_use) > 2 else "the target's column is unclear")
    if chosen[0] is None and len(free) > chosen.count(None) and free[0] == 0 and keys and keys[0] in _ROW_NUMBER_NAMES:
        raise refusal("the first column seems to number the rows")
    return [free.pop(0) if i is None else i for i in chosen], any(i is not None for i in chosen)


def _default_columns(keys: list[str], in_use: list[int], count: int, remembered: Columns) -> Sequence[Column]:
    """The first `count` of the model's columns, or of those that the header calls source and target, if they fit."""
    for names in [remembered.names, *(_ROLE_NAMES if len(in_use) <= 2 or count == 1 else [])]:
        if names and all(keys.count(name_key(name)) == 1 for name in names[:count]):
            return names[:count]
    if count == 1 or not remembered.numbers or (keys and remembered.names):
        return ()
    source, target = remembered.numbers
    is_cut_down = len(in_use) <= 2 and source < target  # a file with only these two columns, in the same order
    return () if is_cut_down else remembered.numbers
