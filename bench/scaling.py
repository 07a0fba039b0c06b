"""Whether time and memory grow in step with the job."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import cases
from bench.costs import floats_per_unit
from bench.timing import alone

TRAIN_AND_REPORT_PEAK = """
import sys
from bench.costs import peak_growth
from rnn.cli import main
print(peak_growth(lambda: main(sys.argv[1:])))
"""


def _train_on(count):
    """The seconds and peak bytes of one epoch of the command line, on so many made-up pairs."""
    with tempfile.TemporaryDirectory() as folder:
        words = ("".join(chr(96 + i) for i in word) for word in cases.words(count))
        Path(folder, "pairs").write_text("".join(f"{word}\t{word[::-1]}\n" for word in words))
        options = ["--epochs=1", "--batch-size=128", "--hidden-size=64", "--dropout=0", "--attention=dot"]
        command = [sys.executable, "-c", TRAIN_AND_REPORT_PEAK, "train", f"{folder}/pairs", "--out", folder, *options]
        start = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, int(output.split()[-1])


def run(timer):
    """Each figure is 1 where growth is exactly proportional."""

    def cost(case):
        seconds = timer.measure(case, only="ours")["ours"]
        return seconds / case.operations, alone(floats_per_unit, "ours", case)

    def growth(large, small, factor=1):
        return {"time": large[0] / small[0] / factor, "memory": large[1] / small[1] / factor}

    usual = cases.Case("train", "LSTM", (100, 64, 256))
    base, tokens = cost(usual), cases.spread_lengths(100, 64).mean() / 100
    ragged, _ = cost(usual._replace(is_ragged=True))
    _train_on(1000)
    usual_data = _train_on(100_000)
    with ThreadPoolExecutor(2) as pool:
        together = max(pool.map(_train_on, [100_000] * 2))
    return {
        f"{usual}, ten times the length": growth(cost(usual._replace(shape=(1000, 64, 256))), base),
        f"{usual}, ten times the batch": growth(cost(usual._replace(shape=(100, 640, 256))), base),
        f"{usual}, ragged with {tokens:.0%} of the tokens": {"time": ragged / base[0]},
        "train on 1,000,000 pairs, against 100,000": growth(_train_on(1_000_000), usual_data, 10),
        "two such trainings at once, against one after the other": {"time": together[0] / usual_data[0] / 2},
    }
