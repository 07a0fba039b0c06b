"""What each timed case should reach."""

from bench.equations import STOCK

LEVEL = 0.95
"""A ratio from here up counts as level with a peer."""


def is_met(case, times, ratio, share):
    """`ratio` is the fastest peer's time over ours, and `share` our part of the FMA ceiling."""

    def over(label):
        return times.get(label, float("inf")) / times["ours"]

    if case.is_narrow:
        return ratio >= 2 and over("(PyTorch, bfloat16)") >= 1
    if case.kind in ("train", "infer"):
        _, batch, size = case.shape
        is_large, is_own = batch >= 16 and size >= 128, case.name not in STOCK
        is_fast = ratio >= 2 or share >= (0.8 if case.kind == "train" else 0.85)
        beats_loop = not is_own or size > 128 or over("PyTorch") >= 3
        return ratio >= 1 and (is_fast or not is_large) and beats_loop and over("ours, stock") >= 1 / 1.1
    if case.kind == "penalty":
        return ratio >= 2
    if case.kind in ("stream", "decoder"):
        return ratio >= 1 and over("PyTorch") >= 3
    if case.kind == "function" or (case.name == "x @ w.T" and 4 <= case.shape[0] <= 32):
        return ratio >= 1.5
    return ratio >= (LEVEL if case.kind == "tape" or case.name == "a @ b" else 1)
