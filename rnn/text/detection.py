"""Tells a file's format from its name and its first lines, or asks."""

import re
from collections import Counter
from collections.abc import Sequence

from rnn.text.columns import is_header
from rnn.text.formats import Row, sample_rows
from rnn.text.tokenizers import are_symbols

NEARLY_ALL = 0.9
_JSON_RECORD = re.compile(r'\{\s*".*\}|\[\s*".*"\s*\]')
_TSV_FIELD = re.compile(r'"((?:[^"\t]|"")*)"(?![^\t\r\n])|([^\t\r\n]+)')  # quoted, or else bare
_NUMBER = re.compile(r"[-\d. ]+")
_SEPARATOR = re.compile("[|:=>,;→]|-$")


class UnclearFormatError(ValueError):
    """Commas and semicolons fit a file equally well."""


def extension(name: str) -> str:
    """The extension of "a.CSV.gz" is "csv"."""
    return re.sub(r"\.(gz|bz2|xz)$", "", name.lower()).rpartition(".")[2]


def is_tab_separated(sample: Sequence[str]) -> bool:
    """Whether at least half of the lines that are not blank have a tab."""
    has_tab = ["\t" in line for line in sample if line.strip()]
    return 2 * sum(has_tab) >= len(has_tab)


def detect_format(name: str, sample: Sequence[str], known_names: Sequence[str]) -> str:
    """One of FORMATS. `known_names` are column names to look for besides the common ones."""
    lines, kind = [line for line in sample if line.strip()], extension(name)
    if kind in ("jsonl", "ndjson", "json") or (lines and _JSON_RECORD.fullmatch(lines[0].strip())):
        return "jsonl"
    if kind in ("dict", "dic", "lex"):
        return "lexicon"
    if kind == "csv":
        has_tabs = _regular_share(lines, "quoted-tsv") > 0.5
        return "quoted-tsv" if has_tabs else _comma_or_semicolon(name, lines, known_names) or "csv"
    if not is_tab_separated(lines):
        if format := _comma_or_semicolon(name, lines, known_names):
            return format
        if _is_lexicon(sample_rows(lines, "lexicon")):
            return "lexicon"
    return "quoted-tsv" if _was_exported_with_quotes("".join(lines)) else "tsv"


def _regular_share(lines: Sequence[str], format: str) -> float:
    """The share of the rows that have the usual number of fields, which is two or more."""
    widths = Counter(map(len, sample_rows(lines, format)))
    return max((count / widths.total() for width, count in widths.items() if width > 1), default=0.0)


def _comma_or_semicolon(name: str, lines: Sequence[str], known_names: Sequence[str]) -> str | None:
    """Spreadsheets write semicolons where the decimal mark is a comma."""
    shares = {format: _regular_share(lines, format) for format in ("csv", "semicolons")}
    best = max(shares.values())
    if not best or (best < NEARLY_ALL and extension(name) != "csv"):
        return None
    fitting = [format for format, share in shares.items() if share >= min(best, NEARLY_ALL)]
    with_header = [format for format in fitting if is_header(sample_rows(lines, format)[0], known_names)]
    if len(with_header or fitting) > 1:
        raise UnclearFormatError(
            f"{name}: both commas and semicolons could separate the columns of {lines[0].strip()[:80]!r}. "
            "Pass --format csv or --format semicolons, or --format tsv if neither does"
        )
    return (with_header or fitting)[0]


def _is_lexicon(rows: Sequence[Row]) -> bool:
    """Whether a word is followed by phonemes: not by more words, nor by a separator as in `cat = K AE T`."""
    entries = [(row[0], row[-1].split()) for row in rows if len(row) > 1]
    phonemes = Counter(phoneme for _, own in entries for phoneme in own)
    separated = sum(bool(_SEPARATOR.search(word + own[0])) for word, own in entries)
    return phonemes.total() >= 2 * len(rows) and 2 * separated < len(entries) and are_symbols(phonemes)


def _was_exported_with_quotes(text: str) -> bool:
    """Whether tab-separated text has its quote marks just where a program would put them."""
    fields = _TSV_FIELD.findall(text)
    quoted, bare = [inside for inside, _ in fields if inside], [field for _, field in fields if field]
    if not quoted or any('"' in field for field in bare):
        return False
    has_line_break = any("\n" in field or "\r" in field for field in quoted)
    is_all_text_quoted = all(map(_NUMBER.fullmatch, bare))
    is_like_excel = all("," in field or '"' in field for field in quoted) and not any("," in field for field in bare)
    return has_line_break or is_all_text_quoted or is_like_excel
