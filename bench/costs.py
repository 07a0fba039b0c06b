"""What is paid once, or in memory."""

import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import minigrad as mg
import rnn
from bench import cases
from bench.equations import CELLS, PUBLISHED
from bench.libraries.ours import UserCell
from bench.timing import alone, installed, library

NAMES = {"ours": "ours", "with_torch": "PyTorch", "with_jax": "JAX"}
FIRST_STEP = """
from bench.cases import Case
from bench.libraries.{} import train
next(iter(train(Case("train", "LSTM", (50, 16, 64))).values()))()
"""


def _launch(module, **environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", FIRST_STEP.format(module)], env=os.environ | environment, check=True)
    return time.perf_counter() - start


def start_up():
    """Seconds from launch to the first finished LSTM forward and backward pass."""
    with tempfile.TemporaryDirectory() as cache:
        cold = _launch("ours", NUMBA_CACHE_DIR=cache)
        warm = {
            NAMES[module]: statistics.median(_launch(module, NUMBA_CACHE_DIR=cache) for _ in range(3))
            for module in installed("minigrad", "torch", "jax")
        }
    return {"start-up, first time ever (s)": {"ours": cold}, "start-up (s)": warm}


def _first_call_extra(name, shape):
    case = cases.Case("train", name, shape)
    cell, x = UserCell(CELLS[name], cases.weights(case), shape[2]), mg.tensor(cases.sequences(case)[0])
    times = []
    for _ in range(3):
        start = time.perf_counter()
        rnn.unroll(cell, x)[0].sum().backward()
        times.append(time.perf_counter() - start)
    return 1e3 * (times[0] - times[2])


def first_calls():
    """What planning adds to the first forward and backward pass, once any other cell has run."""
    _first_call_extra("RNN", (10, 8, 32))
    new_cells = [_first_call_extra(name, (20, 16, 64)) for name in (*PUBLISHED, "LayerNorm LSTM")]
    new_shapes = [_first_call_extra("LayerNorm LSTM", shape) for shape in ((21, 16, 64), (20, 7, 64), (33, 9, 100))]
    return {
        "a new cell, worst of 6 (ms)": {"ours": max(new_cells)},
        "a new shape, worst of 3 (ms)": {"ours": max(new_shapes)},
    }


def peak_growth(run):
    """The bytes by which a call raises the resident size at its peak. Linux only."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    run()
    return read("VmHWM") - before


def floats_per_unit(module, case):
    """A case's peak memory, in floats for each token and hidden unit."""
    for shape in (20, 8, case.shape[2]), case.shape:  # the first loads the library's code
        run = next(iter(getattr(library(module), case.kind)(case._replace(shape=shape)).values()))
        grown = peak_growth(run)
    return grown / 4 / (case.shape[0] * case.shape[1] * case.shape[2])


def _checkpointed():
    def train(steps):
        x, g = mg.rand((8, steps, 128), requires_grad=True), mg.rand((8, steps, 128))
        return peak_growth(lambda: layer(x, checkpoint=True)[0].backward(g)) - 2 * 4 * x.size

    layer = rnn.LSTM(128, 128)
    train(100)
    return {"ours": train(100_000) / 1e6}


def memory():
    results = {
        f"{'training' if case.kind == 'train' else 'inference'}, {case} (floats per token and unit)": {
            NAMES[module]: alone(floats_per_unit, module, case) for module in installed("minigrad", "torch", "jax")
        }
        for case in (
            cases.Case(*pair, (1000, 64, 256)) for pair in (("train", "LSTM"), ("train", "GRU"), ("infer", "LSTM"))
        )
    }
    name = "LSTM 100000x8x128 with checkpoint=True, beyond its output and input gradient (MB)"
    return results | {name: alone(_checkpointed)}


def interruption():
    """The longest that Python's signal handlers, Ctrl-C's among them, had to wait during long training passes."""
    layer, handled = rnn.LSTM(256, 256), []
    layer(mg.rand((64, 2, 256)))[0].sum().backward()
    inputs = [mg.rand(shape) for shape in ((64, 2000, 256), (1, 20_000, 256))]
    signal.signal(signal.SIGALRM, lambda *_: handled.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    for x in inputs:
        layer(x)[0].sum().backward()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {"longest wait for Ctrl-C (s)": {"ours": max(b - a for a, b in pairwise(handled))}}


def one_off():
    alone(first_calls)  # fills the disk cache of kernels
    return start_up() | alone(first_calls) | alone(interruption)
