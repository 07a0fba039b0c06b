"""The encoder-decoder. The encoder's final state starts the decoder, so gradients join the two."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, TensorLike, tree
from minigrad.nn import Dropout, Embedding, Linear, Module
from rnn.attention import Attention, Memory
from rnn.cells import Cell, prepare
from rnn.layers import Recurrent, as_layer
from rnn.search import Decoding
from rnn.state import LayerState
from rnn.vocabulary import END, PAD, START

States = tuple[tree.Tree, ...]
"""A cell state for each layer."""


def _lengths(ids: np.ndarray, lengths: ArrayLike | None) -> np.ndarray:
    if ids.ndim != 2:
        raise ValueError(f"token ids must have shape (batch, time), not {ids.shape}")
    return np.full(len(ids), ids.shape[1]) if lengths is None else mg.check_lengths(lengths, *ids.shape)


def _without_padding(tokens: TensorLike, lengths: ArrayLike | None) -> np.ndarray:
    """The ids with 0 for their padding, which may hold anything."""
    ids = np.asarray(tokens)
    return np.where(_lengths(ids, lengths)[:, None] > np.arange(ids.shape[-1]), ids, 0)


def _joined(state: LayerState) -> States:
    """Each layer's state, with its two directions side by side."""
    if not state.backward:
        return state.forward
    return tree.map(lambda *both: mg.concat(both, axis=-1), state.forward, state.backward)


class Encoder(Module):
    """Embeds tokens and runs a layer, or a cell, over them."""

    def __init__(self, embedding: Embedding, layer: Recurrent | Cell, *, dropout: float = 0.0) -> None:
        self.embedding, self.layer, self.dropout = embedding, as_layer(layer), Dropout(dropout)

    def forward(self, source: TensorLike, lengths: ArrayLike | None = None) -> tuple[Tensor, LayerState]:
        """Token ids (batch, time) -> outputs (batch, time, size) and the final state."""
        return self.layer(self.dropout(self.embedding(_without_padding(source, lengths))), lengths=lengths)


class Decoded(NamedTuple):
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

    def _logits(self, features: Tensor) -> Tensor:
        features = features if self.project is None else self.project(features)
        # Embeddings start with variance 1, which is far too much for an output projection.
        return self.output(features if self._scale is None else features * self._scale)

    def _advance(self, embedded: Tensor, carried: Any, memory: Memory | None) -> tuple[Any, Any]:
        states, fed = carried
        output, states = self.layer.step(embedded if fed is None else mg.concat([embedded, fed], axis=-1), states)
        features, weights = self._features(output, memory)
        return (features, weights), (states, None if fed is None else features)

    def _begin(self, state: Any, batch: int) -> tuple[States, Tensor | None]:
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
        if not 0 <= teacher_forcing <= 1:
            raise ValueError(f"teacher_forcing must be between 0 and 1, not {teacher_forcing}")
        ids, prepared = _without_padding(tokens, lengths), self._memory(memory, memory_lengths)
        if teacher_forcing < 1:
            return self._guessing(ids, state, lengths, prepared, teacher_forcing, eager)
        embedded = self.dropout(self.embedding(ids))
        if self.input_feeding:
            (features, weights), (states, _) = mg.scan(
                lambda x, carried: self._advance(x, carried, prepared),
                embedded,
                self._begin(state, len(ids)),
                lengths=lengths,
                eager=eager,
            )
            return Decoded(self._logits(features), LayerState(states), weights)
        # Nothing feeds back from attention, so all steps can attend at once.
        outputs, state = self.layer(embedded, state, lengths=lengths, eager=eager)
        features, weights = self._features(outputs, prepared)
        return Decoded(self._logits(features), state, weights)

    def _guessing(
        self, ids: np.ndarray, state: Any, lengths: ArrayLike | None, memory: Memory | None, ratio: float, eager: bool
    ) -> Decoded:
        def step(inputs: Any, carried: Any) -> tuple[Any, Any]:
            (token, is_forced), (inner, guess) = inputs, carried
            embedded = self.dropout(self.embedding(mg.where(is_forced, token, guess)))
            (features, weights), inner = self._advance(embedded, inner, memory)
            logits = self._logits(features)
            return (logits, weights), (inner, mg.argmax(logits, axis=-1))

        device = self.embedding.weight.device
        forced = (mg.rand(ids.shape, device=device) < ratio) | (np.arange(ids.shape[1]) == 0)
        carried = self._begin(state, len(ids)), mg.zeros(len(ids), mg.int64, device)
        (logits, weights), ((states, _), _) = mg.scan(step, (ids, forced), carried, lengths=lengths, eager=eager)
        return Decoded(logits, LayerState(states), weights)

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
    ) -> Decoding:
        """Where `greedy`, `sample` and `beam_search` start from. `batch_size` counts only with no `state`."""
        given = tree.leaves(self.layer.checked_state(state).forward)
        batch = len(given[0]) if given else batch_size if memory is None else len(memory)
        banned = tuple({self.start, self.padding} - {self.end, None})
        with mg.nn.inference():
            carried, prepared = self._begin(state, batch), self._memory(memory, memory_lengths)
        return Decoding(self.step, carried, self.start, self.end, max_length, prepared, banned)  # type: ignore[arg-type]


