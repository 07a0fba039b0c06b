"""No input makes a kernel touch memory outside its buffers."""

import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad.backends.layout import ROWS
from tests.helpers import ROOT, assert_close, normal, python

WILD = st.integers(-4, 5) | st.sampled_from([ROWS, 3 * ROWS, 2**62, 2**63 - 1, -(2**63), 2**64])


def rows_of(m, x, a, b):
    """Ids that only a kernel sees."""
    if m is np:
        return x[[[a, b]]]
    return mg.scan(lambda i, h: (x[i], h), np.array([[a, b]], np.int64), mg.zeros(1))[0]


CALLS = {
    "index": lambda m, x, a, b: x[a, b],
    "slice": lambda m, x, a, b: x[a:b:a, b::-1],
    "ids": lambda m, x, a, b: x[m.asarray([a, b])] if m is np else x[mg.tensor([a, b], "int64")],
    "two ids": lambda m, x, a, b: x[[a], [b]] if m is np else x[mg.tensor([a], "int64"), mg.tensor([b], "int64")],
    "loop ids": rows_of,
    "take": lambda m, x, a, b: m.take_along_axis(x, np.full((len(x), 1), a, np.int64), b),
    "reshape": lambda m, x, a, b: m.reshape(x, (a, b)),
    "broadcast": lambda m, x, a, b: m.broadcast_to(x[:1, :1], (a, b)).sum(axis=0),
    "split": lambda m, x, a, b: m.concat(m.split(x, [a, b], 1), 1),
    "axes": lambda m, x, a, b: m.sum(m.swapaxes(x, a, b), a),
    "product": lambda m, x, a, b: x[:a, :b] @ x.T[:b] + m.ones((a, 1), "float64"),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=60)
@given(st.integers(0, 3), st.integers(0, 9), WILD, WILD)
def test_wild_arguments_give_numpys_result_or_an_error(name, rows, columns, a, b):
    x = mg.tensor(values := normal(rows, columns), requires_grad=True)
    try:
        y = CALLS[name](mg, x, a, b)
    except (ValueError, IndexError, TypeError, OverflowError):
        return
    y.sum().backward()
    assert np.isfinite(x.grad.numpy()).all()
    if y.size:
        assert_close(y, CALLS[name](np, values, a, b))


@given(WILD.filter(lambda label: not 0 <= label < 3 and abs(label) < 2**63))
def test_wild_labels_and_lengths_are_refused(label):
    with pytest.raises(IndexError, match=str(label)):
        mg.nn.cross_entropy(normal(2, 3), [0, label])
    with pytest.raises(IndexError, match=str(label)):
        mg.nn.Embedding(3, 2)([label])
    with pytest.raises(ValueError, match=str(label)):
        mg.scan(lambda x, h: (x, h), normal(1, 2), normal(1), lengths=[label])


def test_the_guards_catch_one_element_too_many():
    script = """
import tests.guard_pages, minigrad as mg
x = mg.tensor([1.0] * 1024)
mg.Tensor(x.storage.restrided((1025,), (1,))) * 2
"""
    assert python("-c", script).returncode == -signal.SIGSEGV


def test_kernels_stay_between_guard_pages():
    files = [f"tests/engine/test_{name}.py" for name in ("ops", "kernels", "nn", "optim", "random_steps", "shortcuts")]
    chosen = "not (cuda or guard or other_targets or pytorch)"
    result = python("-m", "pytest", "-qx", "-p", "tests.guard_pages", "-k", chosen, __file__, *files, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_caches_are_bounded_in_bytes():
    script = """
import resource, minigrad as mg
x = mg.ones(3)
for sizes in range(1000, 1040), range(1040, 1090):
    for n in sizes:
        mg.stack([x] * n)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    first, second = map(int, python("-c", script).stdout.split())
    assert second - first < 15_000  # kilobytes; keeping every program would take 30,000
