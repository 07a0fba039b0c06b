"""A step's plan as text."""

import re
from typing import Any

from minigrad import tree
from minigrad.arrays import ROWS
from minigrad.gradients import recording
from minigrad.loops.graph import Term
from minigrad.loops.hoist import Stage
from minigrad.loops.plain import Step
from minigrad.loops.plan import plan_for
from minigrad.loops.program import StepProgram
from minigrad.loops.scan import checked_arguments
from minigrad.loops.vetting import checked_trace
from minigrad.ops.base import View
from minigrad.ops.shapes import Slice, Transpose
from minigrad.tensors import Tensor

HEADINGS = {
    Stage.BEFORE: "hoisted before the recurrence, for a block of steps",
    Stage.INSIDE: "at every step",
    Stage.AFTER: "hoisted after the recurrence, for a block of steps",
}


def explain(step: Step, xs: tree.Tree, state: tree.Tree) -> str:
    """What `scan(step, xs, state)` would run, forward and backward: what is hoisted, and what runs per step."""
    xs, state, leaves, batch, time = checked_arguments(xs, state)
    with recording(True):
        traced = checked_trace(step, xs, state, max(batch, 1), batch * time)
    if traced is None:
        return "a plain Python loop: see the warning for the reason"
    inputs: list[Any] = [*leaves, *traced[1].captured]
    tracked = tuple(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    plan = plan_for(traced[1].structure, tracked, inputs[0].device, False)
    names: dict[Term, str] = {}
    lines = ["forward", *_describe(plan.forward(True, True), names)]
    if any(tracked):
        lines.append(f"  saved for backward: {', '.join(names[term] for term in plan.step.saves) or 'nothing'}")
        lines += ["backward", *_describe(plan.backward(tuple(range(len(plan.step.outputs))))[1], names)]
    return "\n".join(lines)


def _describe(program: StepProgram, names: dict[Term, str]) -> list[str]:
    lines: dict[Stage, list[str]] = {stage: [] for stage in Stage}
    for term, (stage, op, inputs) in program.recipes.items():
        if isinstance(op, View):
            names.setdefault(term, names[inputs[0]] + _view_suffix(op, inputs[0]))
            continue
        names.setdefault(term, f"{term.kind.name.lower() if term.kind else 'v'}{len(names)}")
        if op is not None:
            name = re.sub(r"(?<=.)([A-Z])", r"_\1", repr(op).partition("(")[0]).lower()
            sizes = ", ".join("batch" if size == ROWS else str(size // ROWS or size) for size in term.shape)
            lines[stage].append(f"    {names[term]} = {name}({', '.join(names[x] for x in inputs)})  ({sizes})")
    return [line for stage, own in lines.items() if own for line in (f"  {HEADINGS[stage]}", *own)]


def _view_suffix(op: View, source: Term) -> str:
    if isinstance(op, Slice):
        spans = (
            ":" if span == range(size) else f"{span.start}:{span.stop}" for span, size in zip(op.region, source.shape)
        )
        return f"[{', '.join(spans)}]"
    return ".T" if isinstance(op, Transpose) else ""
