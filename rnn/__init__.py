"""Recurrent cells, layers and encoder-decoders on minigrad. Sequences are (batch, time, features)."""

from rnn.attention import AdditiveAttention, Attention, DotAttention, GeneralAttention, Memory, ScaledDotAttention
from rnn.batching import Batches, pad
from rnn.cells import Cell, GRUCell, LayerNormLSTMCell, LSTMCell, LSTMState, PeepholeLSTMCell, RNNCell
from rnn.decoder import Decoded, Decoder
from rnn.layers import GRU, LSTM, RNN, Recurrent
from rnn.metrics import ErrorRates, error_rates
from rnn.search import Decoding, Hypothesis, beam_search, greedy, sample
from rnn.seq2seq import Bridge, Encoder, Seq2Seq
from rnn.state import LayerState, detach, summary
from rnn.stream import Stream
from rnn.text.pairs import read_pairs
from rnn.text.storage import load
from rnn.training import Epoch, fit
from rnn.unrolling import explain, unroll
from rnn.vocabulary import Vocabulary
from rnn.wrappers import VariationalDropout, WithGates, WithState, Zoneout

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
]
