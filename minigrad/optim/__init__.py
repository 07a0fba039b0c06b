"""Optimisers, gradient clipping and learning-rate schedules."""

from minigrad.optim.clipping import clip_grad_norm, clip_grad_value
from minigrad.optim.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from minigrad.optim.schedules import Schedule, cosine_decay, linear_decay, one_cycle, step_decay

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine_decay",
    "linear_decay",
    "one_cycle",
    "step_decay",
]
