"""The GPU gives the CPU's results. Sizes are tiny in the simulator, and cross every tile and block edge in both."""

import copy
import importlib.util
import json

import numpy as np
import pytest

import minigrad as mg
import rnn
from rnn.cli import main
from tests import IS_SIMULATED
from tests.helpers import assert_close, normal, python, results_and_gradients
from tests.recurrent.test_seq2seq import MODELS
from tests.recurrent.test_unroll import MinimalGatedUnit

pytestmark = pytest.mark.usefixtures("gpu")
ROWS, STEPS, WIDTH = (3, 3, 3) if IS_SIMULATED else (301, 37, 70)
LENGTHS = np.arange(ROWS) * 5 % (STEPS + 1)


def assert_same_on_both(model, run):
    """`run(model)` and its parameters' gradients."""
    results = []
    for own in model, copy.deepcopy(model).to("cuda"):
        results.append(results_and_gradients(lambda own=own: run(own), own.parameters()))
    assert {t.device for t in results[1][0]} == {"cuda"}
    assert_close(*results, tolerance=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matmul_in_every_form(dtype):
    sizes = (
        [(1, 5, 7), (2, 3, 9), (9, 9, 10), (3, 19, 2)]
        if IS_SIMULATED
        else [(4, 70, 300), (131, 67, 259), (9, 5000, 70)]
    )
    for rows, depth, columns in sizes:
        a, b, c = (normal(*shape, dtype=dtype) for shape in ((rows, depth), (columns, depth), (columns,)))
        x, flipped, w, bias = (mg.tensor(t, device="cuda") for t in (a, a.T, b, c))
        assert_close((flipped.T @ w.T, mg.nn.linear(x, w, bias)), (a @ b.T, a @ b.T + c))
    a, b = normal(2, 3, 4, dtype=dtype), normal(2, 4, 3, dtype=dtype)
    assert_close(mg.tensor(a, device="cuda") @ b, a @ b)


def test_long_rows_and_columns():
    x = normal(3, 70 if IS_SIMULATED else 70_001, dtype="float32")
    results = [
        (t.sum(), t.sum(0), t.sum(1), t.T.max(0), mg.softmax(t), mg.argmax(t, 1), mg.tanh(t), (t > 0).max(1))
        for t in (mg.tensor(x, device=device) for device in ("cuda", "cpu"))
    ]
    assert_close(*results, tolerance=2e-4)


def test_random_numbers_do_not_depend_on_the_device():
    drawn = [mg.seed(5) or mg.rand((3, 7), device=device).numpy() for device in ("cpu", "cuda")]
    np.testing.assert_array_equal(*drawn)


@pytest.mark.parametrize("weights", ["small", "large"])
def test_a_ragged_bidirectional_lstm(weights, monkeypatch):
    if weights == "large":
        monkeypatch.setattr("minigrad.backends.cuda.program.WEIGHT_BYTES_FOR_ONE_BLOCK", 0)
    width = WIDTH + (weights == "large")  # another size, so that no plan is reused
    x = np.where(np.arange(STEPS)[:, None] < LENGTHS[:, None, None], normal(ROWS, STEPS, width), np.nan)

    def run(layer):
        y, state = layer(x, lengths=LENGTHS)
        return y, state.c

    assert_same_on_both(rnn.LSTM(width, width, bidirectional=True), run)


@pytest.mark.parametrize("cell", [MinimalGatedUnit, lambda *sizes: rnn.Zoneout(rnn.LayerNormLSTMCell(*sizes), 0.3)])
def test_a_users_cell_with_every_option(cell, monkeypatch):
    monkeypatch.setattr("minigrad.compiler.executable.tokens_per_block", lambda size: 2)
    options = {"lengths": LENGTHS, "resets": normal(ROWS, STEPS) > 1, "reverse": True, "checkpoint": True}
    assert_same_on_both(cell(WIDTH, WIDTH), lambda own: rnn.unroll(own, normal(ROWS, STEPS, WIDTH), **options))


def test_a_whole_sequence_is_one_launch_each_way(monkeypatch):
    from minigrad.backends.cuda import device

    def launches(steps):
        seen, real = [], device.launch
        with monkeypatch.context() as patch:
            patch.setattr(device, "launch", lambda kernel, *rest: seen.append(rest[-1]) or real(kernel, *rest))
            rnn.unroll(MinimalGatedUnit(2, 2).to("cuda"), normal(2, steps, 2))[1].sum().backward()
        return len(seen), seen.count((0,))

    assert launches(2) == launches(5) and launches(2)[1] == 2


def test_ordinary_cells_share_one_interpreter(monkeypatch):
    from minigrad.backends.cuda import device, kernels, program

    used, real = [], device.launch
    monkeypatch.setattr(program, "interpreter", lambda signatures: used.append(signatures))
    monkeypatch.setattr(device, "launch", lambda kernel, *rest: kernel and real(kernel, *rest))  # loops need not run
    for make in MODELS.values():
        make().to("cuda").loss([[4]], None, [[5]], None, teacher_forcing=0.5).backward()
    assert set(used) == {kernels.standard_signatures(mg.float64)}


@pytest.mark.parametrize("name", ["general", "bridged"])
def test_an_attention_encoder_decoder(name):
    batch = (*rnn.pad([[4, 5], [6]]), *rnn.pad([[5], [6, 3]]))
    assert_same_on_both(MODELS[name]().astype("float32"), lambda model: model.loss(*batch, label_smoothing=0.1))


def test_search_and_streaming():
    model, x = MODELS["plain"](), normal(2, 3)
    results = []
    for own in model, copy.deepcopy(model).to("cuda"):
        found = rnn.beam_search(own.decoding([[4, 5]], max_length=2), 2, nbest=2)[0]
        stream = rnn.Stream(own.encoder.layer)
        results.append((*(h.tokens for h in found), [h.score for h in found], stream(x), stream(x)))
    assert_close(*results)


def test_training_gives_the_cpus_weights_and_reads_nothing_back(monkeypatch, tmp_path):
    from minigrad.backends.cuda import Buffer

    on_cpu = MODELS["plain"]().astype("float32")
    on_gpu, reads, real = copy.deepcopy(on_cpu).to("cuda"), [], Buffer.read
    monkeypatch.setattr(Buffer, "read", lambda self, x: reads.append(x) or real(self, x))
    for model in on_cpu, on_gpu:
        counts = []

        def loss(*batch, model=model, counts=counts):
            counts.append(len(reads))
            return model.loss(*batch)

        rnn.fit(
            model, [([[4, 5]], [2], [[6]], [1])] * 3, loss=loss, clip=0.1, progress=False, checkpoint=tmp_path / "w"
        )
        assert counts == [counts[0]] * 3
    assert_close(*(tuple(model.state_dict().values()) for model in (on_gpu, on_cpu)), tolerance=2e-4)
    on_cpu.load_state_dict(mg.load(tmp_path / "w"))
    np.testing.assert_equal(on_cpu.state_dict(), on_gpu.state_dict())


def test_the_command_line_trains_on_one_device_and_predicts_on_the_other(tmp_path, capsys):
    (tmp_path / "pairs").write_text("a\tb\n")
    sizes = "--epochs 1 --hidden-size 2 --embedding-size 2 --feature-size 2 --cell rnn --attention none"
    assert main(["train", str(tmp_path / "pairs"), "--out", str(tmp_path), "--device", "cuda", *sizes.split()]) == 0
    for device in "cpu", "cuda":
        assert main(["predict", str(tmp_path), str(tmp_path / "pairs"), "--device", device]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first == second and first.startswith("a\t")


def test_gradients_and_optimisers_follow_a_move():
    p = mg.nn.Linear(1, 1)
    optimizer = mg.optim.Adam(p.parameters())
    for device in "cpu", "cuda", "cpu":
        x = mg.tensor([2.0], requires_grad=True)
        weight = p.to(device).weight.item()
        p(x.to(device)).backward()
        optimizer.step()
        assert (x.grad.device, x.grad.item(), p.weight.device) == ("cpu", weight, device) and p.weight.item() < weight


def test_mixed_devices_are_refused():
    x = mg.ones((1, 1, 1))
    for mix in lambda: x + x.to("cuda"), lambda: rnn.GRU(1, 1).to("cuda")(x), lambda: mg.concat([x.to("cuda"), x]):
        with pytest.raises(ValueError, match="cannot mix tensors on"):
            mix()


def test_the_cuda_array_interface_both_ways():
    class Foreign:
        def __init__(self, tensor, **changes):
            self.owner, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__ | changes

    x = mg.tensor(normal(2, 3), device="cuda").T
    assert_close(mg.tensor(Foreign(x)), x)
    assert_close(mg.tensor(Foreign(x, shape=(2, 3), strides=(8, 16)), "float32", "cpu"), x.T)
    assert not hasattr(mg.ones(1), "__cuda_array_interface__")
    with pytest.raises(TypeError, match="float16"):
        mg.tensor(Foreign(x, typestr="<f2"))


def test_running_out_of_memory_frees_the_pool_and_then_says_so(monkeypatch):
    from minigrad.backends.cuda import Buffer, device

    def full(size):
        raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    address = Buffer(1000).address
    monkeypatch.setattr(device, "allocate", full)
    assert Buffer(1000).address == address
    with pytest.raises(MemoryError, match="GPU has no room for 34 MB"):
        Buffer(2**25)
    assert not Buffer.pool.size_class(1000)[1]


@pytest.mark.extras
def test_a_missing_gpu_is_an_error_and_cuda_is_not_imported_before():
    script = """
import sys, minigrad as mg, rnn
mg.ones(2).sum()
assert "numba.cuda" not in sys.modules
mg.ones(2).to("cuda")
"""
    error = python("-c", script, env={"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}).stderr.splitlines()[-1]
    assert "DeviceError" in error and ("nvidia-smi" in error or "pip install" in error)


@pytest.mark.extras
def test_the_gpu_benchmark_runs(tmp_path):
    """Every case is timed, and compared with PyTorch where that is installed."""
    result = python("-m", "bench", "--device", "cuda", "--tiny", "--rounds", "1", "--json", tmp_path / "results.json")
    assert result.returncode == 0, result.stderr
    results, has_peer = json.loads((tmp_path / "results.json").read_text()), bool(importlib.util.find_spec("torch"))
    for group, count in ("kernels", 3), ("training", 2), ("cells", 2):
        assert len(results[group]) == count
        for name, row in results[group].items():
            assert f"| {name} |" in result.stdout and "ours" in row["seconds"]
            assert (row["ratio"] is not None) == has_peer
