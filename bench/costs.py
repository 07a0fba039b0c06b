"""What is paid once or in memory. Each function needs a fresh process."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import minigrad as mg
import rnn
from bench import cases
from bench.equations import CELLS, PUBLISHED
from bench.libraries.ours import UserCell

FIRST_STEP = """
import minigrad as mg, rnn
layer = rnn.LSTM(64, 64)
layer(mg.randn((16, 50, 64)))[0].sum().backward()
mg.optim.Adam(layer.parameters()).step()
"""


def start_up():
    """Seconds from launch to the first finished training step, with an empty cache and then a warm one."""
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", FIRST_STEP], env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True)
            times.append(time.perf_counter() - start)
    return {"start-up, first time ever (s)": times[0], "start-up, warm cache (s)": sorted(times[1:])[1]}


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
    return {"a new cell, worst of 6 (ms)": max(new_cells), "a new shape, worst of 3 (ms)": max(new_shapes)}


def long_sequence():
    """The growth of the peak resident size, less the input, the output and their gradients."""

    def train(steps):
        x, g = mg.rand((8, steps, 128), requires_grad=True), mg.rand((8, steps, 128))
        y, _ = layer(x, checkpoint=True)
        y.backward(g)
        return 4 * 4 * x.size

    def peak():
        # Linux only. Unlike getrusage's figure, this one is not inherited from the parent process.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    layer = rnn.LSTM(128, 128)
    train(100)
    before = peak()
    own = train(100_000)
    return {"100000x8x128 LSTM with checkpoint=True, extra memory (MB)": (peak() - before - own) / 1e6}
