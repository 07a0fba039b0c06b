"""Notices title and header rows at the top of a pairs file. Nothing is skipped on a guess: the reader asks."""

import re
import unicodedata
from collections.abc import Sequence

MOST_HEADINGS, FEWEST_TO_COMPARE = 5, 20
COLUMN_NAMES = re.compile(
    r"(?:(?:source|target|src|tgt|trg|input|output|word|text|sentence|phrase|grapheme|phoneme|phone|ipa|spelling"
    r"|pronunciation|transcription|transliteration|translation|label|question|answer|lemma|form|original|column|col"
    r"|english|french|german|spanish|en|fr|de|es)s?[ _\d]{0,3}){1,3}",
    re.IGNORECASE,
)


def _alphabets(text: str) -> set[tuple[str, str]]:
    """The script and the case of each letter."""
    return {(unicodedata.name(c, "").partition(" ")[0], unicodedata.category(c)) for c in set(text) if c.isalpha()}


def _is_foreign(pair: tuple[str, str], others: Sequence[tuple[str, str]]) -> bool:
    """Whether a field has a kind of letter that the rest of its column never has."""
    return any(_alphabets(pair[i]) - _alphabets("".join(other[i] for other in others)) for i in range(2))


def count_headings(pairs: Sequence[tuple[str, str]]) -> int:
    """How many of the first rows may not be data. A missing field is empty."""
    first = next((i for i, pair in enumerate(pairs[: MOST_HEADINGS + 1]) if all(pair)), None)
    if first is None:
        return 0
    named = [i + 1 for i in range(first, min(first + 2, len(pairs))) if all(map(COLUMN_NAMES.fullmatch, pairs[i]))]
    rest = [pair for pair in pairs[first + 1 :] if all(pair)]
    return max([first + (len(rest) >= FEWEST_TO_COMPARE and _is_foreign(pairs[first], rest)), *named])
