"""A small reverse-mode autodiff library with its own kernels, in which any recurrent step runs fused."""

from minigrad import distributed, nn, optim, tree
from minigrad.arrays import BOOL as bool_
from minigrad.arrays import FLOAT32 as float32
from minigrad.arrays import FLOAT64 as float64
from minigrad.arrays import INT64 as int64
from minigrad.backends import DeviceError
from minigrad.backends.cpu.threads import get_num_threads, set_num_threads
from minigrad.functions.creation import arange, from_dlpack, full, ones, zeros, zeros_like
from minigrad.functions.elementwise import (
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
from minigrad.functions.reductions import argmax, log_softmax, logsumexp, max, mean, min, softmax, sum, var
from minigrad.functions.shapes import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    take_along_axis,
    transpose,
)
from minigrad.gradcheck import check_gradients
from minigrad.gradients import custom_gradient, grad, no_grad, value_and_grad
from minigrad.loops.effects import SideEffectError
from minigrad.loops.explain import explain
from minigrad.loops.scan import check_lengths, scan
from minigrad.loops.stepper import Stepper
from minigrad.loops.vetting import SlowLoopWarning
from minigrad.random import get_rng_state, rand, randn, seed, set_rng_state
from minigrad.serialize import load, save, write_atomically
from minigrad.tape import get_precision, on_device, precision
from minigrad.tensors import Tensor, TensorLike, matmul, tensor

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
