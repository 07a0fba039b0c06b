"""Times each library in a process of its own, in alternating rounds, after checking that the results agree."""

import importlib
import importlib.util
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

LIBRARIES = {"minigrad": "ours", "torch": "with_torch", "jax": "with_jax", "numpy": "with_numpy"}
SECONDS_PER_ROUND, SETTLE_SECONDS = 0.1, 0.12

_runs = {}


def _library(module):
    return importlib.import_module(f"bench.libraries.{module}")


def _use(module, device):
    _library(module).use(device)


def _prepare(module, case):
    make = getattr(_library(module), case.kind, None)
    _runs.clear()
    _runs.update(make(case) if make else {})
    return {
        label: [np.array(x.cpu().numpy() if hasattr(x, "cpu") else x) for x in run()] for label, run in _runs.items()
    }


def _time(module, label, calls):
    """The median seconds of a call. A GPU is given several calls to queue, and is then waited for."""
    run, times = _runs[label], []
    run()
    end = time.perf_counter() + SECONDS_PER_ROUND
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls or 1):
            run()
        if calls:
            _library(module).wait()
        times.append((time.perf_counter() - start) / (calls or 1))
    return statistics.median(times)


def new_process():
    """A fresh process in which malloc keeps its pages, which is worth up to 2x to the peers."""
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 32), MALLOC_MMAP_THRESHOLD_=str(1 << 32))
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
        os.environ.pop(name, None)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Timer:
    def __init__(self, rounds, device, gpu_calls):
        self.rounds, self.calls = rounds, gpu_calls if device == "cuda" else 0
        names = ("minigrad", "torch") if device == "cuda" else LIBRARIES
        self.workers = {LIBRARIES[name]: new_process() for name in names if importlib.util.find_spec(name)}
        for module, worker in self.workers.items() if device == "cuda" else ():
            worker.submit(_use, module, device).result()

    def measure(self, case):
        """Seconds for each label: the median over rounds of each round's median."""
        results, owners = {}, {}
        for module, worker in self.workers.items():
            own = worker.submit(_prepare, module, case).result()
            results |= own
            owners |= dict.fromkeys(own, module)
        for label, arrays in results.items():
            for theirs, ours in zip(arrays, results["ours"], strict=True):
                if not np.linalg.norm(theirs - ours) <= 2e-3 * np.linalg.norm(ours):
                    raise AssertionError(f"{case}: {label} gives another result")
        times = {label: [] for label in owners}
        for _ in range(self.rounds):
            for label, module in owners.items():
                time.sleep(SETTLE_SECONDS)  # the last library's idle threads spin for a while
                times[label].append(self.workers[module].submit(_time, module, label, self.calls).result())
        return {label: statistics.median(own) for label, own in times.items()}
