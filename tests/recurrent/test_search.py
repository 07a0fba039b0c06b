import itertools
from collections import Counter

import numpy as np
import pytest

import minigrad as mg
import rnn
from rnn.data.vocabulary import END, PAD, START
from tests.helpers import normal
from tests.recurrent.test_seq2seq import MODELS, SOURCES, every_model


def lively(name):
    """A model whose choices depend on the source and on what came before."""
    model = MODELS[name]()
    for p in model.parameters():
        mg.nn.init.normal(p, std=0.8)
    return model


def rescore(model, source, hypothesis):
    logits = model.eval()(*rnn.pad([source]), *rnn.pad([hypothesis.tokens])).logits
    tokens = hypothesis.tokens + [END] * (not hypothesis.cut_off)
    return mg.log_softmax(logits).numpy()[0, np.arange(len(tokens)), tokens].sum()


def assert_same(first, second):
    assert [h[::2] for h in first] == [h[::2] for h in second]
    assert [h.score for h in first] == pytest.approx([h.score for h in second])


@every_model
def test_batched_searches_equal_lone_ones_and_rescoring(name):
    model = lively(name)
    decoding = model.decoding(*rnn.pad(SOURCES * 5))
    paths, beams = rnn.greedy(decoding), rnn.beam_search(decoding, 4, nbest=3)
    assert_same(paths, [best for (best,) in rnn.beam_search(decoding, 1)])
    assert model.training
    for source, path, beam in zip(SOURCES * 2, paths[-8:], beams[-8:]):
        alone = model.decoding(*rnn.pad([source]))
        assert_same([path, *beam], [*rnn.greedy(alone), *rnn.beam_search(alone, 4, nbest=3)[0]])
        assert len({tuple(h.tokens) for h in beam}) == 3
        for h in path, *beam:
            assert h.score == pytest.approx(rescore(model, source, h))
            assert h.cut_off == (len(h.tokens) == 3 * len(source) + 10) and not {PAD, START, END} & set(h.tokens)


def markov(table, batch=1, **options):
    """A user's own model, in which the logits depend on the step and the last token."""
    logits = mg.tensor(table)
    return rnn.Decoding(lambda tokens, time, _: (logits[time, tokens], time + 1), mg.zeros(batch, "int64"), **options)


@pytest.mark.parametrize("penalty", [0, 0.7, 2])
@pytest.mark.parametrize("seed", range(5))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty):
    table = mg.log_softmax(1.5 * normal(4, 3, 3, seed=seed)).numpy()
    everything = []
    for length in range(5):
        for tokens in itertools.product([1, 2], repeat=length):
            path = [1, *tokens, 0][:5]
            total = sum(table[t, a, b] for t, (a, b) in enumerate(itertools.pairwise(path)))
            everything.append(rnn.Hypothesis(list(tokens), total / (len(path) - 1) ** penalty, length == 4))
    (found,) = rnn.beam_search(markov(table, start=1, end=0, max_length=4), 30, nbest=4, length_penalty=penalty)
    assert_same(found, sorted(everything, key=lambda h: -h.score)[:4])


def test_a_beam_wider_than_all_hypotheses():
    decoding = markov(normal(2, 4, 4), start=START, end=END, max_length=2, banned=(PAD, START))
    (found,) = rnn.beam_search(decoding, 10, nbest=10)
    assert sorted(h[::2] for h in found) == [([], False), ([3], False), ([3, 3], True)]
    assert np.isfinite([h.score for h in found]).all()


def test_each_row_has_its_own_limit():
    decoding = markov(normal(5, 3, 3), 3, start=0, max_length=[0, 4, 2])
    for found in rnn.greedy(decoding), rnn.sample(decoding), [best for (best,) in rnn.beam_search(decoding)]:
        assert [(len(h.tokens), h.cut_off) for h in found] == [(0, True), (4, True), (2, True)]


@pytest.mark.parametrize("search", [rnn.greedy, rnn.sample, lambda decoding: rnn.beam_search(decoding, 1)])
def test_finished_rows_cost_nothing(search):
    decoding, rows = markov(normal(50, 3, 3), 64, start=0, max_length=[2] * 63 + [50]), []
    search(decoding._replace(step=lambda tokens, *rest: rows.append(len(tokens)) or decoding.step(tokens, *rest)))
    assert sum(rows) == 63 * 2 + 50


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.8}, [2, 4, 0, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_sampling_follows_the_distribution(options, weights):
    decoding = markov(np.log([[[0.2, 0.4, 0.1, 0.3]]]), 5000, start=0, max_length=1)
    counts = Counter(h.tokens[0] for h in rnn.sample(decoding, **options))
    assert set(counts) == set(np.flatnonzero(weights))
    assert [counts[i] / 5000 for i in range(4)] == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


def test_a_language_model_continues_a_prefix():
    model = rnn.Decoder(mg.nn.Embedding(9, 4), rnn.LSTM(4, 8), dropout=0.5)
    decoding, prefixes = model.decoding(batch_size=2, max_length=3), [[5, 6, 7], []]
    for prefix, h in zip(prefixes, rnn.greedy(decoding._replace(end=None), prefix=prefixes)):
        logits = model.eval()([[START, *h.tokens[:-1]]]).logits.numpy()[0, len(prefix) :, 2:]
        assert h.tokens == [*prefix, *(logits.argmax(1) + 2)] and len(logits) == 3
    mg.seed(3)
    first = rnn.sample(decoding, prefix=[4])
    mg.seed(3)
    assert first == rnn.sample(decoding, prefix=[4]) and first[0].tokens[0] == 4


def test_bad_settings_and_nan_are_refused():
    decoding = markov(normal(2, 3, 3), start=0, max_length=2)
    for call in lambda: rnn.sample(decoding, top_p=0), lambda: rnn.beam_search(decoding, 2, nbest=3):
        with pytest.raises(ValueError, match="need"):
            call()
    with pytest.raises(FloatingPointError, match="NaN"):
        rnn.greedy(markov(np.array([[[0, np.nan]]]), start=0))


@pytest.mark.parametrize("input_feeding", [False, True])
def test_many_steps_to_a_call_and_a_shared_memory_change_nothing(input_feeding):
    decoder = rnn.Decoder(
        mg.nn.Embedding(7, 3),
        rnn.GRU(3 + 4 * input_feeding, 4),
        rnn.AdditiveAttention(4, 4),
        input_feeding=input_feeding,
    )
    model = rnn.Seq2Seq(rnn.Encoder(mg.nn.Embedding(7, 3), rnn.GRU(3, 4)), decoder).astype(mg.float64)
    for p in model.parameters():
        mg.nn.init.normal(p)
    fast = model.decoding(np.arange(200).reshape(40, 5) ** 2 % 13 % 7, np.arange(40) % 6, max_length=np.arange(40))
    plain = fast._replace(eager=True, shares_context=False)
    for search in rnn.greedy, lambda d: rnn.greedy(d, prefix=[4, 5]), lambda d: [b[0] for b in rnn.beam_search(d, 3)]:
        assert [(h.tokens, pytest.approx(h.score), h.cut_off) for h in search(plain)] == list(map(tuple, search(fast)))
