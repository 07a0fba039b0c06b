"""A step's plan as text."""

import re

from minigrad import tree
from minigrad.backends.layout import ROWS
from minigrad.compiler.differentiate import gradient
from minigrad.compiler.graph import Literal, Node
from minigrad.compiler.hoist import Stage
from minigrad.compiler.loop import CARRY, SEQUENCE, Loop
from minigrad.compiler.lower import Lowering
from minigrad.compiler.residuals import with_residuals
from minigrad.core.mode import RECORDING
from minigrad.core.op import Op, View
from minigrad.loops.plain import Step
from minigrad.loops.scan import checked_arguments, traced
from minigrad.ops.shapes import Slice, Transpose

HEADINGS = {
    Stage.BEFORE: "hoisted before the recurrence, for a block of steps",
    Stage.INSIDE: "at every step",
    Stage.AFTER: "hoisted after the recurrence, for a block of steps",
}


def explain(step: Step, xs: tree.Tree, state: tree.Tree) -> str:
    """What `scan(step, xs, state)` would run, forward and backward: what is hoisted, and what runs per step."""
    xs, state, batch = checked_arguments(xs, state)
    if (trace := RECORDING.run(traced, step, xs, state, batch._replace(size=max(batch.size, 1)), False, None)) is None:
        return "a plain Python loop: see the warning for the reason"
    tracked = {node for node, x in (*zip(trace.outer.inputs, tree.leaves((xs, state))), *trace.known.items()) if x.node}
    needs = tuple(node in tracked for node in trace.outer.results)
    loop: Loop = with_residuals[trace.loop, needs, None, True] if any(needs) else trace.loop
    forward, lowering = _Names(), Lowering(loop, batch.device)
    inputs = [forward.add(node, kind.name.lower()) for node, kind in zip(loop.graph.inputs, loop.input_kinds)]
    lines = ["forward", *forward.describe(lowering)]
    if any(needs):
        results, count = [forward[node] for node in lowering.results], len(trace.loop.result_kinds)
        outputs = [j for j, kind in enumerate(trace.loop.result_kinds) if kind is SEQUENCE] or range(count)
        found = gradient[loop, needs, tuple(j for j in outputs if loop.graph.results[j].dtype.kind == "f"), None, False]
        names = {"input": inputs, "result": results, "seed": [f"d_{name}" for name in results]}
        backward, first_of = _Names(first=len(forward)), {j: i for i, j in loop.carries}
        for node, kind, (role, i) in zip(found.loop.graph.inputs, found.loop.input_kinds, found.sources):
            backward[node] = f"d_{inputs[first_of[i]]}" if kind is CARRY else names[role][i]
        lines += [f"  saved for backward: {', '.join(results[count:]) or 'nothing'}", "backward"]
        lines += backward.describe(Lowering(found.loop, batch.device))
    return "\n".join(lines)


class _Names(dict[Node, str]):
    def __init__(self, first: int = 0) -> None:
        self._first = first

    def add(self, node: Node, prefix: str) -> str:
        return self.setdefault(node, f"{prefix}{self._first + len(self)}")

    def describe(self, lowering: Lowering) -> list[str]:
        lines: dict[Stage, list[str]] = {stage: [] for stage in Stage}
        for node, (stage, op, inputs) in lowering.recipes.items():
            if isinstance(op, View):
                self[node] = self[inputs[0]] + _view_suffix(op, inputs[0])
            elif isinstance(node.op, Literal):
                self[node] = node.op.text
            elif op is None:
                self.add(node, "earlier" if node.has_rows else "shared")
            else:
                sizes = ", ".join("batch" if size == ROWS else str(size // ROWS or size) for size in node.shape)
                operands = ", ".join(self[x] for x in inputs)
                lines[stage].append(f"    {self.add(node, 'v')} = {_name(op)}({operands})  ({sizes})")
        return [line for stage, own in lines.items() if own for line in (f"  {HEADINGS[stage]}", *own)]


def _name(op: Op) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", repr(op).partition("(")[0]).lower().removeprefix("row_")


def _view_suffix(op: View, source: Node) -> str:
    if isinstance(op, Slice):
        spans = (
            ":" if span == range(size) else f"{span.start}:{span.stop}" for span, size in zip(op.region, source.shape)
        )
        return f"[{', '.join(spans)}]"
    return ".T" if isinstance(op, Transpose) else ""
