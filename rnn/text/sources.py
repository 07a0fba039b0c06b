"""Reads the input of `predict` in chunks, so that any amount of it takes the same memory."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rnn.text.detection import UnclearFormatError, extension, is_tab_separated
from rnn.text.lines import Lines, open_lines
from rnn.text.pairs import checked_text
from rnn.text.table import Layout, Table

MOST_LINES = 8192
# What each format takes out of a line.
_MARKS = {"csv": ",", "semicolons": ";", "lexicon": " ", "quoted-tsv": '"'}
_BREAKS = re.compile("[\t-\r\x1c-\x1e\x85\u2028\u2029]")  # these would add columns or lines to the output


@dataclass(frozen=True)
class SourceLayout(Layout):
    """A file of sources may have one column, so a comma or a space in it need not be a separator."""

    has_seen: Callable[[str], bool] = field(kw_only=True)
    """Whether the model's sources had a character."""

    def format_of(self, name: str, sample: list[str]) -> str:
        has_columns = self.source_column not in (None, 1) or extension(name) == "csv" or is_tab_separated(sample)
        if self.format or has_columns:
            return super().format_of(name, sample)
        try:
            format = super().format_of(name, sample)
        except UnclearFormatError:
            format = "semicolons" if self.has_seen(",") else "csv"
        if format not in _MARKS:
            return format
        if len(sample) == 1:  # one line, as a user types it or a client sends it, is too little to go by
            return "tsv"
        if not self.has_seen(_MARKS[format]):
            print(f"{name}: read as --format {format}; pass --format tsv to take whole lines", file=sys.stderr)
            return format
        if format != "lexicon":
            print(f"{name}: took whole lines as sources; pass --format {format} if that is wrong", file=sys.stderr)
        return "tsv"


def source_chunks(path: str, layout: SourceLayout) -> Iterator[list[tuple[str, str]]]:
    """Each record's source, as typed and in normal form. A chunk ends where the input that has arrived does, since
    the writer may be waiting for answers. The records before a bad one are yielded before its error is raised."""
    with open_lines(path, layout.encoding, is_streamed=True) as lines:
        table, chunk, line_ends = Table(lines, layout, has_target=False), [], set()
        _check_source_column(table, layout, lines)
        try:
            for fields in table:
                line_ends.add(lines.latest[-1])
                if {"\r", "\n"} <= line_ends:
                    raise lines.error("lone carriage returns are mixed with line feeds, so the lines are unclear")
                if fields is not None:
                    source = fields[0] if fields else ""
                    chunk.append((_BREAKS.sub(" ", source), checked_text(source, f"{lines.name}, line {lines.number}")))
                if len(chunk) == MOST_LINES or not lines.waiting:
                    yield chunk
                    chunk = []
        except ValueError:
            yield chunk
            raise
    yield chunk


def _check_source_column(table: Table, layout: SourceLayout, lines: Lines) -> None:
    """Speak up where the first column, taken by default, may not be the whole source."""
    if table.is_chosen:
        return
    widths = {number: len(row) for number, row in table.first_rows.items()}
    is_ragged_csv = table.format in ("csv", "semicolons") and len(set(widths.values())) > 1
    if is_ragged_csv and layout.has_seen(_MARKS[table.format]):
        cause = f"{_MARKS[table.format]!r} may be a separator or part of the source, since the rows differ in length"
        advice = "Pass --format tsv to take whole lines, or --source-column 1"
        raise lines.error(f"{cause}. {advice}", max(widths, key=widths.__getitem__))
    trained_on = layout.remembered.numbers[0] if layout.remembered.numbers else 1
    if 1 < trained_on <= max(widths.values(), default=0):
        advice = f"pass --source-column {trained_on} for the one that the model was trained on"
        print(f"{lines.name}: took the first column; {advice}", file=sys.stderr)
