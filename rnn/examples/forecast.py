"""Forecasts a seasonal series with gaps, many steps ahead. The defaults suit weekly data such as Mauna Loa's CO2."""

import argparse
import csv
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

import minigrad as mg
import rnn


def read_series(path: Path, column: str) -> np.ndarray:
    """One column of a CSV file with a header. An empty value becomes NaN."""
    rows = csv.reader(path.read_text("utf-8-sig").strip().splitlines(), skipinitialspace=True)
    names, values = [name.strip().lower() for name in next(rows, [])], []
    if names.count(column.lower()) != 1:
        raise SystemExit(f"{path}: the first line needs one column {column!r} between its commas, and has {names}")
    for row in rows:
        try:
            if any(row[len(names) :]):
                raise ValueError("there are more values than columns")
            if any(row) or len(names) == 1:  # with only one column, an empty line is a gap in the series
                values.append(float(dict(zip(names, row)).get(column.lower(), "").strip() or "nan"))
        except ValueError as error:
            raise SystemExit(f"{path}, line {rows.line_num}: {error}") from None
    if np.isnan(values).all():
        raise SystemExit(f"{path}: the column {column!r} has no numbers")
    return np.array(values)


def relative_windows(series: np.ndarray, past: int, future: int) -> tuple[np.ndarray, np.ndarray]:
    """Windows that end on a known value, measured from it, since a trend leaves the range that training saw."""
    before, after = rnn.windows(series, past, future)
    is_usable = ~np.isnan(before[:, -1])
    return (before - before[:, -1:])[is_usable], (after - before[:, -1:])[is_usable]


class Forecaster(mg.nn.Module):
    def __init__(self, future: int, scale: float) -> None:
        self.layer, self.head, self.scale = rnn.GRU(2, 32, forget_bias=1), mg.nn.Linear(32, future), scale

    def forward(self, before: np.ndarray) -> mg.Tensor:
        """(batch, past) -> (batch, future). A missing value enters as 0, beside a flag that says so."""
        x = np.stack([np.nan_to_num(before) / self.scale, np.isnan(before)], axis=-1)
        return self.head(rnn.summary(self.layer(x)[1])) * self.scale

    def loss(self, before: np.ndarray, after: np.ndarray) -> mg.Tensor:
        return mg.nn.l1_loss(self(before), after, mask=~np.isnan(after))


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", type=Path, help="a CSV file with a header, and rows evenly spaced in time")
    parser.add_argument("--column", default="co2")
    parser.add_argument(
        "--season", type=int, default=52, help="steps in a cycle. The model sees two, and predicts half"
    )
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    series, season = read_series(options.series, options.column), options.season
    past, future, edges = 2 * season, season // 2, [0, len(series) * 7 // 10, len(series) * 8 // 10, len(series)]
    # Each part's targets lie wholly after those of the part before. Its inputs may look back.
    train, dev, test = (relative_windows(series[max(a - past, 0) : b], past, future) for a, b in pairwise(edges))
    mg.seed(options.seed)
    model = Forecaster(future, scale=float(np.nanstd(train[0])))
    batches = rnn.Batches(list(zip(*train)), batch_size=32, with_lengths=False)
    optimizer = mg.optim.AdamW(model.parameters(), lr=0.01)
    rnn.fit(model, batches, epochs=options.epochs, validation=[dev], optimizer=optimizer, progress=False)

    before, after = test
    a_season_ago = before[:, season : season + future]
    forecasts = {
        "GRU": model(before).numpy(),
        "seasonal naive": a_season_ago,
        "seasonal naive with drift": a_season_ago
        + np.nanmean(before[:, season:] - before[:, :season], 1, keepdims=True),
    }
    is_known = ~np.isnan(after + sum(forecasts.values()))
    errors = {name: float(abs(values - after)[is_known].mean()) for name, values in forecasts.items()}
    for name, error in errors.items():
        print(f"{name}: mean absolute error {error:.3f} over the next {future} steps")
    return errors


if __name__ == "__main__":
    main()
