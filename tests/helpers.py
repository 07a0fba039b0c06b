import inspect
import os
import random
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import tree
from tests import IS_SIMULATED

ROOT = Path(__file__).parents[1]
SMALL = ["--hidden-size", "32", "--embedding-size", "16", "--feature-size", "32", "--dropout", "0"]
UNDER_A_MEMORY_CAP = """
import resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
"""


def write_words(path, count):
    """A pairs file of words, and their letters backwards."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdé", k=rng.randint(2, 5))) for _ in range(count)]
    path.write_text("".join(f"{w}\t{' '.join(w[::-1].upper())}\n" for w in words), "utf-8")
    return path


def is_simulating():
    return IS_SIMULATED and mg.zeros(()).device == "cuda"


def given_on_each_device(*strategies, examples=25, simulated=2):
    """Like Hypothesis's `given`, for the test's last arguments, with far fewer examples in the simulator."""

    def decorate(test):
        names = list(inspect.signature(test).parameters)[: -len(strategies)]

        def run(device, **fixed):
            @seed(zlib.crc32(f"{test.__name__} {fixed.get('name')}".encode()))
            @settings(max_examples=simulated if is_simulating() else examples)
            @given(st.tuples(*strategies))
            def check(drawn):
                test(*(fixed[name] for name in names), *drawn)

            check()

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        run.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("device", *names)])
        return run

    return decorate


def normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_close(actual, expected, tolerance=None):
    """Nested results agree, relative to their largest element."""
    actual, expected = tree.leaves(actual), tree.leaves(expected)
    assert len(actual) == len(expected)
    for a, b in zip(map(np.asarray, actual), map(np.asarray, expected)):
        assert a.shape == b.shape
        limit = tolerance or (2e-5 if np.float32 in (a.dtype, b.dtype) else 1e-10)
        scale = max(1.0, np.abs(b[np.isfinite(b)].astype(float)).max(initial=0))
        np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=0, atol=limit * scale)


def results_and_gradients(run, tracked):
    """What `run()` returns, and the gradients of a fixed random mix of it."""
    mg.seed(1)
    for x in tracked:
        x.grad = None
    results = tuple(tree.leaves(run()))
    terms = [(y * normal(*y.shape, seed=i)).sum() for i, y in enumerate(results) if y.requires_grad]
    if terms:
        sum(terms).backward()
    return results, tuple(np.zeros(x.shape, x.dtype) if x.grad is None else x.grad for x in tracked)


def assert_fast_equals_plain(run, tracked, tolerance=None):
    """`run(eager)` gives the same results and gradients both ways."""
    fast, plain = (results_and_gradients(lambda eager=eager: run(eager), tracked) for eager in (False, True))
    assert_close(fast, plain, tolerance)
    return fast


def python(*arguments, env=None, launcher=(), **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 280, **options}
    return subprocess.run([*launcher, sys.executable, *map(str, arguments)], env=environment, **options)
