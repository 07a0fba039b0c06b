"""Times each library in a process of its own, in alternating rounds, after checking that the results agree."""

import importlib
import importlib.util
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

LIBRARIES = {
    "minigrad": "ours",
    "torch": "with_torch",
    "jax": "with_jax",
    "onnxruntime": "with_onnx",
    "numpy": "with_numpy",
}
MALLOC_LIMITS = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
SECONDS_PER_ROUND, SETTLE_SECONDS = 0.1, 0.12

_runs = {}


def installed(*names):
    """The modules for those of the named libraries that are there."""
    return [LIBRARIES[name] for name in names if importlib.util.find_spec(name)]


def library(module):
    return importlib.import_module(f"bench.libraries.{module}")


def _use(module, device):
    library(module).use(device)


def _prepare(module, case):
    make = getattr(library(module), case.kind, None)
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
            library(module).wait()
        times.append((time.perf_counter() - start) / (calls or 1))
    return statistics.median(times)


def new_process(keeps_pages=True):
    """A fresh process. By default malloc keeps its pages there, which is worth up to 2x to the peers."""
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *MALLOC_LIMITS:
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(MALLOC_LIMITS if keeps_pages else (), str(1 << 32)))
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    worker.submit(int).result()  # starts it in this environment
    return worker


def alone(function, *arguments):
    """The result of a call in a fresh process with malloc's usual settings."""
    with new_process(keeps_pages=False) as worker:
        return worker.submit(function, *arguments).result()


class Timer:
    def __init__(self, rounds, device, gpu_calls):
        self.rounds, self.calls = rounds, gpu_calls if device == "cuda" else 0
        names = ("minigrad", "torch") if device == "cuda" else LIBRARIES
        self.workers = {module: new_process() for module in installed(*names)}
        for module, worker in self.workers.items() if device == "cuda" else ():
            worker.submit(_use, module, device).result()

    def measure(self, case, only=None):
        """Seconds for each label: the median over rounds of each round's median."""
        results, owners = {}, {}
        for module, worker in self.workers.items():
            own = worker.submit(_prepare, module, case).result() if only in (None, module) else {}
            results |= own
            owners |= dict.fromkeys(own, module)
        for label, arrays in results.items():
            for theirs, ours in zip(arrays, results["ours"], strict=True):
                if not np.linalg.norm(theirs - ours) <= (2e-2 if case.is_narrow else 2e-3) * np.linalg.norm(ours):
                    raise AssertionError(f"{case}: {label} gives another result")
        times = {label: [] for label in owners}
        for _ in range(self.rounds):
            for label, module in owners.items():
                time.sleep(SETTLE_SECONDS)  # the last library's idle threads spin for a while
                times[label].append(self.workers[module].submit(_time, module, label, self.calls).result())
        return {label: statistics.median(own) for label, own in times.items()}
