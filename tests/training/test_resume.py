"""A run that is stopped and resumed ends as one that was not."""

import shutil

import numpy as np
import pytest

import minigrad as mg
import rnn
from tests.helpers import ROOT

EXAMPLES = [([4 + i % 3] * (1 + i % 4), [4 + i % 2] * (1 + i % 3)) for i in range(11)]


def run(path, stop_after=None, seed=0, examples=EXAMPLES, size=4, dropout=0.3, lr=0.01, **options):
    """Three batches to an epoch, with dropout and shuffling. Returns the weights, the history and the steps taken."""
    mg.seed(seed)
    model = rnn.Seq2Seq(
        rnn.Encoder(mg.nn.Embedding(7, 2), rnn.GRU(2, size), dropout=dropout),
        rnn.Decoder(mg.nn.Embedding(7, 2), rnn.GRU(2, size), dropout=dropout),
    )
    calls = []

    def loss(*batch):
        if model.training:
            if len(calls) == stop_after:
                raise KeyboardInterrupt
            calls.append(batch)
        return model.loss(*batch)

    options = {"epochs": 2, "validation": rnn.Batches(EXAMPLES), "save_every": 0, "progress": False, **options}
    optimizer = mg.optim.AdamW(model.parameters(), lr)
    history = rnn.fit(model, rnn.Batches(examples, 4), loss=loss, optimizer=optimizer, resume=path, **options)
    return model.state_dict(), [epoch[:3] for epoch in history], len(calls)


@pytest.mark.parametrize(("stop_after", "accumulate", "left"), [(0, 1, 6), (1, 1, 5), (3, 1, 3), (5, 1, 1), (4, 2, 3)])
def test_resuming_is_bit_identical(tmp_path, stop_after, accumulate, left):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "state", stop_after, accumulate=accumulate)
    wanted = run(None, accumulate=accumulate)[:2]
    np.testing.assert_equal(run(tmp_path / "state", seed=1, accumulate=accumulate), (*wanted, left))
    np.testing.assert_equal(run(tmp_path / "state", accumulate=accumulate), (*wanted, 0))


def test_the_best_epoch_and_the_patience_survive(tmp_path):
    options = {"epochs": 9, "patience": 2, "checkpoint": tmp_path / "best"}
    wanted = run(None, validation=iter([1, 2, 3]).__next__, **options)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "state", 7, validation=iter([1, 2]).__next__, **options)
    np.testing.assert_equal(run(tmp_path / "state", validation=lambda: 3, **options), (*wanted[:2], 2))
    np.testing.assert_equal(mg.load(tmp_path / "best"), wanted[0])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"examples": [*EXAMPLES[1:], ([5], [5])]}, "the training data"),
        ({"validation": rnn.Batches(EXAMPLES[1:])}, "the validation data"),
        ({"epochs": 3}, r"epochs \(2, not 3\)"),
        ({"lr": 0.02}, r"lr \(0.01, not 0.02\)"),
        ({"size": 6}, "the model's parameters"),
        ({"dropout": 0.1}, "dropout rates"),
        ({"schedule": lambda step: 0.01}, "the schedule"),
        ({"settings": {"noise": 1}}, "noise"),
    ],
)
def test_another_run_is_refused(tmp_path, change, name):
    run(tmp_path / "state")
    before = (tmp_path / "state").read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume .* differs in {name}"):
        run(tmp_path / "state", **change)
    assert (tmp_path / "state").read_bytes() == before


def test_another_file_is_neither_read_nor_overwritten(tmp_path):
    mg.save({"w": [1.0]}, tmp_path / "weights")
    with pytest.raises(ValueError, match="not a training state"):
        run(tmp_path / "weights")
    assert list(mg.load(tmp_path / "weights")) == ["w"]


def test_batches_with_randomness_of_their_own_are_refused_at_the_start(tmp_path):
    class Noisy(list):
        def __iter__(self):
            yield (rng.normal(size=(2, 1)),)

    model, rng = mg.nn.Linear(1, 1), np.random.default_rng(0)
    with pytest.raises(ValueError, match="two passes"):
        rnn.fit(model, Noisy([0]), loss=lambda x: model(x).sum(), resume=tmp_path / "state")


def test_a_version_1_state_still_resumes(tmp_path):
    """It was written by `run(path, stop_after=4)`."""
    weights, history, steps = run(shutil.copy(ROOT / "tests/models/training-version-1.safetensors", tmp_path))
    assert (len(history), steps) == (2, 2)
    for name, value in run(None)[0].items():
        np.testing.assert_allclose(weights[name], value, atol=1e-4)
