import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import tree

ROOT = Path(__file__).parents[1]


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


def python(*arguments, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 280, **options}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, **options)
