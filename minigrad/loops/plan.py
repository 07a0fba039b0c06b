"""The programs for one step structure, which every call with that structure shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from minigrad import eager
from minigrad.arrays import Array
from minigrad.loops.derive import Backward, Derivation
from minigrad.loops.graph import Loop, Term, ancestors
from minigrad.loops.program import StepProgram, saved_homes
from minigrad.loops.schedule import Schedule, schedule
from minigrad.loops.trace import Kind, Structure

MOST_BYTES_OF_TOTALS = 1 << 29


class Plan:
    """The programs for one step structure, each laid out when it is first needed."""

    def __init__(self, structure: Structure, tracked: tuple[bool, ...], device: str, checkpoint: bool) -> None:
        self.step, self.device, self.checkpoint = Derivation(structure, tracked, not checkpoint), device, checkpoint
        self._homes, self.saved = saved_homes(self.step.saves)
        self.forward, self.backward, self.literal = cache(self._forward), cache(self._backward), cache(self._literal)
        # Each task sums the shared inputs' gradients in memory of its own.
        shared = [x for x, is_tracked in zip(self.step.inputs, tracked) if is_tracked and x.kind is Kind.SHARED]
        self._most_tasks = MOST_BYTES_OF_TOTALS // (1 + sum(math.prod(x.shape) * x.dtype.itemsize for x in shared))

    def _literal(self, term: Term) -> Array:
        return eager.from_numpy(eager.to_numpy(term.literal), term.dtype, self.device)  # type: ignore[arg-type]

    def evaluate(self, terms: Sequence[Term], values: dict[Term, Array]) -> None:
        """Add terms that are computed outside the loop to `values`, in order."""
        for term in terms:
            values[term] = eager.evaluate(term.op, [values[x] for x in term.inputs]) if term.op else self.literal(term)

    def _forward(self, outputs: bool, saves: bool) -> StepProgram:
        if saves and not self.step.saves:
            return self.forward(outputs, False)
        loop = Loop(self.step.carries, self.step.outputs if outputs else (), saves=self.step.saves if saves else ())
        return StepProgram(loop, self._homes, self.device)

    def _backward(self, present: tuple[int, ...]) -> tuple[Backward, StepProgram, list[Term]]:
        backward = self.step.backward(present)
        shared = [g for x, g in zip(self.step.inputs, backward.gradients) if g and x.kind is Kind.SHARED]
        totals = set(backward.loop.totals)
        epilogue = [term for term in ancestors(shared, totals) if (term.op or term.literal) and term not in totals]
        return backward, StepProgram(backward.loop, self._homes, self.device), epilogue

    def schedule(self, lengths: np.ndarray | None, batch: int, time: int, reverse: bool) -> Schedule:
        tasks = (
            1 if batch == 1 else max(1, min(self.forward(True, True).native.task_count(batch, time), self._most_tasks))
        )
        return schedule(lengths, batch, time, reverse, tasks, self.device)


plan_for = lru_cache(maxsize=512)(Plan)
