"""Each example learns something from data that the test makes."""

import random
import unicodedata
from importlib import metadata

import numpy as np
import pytest

import minigrad as mg
import rnn
from rnn.examples import adding, character_model, fixed_points, forecast, pretrained, surnames, word_model


def test_adding(tmp_path):
    errors = adding.main(["--length", "20", "--steps", "1500", "--plot", str(tmp_path / "flow.png")])
    assert max(errors["LSTM"], errors["GRU"]) < 0.03 and (tmp_path / "flow.png").stat().st_size


def test_the_adding_lstm_starts_with_its_memory_unsaturated():
    """Otherwise it stays at chance on long sequences, for most seeds."""
    x, _ = adding.make_batch(np.random.default_rng(0), rows=8, length=200)
    _, state = rnn.unroll(adding.make_cells(length=200)["LSTM"], x)
    assert abs(state.c.numpy()).max() < 1


def test_the_flip_flop_has_a_memory_for_each_pair_of_bits_and_saddles_between(tmp_path):
    unstable = fixed_points.main(["--plot", str(tmp_path / "eigenvalues.png")])
    assert unstable.count(0) == 4 and unstable.count(1) >= 4 and (tmp_path / "eigenvalues.png").stat().st_size


def test_surnames(tmp_path):
    rng = random.Random(0)
    for language, ending in ("North", "sen"), ("South", "ini"):
        names = ("".join(rng.choices("abcdeins", k=rng.randint(2, 6))) + ending for _ in range(200))
        (tmp_path / f"{language}.txt").write_text("\n".join(names))
    assert surnames.main([str(tmp_path)]) > 0.9


def test_word_model(tmp_path):
    for part, count in ("train", 3000), ("valid", 20), ("test", 20):
        (tmp_path / f"ptb.{part}.txt").write_text("the cat saw the dog\n" * count)
    assert word_model.main([str(tmp_path), "--epochs", "2"]) < 1.2


def test_character_model(tmp_path, capsys):
    (tmp_path / "text").write_text("to be or not to be\n" * 1500)
    assert character_model.main([str(tmp_path / "text"), "--prompt", "to be or not to be"]) < 0.1
    output = capsys.readouterr().out
    assert "to be or not to be\nto be or" in output
    # The first guesses come from an empty state, which training hardly saw, so they depend on the seed.
    assert output.endswith("r not to be\\n'\n")


def test_forecast(tmp_path):
    values = [f"{0.1 * t + np.sin(t * np.pi / 4):.3f}" if t % 37 else "" for t in range(400)]
    (path := tmp_path / "series.csv").write_text("t,co2\n" + "".join(f"{t},{x}\n" for t, x in enumerate(values)))
    errors = forecast.main([str(path), "--season", "8"])
    assert errors["GRU"] < errors["seasonal naive"] / 4 and errors["seasonal naive"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("text", ["t,co2\n1,5\n2,\n\n3,7\n,\n", "co2\n5\n\n7\n\n", 'CO2\n5\n""\n7'])
def test_a_gap_keeps_its_place_in_a_series(tmp_path, text):
    (path := tmp_path / "series.csv").write_text(text)
    np.testing.assert_array_equal(forecast.read_series(path, "co2"), [5, np.nan, 7])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("t,co2\n1,2,5\n", "line 2: there are more values than columns"),
        ("t;co2\n1;2\n", "between its commas"),
        ("co2,co2\n1,2\n", "needs one column 'co2'"),
        ("t,co2\n1,\n", "no numbers"),
        ("t,co2\n", "no numbers"),
    ],
)
def test_an_unreadable_series_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "series.csv").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        forecast.read_series(path, "co2")


def test_a_language_counts_whatever_the_case_of_its_extension(tmp_path):
    for file in "North.txt", "South.TXT":
        (tmp_path / file).write_text("\n".join("abcdefghij"))
    assert surnames.load(tmp_path)[2] == ["North", "South"]


def test_a_letter_and_its_accent_are_one_character(tmp_path):
    (path := tmp_path / "text").write_text(unicodedata.normalize("NFD", "né" * 50), "utf-8")
    assert character_model.load(path)[2].tokens == ["n", "é"]


def test_a_blank_line_is_no_sentence(tmp_path):
    (path := tmp_path / "text").write_text("a b\n \nc\n\n")
    assert word_model.read_words(path) == ["a", "b", "<eos>", "c", "<eos>"]


@pytest.mark.parametrize("read", [character_model.load, word_model.read_words])
def test_an_empty_text_is_refused_by_name(tmp_path, read):
    (path := tmp_path / "empty").touch()
    with pytest.raises(SystemExit, match=r"empty has (only 0 characters|no words)"):
        read(path)


def test_pretrained_takes_weights_under_their_own_names(tmp_path):
    weights = pretrained.build().state_dict()
    weights["decoder.output.bias"][pretrained.PHONEMES.index("ZH")] = 100
    mg.save({theirs: weights[ours] for theirs, ours in pretrained.NAMES.items()}, tmp_path / "w.npz")
    assert pretrained.main([str(tmp_path / "w.npz"), "a"])[0].startswith("ZH ZH")


@pytest.mark.extras
def test_g2p_en_gives_its_published_pronunciation():
    try:
        path = metadata.distribution("g2p_en").locate_file("g2p_en/checkpoint20.npz")
    except metadata.PackageNotFoundError:
        pytest.skip("needs pip install --no-deps g2p_en")
    assert pretrained.main([str(path), "activationist", "a"])[0] == "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"
