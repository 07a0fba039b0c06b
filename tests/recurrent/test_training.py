"""Vocabularies, batches, metrics, `fit` and plots."""

import io

import numpy as np
import pytest

import minigrad as mg
import rnn
from rnn import plots
from tests.helpers import assert_close, normal


def test_vocabulary():
    vocabulary = rnn.Vocabulary([["b", "a", "<s>"], ["a"]])
    assert (len(vocabulary), vocabulary.encode(["a", "<s>", "z"])) == (7, [4, 6, vocabulary.UNKNOWN])
    assert rnn.Vocabulary.from_tokens(vocabulary.tokens).decode([5, 3]) == ["b", "<unk>"]
    assert rnn.Vocabulary(["aab"], min_count=2).tokens == rnn.Vocabulary(["aab"], max_size=1).tokens == ["a"]
    with pytest.raises(IndexError, match="-1"):
        vocabulary.decode([-1])


def test_pad():
    assert_close(rnn.pad([[1, 2], [], [3]], -1), ([[1, 2], [-1, -1], [3, -1]], [2, 0, 1]))
    padded, _ = rnn.pad([np.ones((1, 3), "float32"), mg.ones((2, 3))])
    assert (padded.dtype, padded.sum(2).tolist()) == (np.float32, [[3, 0], [3, 3]])


def test_batches_hold_each_example_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 30, 1000)
    batches = rnn.Batches([([i] * n, i) for i, n in enumerate(lengths)], 32, max_tokens=640)
    first, second = list(batches), list(batches)
    assert len(first) == len(batches) and sorted(np.concatenate([b[2] for b in first])) == list(range(1000))
    assert all(
        (ids[:, 0] == labels).all() and (own == lengths[labels]).all() and ids.size <= 640 for ids, own, labels in first
    )
    assert sum(ids.size for ids, *_ in first) < 1.05 * lengths.sum()
    assert {frozenset(b[2]) for b in first} != {frozenset(b[2]) for b in second}


def test_error_rates_use_the_nearest_reference():
    assert rnn.error_rates([[1, 2], [1, 2, 3]], [[[9], [1, 2]], [[7, 7, 7], [1, 2, 4, 5]]]) == (0.5, 2 / 6)
    with pytest.raises(TypeError, match="list of references"):
        rnn.error_rates(["ab"], ["ab"])


def line_fit(**options):
    model = mg.nn.Linear(2, 1)
    batches = [(x, x @ [[2.0], [-1.0]]) for x in normal(10, 16, 2)]
    options = {"optimizer": mg.optim.Adam(model.parameters(), 0.2), "progress": False, **options}
    return (
        model,
        batches,
        lambda **more: rnn.fit(model, batches, loss=lambda x, y: mg.nn.mse_loss(model(x), y), **options, **more),
    )


def test_fit_learns_and_follows_the_schedule():
    model, batches, fit = line_fit()
    before, steps = model.state_dict(), []
    fit(epochs=2, schedule=lambda step: steps.append(step) or 0.0)
    np.testing.assert_equal((model.state_dict(), steps), (before, list(range(20))))
    history = fit(epochs=10, validation=batches[:2])
    assert history[-1].validation < 1e-3 < history[0].loss and not model.training


def test_fit_keeps_and_saves_the_best_epoch(tmp_path):
    (model, _, fit), seen = line_fit(), []
    fit(
        epochs=3,
        validation=lambda: seen.append(model.state_dict()) or [2, 1, 3][len(seen) - 1],
        checkpoint=tmp_path / "best",
    )
    np.testing.assert_equal([model.state_dict(), mg.load(tmp_path / "best")], [seen[1]] * 2)


def test_a_nan_loss_stops_training_and_spares_the_checkpoint(tmp_path):
    model, batches, fit = line_fit()
    with pytest.raises(FloatingPointError, match="epoch 2, batch 1"):
        fit(epochs=2, validation=lambda: batches[0][0].fill(np.nan) or 1, checkpoint=tmp_path / "best")
    np.testing.assert_equal(mg.load(tmp_path / "best"), model.state_dict())


def test_an_rnns_gradient_vanishes_sooner_than_an_lstms():
    lstm = rnn.LSTMCell(3, 16)
    lstm.bias_hh.assign(np.repeat([0, 3, 0, 0], 16))
    plain, gated = (plots.gradient_norms(cell, normal(4, 40, 3)) for cell in (rnn.RNNCell(3, 16), lstm))
    assert plain[-1] == gated[-1] == pytest.approx(4)
    assert plain[0] < 1e-4 * gated[0]


def test_plots_draw_with_any_text():
    x, odd = normal(2, 3, 3), ["$x^$", "_a", "\\b"]
    figures = [
        plots.activations(rnn.LSTMCell(3, 4), x, labels=odd),
        plots.gradient_flow({name: rnn.GRUCell(3, 4) for name in odd}, x),
        plots.alignment(np.eye(3), odd, odd),
        plots.learning_curves([rnn.Epoch(1, 2.0, 0.5, 1.0), rnn.Epoch(2, 1.0, 0.4, 1.0)]),
    ]
    for figure in figures:
        figure.savefig(io.BytesIO(), format="png")
    assert [axes.get_ylabel() for axes in figures[0].axes[:6]] == ["h", "c", "input", "forget", "candidate", "output"]
    assert [text.get_text() for text in figures[1].axes[0].get_legend().get_texts()] == odd
