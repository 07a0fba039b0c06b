"""Compiles and assembles every GPU kernel, with no GPU: `python -m tests.gpu.compile_kernels`.

The simulator hides float64 promotion, register spills and code that does not compile. This needs a process without
it, the extra `cuda`, and `ptxas`, which the package nvidia-cuda-nvcc has.
"""

import inspect
import os
import re
import shutil
import subprocess
import sysconfig
from types import SimpleNamespace

os.environ["NUMBA_ENABLE_CUDASIM"] = "0"

import numpy as np
from numba import types

from minigrad.backends.cuda import device, kernels
from minigrad.backends.layout import BOOL, DTYPES, FLOAT32, FLOAT64, INT64
from minigrad.backends.row_kernels import FORMULAS, ROW_KERNELS

PTXAS = shutil.which("ptxas", path=f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin{os.pathsep}{os.environ['PATH']}")
OUTPUTS = {"power": 1, "sin": 1, "cos": 1, "finite": 1, "sgd": 1, "sgd_momentum": 2, "adam": 3, "rmsprop": 3}
# NVIDIA's float32 sine and cosine reduce a huge argument with one float64 product.
MAY_USE_FLOAT64 = ("sin", "cos")


def signatures():
    found = {("copy", (to, source)) for to in DTYPES for source in DTYPES}
    found |= {(name, (INT64,) * count) for name, count in (("abs", 2), ("maximum", 3), ("minimum", 3))}
    found |= {
        (name, (INT64, INT64)) for name in ("accumulate", "accumulate_sum", "row_maximum", "row_minimum", "row_argmax")
    }
    found |= {("row_maximum", (BOOL, BOOL)), ("row_minimum", (BOOL, BOOL)), ("zero", (BOOL,)), ("where", (BOOL,) * 4)}
    for real in FLOAT32, FLOAT64:
        found |= set(kernels.standard_signatures(real))
        for name, outputs in OUTPUTS.items():
            found.add((name, (real,) * (outputs + len(inspect.signature(FORMULAS[name]).parameters))))
        loss = (real, real, INT64, BOOL, real)
        found |= {("sum_squares", (FLOAT64, real)), ("cross_entropy", loss), ("cross_entropy_gradient", (*loss, real))}
    assert {name for name, _ in found} == {*ROW_KERNELS, "matmul"}
    return sorted(found, key=str)


def problems(kernel, dims, operands, allows_float64):
    arguments = types.int64, types.int64, types.UniTuple(types.int64, dims), types.UniTuple(types.int64, operands)
    for major in 8, 9:
        bounds = kernel.targetoptions["launch_bounds"]
        ptx, _ = device.cuda.compile_ptx(kernel, types.void(*arguments), cc=(major, 0), launch_bounds=bounds)
        command = [PTXAS, "-v", f"-arch=sm_{major}0", "-o", os.devnull, "-"]
        report = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
        if any(map(int, re.findall(r"(\d+) bytes spill", report))) or "bytes spill" not in report:
            yield f"spills on sm_{major}0: {report}"
        if ".f64" in ptx and not allows_float64:
            yield "uses float64"


def main():
    device.cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    jobs = [
        (kernels.eager_kernel((name, dtypes)), 4, len(dtypes), FLOAT64 in dtypes or name in MAY_USE_FLOAT64)
        for name, dtypes in signatures()
    ]
    jobs += [
        (kernels.interpreter(kernels.standard_signatures(real)), 1, 1, real == FLOAT64) for real in (FLOAT32, FLOAT64)
    ]
    failures = [f"{job[0].py_func.__name__} {problem}" for job in jobs for problem in problems(*job)]
    print(*failures, f"NumPy {np.__version__}: {len(jobs)} GPU kernels, {len(failures)} problems", sep="\n")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
