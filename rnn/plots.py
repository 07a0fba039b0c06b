"""Pictures of what a model does. They need the extra `plot`. Each function returns a matplotlib Figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import minigrad as mg
from minigrad import tree
from rnn.recurrence.cells import Cell, GatedCell, prepare
from rnn.recurrence.unrolling import unroll
from rnn.recurrence.wrappers import WithGates, WithState, Wrapper
from rnn.training.progress import Epoch

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Users' text stays text, even with $ signs."""


def _named(values: tree.Tree, name: str) -> dict[str, mg.Tensor]:
    if not isinstance(values, tuple | list | dict):
        return {} if values is None else {name: values}
    names = getattr(values, "_fields", [f"{name}[{i}]" for i in range(len(values))])
    branches = values.items() if isinstance(values, dict) else zip(names, values)
    return {key: leaf for own, branch in branches for key, leaf in _named(branch, str(own)).items()}


def _tick_labels(axis: Any, labels: Sequence[str], count: int, **style: Any) -> None:
    if len(labels) != count:
        raise ValueError(f"there are {len(labels)} labels for {count} positions")
    axis.set_ticks(range(count), list(map(str, labels)), **LITERAL, **style)


def activations(cell: Cell, x: tree.Tree, *, row: int = 0, labels: Sequence[str] | None = None) -> Figure:
    """Every unit of the state over time, and of a stock cell's gates, for one row of `x` (batch, time, ...).
    `labels` names the steps."""
    has_gates = isinstance(cell, GatedCell)
    with mg.nn.inference():
        (outputs, states), _ = unroll(WithState(WithGates(cell) if isinstance(cell, GatedCell) else cell), x)
    panels = _named(states, "state") | (_named(outputs[1], "gate") if has_gates else {})
    figure = Figure(figsize=(9, 0.6 + 1.4 * len(panels)), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(len(panels), squeeze=False, sharex=True)[:, 0], panels.items()):
        image = values[row].reshape(values.shape[1], -1).numpy().T.astype(float)
        reach = max(np.abs(image).max(), 1)
        colours = {"cmap": "RdBu_r", "vmin": -reach} if image.min() < 0 else {"cmap": "viridis", "vmin": 0}
        figure.colorbar(axes.imshow(image, aspect="auto", interpolation="nearest", vmax=reach, **colours), pad=0.01)
        axes.set_ylabel(name, **LITERAL)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set_xlabel("step")
    if labels is not None:
        _tick_labels(axes.xaxis, labels, image.shape[1])
    return figure


class _Probed(Wrapper):
    """Adds zeros to the state at every step. Their gradient is the state's."""

    def forward(self, inputs: tree.Tree, state: tree.Tree) -> tuple[tree.Tree, tree.Tree]:
        x, probes = inputs
        return None, tree.map(lambda value, probe: value + probe, self.cell(x, state)[1], probes)


def gradient_norms(cell: Cell, x: tree.Tree) -> np.ndarray:
    """How much the final state depends on the state after each step of `x` (batch, time, ...): the norm (time,)
    of the gradient of the sum of the final state's first tensor, averaged over rows."""
    x, state, _ = prepare(cell, x, None)
    batch, time = tree.leaves(x)[0].shape[:2]
    probes = tree.map(lambda t: mg.zeros((batch, time, *t.shape[1:]), t.dtype, t.device), state)
    gradients = mg.grad(lambda probes: tree.leaves(unroll(_Probed(cell), (x, probes))[1])[0].sum())(probes)
    flat = np.concatenate([g.numpy().reshape(batch, time, -1) for g in tree.leaves(gradients)], 2, dtype=float)
    return np.linalg.norm(flat, axis=2).mean(axis=0)


def gradient_flow(cells: Mapping[str, Cell], x: tree.Tree) -> Figure:
    """`gradient_norms` by step for some named cells, on a log scale. It shows whose gradient vanishes."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    norms = [gradient_norms(cell, x) for cell in cells.values()]
    lines = [axes.semilogy(np.where(values > 0, values, np.nan))[0] for values in norms]
    for text in axes.legend(lines, list(cells)).get_texts():
        text.set(**LITERAL)
    axes.set(xlabel="step", ylabel="gradient norm of the final state")
    axes.grid(alpha=0.3)
    return figure


def alignment(weights: mg.TensorLike, source: Sequence[str], target: Sequence[str]) -> Figure:
    """Attention `weights` (target steps, source positions) of one example, labelled with its tokens."""
    image = np.asarray(weights)
    if image.ndim != 2:
        raise ValueError(f"weights must have shape (target steps, source positions), not {image.shape}")
    figure = Figure(figsize=np.clip(2 + 0.35 * np.array(image.shape[::-1]), 3, 20), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(image, cmap="Blues", vmin=0, vmax=1), shrink=0.7, label="attention")
    _tick_labels(axes.xaxis, source, image.shape[1], rotation=90 * any(len(str(token)) > 2 for token in source))
    _tick_labels(axes.yaxis, target, image.shape[0])
    axes.set(xlabel="source", ylabel="target")
    return figure


def learning_curves(history: Sequence[Epoch]) -> Figure:
    """The training loss, and beside it the validation score, from `fit`."""
    curves: dict[str, list[Any]] = {"training loss": [epoch.loss for epoch in history]}
    if any(epoch.validation is not None for epoch in history):
        curves["validation"] = [epoch.validation for epoch in history]
    figure = Figure(figsize=(4.5 * len(curves), 3.5), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items()):
        axes.plot([epoch.number for epoch in history], values, marker="o")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    return figure
