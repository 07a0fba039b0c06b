"""Real MPI ranks, on loopback."""

import os
import shutil
import sysconfig

import numpy as np
import pytest

import minigrad as mg
import rnn
from rnn.cli import main
from tests.helpers import SMALL, assert_close, python, write_words
from tests.training.ranks import train

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="needs the mpich wheel")


def two_ranks(*arguments, cwd, options=()):
    launcher = [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", *options]
    return python(*arguments, launcher=launcher, cwd=cwd, timeout=60)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finished = two_ranks("-m", "tests.training.ranks", cwd=folder)
    assert finished.returncode == 0, finished.stderr
    return lambda name: [mg.load(folder / f"{name}-{rank}") for rank in range(2)]


@pytest.mark.parametrize(("name", "accumulate"), [("plain", 1), ("accumulated", 3)])
def test_two_ranks_match_one_process(results, name, accumulate):
    (first, second), wanted = results(name), train(accumulate=accumulate)
    np.testing.assert_equal(first, second)
    assert_close(tuple(map(first.get, wanted)), tuple(wanted.values()), 1e-5)
    assert first["unused"] == 1


def test_two_ranks_resume_exactly(results):
    np.testing.assert_equal(results("resumed"), results("noisy"))


def test_gradients_are_weighted_and_cores_are_shared(results):
    for facts in results("facts"):
        assert (facts["mean"], facts["count"], facts["size"]) == (2, 4, 1)
        assert facts["threads"] == max(1, mg.get_num_threads() // 2)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "only here"),
        ("early", "before joining"),
        ("exit", "rank 1 ended"),
        ("kill", ""),
        ("differ", "differs from rank 1 in epochs"),
    ],
)
def test_a_failure_on_one_rank_ends_the_job(tmp_path, how, message):
    finished = two_ranks("-m", "tests.training.ranks", how, cwd=tmp_path)
    assert finished.returncode != 0 and message in finished.stderr


def test_ranks_that_reach_their_launcher_by_a_port(tmp_path):
    script = "from minigrad import distributed as d; assert d.gather(d.rank()) == [0, 1]"
    finished = two_ranks("-c", script, cwd=tmp_path, options=["-pmi-port"])
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("taskset") or mg.get_num_threads() < 2, reason="needs taskset and two cores")
def test_a_binding_that_leaves_cores_idle_is_reported_once(tmp_path):
    binding = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    finished = two_ranks("-c", "import minigrad; minigrad.distributed.rank()", cwd=tmp_path, options=binding)
    assert (finished.returncode, finished.stderr.count("--bind-to none")) == (0, 1)


def test_the_command_line(tmp_path):
    command = ["train", str(write_words(tmp_path / "pairs.tsv", 200)), "--epochs", "2", *SMALL, "--out"]
    finished = two_ranks("-m", "rnn", *command, "two", cwd=tmp_path)
    assert (finished.returncode, finished.stdout.count("dev:"), finished.stderr.count("epoch 2/2")) == (0, 1, 1)
    assert main([*command, str(tmp_path / "one")]) == 0
    assert_close(*(tuple(rnn.load(tmp_path / name).network.parameters()) for name in ("one", "two")), 1e-3)

    refused = two_ranks("-m", "rnn", *command, "two", cwd=tmp_path)
    assert refused.returncode and refused.stderr.count("\n") == 1 and "already holds a model" in refused.stderr


def test_a_launcher_without_mpi4py_is_an_error():
    script = "import sys; sys.modules['mpi4py'] = None; import minigrad; minigrad.distributed.rank()"
    assert "needs the extra mpi" in python("-c", script, env={"PMI_SIZE": "2"}).stderr
