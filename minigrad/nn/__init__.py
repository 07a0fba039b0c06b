"""Modules, layers and losses."""

from minigrad.nn import init
from minigrad.nn.layers import Dropout, Embedding, LayerNorm, Linear, Sequential, check_sizes, linear
from minigrad.nn.losses import (
    Loss,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    linear_cross_entropy,
    mse_loss,
)
from minigrad.nn.module import Module, Parameter, has_forward_of, inference

__all__ = [
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Loss",
    "Module",
    "Parameter",
    "Sequential",
    "binary_cross_entropy_with_logits",
    "check_sizes",
    "cross_entropy",
    "has_forward_of",
    "inference",
    "init",
    "l1_loss",
    "linear",
    "linear_cross_entropy",
    "mse_loss",
]
