"""The one reader of every command: it settles a file's format, header and columns, and yields the fields."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from rnn.text.columns import OPTIONS, Column, Columns, choose_columns, count_names, describe, is_header, name_key
from rnn.text.detection import detect_format
from rnn.text.formats import FORMATS, FormatError, Row, json_keys, split_rows
from rnn.text.lines import Lines

TOP_ROWS = 6
"""How many rows are searched for a header."""


@dataclass(frozen=True)
class Layout:
    """What is known of a file before it is read. The first five fields are the options of the same names."""

    skip_lines: int | None = None
    source_column: Column | None = None
    target_column: Column | None = None
    encoding: str | None = None
    format: str | None = None
    remembered: Columns = Columns()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.skip_lines is not None and self.skip_lines < 0:
            raise ValueError(f"the number of lines to skip must be 0 or more, not {self.skip_lines}")
        for column in self.source_column, self.target_column:
            if isinstance(column, int) and column < 1:
                raise ValueError(f"columns are numbered from 1, so there is no column {column}")
        if self.format not in (None, *FORMATS):
            raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {self.format!r}")

    @property
    def named(self) -> list[str]:
        """The columns that are asked for by name."""
        return [column for column in (self.source_column, self.target_column) if isinstance(column, str)]

    def clean(self, line: str) -> str:
        """The line without a byte-order mark, which files that were joined have on later lines too."""
        return line.removeprefix("\ufeff")

    def format_of(self, name: str, sample: list[str]) -> str:
        """The format of the file that has this name and these first lines."""
        return self.format or detect_format(name, sample, [*self.named, *self.remembered.names])


class Table:
    """Yields the source and the target of each record as typed, or the source alone. A blank record has no fields,
    and a comment is None. Everything is settled from the first lines, so any amount takes the same memory."""

    def __init__(self, lines: Lines, layout: Layout, *, has_target: bool) -> None:
        lines.skip_to(layout.skip_lines or 0)
        sample = lines.sample()
        self._lines, self._layout = lines, layout
        self.format = layout.format_of(lines.name, sample)
        self._keys = json_keys(sample) if self.format == "jsonl" else []
        self.first_rows = self._split_sample(sample)
        """The sample's rows of data, by line number."""
        self.header = self._keys or self._take_header()
        if layout.skip_lines is None and not self.header:
            self._refuse_titles(has_target)
        asked = [layout.source_column, layout.target_column][: 1 + has_target]
        try:
            self.indices, self.is_chosen = choose_columns(
                self.header, list(self.first_rows.values()), asked, layout.remembered
            )
        except ValueError as error:
            raise ValueError(f"{lines.name}: {error}") from None

    @property
    def columns(self) -> Columns:
        """What a model that is trained on this file should remember."""
        names = tuple(name_key(self.header[i]) for i in self.indices if i < len(self.header))
        numbers = tuple(i + 1 for i in self.indices) if self.is_chosen else ()
        return Columns(numbers, names if len(names) == 2 and all(names) else ())

    def __iter__(self) -> Iterator[Row | None]:
        plain_width = len(self.indices) if self.indices in ([0], [0, 1]) else None
        try:
            for row in self._rows(self._lines):
                if row is None or (len(row) == plain_width and row[0].strip()):  # the usual row needs no more work
                    yield row
                else:
                    yield self._pick(row)
        except FormatError as error:
            raise self._lines.error(error) from None

    def _rows(self, lines: Lines) -> Iterator[Row | None]:
        return split_rows(map(self._layout.clean, lines), self.format, self._keys)

    def _pick(self, row: Row) -> Row:
        """The wanted fields, provided that the row does not contradict what the first lines showed."""
        in_use = [i for i, field in enumerate(row) if field.strip()]
        if not in_use:
            return []
        if self.header and in_use[-1] >= len(self.header):
            advice = "Quote any field that holds the separator, or skip the header with --skip-lines"
            raise self._lines.error(f"there are more columns than in the header: {describe(row)}. {advice}")
        # A source alone may be followed by anything, such as its target.
        counted = in_use if len(self.indices) == 2 else [i for i in in_use if i <= self.indices[0]]
        if not self.is_chosen and not set(counted) <= set(self.indices):
            options = " and ".join(OPTIONS[: len(self.indices)])
            raise self._lines.error(f"more columns are in use here: {describe(row)}. Choose with {options}")
        return [row[i] if i < len(row) else "" for i in self.indices]

    def _split_sample(self, sample: list[str]) -> dict[int, Row]:
        """The rows that are not blank. A bad one is left until its turn comes, unless nothing precedes it."""
        lines, rows = Lines(self._lines.name, iter([sample]), self._lines.number), {}
        try:
            for row in self._rows(lines):
                if row and "".join(row).strip():
                    rows[lines.number] = row
        except FormatError as error:
            if not rows and lines.waiting:  # at the sample's end, the record may just be cut short
                raise lines.error(error) from None
        return rows

    def _take_header(self) -> Row:
        """Skip the header, if there is one, and all that is above it."""
        number = self._find_header()
        if number is None:
            return []
        header = self.first_rows[number]
        above = " and the lines above it" * (number > min(self.first_rows))
        print(f"{self._lines.name}, line {number}: skipped the header{above}: {describe(header)}", file=sys.stderr)
        self._lines.skip_to(number)
        self.first_rows = {line: row for line, row in self.first_rows.items() if line > number}
        return header

    def _find_header(self) -> int | None:
        top = list(islice(self.first_rows.items(), TOP_ROWS))
        if named := set(map(name_key, self._layout.named)):
            return next((number for number, row in top if named <= set(map(name_key, row))), None)
        if self._layout.skip_lines is not None or not top:
            return None
        (number, first), below = top[0], top[1:]
        known = self._layout.remembered.names
        # pandas leaves the name of its column of row numbers empty.
        has_index = len(first) > 2 and not first[0] and any(row[0].isdecimal() for _, row in below)
        is_lone_name = self.format == "csv" and all(len(row) == 1 for _, row in top) and count_names(first, known)
        has_header = has_index or is_lone_name or is_header(first, known)
        for lower, row in below[:1] if has_header else below:  # under a title, or under a row of group names
            if is_header(row, known):
                raise self._title_error(lower, ", or --skip-lines 0 if it is data")
        return number if has_header else None

    def _refuse_titles(self, has_target: bool) -> None:
        """A title is a row of one field above the pairs."""
        is_pair = [sum(bool(field.strip()) for field in row) >= 2 for row in self.first_rows.values()]
        titles = is_pair.index(True) if any(is_pair[:TOP_ROWS]) else 0
        # Where targets are optional, a lone field is a source unless it stands out.
        stands_out = len(is_pair) > TOP_ROWS and all(is_pair[titles:])
        if titles and (has_target or stands_out):
            raise self._title_error(list(self.first_rows)[titles - 1])

    def _title_error(self, number: int, alternative: str = "") -> ValueError:
        shown = " | ".join(filter(None, self.first_rows[number]))[:80]
        cause = f"{shown!r} looks like a title or a header. Pass --skip-lines {number}{alternative}"
        return self._lines.error(cause, number)
