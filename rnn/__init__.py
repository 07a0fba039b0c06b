"""Recurrent cells, layers and encoder-decoders on minigrad. Sequences are (batch, time, features)."""

from rnn.data.batching import Batches, pad
from rnn.data.series import chunks, windows
from rnn.data.vocabulary import Vocabulary
from rnn.recurrence.cells import Cell, GRUCell, LayerNormLSTMCell, LSTMCell, LSTMState, PeepholeLSTMCell, RNNCell
from rnn.recurrence.layers import GRU, LSTM, RNN, Recurrent
from rnn.recurrence.state import LayerState, detach, summary
from rnn.recurrence.stream import Stream
from rnn.recurrence.unrolling import explain, unroll
from rnn.recurrence.wrappers import VariationalDropout, WithGates, WithState, Zoneout
from rnn.seq2seq.attention import (
    AdditiveAttention,
    Attention,
    DotAttention,
    GeneralAttention,
    Memory,
    ScaledDotAttention,
)
from rnn.seq2seq.beam import beam_search
from rnn.seq2seq.decoder import Decoded, Decoder
from rnn.seq2seq.decoding import Decoding, Hypothesis
from rnn.seq2seq.model import Bridge, Encoder, Seq2Seq
from rnn.seq2seq.sampling import greedy, sample
from rnn.text.pairs import read_pairs
from rnn.text.storage import load
from rnn.training.loop import fit
from rnn.training.metrics import ErrorRates, error_rates
from rnn.training.progress import Epoch

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdditiveAttention",
    "Attention",
    "Batches",
    "Bridge",
    "Cell",
    "Decoded",
    "Decoder",
    "Decoding",
    "DotAttention",
    "Encoder",
    "Epoch",
    "ErrorRates",
    "GRUCell",
    "GeneralAttention",
    "Hypothesis",
    "LSTMCell",
    "LSTMState",
    "LayerNormLSTMCell",
    "LayerState",
    "Memory",
    "PeepholeLSTMCell",
    "RNNCell",
    "Recurrent",
    "ScaledDotAttention",
    "Seq2Seq",
    "Stream",
    "VariationalDropout",
    "Vocabulary",
    "WithGates",
    "WithState",
    "Zoneout",
    "beam_search",
    "chunks",
    "detach",
    "error_rates",
    "explain",
    "fit",
    "greedy",
    "load",
    "pad",
    "read_pairs",
    "sample",
    "summary",
    "unroll",
    "windows",
]
