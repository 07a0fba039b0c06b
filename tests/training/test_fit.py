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


def test_chunks_and_windows():
    np.testing.assert_equal(
        rnn.chunks(range(8), 2, 2), [([[0, 1], [3, 4]], [[1, 2], [4, 5]]), ([[2], [5]], [[3], [6]])]
    )
    before, after = rnn.windows(series := normal(6, 2), 3, 2)
    np.testing.assert_equal((before, after), ([series[:3], series[1:4]], [series[3:5], series[4:]]))
    np.testing.assert_equal(
        list(rnn.Batches(list(zip(before, after)), shuffle=False, with_lengths=False)), [(before, after)]
    )
    for too_short in lambda: rnn.chunks([1, 2], 2, 1), lambda: rnn.windows([1, 2], 2):
        with pytest.raises(ValueError, match=r"(not|of) 2$"):
            too_short()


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
    with pytest.raises(FloatingPointError, match="epoch 2, step 1"):
        fit(epochs=2, validation=lambda: batches[0][0].fill(np.nan) or 1, checkpoint=tmp_path / "best")
    np.testing.assert_equal(mg.load(tmp_path / "best"), model.state_dict())


def test_weights_that_overflow_are_not_saved(tmp_path):
    model = mg.nn.Linear(1, 1)
    optimizer, loss = mg.optim.SGD(model.parameters(), lr=1e38), lambda x: model(x).sum()
    with pytest.raises(FloatingPointError, match="no longer finite"):
        rnn.fit(model, [([[100.0]],)], loss=loss, optimizer=optimizer, clip=None, checkpoint=tmp_path / "best")
    assert not (tmp_path / "best").exists()


def test_early_stopping():
    (_, _, fit), scores = line_fit(), iter([3, 2, 4, 1, 1, 5, 0])
    assert [epoch.validation for epoch in fit(epochs=9, patience=2, validation=scores.__next__)] == [3, 2, 4, 1, 1, 5]


@pytest.mark.parametrize("kind", ["mean", "sum", "pair", "rows"])
def test_accumulated_batches_equal_one_large_batch(kind):
    x, y, mask = normal(10, 4, 2), normal(10, 4, 1), normal(10, 4) > 0

    def train(edges, accumulate):
        mg.seed(0)
        model = mg.nn.Linear(2, 1)

        def loss(x, y, mask):
            if kind == "rows":
                return ((model(x) - y) ** 2).mean()
            value = mg.nn.mse_loss(model(x), y, mask=mask, reduction="sum" if kind == "sum" else "mean")
            return (2 * value, mask.sum()) if kind == "pair" else value

        batches = list(zip(*(np.split(array, edges) for array in (x, y, mask))))
        options = {"optimizer": mg.optim.SGD(model.parameters(), 0.01), "clip": None, "progress": False}
        last = rnn.fit(model, batches, loss=loss, epochs=3, accumulate=accumulate, validation=batches, **options)[-1]
        return *model.parameters(), last.loss, last.validation

    assert_close(train([1, 7], 4), train([], 1), 1e-5)


@pytest.mark.parametrize("kind", [rnn.LSTMCell, rnn.GRUCell, rnn.PeepholeLSTMCell])
def test_an_rnns_gradient_vanishes_sooner_than_a_gated_cells(kind):
    lstm = kind(3, 16, forget_bias=3)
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
