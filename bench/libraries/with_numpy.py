import numpy as np

from bench import cases


def matmul(case):
    a, b = cases.matrices(case)
    copies = {"NumPy, w copied": cases.product(case, a, np.asfortranarray(b))} if case.name.endswith("w.T") else {}
    return {"NumPy": cases.product(case, a, b)} | copies


def function(case):
    x = cases.normal(*case.shape)
    return {"NumPy": (lambda: (np.tanh(x),)) if case.name == "tanh" else lambda: (1 / (1 + np.exp(-x)),)}
