"""Threads, forks and the compile cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
import rnn
from tests.helpers import ROOT, assert_close, normal, python, write_words

ADD = "import minigrad as mg; print((mg.tensor(2.0) + 3).item())"


def test_threads_share_a_model_while_another_trains():
    shared, x = rnn.LSTM(32, 64), normal(16, 20, 32)
    wanted = shared(x)[0].numpy()

    def infer():
        with mg.no_grad():
            return [shared(x)[0] for _ in range(20)]

    def train():
        own = rnn.GRU(32, 64)
        for _ in range(20):
            own(x)[0].sum().backward()
        return own.weight_hh_l0.grad

    with ThreadPoolExecutor(9) as pool:
        trained, inferred = pool.submit(train), [pool.submit(infer) for _ in range(8)]
    assert np.isfinite(trained.result().numpy()).all()
    for y in (y for job in inferred for y in job.result()):
        assert not y.requires_grad
        assert_close(y, wanted)


def test_serving_from_threads_takes_flat_memory():
    script = """
import resource, minigrad as mg, rnn
from concurrent.futures import ThreadPoolExecutor
shared, own, x = rnn.LSTM(32, 64), rnn.GRU(32, 64), mg.randn((16, 20, 32))
def work(i):
    mg.no_grad()(shared)(x) if i % 9 else own(x)[0].sum().backward()
with ThreadPoolExecutor(9) as pool:
    for _ in range(2):
        list(pool.map(work, range(900)))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    first, second = map(int, python("-c", script).stdout.split())
    assert second - first < 20_000  # kilobytes; keeping each output would take 70,000


def test_far_more_threads_than_cores_in_two_trainings_at_once(tmp_path):
    """As under a CPU quota, workers are descheduled at any moment."""
    script = """
import os, sys, minigrad, rnn.cli
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
minigrad.set_num_threads(8)
sys.exit(rnn.cli.main(sys.argv[1:]))
"""
    pairs = write_words(tmp_path / "pairs.tsv", 300)

    def train(out):
        assert python("-c", script, "train", pairs, "--out", tmp_path / out, "--epochs", 1).returncode == 0
        return (tmp_path / out / "model.json").read_bytes()

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(train, "ab"))) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_kernels():
    script = """
import os, minigrad as mg
mg.set_num_threads(2)
x = mg.ones((300, 300)) * 1
work = lambda: (x @ x)[0, 0].item()
work()
if not os.fork():
    os._exit(work() != 300)
print(os.wait()[1], work())
"""
    assert python("-c", script).stdout == "0 300.0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("place", ["load_overload", "_raw_object_cache_getbuffer"])
def test_a_fork_while_another_thread_first_uses_a_kernel(place):
    """The thread lingers inside Numba's lock, or inside llvmlite's too."""
    script = f"""
import os, signal, sys, threading, time, minigrad as mg
inside, work = threading.Event(), lambda: (mg.tensor(2.0) + 3).item()
def linger(frame, event, _):
    if frame.f_code.co_name == "{place}":
        sys.setprofile(None)
        inside.set()
        time.sleep(0.2)
threading.Thread(target=lambda: (sys.setprofile(linger), work())).start()
assert inside.wait(60)
if not os.fork():
    signal.alarm(30)
    os._exit(work() != 5)
print(os.wait()[1], work())
"""
    assert python("-c", script).stdout == "0 5.0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_trains_although_another_thread_was_drawing_a_progress_bar():
    script = """
import os, signal, threading, tqdm, minigrad as mg, rnn
model = mg.nn.Linear(1, 1)
train = lambda: rnn.fit(model, [(mg.ones((1, 1)),)], loss=lambda x: model(x).sum(), progress=False)
train()
(drawing := threading.Thread(target=tqdm.tqdm.get_lock().acquire)).start()
drawing.join()
if not os.fork():
    signal.alarm(10)
    os._exit(len(train()) != 1)
print(os.wait()[1])
"""
    assert python("-c", script).stdout == "0\n"


def test_the_cache_is_lazy_and_survives_damage_edits_and_having_no_folder(tmp_path):
    shutil.copytree(ROOT / "minigrad", tmp_path / "minigrad", ignore=shutil.ignore_patterns("__pycache__"))
    cache = tmp_path / "cache"

    def run(script=ADD, **env):
        result = python("-c", script, cwd=tmp_path, env={"NUMBA_CACHE_DIR": str(cache), **env})
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    run("import minigrad")
    assert not cache.exists()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [ADD, ADD])) == ["5.0", "5.0"]
    assert "data loaded" in (log := run(NUMBA_DEBUG_CACHE="1")) and "saved" not in log
    for path in cache.rglob("*.nb?"):
        path.write_bytes(b"")
    assert run() == "5.0"

    formulas = tmp_path / "minigrad/ops/elementwise.py"
    formulas.write_text(formulas.read_text().replace("lambda a, b: a + b", "lambda a, b: a + b + b"))
    assert run() == "8.0"

    # A file in the place of each folder blocks it even for root.
    shutil.rmtree(tmp_path / "minigrad/backends/cpu/__pycache__", ignore_errors=True)
    blocked = tmp_path / "minigrad/backends/cpu/__pycache__"
    blocked.touch()
    assert run(NUMBA_CACHE_DIR=str(blocked), XDG_CACHE_HOME=str(blocked), HOME=str(blocked)) == "8.0"


def test_a_bad_thread_count_is_refused():
    with pytest.raises(ValueError, match="between 1 and"):
        mg.set_num_threads(0)
