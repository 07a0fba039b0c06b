"""How a model splits and normalises its text, and how version 1 keeps its own rules."""

import json
import random
import shutil
import warnings

import pytest

import rnn
from rnn.cli import main
from rnn.text.recipe import train
from rnn.text.tokenizers import default_tokenizer, only_case
from tests.helpers import ROOT, SMALL

OLD_RUNS = ROOT / "tests/models/version-1-runs"
OLD_OPTIONS = "--hidden-size 6 --embedding-size 3 --feature-size 4 --batch-size 8 --dropout 0 --lr 0.05"


def texts(tokens, length, count):
    rng = random.Random(0)
    return [" ".join(rng.choices(tokens, k=length)) for _ in range(count)]


def test_the_default_tokenizer_leaves_few_tokens_unknown():
    syllables = [a + b + c for a in ("th", "ng", "tr", "b", "nh") for b in "àệươáồ" for c in ("n", "ng", "ch", "m")]
    assert default_tokenizer(texts(syllables, 2, 100)) == "chars"
    assert default_tokenizer(texts(syllables, 2, 2000)) == "spaces"
    assert default_tokenizer(texts(syllables, 6, 40)) == "spaces"
    assert default_tokenizer(texts(syllables, 6, 3)) == "chars"
    assert default_tokenizer(["K AE1 T", "t͡ɕ i"]) == "spaces"
    assert default_tokenizer(["한국", "말 소리"]) == default_tokenizer(["한국 사람"]) == "letters"


def test_korean_is_learned_by_letters_and_composed_again(tmp_path):
    syllables = [
        chr(0xAC00 + 588 * first + 28 * vowel + last)
        for first in (0, 2, 3)
        for vowel in (0, 4, 8)
        for last in (0, 4, 8)
    ]
    unseen = syllables.pop(13)
    (tmp_path / "a.tsv").write_text("".join(f"{s}\t{s}\n" for s in syllables * 10), "utf-8")
    assert main(["train", str(tmp_path / "a.tsv"), "--out", str(tmp_path), "--epochs", "25", *SMALL]) == 0
    model = rnn.load(tmp_path)
    assert len(model.source.vocabulary.tokens) == 8 and model.predict([unseen]) == [unseen]


def test_case_is_folded_where_the_sources_had_only_one(folder):
    assert rnn.load(folder / "model").predict(["DAB", "Éa"]) == ["B A D", "A É"]
    assert [only_case(given) for given in (["a'", "b"], ["A", "É"], ["a", "B"], ["1"])] == [
        "lower",
        "upper",
        None,
        None,
    ]
    assert train([("a", "x"), ("A", "y")], [], epochs=1, hidden_size=4).source.split("aA") == ["a", "A"]


def test_unknown_symbols_are_reported(folder, tmp_path, capsys):
    model = rnn.load(folder / "model")
    for method, given in ("predict", ["a?z"]), ("search", ["a?z"]), ("align", "a?z"), ("evaluate", [("a?z", "A")]):
        with pytest.warns(UserWarning, match=r"unknown symbols in the input, such as '\?', 'z'") as caught:
            getattr(model, method)(given)
        assert [warning.filename for warning in caught] == [__file__]
    (tmp_path / "a.tsv").write_text("a?z\tA\n")
    with warnings.catch_warnings(action="error"):
        assert main(["evaluate", str(folder / "model"), str(tmp_path / "a.tsv")]) == 0
    assert "unknown symbols in the input: 2" in capsys.readouterr().err


def resume_old_run(pairs, out, epochs):
    options = ["--out", str(out), "--resume", "--epochs", str(epochs), *OLD_OPTIONS.split()]
    return main(["train", str(OLD_RUNS / pairs), *options])


def test_a_finished_version_1_run_predicts_as_before_and_resumes(tmp_path, capsys):
    """Release 0.1.0 trained it on the first two of three columns, with Korean syllables as tokens."""
    out = shutil.copytree(OLD_RUNS / "finished", tmp_path / "m")
    for _ in "before", "after":
        with pytest.warns(UserWarning, match="'A'"):
            assert rnn.load(out).predict(["가나", "달a", "달A"]) == ["k n", "t a", "t k"]
        assert main(["evaluate", str(out), str(OLD_RUNS / "finished.csv"), "--format", "csv"]) == 0
        assert capsys.readouterr().out == "15 sources: sequence error 0.00%, token error 0.00%\n"
        assert resume_old_run("finished.csv", out, 30) == 0


def test_an_unfinished_version_1_run_resumes_under_its_own_rules(tmp_path, capsys):
    """Release 0.1.0 read the header as data, split the Vietnamese at spaces, and had saved no model yet."""
    out = shutil.copytree(OLD_RUNS / "part-way", tmp_path / "m")
    assert resume_old_run("part-way.tsv", out, 2) == 0
    assert "resuming after 0 epochs and 2 steps" in capsys.readouterr().err
    manifest = json.loads((out / "model.json").read_bytes())
    source, target = manifest["source"], manifest["target"]
    assert (source["tokenizer"], source["case"], target["tokenizer"]) == ("spaces", None, "chars")
    assert "text" in source["tokens"] and resume_old_run("part-way.tsv", out, 2) == 0
