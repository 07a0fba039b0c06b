"""Ways to split text into tokens and join them again. Runs of white space count as one space."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

CASES: dict[str, Callable[[str], str]] = {"lower": str.lower, "upper": str.upper}


class Tokenizer(NamedTuple):
    split: Callable[[str], list[str]]
    join: Callable[[Sequence[str]], str]


def normalize(text: str) -> str:
    """The one form of text that looks the same: composed accents, and single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _split_letters(text: str) -> list[str]:
    """Accents come apart from their letters, and so do the letters of a Korean syllable."""
    return list(unicodedata.normalize("NFD", text))


def _join_letters(tokens: Sequence[str]) -> str:
    return unicodedata.normalize("NFC", "".join(tokens))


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
    "letters": Tokenizer(_split_letters, _join_letters),
    "spaces": Tokenizer(str.split, " ".join),
    "words": Tokenizer(_split_words, _join_words),
}


def are_symbols(counts: Counter[str]) -> bool:
    """Whether these tokens are few and short, as phonemes are and words are not."""
    if len(counts) > 300:
        return False
    return sum(len(_split_letters(token)) * count for token, count in counts.items()) <= 2.5 * counts.total()


def _splits_well_at_spaces(texts: Sequence[str]) -> bool:
    if 2 * sum(" " in text for text in texts) <= len(texts):
        return False
    # A few texts settle it for phonemes. Only words need to be counted in full.
    if are_symbols(Counter(" ".join(texts[:: len(texts) // 5000 + 1]).split())):
        return True
    distinct = set(texts)
    counts = Counter(word for text in distinct for word in text.split())
    # A word that occurs once would be unknown if its text were held out.
    unknown_share = sum(count == 1 for count in counts.values()) / counts.total()
    # Sentences are slow to learn letter by letter, and survive an unknown word. A name or a phrase does not.
    are_sentences = counts.total() >= 3 * len(distinct)
    return unknown_share <= (0.33 if are_sentences else 0.02)


def default_tokenizer(texts: Sequence[str]) -> str:
    """The largest tokens of which held-out text would leave few unknown."""
    if _splits_well_at_spaces(texts):
        return "spaces"
    characters = set("".join(texts))
    korean_syllables = sum("가" <= character <= "힣" for character in characters)
    return "letters" if 4 * korean_syllables > len(characters) else "chars"


def only_case(texts: Sequence[str]) -> str | None:
    """The key in CASES of the one letter case that the texts have, if they have just one."""
    joined = "".join(texts)
    return "lower" if joined.islower() else "upper" if joined.isupper() else None
