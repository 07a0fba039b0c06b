import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
import rnn
from minigrad.nn import Embedding
from tests.helpers import assert_close, assert_fast_equals_plain, normal, results_and_gradients
from tests.recurrent.test_unroll import MinimalGatedUnit

WORDS = 7


def build(encoder, decoder, attention=None, **options):
    encoder = rnn.Encoder(Embedding(WORDS, 3), encoder)
    return rnn.Seq2Seq(encoder, rnn.Decoder(Embedding(WORDS, 3), decoder, attention, **options)).astype("float64")


MODELS = {
    "plain": lambda: build(rnn.GRUCell(3, 4), rnn.GRUCell(3, 4)),
    "user cells": lambda: build(MinimalGatedUnit(3, 4), MinimalGatedUnit(3, 4), rnn.ScaledDotAttention()),
    "general": lambda: build(rnn.LSTM(3, 2, 2, bidirectional=True), rnn.LSTM(3, 4, 2), rnn.GeneralAttention(4, 4)),
    "dot, fed": lambda: build(rnn.RNN(3, 4), rnn.RNN(7, 4), rnn.DotAttention(), input_feeding=True, dropout=0.2),
    "additive": lambda: build(rnn.GRU(3, 4), rnn.GRU(3, 4), rnn.AdditiveAttention(4, 4, 5), tie_embeddings=True),
    "bridged": lambda: build(
        rnn.GRU(3, 3, bidirectional=True),
        rnn.LSTM(5, 4, 2),
        rnn.AdditiveAttention(4, 6),
        input_feeding=True,
        feature_size=2,
    ),
    "tied": lambda: build(rnn.LSTM(3, 4), rnn.GRU(3, 5), tie_embeddings=True),
}
every_model = pytest.mark.parametrize("name", MODELS)
sentences = st.lists(st.integers(3, WORDS - 1), max_size=4)
SOURCES, TARGETS = [[4, 5, 6], [6], [5, 5, 4, 3, 6], []], [[5, 4], [6, 6, 6, 3], [], [4]]
BATCH = (*rnn.pad(SOURCES, -1), *rnn.pad(TARGETS, -1))


@every_model
@settings(max_examples=4)
@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=3), st.sampled_from([1, 0.5]))
def test_gradients_of_the_whole_model(name, pairs, ratio):
    mg.seed(0)
    batch = [array for side in zip(*pairs) for array in rnn.pad(side)]

    def loss(model):
        mg.seed(1)
        return model.loss(*batch, label_smoothing=0.1, teacher_forcing=ratio)

    mg.check_gradients(loss, MODELS[name]())


@every_model
@pytest.mark.parametrize("ratio", [1, 0.5])
def test_decoders_run_as_step_programs(name, ratio):
    model = MODELS[name]()
    assert_fast_equals_plain(lambda eager: model(*BATCH, teacher_forcing=ratio, eager=eager)[::2], model.parameters())


@every_model
def test_gradients_reach_the_encoder_and_rows_are_independent(name):
    model = MODELS[name]().eval()
    loss = model.loss(*BATCH)
    loss.backward()
    assert all(p.grad is not None and p.grad.numpy().any() for p in model.parameters())
    assert (model.bridge is not None) == (name in ("bridged", "tied"))
    alone = [model.loss(*rnn.pad([s]), *rnn.pad([t])).item() for s, t in zip(SOURCES, TARGETS)]
    assert loss.item() == pytest.approx(np.average(alone, weights=BATCH[3] + 1))


def test_the_decoder_starts_from_the_encoders_final_state():
    model = MODELS["plain"]()
    _, state = model.encoder(*BATCH[:2])
    first = model.decoder([[rnn.Vocabulary.START]] * 4, state).logits
    assert_close(model(*BATCH).logits[:, :1], first)


def test_attention_weights_cover_only_real_positions():
    weights = MODELS["general"]()(*BATCH).attention.numpy()
    assert weights.shape == (4, 5, 5)
    assert_close((weights[:, 0].sum(1), weights[:, 0] > 0), ([1, 1, 1, 0], np.arange(5) < BATCH[1][:, None]))


def test_attention_scores():
    q, v = normal(2, 4), normal(2, 3, 4)
    general, additive = rnn.GeneralAttention(4, 4).astype("float64"), rnn.AdditiveAttention(4, 4).astype("float64")
    p = additive.state_dict()
    hidden = np.tanh((q @ p["query.weight"].T)[:, None] + v @ p["key.weight"].T + p["key.bias"])
    for attention, scores in [
        (rnn.DotAttention(), np.einsum("bi,bsi->bs", q, v)),
        (rnn.ScaledDotAttention(), np.einsum("bi,bsi->bs", q, v) / 2),
        (general, np.einsum("bi,ij,bsj->bs", q, general.key.weight.numpy(), v)),
        (additive, hidden @ p["energy.weight"][0]),
    ]:
        weights = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
        assert_close(attention(mg.tensor(q), attention.prepare(v)), (np.einsum("bs,bsi->bi", weights, v), weights))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("name", ["general", "dot, fed"])
def test_nan_in_the_padding_of_the_memory_has_no_effect(name, eager):
    decoder, lengths = MODELS[name]().decoder, np.array([1, 3])

    def run(filler):
        memory = mg.tensor(np.where(np.arange(3)[:, None] < lengths[:, None, None], normal(2, 3, 4), filler))
        memory.requires_grad = True
        options = {"memory": memory, "memory_lengths": lengths, "lengths": [2, 1], "eager": eager}
        return results_and_gradients(
            lambda: decoder([[1, 4], [1, -1]], **options).logits, [memory, *decoder.parameters()]
        )

    assert_close(run(np.nan), run(0))


def test_without_teacher_forcing_the_decoder_reads_its_own_guesses():
    model = MODELS["bridged"]()
    source, target = ([[4, 5]], None), [[3, 3, 3]]
    free = model(*source, target, None, teacher_forcing=0).logits
    assert_close(model(*source, mg.argmax(free, -1)[:, :3], None).logits, free)
    assert not np.allclose(model(*source, [[4, 5, 6]], None).logits, free)


def test_tied_embeddings_are_one_parameter():
    decoder = MODELS["tied"]().decoder
    assert decoder.output.weight is decoder.embedding.weight


def test_parts_that_do_not_fit_are_explained():
    with pytest.raises(ValueError, match="memory of size 4, but the encoder gives 6"):
        build(rnn.GRU(3, 6), rnn.GRU(3, 4), rnn.DotAttention())
    with pytest.raises(ValueError, match="bidirectional"):
        build(rnn.GRU(3, 4), rnn.GRU(3, 4, bidirectional=True))
    with pytest.raises(ValueError, match="need attention"):
        build(rnn.GRU(3, 4), rnn.GRU(3, 4), input_feeding=True)
