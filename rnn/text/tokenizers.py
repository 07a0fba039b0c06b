"""Ways to split text into tokens and join them again. Runs of white space count as one space."""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple


class Tokenizer(NamedTuple):
    split: Callable[[str], list[str]]
    join: Callable[[Sequence[str]], str]


def normalize(text: str) -> str:
    """The one form of text that looks the same: composed accents, and single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"


def _split_words(text: str) -> list[str]:
    """Words and punctuation marks. A mark keeps the spaces beside it, which makes the split reversible."""
    tokens: list[str] = []
    previous = ""
    for character in text:
        if previous == " " and _is_mark(character) and not _has_mark(tokens[-1]):
            tokens.append(" " + character)
        elif character == " ":
            tokens[-1] += " " * _is_mark(previous)
        elif not previous or previous == " " or _is_mark(previous) or _is_mark(character):
            tokens.append(character)
        else:
            tokens[-1] += character
        previous = character
    return tokens


def _has_mark(token: str) -> bool:
    return len(token.strip()) == 1 and _is_mark(token.strip())


def _join_words(tokens: Sequence[str]) -> str:
    gaps = ["" if _has_mark(a) or _has_mark(b) else " " for a, b in pairwise(tokens)]
    return " ".join("".join(token + gap for token, gap in zip(tokens, [*gaps, ""])).split())


TOKENIZERS = {
    "chars": Tokenizer(list, "".join),
    "spaces": Tokenizer(str.split, " ".join),
    "words": Tokenizer(_split_words, _join_words),
}


def default_tokenizer(texts: Sequence[str]) -> str:
    """ "spaces" if most of the texts contain one, and otherwise "chars"."""
    return "spaces" if 2 * sum(" " in text for text in texts) > len(texts) else "chars"
