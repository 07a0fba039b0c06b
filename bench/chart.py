"""The README's chart, from the results of the `training` group."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure


def draw(rows, path):
    """A cluster of bars for each cell, with a bar for each shape."""
    cells, shapes = (list(dict.fromkeys(part)) for part in zip(*(name.rsplit(" ", 1) for name in rows)))
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(shapes)
    for i, shape in enumerate(shapes):
        places = np.arange(len(cells)) + (i - (len(shapes) - 1) / 2) * width
        ratios = [rows.get(f"{cell} {shape}", {}).get("ratio") or 0 for cell in cells]
        colour = colormaps["Blues"](0.3 + 0.65 * i / len(shapes))
        axes.bar_label(axes.bar(places, ratios, width, label=shape, color=colour), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(cells)), cells)
    axes.set(ylabel="times as fast", title="Training, against the faster of PyTorch and JAX")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(shapes), title="length x batch x hidden", frameon=False)
    figure.savefig(path, dpi=110)
