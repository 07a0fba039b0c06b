"""Pairs of a source and a target: reading them from a file, grouping them and holding some out."""

import os
import random
from collections.abc import Sequence

from rnn.text.columns import Column, Columns
from rnn.text.lines import open_lines
from rnn.text.table import Layout, Table
from rnn.text.tokenizers import normalize

Pair = tuple[str, str]

MAX_SYMBOLS = 2000
"""The most characters in one source or target."""


def checked_text(text: str, where: str) -> str:
    """`text` in normal form, or an error if it is too long."""
    text = normalize(text)
    if len(text) > MAX_SYMBOLS:
        raise ValueError(f"{where}: {len(text):,} characters is more than the limit of {MAX_SYMBOLS:,}")
    return text


def read_pairs(
    path: str | os.PathLike[str],
    skip_lines: int | None = None,
    *,
    source_column: Column | None = None,
    target_column: Column | None = None,
    encoding: str | None = None,
    format: str | None = None,
) -> list[Pair]:
    """The sources and targets of a TSV, CSV, JSON Lines or lexicon file, which may be compressed.

    The arguments are the command line's options. A column is a number from 1, or a name in the header; a file with
    more than two needs them. A header that is skipped is reported on standard error. An unclear file raises.
    """
    return read_pairs_and_columns(path, Layout(skip_lines, source_column, target_column, encoding, format))[0]


def read_pairs_and_columns(path: str | os.PathLike[str], layout: Layout) -> tuple[list[Pair], Columns]:
    """The pairs of a file, and where they stood in it."""
    pairs = []
    with open_lines(path, layout.encoding, is_streamed=False) as lines:
        table = Table(lines, layout, has_target=True)
        for fields in filter(None, table):
            where = f"{lines.name}, line {lines.number}"
            source, target = checked_text(fields[0], where), checked_text(fields[1], where)
            if source and target:
                pairs.append((source, target))
            else:
                raise lines.error(_explain_missing(source, table.format))
    if not pairs:
        raise ValueError(f"{lines.name} holds no pairs")
    return pairs, table.columns


def _explain_missing(source: str, format: str) -> str:
    cause = f"there is no {'target' if source else 'source'}; each line needs a source and a target"
    if format == "tsv" and '"' in source:
        return f"{cause}. If a line break stands inside quote marks, pass --format quoted-tsv"
    return f"{cause}. The file was read as --format {format}"


def describe_first(pairs: Sequence[Pair]) -> str:
    """A line from which the user can see whether a file was read as intended."""
    return f"the first pair is {pairs[0][0][:60]!r} -> {pairs[0][1][:60]!r}"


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
