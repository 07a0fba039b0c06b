"""Recurrent cells, layers and encoder-decoders on minigrad. Sequences are (batch, time, features)."""

from rnn.attention import AdditiveAttention, Attention, DotAttention, GeneralAttention, Memory, ScaledDotAttention
from rnn.batching import Batches, pad
from rnn.cells import Cell, GRUCell, LayerNormLSTMCell, LSTMCell, LSTMState, PeepholeLSTMCell, RNNCell
from rnn.layers import GRU, LSTM, RNN, Recurrent
from rnn.metrics import ErrorRates, error_rates
from rnn.search import Decoding, Hypothesis, beam_search, greedy, sample
from rnn.seq2seq import Bridge, Decoded, Decoder, Encoder, Seq2Seq
from rnn.state import LayerState, detach, summary
from rnn.text.pairs import read_pairs
from rnn.text.storage import load
from rnn.training import Epoch, fit
from rnn.unrolling import explain, unroll
from rnn.vocabulary import Vocabulary
from rnn.wrappers import VariationalDropout, WithGates, WithState, Zoneout

__all__ = [
    "AdditiveAttention",
    "Attention",
    "DotAttention",
    "GeneralAttention",
    "Memory",
    "ScaledDotAttention",
    "Batches",
    "pad",
    "Cell",
    "GRUCell",
    "LayerNormLSTMCell",
    "LSTMCell",
    "LSTMState",
    "PeepholeLSTMCell",
    "RNNCell",
    "GRU",
    "LSTM",
    "RNN",
    "Recurrent",
    "ErrorRates",
    "error_rates",
    "Decoding",
    "Hypothesis",
    "beam_search",
    "greedy",
    "sample",
    "Bridge",
    "Decoded",
    "Decoder",
    "Encoder",
    "Seq2Seq",
    "LayerState",
    "detach",
    "summary",
    "read_pairs",
    "load",
    "Epoch",
    "fit",
    "explain",
    "unroll",
    "Vocabulary",
    "VariationalDropout",
    "WithGates",
    "WithState",
    "Zoneout",
]
