"""The decoder: predicts each token from those before it, and from an encoder's outputs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, TensorLike, tree
from minigrad.nn import Dropout, Embedding, Linear, Module
from rnn.data.batching import lengths_of, without_padding
from rnn.data.vocabulary import END, PAD, START
from rnn.recurrence.cells import Cell, prepare
from rnn.recurrence.layers import Recurrent, as_layer
from rnn.recurrence.state import LayerState
from rnn.seq2seq.attention import Attention, Memory
from rnn.seq2seq.decoding import Decoding

States = tuple[tree.Tree, ...]
"""A cell state for each layer."""
Features = tuple[Tensor, LayerState, Tensor | None]
"""A `Decoded`, before the projection to logits."""


class Decoded(NamedTuple):
    """What a decoder computes for given tokens."""

    logits: Tensor
    """(batch, time, vocabulary size). They mean nothing at padded steps."""
    state: LayerState
    attention: Tensor | None
    """The attention weights (batch, time, source positions)."""


class Decoder(Module):
    """Predicts each token from those before it. With no encoder it is a language model.

    attention: reads the encoder's outputs. tanh(W [output, context]) then predicts the token.
    input_feeding: that vector is also joined to the next step's input, so the layer's input size must be
        `embedding_dim + feature_size`.
    feature_size: the size of that vector. By default it is the layer's output size, or with `tie_embeddings`
        and no input feeding, the embeddings' size.
    tie_embeddings: the output projection shares the embedding's weight.
    start, end, padding: the ids of the special tokens.
    """

    def __init__(
        self,
        embedding: Embedding,
        layer: Recurrent | Cell,
        attention: Attention | None = None,
        *,
        input_feeding: bool = False,
        feature_size: int | None = None,
        tie_embeddings: bool = False,
        dropout: float = 0.0,
        start: int = START,
        end: int = END,
        padding: int | None = PAD,
    ) -> None:
        if attention is None and (input_feeding or feature_size):
            raise ValueError("input_feeding and feature_size need attention")
        self.embedding, self.layer, self.attention = embedding, as_layer(layer), attention
        self.input_feeding, self.dropout = input_feeding, Dropout(dropout)
        self.start, self.end, self.padding = start, end, padding
        embedded = embedding.embedding_dim
        if input_feeding and not feature_size:
            feature_size = tree.leaves(self.layer.cells[-1].initial_state(1))[0].shape[-1]
        self._input_size = embedded + (feature_size or 0) * input_feeding
        size = self.example_step()[0].shape[-1]
        self.combine = None
        if attention is not None:
            joined, size = (
                size + (attention.memory_size or size),
                feature_size or (embedded if tie_embeddings else size),
            )
            self.combine = Linear(joined, size)
        # Tied embeddings need vectors of their own size to compare with.
        self.project = Linear(size, embedded, bias=False) if tie_embeddings and size != embedded else None
        self.output = Linear(embedded if tie_embeddings else size, embedding.num_embeddings)
        self.feature_size, self._scale = size, 1 / math.sqrt(embedded) if tie_embeddings else None
        if tie_embeddings:
            self.output.weight = embedding.weight

    def example_step(self) -> tuple[Tensor, States]:
        """The layer's output and states for one row of zeros, which show their shapes."""
        with mg.nn.inference():
            return self.layer.step(np.zeros((1, self._input_size), self.embedding.weight.dtype))

    def _features(self, output: Tensor, memory: Memory | None) -> tuple[Tensor, Tensor | None]:
        if self.attention is None or self.combine is None:
            return self.dropout(output), None
        context, weights = self.attention(output, memory)
        return self.dropout(mg.tanh(self.combine(mg.concat([output, context], axis=-1)))), weights

    def _projected(self, features: Tensor) -> Tensor:
        features = features if self.project is None else self.project(features)
        # Embeddings start with variance 1, which is far too much for an output projection.
        return features if self._scale is None else features * self._scale

    def _logits(self, features: Tensor) -> Tensor:
        return self.output(self._projected(features))

    def _advance(self, embedded: Tensor, carried: Any, memory: Memory | None) -> tuple[Any, Any]:
        states, fed = carried
        self.layer.check_step()
        output, states = self.layer.step(embedded if fed is None else mg.concat([embedded, fed], axis=-1), states)
        features, weights = self._features(output, memory)
        return (features, weights), (states, None if fed is None else features)

    def begin(self, state: Any, batch: int) -> tuple[States, Tensor | None]:
        """What a step carries: the layer's states and, with input feeding, the last features."""
        like = self.embedding.weight.dtype, self.embedding.weight.device
        blank, given = mg.zeros((batch, 1), *like), self.layer.checked_state(state).forward
        states = tuple(prepare(cell, blank, own)[1] for cell, own in zip(self.layer.cells, given))
        return states, mg.zeros((batch, self.feature_size), *like) if self.input_feeding else None

    def _memory(self, values: Tensor | None, lengths: ArrayLike | None) -> Memory | None:
        if self.attention is None:
            return None
        if values is None:
            raise ValueError("a decoder with attention needs the encoder's outputs as its memory")
        return self.attention.prepare(values, lengths)

    def forward(
        self,
        tokens: TensorLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        memory: Tensor | None = None,
        memory_lengths: ArrayLike | None = None,
        teacher_forcing: float = 1.0,
        eager: bool = False,
    ) -> Decoded:
        """Predict what follows each of `tokens` (batch, time), attending to `memory` (batch, positions, size).

        After the first step, each input is the given token with probability `teacher_forcing`, and otherwise
        the decoder's own last guess.
        """
        features, state, weights = self._run(tokens, state, lengths, memory, memory_lengths, teacher_forcing, eager)
        return Decoded(self._logits(features), state, weights)

    def loss(
        self,
        tokens: TensorLike,
        lengths: ArrayLike | None = None,
        state: Any = None,
        *,
        memory: Tensor | None = None,
        memory_lengths: ArrayLike | None = None,
        label_smoothing: float = 0.0,
        teacher_forcing: float = 1.0,
        eager: bool = False,
    ) -> Tensor:
        """The mean cross-entropy (0-d) of the real `tokens` (batch, time) and an end token after each row. They hold no
        special tokens."""
        inputs, steps = self.with_start(tokens, lengths)
        features, _, _ = self._run(inputs, state, steps, memory, memory_lengths, teacher_forcing, eager)
        times = np.arange(1, inputs.shape[1] + 1)
        wanted, real = np.where(times < steps[:, None], np.roll(inputs, -1, 1), self.end), times <= steps[:, None]
        return mg.nn.linear_cross_entropy(
            self._projected(features), self.output, wanted, None, label_smoothing, mask=real
        )

    def with_start(self, tokens: TensorLike, lengths: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        """The input (batch, time + 1) that predicts `tokens` (batch, time) and an end token, and its lengths."""
        ids = np.asarray(tokens)
        steps = lengths_of(ids, lengths) + 1
        return np.concatenate([np.full((len(ids), 1), self.start), ids], axis=1), steps

    def _run(
        self,
        tokens: TensorLike,
        state: Any,
        lengths: ArrayLike | None,
        memory: Tensor | None,
        memory_lengths: ArrayLike | None,
        teacher_forcing: float,
        eager: bool,
    ) -> Features:
        if not 0 <= teacher_forcing <= 1:
            raise ValueError(f"teacher_forcing must be between 0 and 1, not {teacher_forcing}")
        ids, prepared = without_padding(tokens, lengths), self._memory(memory, memory_lengths)
        if teacher_forcing < 1:
            return self._guessing(ids, state, lengths, prepared, teacher_forcing, eager)
        embedded = self.dropout(self.embedding(ids))
        if self.input_feeding:
            (features, weights), (states, _) = mg.scan(
                lambda x, carried: self._advance(x, carried, prepared),
                embedded,
                self.begin(state, len(ids)),
                lengths=lengths,
                eager=eager,
            )
            return features, LayerState(states), weights
        # Nothing feeds back from attention, so all steps can attend at once.
        outputs, state = self.layer(embedded, state, lengths=lengths, eager=eager)
        features, weights = self._features(outputs, prepared)
        return features, state, weights

    def _guessing(
        self, ids: np.ndarray, state: Any, lengths: ArrayLike | None, memory: Memory | None, ratio: float, eager: bool
    ) -> Features:
        def step(inputs: Any, carried: Any) -> tuple[Any, Any]:
            (token, is_forced), (inner, guess) = inputs, carried
            embedded = self.dropout(self.embedding(mg.where(is_forced, token, guess)))
            (features, weights), inner = self._advance(embedded, inner, memory)
            return (features, weights), (inner, mg.argmax(self._logits(features), axis=-1))

        device = self.embedding.weight.device
        forced = (mg.rand(ids.shape, device=device) < ratio) | (np.arange(ids.shape[1]) == 0)
        carried = self.begin(state, len(ids)), mg.zeros(len(ids), mg.int64, device)
        (features, weights), ((states, _), _) = mg.scan(step, (ids, forced), carried, lengths=lengths, eager=eager)
        return features, LayerState(states), weights

    def step(self, tokens: Tensor, carried: Any, memory: Memory | None) -> tuple[Tensor, Any]:
        """The step of a `Decoding`: the last tokens (batch,) -> logits (batch, vocabulary size)."""
        (features, _), carried = self._advance(self.dropout(self.embedding(tokens)), carried, memory)
        return self._logits(features), carried

    def decoding(
        self,
        state: Any = None,
        *,
        batch_size: int = 1,
        max_length: ArrayLike = 100,
        memory: Tensor | None = None,
        memory_lengths: ArrayLike | None = None,
        eager: bool = False,
    ) -> Decoding:
        """Where `greedy`, `sample` and `beam_search` start from. `batch_size` counts only with no `state`.
        A cell with side effects needs `eager`."""
        given = tree.leaves(self.layer.checked_state(state).forward)
        batch = len(given[0]) if given else batch_size if memory is None else len(memory)
        banned = tuple({self.start, self.padding} - {self.end, None})
        with mg.nn.inference():
            carried, prepared = self.begin(state, batch), self._memory(memory, memory_lengths)
        return Decoding(self.step, carried, self.start, self.end, max_length, prepared, banned, eager, True)  # type: ignore[arg-type]
