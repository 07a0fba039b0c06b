"""Each example learns something from data that the test makes."""

import random
from importlib import metadata

import numpy as np
import pytest

import minigrad as mg
from rnn.examples import adding, character_model, forecast, pretrained, surnames, word_model


def test_adding(tmp_path):
    errors = adding.main(["--length", "20", "--steps", "1500", "--plot", str(tmp_path / "flow.png")])
    assert max(errors["LSTM"], errors["GRU"]) < 0.03 and (tmp_path / "flow.png").stat().st_size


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
    assert character_model.main([str(tmp_path / "text"), "--prompt", "to be or"]) < 0.1
    output = capsys.readouterr().out
    assert "to be or not to be\nto be or" in output and "expects 'o be or '" in output


def test_forecast(tmp_path):
    values = [f"{0.1 * t + np.sin(t * np.pi / 4):.3f}" if t % 37 else "" for t in range(400)]
    (path := tmp_path / "series.csv").write_text("t,co2\n" + "".join(f"{t},{x}\n" for t, x in enumerate(values)))
    errors = forecast.main([str(path), "--season", "8"])
    assert errors["GRU"] < errors["seasonal naive"] / 4 and errors["seasonal naive"] == pytest.approx(0.8, abs=0.01)
    path.write_text("t,co2\n1,2,5\n")
    with pytest.raises(SystemExit, match="line 2"):
        forecast.main([str(path)])


def test_pretrained_takes_weights_under_their_own_names(tmp_path):
    weights = pretrained.build().state_dict()
    weights["decoder.output.bias"][pretrained.PHONEMES.index("ZH")] = 100
    mg.save({theirs: weights[ours] for theirs, ours in pretrained.NAMES.items()}, tmp_path / "w.npz")
    assert pretrained.main([str(tmp_path / "w.npz"), "a"])[0].startswith("ZH ZH")


def test_g2p_en_gives_its_published_pronunciation():
    try:
        path = metadata.distribution("g2p_en").locate_file("g2p_en/checkpoint20.npz")
    except metadata.PackageNotFoundError:
        pytest.skip("needs pip install --no-deps g2p_en")
    assert pretrained.main([str(path), "activationist", "a"])[0] == "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"
