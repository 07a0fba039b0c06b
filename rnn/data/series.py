"""Training examples from one long sequence."""

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg


def chunks(sequence: ArrayLike, batch_size: int, steps: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Batches for truncated backpropagation: (inputs, the items that follow them), each (batch_size, steps, ...).

    `sequence` (length, ...) is cut into `batch_size` equal rows, and each batch continues the rows of the one before,
    so a state can be carried over. The last batch may be shorter. Fewer than `batch_size` items are left out.
    """
    mg.nn.check_sizes(batch_size=batch_size, steps=steps)
    values = np.asarray(sequence)
    if (width := (len(values) - 1) // batch_size) < 1:
        raise ValueError(f"a batch of {batch_size} rows needs more than {batch_size} items, not {len(values)}")
    x, y = (values[i : i + batch_size * width].reshape(batch_size, width, *values.shape[1:]) for i in range(2))
    return [(x[:, start : start + steps], y[:, start : start + steps]) for start in range(0, width, steps)]


def windows(series: ArrayLike, past: int, future: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Every stretch of `series` (length, ...): its first items (n, past, ...), and those that follow (n, future, ...).
    Both are read-only views."""
    mg.nn.check_sizes(past=past, future=future)
    values = np.asarray(series)
    if len(values) < past + future:
        raise ValueError(f"a window of {past} + {future} items does not fit a series of {len(values)}")
    stretches = np.moveaxis(np.lib.stride_tricks.sliding_window_view(values, past + future, axis=0), -1, 1)
    return stretches[:, :past], stretches[:, past:]
