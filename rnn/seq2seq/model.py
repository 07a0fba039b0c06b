"""The encoder-decoder. The encoder's final state starts the decoder, so gradients join the two."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, TensorLike, tree
from minigrad.nn import Dropout, Embedding, Linear, Module
from rnn.data.batching import lengths_of, without_padding
from rnn.recurrence.cells import Cell
from rnn.recurrence.layers import Recurrent, as_layer
from rnn.recurrence.state import LayerState
from rnn.seq2seq.decoder import Decoded, Decoder, States
from rnn.seq2seq.decoding import Decoding


def _joined(state: LayerState) -> States:
    """Each layer's state, with its two directions side by side."""
    if not state.backward:
        return state.forward
    return tree.map(lambda *both: mg.concat(both, axis=-1), state.forward, state.backward)


class Encoder(Module):
    """Embeds tokens and runs a layer, or a cell, over them."""

    def __init__(self, embedding: Embedding, layer: Recurrent | Cell, *, dropout: float = 0.0) -> None:
        self.embedding, self.layer, self.dropout = embedding, as_layer(layer), Dropout(dropout)

    def forward(
        self, source: TensorLike, lengths: ArrayLike | None = None, *, eager: bool = False
    ) -> tuple[Tensor, LayerState]:
        """Token ids (batch, time) -> outputs (batch, time, size) and the final state."""
        return self.layer(self.dropout(self.embedding(without_padding(source, lengths))), lengths=lengths, eager=eager)


class Bridge(Module):
    """Starts a decoder whose state differs from the encoder's in size, depth or kind: each of its float
    tensors is tanh(W s + b), where s is all of the encoder's top layer's final state."""

    def __init__(self, encoded: LayerState, wanted: States) -> None:
        size = self._flat(encoded).shape[-1]
        self._nesting, self._wanted = tree.structure(wanted), [t.numpy() for t in tree.leaves(wanted)]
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

        return LayerState(tree.unflatten(self._nesting, map(start, self._wanted)))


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
        can_join = not backward or (forward == backward and all(t.ndim > 1 for t in tree.leaves(encoded.forward)))
        if bridge is None and not (can_join and tree.map(lambda t: list(t.shape), _joined(encoded)) == wanted_shapes):
            self.bridge = Bridge(encoded, decoder.begin(None, 1)[0])

    def _encode(self, source: TensorLike, lengths: ArrayLike | None, eager: bool) -> tuple[Tensor, LayerState]:
        outputs, state = self.encoder(source, lengths, eager=eager)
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
        memory, state = self._encode(source, source_lengths, eager)
        inputs, lengths = self.decoder.with_start(target, target_lengths)
        return self.decoder(
            inputs,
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
        eager: bool = False,
    ) -> Tensor:
        """The mean cross-entropy (0-d) of the real target tokens and the end tokens."""
        memory, state = self._encode(source, source_lengths, eager)
        return self.decoder.loss(
            target,
            target_lengths,
            state,
            memory=memory,
            memory_lengths=source_lengths,
            label_smoothing=label_smoothing,
            teacher_forcing=teacher_forcing,
            eager=eager,
        )

    def decoding(
        self,
        source: TensorLike,
        lengths: ArrayLike | None = None,
        max_length: ArrayLike | None = None,
        *,
        eager: bool = False,
    ) -> Decoding:
        """Encode `source` (batch, positions) for `greedy`, `sample` or `beam_search`, with dropout off. By
        default a row may have 10 tokens and 3 more for each of its own source tokens."""
        with mg.nn.inference():
            memory, state = self._encode(source, lengths, eager)
            limit = 3 * lengths_of(np.asarray(source), lengths) + 10 if max_length is None else max_length
            return self.decoder.decoding(state, max_length=limit, memory=memory, memory_lengths=lengths, eager=eager)
