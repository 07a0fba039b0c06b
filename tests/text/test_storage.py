"""Model folders."""

import json
import shutil
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rnn
from rnn.text import storage
from tests.helpers import ROOT, UNDER_A_MEMORY_CAP, python

FIXTURE = ROOT / "tests/models/version-1"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"columns": {"numbers": [0, 1], "names": []}}, "columns entry is not valid"),
        ({"format": "other"}, "not written by this library"),
        ({"weights": "../other.safetensors"}, "not valid"),
        ({"architecture": {"hidden_size": 8192, "layers": 32}}, "larger model"),
        ({"source": {}}, "no 'tokenizer' entry"),
        ({}, "is damaged"),
    ],
)
def test_a_damaged_model_is_refused(folder, tmp_path, change, message):
    copy = shutil.copytree(folder / "model", tmp_path / "copy")
    manifest = json.loads((copy / "model.json").read_bytes())
    (copy / "model.json").write_text(json.dumps(manifest | change))
    if not change:
        (copy / manifest["weights"]).write_bytes((copy / manifest["weights"]).read_bytes()[:-1])
    with pytest.raises(ValueError, match=message):
        rnn.load(copy)


@pytest.mark.parametrize("writes", [0, 1])
def test_a_failed_save_leaves_the_old_model(folder, tmp_path, monkeypatch, writes):
    copy = shutil.copytree(folder / "model", tmp_path / "copy")
    model, allowed = rnn.load(copy), iter(range(writes))
    model.network.decoder.output.bias.assign(range(0, 900, 100))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        storage.save(model, copy)
    assert rnn.load(copy).predict(["abc"]) == ["C B A"]


def test_private_weights_stay_private(tmp_path):
    model = rnn.load(shutil.copytree(FIXTURE, tmp_path / "m"))
    next((tmp_path / "m").glob("weights-*")).chmod(0o600)
    (bias := model.network.decoder.output.bias).assign(bias + 1)
    storage.save(model, tmp_path / "m")
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "m").glob("weights-*")] == [0o600]


def test_a_version_1_model_still_loads():
    assert rnn.load(ROOT / "tests/models/version-1").predict(["abc", "éd"]) == ["C B A", "D É"]


def test_loading_while_another_thread_saves(tmp_path):
    model, done = rnn.load(shutil.copytree(FIXTURE, tmp_path / "m")), threading.Event()

    def keep_saving():
        while not done.is_set():
            (bias := model.network.decoder.output.bias).assign(bias + 0.01)
            storage.save(model, tmp_path / "m")

    (saver := threading.Thread(target=keep_saving)).start()
    try:
        assert all(rnn.load(tmp_path / "m").predict(["abc"]) == ["C B A"] for _ in range(30))
    finally:
        done.set()
        saver.join()


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from([8192, "gru", "none"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data(), JSON)
def test_any_change_to_the_manifest_gives_a_model_or_a_refusal(tmp_path, data, value):
    storage.save(rnn.load(FIXTURE), tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_bytes())
    holder = data.draw(st.sampled_from([manifest, *(part for part in manifest.values() if isinstance(part, dict))]))
    holder[data.draw(st.sampled_from(list(holder)))] = value
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    try:
        model = rnn.load(tmp_path)
    except ValueError as error:
        assert "cannot load" in str(error)
    else:
        assert len(model.predict(["abc", ""], quiet=True)) == 2


def test_huge_inputs_are_refused_under_a_memory_cap(tmp_path):
    manifest = json.loads((FIXTURE / "model.json").read_bytes())
    wide = {"embedding_size": 1, "hidden_size": 2, "feature_size": 8192}
    for name in "sizes", "manifest", "weights":
        shutil.copytree(FIXTURE, tmp_path / name)
    (tmp_path / "sizes/model.json").write_text(json.dumps(manifest | {"architecture": wide}))
    for path in "manifest/model.json", f"weights/{manifest['weights']}":
        with open(tmp_path / path, "ab") as file:
            file.truncate(20 << 30)  # sparse
    with open(tmp_path / "line.tsv", "w") as file:
        file.write("a" * 10**6)
        file.truncate(20 << 30)
    script = f"""
from rnn.cli import main
{UNDER_A_MEMORY_CAP}
for command in "predict sizes", "predict manifest", "predict weights", "train line.tsv --out m":
    assert main(command.split()) == 1
"""
    errors = python("-c", script, cwd=tmp_path).stderr.splitlines()
    causes = ["larger model", "the limit is", "the limit is", "line.tsv, line 1: the line is longer"]
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 4
