"""An encoder-decoder together with its tokenizers and vocabularies."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import minigrad as mg
from rnn.data.batching import batch_edges, pad
from rnn.data.vocabulary import Vocabulary
from rnn.recurrence.layers import GRU, LSTM, RNN, Recurrent
from rnn.seq2seq import attention
from rnn.seq2seq.beam import beam_search
from rnn.seq2seq.decoder import Decoder
from rnn.seq2seq.model import Encoder, Seq2Seq
from rnn.seq2seq.sampling import greedy
from rnn.text.columns import Columns
from rnn.text.pairs import MAX_SYMBOLS, Pair, checked_text, references
from rnn.text.tokenizers import CASES, TOKENIZERS, normalize
from rnn.training.metrics import ErrorRates, error_rates

LAYERS = {"lstm": LSTM, "gru": GRU, "rnn": RNN}
ATTENTIONS: dict[str, Callable[[int], attention.Attention | None]] = {
    "general": lambda size: attention.GeneralAttention(size, size),
    "additive": lambda size: attention.AdditiveAttention(size, size),
    "dot": lambda size: attention.DotAttention(),
    "scaled-dot": lambda size: attention.ScaledDotAttention(),
    "none": lambda size: None,
}
LARGEST = {"embedding_size": 8192, "hidden_size": 8192, "layers": 32, "feature_size": 8192}
BATCH_ROWS, BATCH_TOKENS, MAX_BEAM = 1024, 32768, 1000


@dataclass(frozen=True)
class Architecture:
    """A bidirectional encoder with `hidden_size / 2` units each way, and a decoder with `hidden_size`."""

    cell: str = "lstm"
    embedding_size: int = 32
    hidden_size: int = 256
    layers: int = 1
    attention: str = "dot"
    feature_size: int = 128
    input_feeding: bool = False
    tie_embeddings: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name, largest in LARGEST.items():
            if not isinstance(size := getattr(self, name), int) or not 1 <= size <= largest:
                raise ValueError(f"{name} must be a whole number from 1 to {largest}, not {size!r}")
        if not isinstance(self.input_feeding, bool) or not isinstance(self.tie_embeddings, bool):
            raise ValueError("input_feeding and tie_embeddings must be true or false")
        if self.hidden_size % 2:
            raise ValueError(f"hidden_size must be even, since each direction has half of it, not {self.hidden_size}")
        if self.cell not in LAYERS or self.attention not in ATTENTIONS:
            raise ValueError(f"there is no {self.cell!r} cell with {self.attention!r} attention")
        if self.input_feeding and self.attention == "none":
            raise ValueError("input feeding needs attention")

    def fewest_weights(self, source_size: int, target_size: int) -> int:
        """A lower bound on the number of weights, within a small factor of it."""
        features = self.hidden_size if self.attention == "none" else self.feature_size
        output = features * (self.embedding_size if self.tie_embeddings else target_size)
        output *= not self.tie_embeddings or features != self.embedding_size
        inputs = self.embedding_size + self.layers * self.hidden_size + features * (self.attention != "none")
        return (source_size + target_size) * self.embedding_size + inputs * self.hidden_size + output

    def build(self, source_size: int, target_size: int) -> Seq2Seq:
        width, hidden, dropout = self.embedding_size, self.hidden_size, self.dropout

        def layer(input_size: int, hidden_size: int, bidirectional: bool = False) -> Recurrent:
            stack = LAYERS[self.cell](input_size, hidden_size, self.layers, bidirectional=bidirectional)
            stack.dropout.p = dropout  # even with one layer, where it does nothing: stored runs list every rate
            return stack

        encoder = Encoder(
            mg.nn.Embedding(source_size, width),
            layer(width, hidden // 2, bidirectional=True),
            dropout=dropout,
        )
        decoder = Decoder(
            mg.nn.Embedding(target_size, width),
            layer(width + self.feature_size * self.input_feeding, hidden),
            ATTENTIONS[self.attention](hidden),
            input_feeding=self.input_feeding,
            feature_size=None if self.attention == "none" else self.feature_size,
            tie_embeddings=self.tie_embeddings,
            dropout=dropout,
        )
        return Seq2Seq(encoder, decoder)


class Side(NamedTuple):
    """How the sources, or the targets, become ids."""

    tokenizer: str
    vocabulary: Vocabulary
    case: str | None = None
    """The key in CASES of the letter case that text is given first."""

    def split(self, text: str) -> list[str]:
        if self.case and (folded := CASES[self.case](text)) != text:
            text = normalize(folded)
        return TOKENIZERS[self.tokenizer].split(text)

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(self.split(text))

    def decode(self, ids: Sequence[int]) -> str:
        return TOKENIZERS[self.tokenizer].join(self.vocabulary.decode(ids))

    def unknown(self, texts: Sequence[str]) -> list[str]:
        """The texts' tokens that are not in the vocabulary, with repeats."""
        return [token for text in texts for token in self.split(text) if token not in self.vocabulary]

    def has_seen(self, character: str) -> bool:
        """Whether the training texts had this character."""
        is_split_at = character == " " and self.tokenizer in ("spaces", "words")
        return is_split_at or any(character in token for token in self.vocabulary.tokens)


