"""What a second MPI rank gains, on the command line's default model and made-up words."""

import shutil
import subprocess
import sys
import sysconfig

import minigrad as mg
import rnn
from bench import cases
from rnn.text.model import Architecture

EXAMPLES = 8192
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))


def _milliseconds(batch_size, threads, launcher=()):
    command = [*launcher, sys.executable, "-m", "bench.ranks", str(batch_size), str(threads)]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def run():
    """Milliseconds for a step, at one global batch size. Efficiency is the gain from two ranks, over 2."""
    results = {}
    for batch_size in (32, 128, 512) if MPIEXEC else ():
        one = _milliseconds(batch_size, 1)
        two = _milliseconds(batch_size, 1, [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"])
        results[f"batch {batch_size}"] = {
            "1 thread (ms)": one,
            "2 threads (ms)": _milliseconds(batch_size, 2),
            "2 ranks of 1 thread (ms)": two,
            "efficiency": one / two / 2,
        }
    return results


if __name__ == "__main__":
    batch_size, threads = map(int, sys.argv[1:])
    mg.set_num_threads(threads)
    batches = rnn.Batches([(word, word[::-1]) for word in cases.words(EXAMPLES)], batch_size)
    history = rnn.fit(Architecture().build(30, 30), batches, epochs=2, progress=False)
    if not mg.distributed.rank():
        print(1e3 * history[-1].seconds / len(batches))
