"""Error rates against one or more references."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

Tokens = Sequence[Hashable]


class ErrorRates(NamedTuple):
    """The share of wrong sequences, and the edits for each token."""

    sequence: float
    """The share of predictions that match none of their references. For pronunciations: word error."""
    token: float
    """Edits to the nearest reference, for each of its tokens. For pronunciations: phoneme error."""

    def __str__(self) -> str:
        return f"sequence error {self.sequence:.2%}, token error {self.token:.2%}"


def error_rates(predictions: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> ErrorRates:
    """Compare each predicted sequence of tokens with its own list of acceptable ones."""
    from rapidfuzz.distance import Levenshtein  # imported late: only scoring needs it

    if not predictions or len(predictions) != len(references) or not all(map(len, references)):
        raise ValueError(f"each of the {len(predictions)} predictions, one or more, needs a list of references")
    if any(
        isinstance(options, str) or isinstance(options[0], str) != isinstance(p, str)
        for p, options in zip(predictions, references)
    ):
        raise TypeError("give a list of references for each prediction, even where there is only one")
    nearest = [
        min((Levenshtein.distance(prediction, option), len(option)) for option in options)
        for prediction, options in zip(predictions, references)
    ]
    edits, lengths = zip(*nearest)
    return ErrorRates(sum(map(bool, edits)) / len(edits), sum(edits) / max(sum(lengths), 1))
