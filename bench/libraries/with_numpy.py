import numpy as np

from bench import cases


def matmul(case):
    a, w = cases.matrices(case)
    b = np.ascontiguousarray(w.T) if case.name.endswith(".T") else w
    return {"NumPy": lambda: (a @ b,)} | ({"NumPy, w.T": lambda: (a @ w.T,)} if b is not w else {})


def function(case):
    x = cases.normal(*case.shape)
    return {"NumPy": (lambda: (np.tanh(x),)) if case.name == "tanh" else lambda: (1 / (1 + np.exp(-x)),)}
