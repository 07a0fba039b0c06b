"""Tokens to ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Self

SPECIAL_NAMES = ("<pad>", "<s>", "</s>", "<unk>")
PAD, START, END, UNKNOWN = range(len(SPECIAL_NAMES))


class Vocabulary:
    """The tokens of some sequences, most frequent first, after four special ids: PAD, START, END and UNKNOWN.

    A string is a sequence of characters. Text that looks like a special token is an ordinary token.
    """

    PAD, START, END, UNKNOWN = PAD, START, END, UNKNOWN

    def __init__(self, sequences: Iterable[Iterable[str]], *, min_count: int = 1, max_size: int | None = None) -> None:
        counts = Counter(chain.from_iterable(sequences)).most_common(max_size)
        self.tokens = [token for token, count in counts if count >= min_count]
        self._ids = {token: i for i, token in enumerate(self.tokens, len(SPECIAL_NAMES))}
        self._names = [*SPECIAL_NAMES, *self.tokens]

    @classmethod
    def from_tokens(cls, tokens: Sequence[str]) -> Self:
        """The vocabulary whose `tokens` are these, in this order."""
        if len(set(tokens)) != len(tokens):
            raise ValueError("a vocabulary's tokens must be distinct")
        return cls([tokens])

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, token: str) -> bool:
        return token in self._ids

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """An id for each token: UNKNOWN for one that was never seen."""
        return [self._ids.get(token, UNKNOWN) for token in tokens]

    def decode(self, ids: Iterable[int]) -> list[str]:
        """A token for each id."""
        ids = list(ids)
        if ids and not 0 <= min(ids) <= max(ids) < len(self._names):
            raise IndexError(
                f"id {min(ids) if min(ids) < 0 else max(ids)} is out of range for a vocabulary of {len(self)}"
            )
        return [self._names[i] for i in ids]
