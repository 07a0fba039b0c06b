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


def _prepare(module, case):
    make = getattr(importlib.import_module(f"bench.libraries.{module}"), case.kind, None)
    _runs.clear()
    _runs.update(make(case) if make else {})
    return {label: [np.array(x.numpy() if hasattr(x, "numpy") else x) for x in run()] for label, run in _runs.items()}


def _time(label):
    run, times = _runs[label], []
    run()
    end = time.perf_counter() + SECONDS_PER_ROUND
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def new_process():
    """A fresh process in which malloc keeps its pages, which is worth up to 2x to the peers."""
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 32), MALLOC_MMAP_THRESHOLD_=str(1 << 32))
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
        os.environ.pop(name, None)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Timer:
    def __init__(self, rounds):
        self.rounds = rounds
        self.workers = {module: new_process() for name, module in LIBRARIES.items() if importlib.util.find_spec(name)}

    def measure(self, case):
        """Seconds for each label: the median over rounds of each round's median."""
        results, owners = {}, {}
        for module, worker in self.workers.items():
            own = worker.submit(_prepare, module, case).result()
            results |= own
            owners |= dict.fromkeys(own, worker)
        for label, arrays in results.items():
            for theirs, ours in zip(arrays, results["ours"], strict=True):
                if not np.linalg.norm(theirs - ours) <= 2e-3 * np.linalg.norm(ours):
                    raise AssertionError(f"{case}: {label} gives another result")
        times = {label: [] for label in owners}
        for _ in range(self.rounds):
            for label, worker in owners.items():
                time.sleep(SETTLE_SECONDS)  # the last library's idle threads spin for a while
                times[label].append(worker.submit(_time, label).result())
        return {label: statistics.median(own) for label, own in times.items()}
