"""A small autodiff library with its own kernels, in which any recurrent step runs fused."""

from minigrad import distributed, nn, optim, tree
from minigrad import ops as ops
from minigrad.backends import DeviceError
from minigrad.backends.cpu.threads import get_num_threads, set_num_threads
from minigrad.backends.layout import BOOL as bool_
from minigrad.backends.layout import FLOAT32 as float32
from minigrad.backends.layout import FLOAT64 as float64
from minigrad.backends.layout import INT64 as int64
from minigrad.compiler.trace import SideEffectError
from minigrad.core.convert import tensor
from minigrad.core.mode import get_precision, no_grad, on_device, precision
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.derivatives.check import check_gradients
from minigrad.derivatives.custom import custom_gradient
from minigrad.derivatives.transforms import grad, jacobian, jvp, value_and_grad
from minigrad.loops.explain import explain
from minigrad.loops.purity import SlowLoopWarning
from minigrad.loops.scan import check_lengths, scan
from minigrad.loops.stepper import Stepper
from minigrad.ops.creation import arange, from_dlpack, full, ones, zeros, zeros_like
from minigrad.ops.elementwise import (
    abs,
    clip,
    cos,
    exp,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from minigrad.ops.indexing import take_along_axis
from minigrad.ops.matmul import matmul
from minigrad.ops.random import get_rng_state, rand, randn, seed, set_rng_state
from minigrad.ops.reductions import argmax, max, mean, min, sum, var
from minigrad.ops.shapes import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)
from minigrad.ops.softmax import log_softmax, logsumexp, softmax
from minigrad.serialize import load, save, write_atomically

__all__ = [
    "DeviceError",
    "SideEffectError",
    "SlowLoopWarning",
    "Stepper",
    "Tensor",
    "TensorLike",
    "abs",
    "arange",
    "argmax",
    "bool_",
    "broadcast_to",
    "check_gradients",
    "check_lengths",
    "clip",
    "concat",
    "cos",
    "custom_gradient",
    "distributed",
    "exp",
    "expand_dims",
    "explain",
    "flip",
    "float32",
    "float64",
    "from_dlpack",
    "full",
    "get_num_threads",
    "get_precision",
    "get_rng_state",
    "grad",
    "int64",
    "jacobian",
    "jvp",
    "load",
    "log",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "no_grad",
    "on_device",
    "ones",
    "optim",
    "precision",
    "rand",
    "randn",
    "relu",
    "reshape",
    "save",
    "scan",
    "seed",
    "set_num_threads",
    "set_rng_state",
    "sigmoid",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "sum",
    "swapaxes",
    "take_along_axis",
    "tanh",
    "tensor",
    "transpose",
    "tree",
    "value_and_grad",
    "var",
    "where",
    "write_atomically",
    "zeros",
    "zeros_like",
]
