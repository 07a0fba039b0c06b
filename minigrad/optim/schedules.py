"""Learning-rate schedules. Each is a plain function from the step number, counted from 0, to a rate:

optimizer.lr = schedule(step)
"""

import math
from collections.abc import Callable

Schedule = Callable[[int], float]


def _ease(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


def cosine_decay(peak: float, steps: int, warmup_steps: int = 0, final: float = 0.0) -> Schedule:
    """A linear rise to `peak`, then half a cosine down to `final` at step `steps`."""

    def rate(step: int) -> float:
        if step < warmup_steps:
            return peak * (step + 1) / warmup_steps
        return _ease(peak, final, (step - warmup_steps) / max(steps - warmup_steps, 1))

    return rate


def linear_decay(peak: float, steps: int, warmup_steps: int = 0) -> Schedule:
    """A linear rise to `peak`, then a linear fall to 0 at step `steps`."""
    return lambda step: (
        peak * max(0, min((step + 1) / max(warmup_steps, 1), (steps - step) / max(steps - warmup_steps, 1), 1))
    )


def one_cycle(peak: float, steps: int, rise: float = 0.3) -> Schedule:
    """The rates of PyTorch's OneCycleLR: from peak / 25 up to `peak` over the share `rise` of the steps, then
    down to almost 0, both along cosines."""
    top = max(rise * steps - 1, 1e-9)

    def rate(step: int) -> float:
        if step <= top:
            return _ease(peak / 25, peak, step / top)
        return _ease(peak, peak / 25e4, (step - top) / max(steps - 1 - top, 1e-9))

    return rate


def step_decay(initial: float, every: int, factor: float = 0.1) -> Schedule:
    """`initial`, multiplied by `factor` after each `every` steps."""
    return lambda step: initial * factor ** (step // every)