class Bridge(Module):
    """Starts a decoder whose state differs from the encoder's in size, depth or kind: each of its float
    tensors is tanh(W s + b), where s is all of the encoder's top layer's final state."""

    def __init__(self, encoded: LayerState, wanted: States) -> None:
        size = self._flat(encoded).shape[-1]
        self._wanted = tree.map(lambda t: t.numpy(), wanted)
        floats = [t for t in tree.leaves(wanted) if t.dtype.kind == "f"]
        self.maps = [Linear(size, t.size).astype(t.dtype).to(t.device) for t in floats]

    @staticmethod
    def _flat(state: LayerState) -> Tensor:
        parts = tree.leaves((state.forward[-1:], state.backward[-1:]))
        return mg.concat([t.reshape(len(t), math.prod(t.shape[1:])) for t in parts if t.dtype.kind == "f"], axis=-1)

    def forward(self, encoded: LayerState) -> LayerState:
        flat, maps = self._flat(encoded), iter(self.maps)

        def start(like: np.ndarray) -> Tensor:
            shape = (len(flat), *like.shape[1:])
            return (
                mg.tanh(next(maps)(flat)).reshape(shape)
                if like.dtype.kind == "f"
                else mg.broadcast_to(mg.tensor(like, device=flat.device), shape)
            )

        return LayerState(tree.map(start, self._wanted))


class Seq2Seq(Module):
    """An encoder and a decoder. The encoder's final state, directions side by side, is the decoder's first.
    If their shapes differ a learned `Bridge` joins them, or pass any `bridge(LayerState) -> LayerState`."""

    def __init__(
        self, encoder: Encoder, decoder: Decoder, bridge: Callable[[LayerState], LayerState] | None = None
    ) -> None:
        self.encoder, self.decoder, self.bridge = encoder, decoder, bridge
        with mg.nn.inference():
            outputs, encoded = encoder(np.zeros((1, 0), np.int64))
        query, wanted = decoder.example_step()
        if decoder.attention and (size := decoder.attention.memory_size or query.shape[-1]) != outputs.shape[-1]:
            raise ValueError(f"the attention reads a memory of size {size}, but the encoder gives {outputs.shape[-1]}")
        forward, backward, wanted_shapes = tree.map(
            lambda t: list(t.shape), (encoded.forward, encoded.backward, wanted)
        )
        can_join = not backward or (forward == backward and all(len(shape) > 1 for shape in tree.leaves(forward)))
        if bridge is None and not (can_join and tree.map(lambda t: list(t.shape), _joined(encoded)) == wanted_shapes):
            self.bridge = Bridge(encoded, decoder._begin(None, 1)[0])

    def _encode(self, source: TensorLike, lengths: ArrayLike | None) -> tuple[Tensor, LayerState]:
        outputs, state = self.encoder(source, lengths)
        return outputs, LayerState(_joined(state)) if self.bridge is None else self.bridge(state)

    def forward(
        self,
        source: TensorLike,
        source_lengths: ArrayLike | None,
        target: TensorLike,
        target_lengths: ArrayLike | None,
        *,
        teacher_forcing: float = 1.0,
        eager: bool = False,
    ) -> Decoded:
        """Predict `target` (batch, time) from `source` (batch, positions). Neither holds special tokens. The
        logits are (batch, time + 1, vocabulary size): one step for each target token and one for the end."""
        memory, state = self._encode(source, source_lengths)
        ids = np.asarray(target)
        lengths = _lengths(ids, target_lengths) + 1
        return self.decoder(
            np.insert(ids, 0, self.decoder.start, axis=1),
            state,
            lengths=lengths,
            memory=memory,
            memory_lengths=source_lengths,
            teacher_forcing=teacher_forcing,
            eager=eager,
        )

    def loss(
        self,
        source: TensorLike,
        source_lengths: ArrayLike | None,
        target: TensorLike,
        target_lengths: ArrayLike | None,
        *,
        label_smoothing: float = 0.0,
        teacher_forcing: float = 1.0,
    ) -> Tensor:
        """The mean cross-entropy (0-d) of the real target tokens and the end tokens."""
        logits = self(source, source_lengths, target, target_lengths, teacher_forcing=teacher_forcing).logits
        ids = np.asarray(target)
        ends, steps = _lengths(ids, target_lengths)[:, None], np.arange(ids.shape[1] + 1)
        wanted = np.where(steps < ends, np.insert(ids, ids.shape[1], 0, axis=1), self.decoder.end)
        return mg.nn.cross_entropy(logits, wanted, label_smoothing=label_smoothing, mask=steps <= ends)

    def decoding(
        self, source: TensorLike, lengths: ArrayLike | None = None, max_length: ArrayLike | None = None
    ) -> Decoding:
        """Encode `source` (batch, positions) for `greedy`, `sample` or `beam_search`, with dropout off. By
        default a row may have 10 tokens and 3 more for each of its own source tokens."""
        with mg.nn.inference():
            memory, state = self._encode(source, lengths)
            limit = 3 * _lengths(np.asarray(source), lengths) + 10 if max_length is None else max_length
            return self.decoder.decoding(state, max_length=limit, memory=memory, memory_lengths=lengths)
