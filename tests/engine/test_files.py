"""Weight files."""

import io
import os
import pickle
import signal
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from tests.helpers import python

ARRAYS = {"file": np.arange(6, dtype=np.float16).reshape(2, 3), "a/b.c": np.array(7), "none": np.zeros((0, 2))}
NAMES = ["w.safetensors", "w.npz"]


@pytest.mark.parametrize("name", NAMES)
def test_round_trip(tmp_path, name):
    mg.save(ARRAYS, tmp_path / name)
    np.testing.assert_equal(mg.load(tmp_path / name), ARRAYS)


def test_numpy_reads_and_writes_the_same_npz(tmp_path):
    mg.save(ARRAYS, tmp_path / "ours.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "ours.npz")), ARRAYS)
    np.savez_compressed(tmp_path / "theirs.npz", w=ARRAYS["file"].T.astype(">f4"))
    assert mg.tensor(mg.load(tmp_path / "theirs.npz")["w"]).numpy().tolist() == ARRAYS["file"].T.tolist()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_a_files_mode_and_a_link_to_it(tmp_path, mode):
    (tmp_path / "w").touch()
    (tmp_path / "w").chmod(mode)
    (tmp_path / "link").symlink_to("w")
    mg.save(ARRAYS, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and stat.S_IMODE((tmp_path / "w").stat().st_mode) == mode
    np.testing.assert_equal(mg.load(tmp_path / "w"), ARRAYS)


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        mg.save(ARRAYS, tmp_path / "pipe")
        (tmp_path / "copy").write_bytes(reader.read())
    assert (tmp_path / "pipe").is_fifo()
    np.testing.assert_equal(mg.load(tmp_path / "copy"), ARRAYS)


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    script = "import os, minigrad; os.fsync = lambda _: os.kill(os.getpid(), 9); minigrad.save({}, 'w[1]')"
    assert python("-c", script, cwd=tmp_path).returncode == -signal.SIGKILL and len(os.listdir(tmp_path)) == 1
    (tmp_path / ".w1.0123abcd.partial").touch()
    mg.save(ARRAYS, tmp_path / "w[1]")
    assert sorted(os.listdir(tmp_path)) == [".w1.0123abcd.partial", "w[1]"]


def test_the_folder_is_synced_after_the_rename(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, (tmp_path / "w").exists())))
    mg.save(ARRAYS, tmp_path / "w")
    assert synced == [((tmp_path / "w").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_saves_to_one_path_may_overlap(tmp_path):
    def save_and_load(number):
        mg.save({"w": np.full(10_000, number)}, tmp_path / "w.npz")
        return len(set(mg.load(tmp_path / "w.npz")["w"]))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(40))) == {1}
    assert os.listdir(tmp_path) == ["w.npz"]


class Marker:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_tensor_that_release_0_1_pickled_still_loads():
    assert pickle.loads(b"cminigrad.tensors\ntensor\n(F2.0\nNVcpu\nI01\ntR.").item() == 2


def test_no_pickle_is_loaded(tmp_path):
    marker = Marker(tmp_path / "ran")
    (tmp_path / "plain").write_bytes(pickle.dumps(marker))
    np.savez(tmp_path / "objects.npz", w=np.array([marker]))
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(marker))
    for name in "plain", "objects.npz", "model.pt":
        with pytest.raises(ValueError, match=r"readable.*pickle"):
            mg.load(tmp_path / name)
    assert not marker.path.exists()


def test_declared_sizes_are_not_believed(tmp_path, monkeypatch):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with pytest.raises(ValueError, match="not a readable"):
        mg.load(tmp_path / "huge.npz")
    monkeypatch.setattr("minigrad.serialize.ALWAYS_UNPACKED", 1000)
    np.savez_compressed(tmp_path / "packed.npz", w=np.zeros(10**6))
    with pytest.raises(ValueError, match="would unpack to"):
        mg.load(tmp_path / "packed.npz")


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=150)
@given(st.integers(0, 900), st.integers(0, 900), st.binary(max_size=3))
def test_a_damaged_file_gives_numbers_or_a_refusal(tmp_path, name, start, removed, inserted):
    if not (tmp_path / name).exists():
        mg.save(ARRAYS, tmp_path / name)
    data = (tmp_path / name).read_bytes()
    start %= len(data)
    (tmp_path / "damaged").write_bytes(
        data[:start] + inserted + data[start + (removed % 2 * removed or len(inserted)) :]
    )
    try:
        assert all(array.dtype.kind in "fiub" for array in mg.load(tmp_path / "damaged").values())
    except ValueError as error:
        assert "damaged is not a readable" in str(error)