class Prediction(NamedTuple):
    text: str
    score: float
    """The log-probability, after any length penalty."""
    cut_off: bool


class Alignment(NamedTuple):
    """The arguments of `rnn.plots.alignment`."""

    weights: np.ndarray
    """(target tokens, source tokens)"""
    source: list[str]
    target: list[str]


class TextModel:
    """Maps text to text. A target may have 10 tokens, and `length_ratio` more for each source token.

    Symbols that the model never saw in training give a `UserWarning`, unless a method is told to be `quiet`.
    """

    def __init__(self, architecture: Architecture, source: Side, target: Side, length_ratio: float) -> None:
        self.architecture, self.source, self.target, self.length_ratio = architecture, source, target, length_ratio
        self.network = architecture.build(len(source.vocabulary), len(target.vocabulary))
        self.columns = Columns()

    def search(
        self, texts: Sequence[str], beam: int = 1, nbest: int = 1, length_penalty: float = 0.0, *, quiet: bool = False
    ) -> list[list[Prediction]]:
        """Up to `nbest` predictions for each text, best first. An empty text gives an empty prediction."""
        return self._search(texts, beam, nbest, length_penalty, quiet)

    def _encode(self, texts: Sequence[str], quiet: bool, stacklevel: int) -> list[list[int]]:
        """The sources' ids. `stacklevel` leads from here to the user's call."""
        texts = [checked_text(text, f"text {i + 1}") for i, text in enumerate(texts)]
        encoded = [self.source.encode(text) for text in texts]
        if not quiet and any(Vocabulary.UNKNOWN in ids for ids in encoded):
            examples = ", ".join(map(repr, list(dict.fromkeys(self.source.unknown(texts)))[:5]))
            warnings.warn(f"unknown symbols in the input, such as {examples}", stacklevel=stacklevel)
        return encoded

    def _search(
        self, texts: Sequence[str], beam: int, nbest: int, length_penalty: float, quiet: bool
    ) -> list[list[Prediction]]:
        if isinstance(texts, str):
            raise TypeError("give a list of texts, even if there is only one")
        if not 1 <= nbest <= beam <= MAX_BEAM:
            raise ValueError(f"need 1 <= nbest <= beam <= {MAX_BEAM}, but nbest is {nbest} and beam is {beam}")
        encoded = self._encode(texts, quiet, stacklevel=4)
        results = [[] if ids else [Prediction("", 0.0, False)] for ids in encoded]
        order = sorted((i for i, ids in enumerate(encoded) if ids), key=lambda i: len(encoded[i]))
        sizes = np.array([len(encoded[i]) for i in order])
        for start, stop in pairwise(batch_edges(sizes, math.ceil(BATCH_ROWS / beam), BATCH_TOKENS // beam)):
            ids, lengths = pad([encoded[i] for i in order[start:stop]])
            decoding = self.network.decoding(ids, lengths, self._limits(lengths))
            if beam == 1 and not length_penalty:
                found = [[hypothesis] for hypothesis in greedy(decoding)]
            else:
                found = beam_search(decoding, beam, nbest=nbest, length_penalty=length_penalty)
            for i, best in zip(order[start:stop], found):
                results[i] = [Prediction(self.target.decode(h.tokens), h.score, h.cut_off) for h in best]
        return results

    def predict(
        self, texts: Sequence[str], beam: int = 1, length_penalty: float = 0.0, *, quiet: bool = False
    ) -> list[str]:
        """The best target for each text: greedy, unless `beam` is above 1."""
        return [best[0].text for best in self._search(texts, beam, 1, length_penalty, quiet)]

    def align(self, text: str) -> Alignment:
        """The greedy prediction for `text`, with the source tokens that the decoder looked at for each of its own."""
        if self.architecture.attention == "none" or not (text := checked_text(text, "the text")):
            raise ValueError("an alignment needs a text, and a model with attention")
        source, lengths = pad(self._encode([text], quiet=False, stacklevel=3))
        (best,) = greedy(self.network.decoding(source, lengths, self._limits(lengths)))
        with mg.nn.inference():
            weights = self.network(source, lengths, *pad([best.tokens])).attention
        return Alignment(weights.numpy()[0, :-1], self.source.split(text), self.target.vocabulary.decode(best.tokens))

    def _limits(self, lengths: np.ndarray) -> np.ndarray:
        return np.minimum(self.length_ratio * lengths, MAX_SYMBOLS).astype(np.int64) + 10

    def evaluate(
        self, pairs: Sequence[Pair], beam: int = 1, length_penalty: float = 0.0, *, quiet: bool = False
    ) -> ErrorRates:
        """Error rates over the distinct sources. A repeated source gives alternative references."""
        wanted, split = references(pairs), self.target.split
        predictions = [best[0].text for best in self._search(list(wanted), beam, 1, length_penalty, quiet)]
        options = [[split(checked_text(text, "a reference")) for text in texts] for texts in wanted.values()]
        return error_rates([split(" ".join(text.split())) for text in predictions], options)
