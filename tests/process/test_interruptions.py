"""Signals and full disks, with real processes."""

import multiprocessing
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

import minigrad as mg
import rnn
from rnn.cli import main
from tests.helpers import ROOT, SMALL, python, write_words

# A forked child has its kernels loaded, so it spends its life in training.
forked = multiprocessing.get_context("fork").Process
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


@pytest.fixture
def command(tmp_path):
    """A `train` command that lacks only its folder, and the manifest that it gives when undisturbed."""
    pairs = write_words(tmp_path / "pairs.tsv", 200)
    words = ["train", str(pairs), *SMALL, "--dropout=0.2", "--batch-size=16", "--epochs=20", "--resume", "--out"]
    assert main([*words, str(tmp_path / "calm")]) == 0
    return words, (tmp_path / "calm/model.json").read_bytes()


def wait_for_saves(folder, count):
    def stamp():
        return (path := folder / "training.safetensors").exists() and path.stat().st_mtime_ns

    deadline = time.monotonic() + 60
    for _ in range(count):
        last = stamp()
        while stamp() == last:
            assert time.monotonic() < deadline
            time.sleep(0.0005)


def test_a_run_killed_at_20_random_moments_ends_with_the_same_weights(command, tmp_path):
    (words, wanted), rng, folder = command, random.Random(0), tmp_path / "killed"
    for _ in range(20):
        (child := forked(target=main, args=([*words, str(folder), "--save-every=0"],))).start()
        wait_for_saves(folder, rng.randrange(8))
        time.sleep(rng.uniform(0, 0.01))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        if (folder / "model.json").exists():
            assert len(rnn.load(folder).predict(["abc"])) == 1
    assert (folder / "model.json").exists()
    assert main([*words, str(folder)]) == 0
    assert (folder / "model.json").read_bytes() == wanted  # it holds the weights' hash
    assert len(list(folder.iterdir())) == 3


def test_ctrl_c_and_then_a_full_disk_lose_nothing(command, tmp_path, capfd):
    (words, wanted), folder = command, tmp_path / "stopped"
    words = [*words, str(folder)]
    with subprocess.Popen([sys.executable, "-m", "rnn", *words, "--save-every=0"], cwd=ROOT) as process:
        wait_for_saves(folder, 20)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and capfd.readouterr().err.endswith("interrupted\n")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        sys.exit(main(words))

    (child := forked(target=with_little_room)).start()
    child.join()
    assert child.exitcode == 1 and "File too large" in capfd.readouterr().err
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert main(words) == 0 and (folder / "model.json").read_bytes() == wanted


def test_no_function_that_training_calls_swallows_ctrl_c():
    """Python ignores an exception in a finalizer. So interrupt each function in turn, at its first call.
    Generators are left out: Python checks for no signal while it closes one."""
    script = """
import inspect, sys, minigrad as mg, rnn
def train(on_call):
    layer, x = rnn.GRU(2, 3), mg.ones((2, 3, 2))
    sys.setprofile(lambda frame, event, _: event == "call" and on_call(frame.f_code))
    rnn.fit(layer, [(x,)], loss=lambda x: layer(x)[0].sum(), progress=False)
    sys.setprofile(None)
train(lambda code: None)
train((called := set()).add)
swallowed = []
sys.unraisablehook = lambda error: swallowed.append(error.object)
for chosen in called:
    def interrupt(code):
        if code is chosen and not code.co_flags & inspect.CO_GENERATOR:
            raise KeyboardInterrupt
    try:
        train(interrupt)
    except KeyboardInterrupt:
        pass
print(len(called) > 100, swallowed)
"""
    assert python("-c", script).stdout == "True []\n"


def test_ctrl_c_is_not_lost_while_a_kernel_loads():
    script = """
import signal, sys, minigrad as mg
def press(frame, event, _):
    if frame.f_code.co_name == "_raw_object_cache_getbuffer":  # which LLVM calls
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.setprofile(press)
try:
    mg.tensor(2.0) + 3
except KeyboardInterrupt:
    print((mg.tensor(2.0) + 4).item())
"""
    assert python("-c", script).stdout == "6.0\n"


def test_ctrl_c_reaches_a_long_loop():
    """The loop has hours of arithmetic."""

    def loop():
        w, h = mg.randn((2048, 2048)) / 50, mg.ones((8, 2048))
        for steps in 1, 2_000_000:
            signal.setitimer(signal.ITIMER_REAL, 1.0 if steps > 1 else 0)
            mg.scan(lambda x, h: (None, mg.tanh(h @ w + x)), mg.zeros((8, steps, 1)), h)

    def interrupted():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            loop()

    (child := forked(target=interrupted)).start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--seed=1", "seed (0, not 1)"),
        ("--cell=gru", "cell ('lstm', not 'gru')"),
        ("--skip-lines=1", "the training pairs"),
    ],
)
def test_resume_names_what_differs(command, tmp_path, capsys, change, message):
    assert main([*command[0], str(tmp_path / "calm"), change]) == 1
    assert f"differs in {message}" in capsys.readouterr().err
    assert (tmp_path / "calm/model.json").read_bytes() == command[1]


def test_resume_does_not_overwrite_a_model_that_has_no_state(command, tmp_path, capsys):
    (tmp_path / "calm/training.safetensors").unlink()
    assert main([*command[0], str(tmp_path / "calm")]) == 1
    assert "no training.safetensors" in capsys.readouterr().err
