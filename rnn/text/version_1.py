"""The rules of runs that began with version 1 of the model format. They resume only on the very same pairs."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import minigrad as mg
from rnn.text.columns import Column
from rnn.text.formats import DELIMITERS, QUOTED
from rnn.text.table import Layout


def run_options(state: Path) -> dict[str, Any]:
    """The options with which a version 1 run goes on as it began. There are none for any other file."""
    options = {}
    if not mg.distributed.rank():
        # A missing file starts a new run, and `fit` explains a damaged one.
        with suppress(OSError, KeyError, TypeError, ValueError, RecursionError):
            settings = json.loads(mg.load(state)["record"].tobytes())["settings"]
            if "model_version" not in settings:
                options = {"version": 1, **{name: settings[name] for name in ("source_tokens", "target_tokens")}}
    return mg.distributed.broadcast(options)


@dataclass(frozen=True)
class OldLayout(Layout):
    """Version 1 took the first two columns, skipped no header unasked, and knew only TSV and CSV."""

    skip_lines: int | None = 0
    source_column: Column | None = 1
    target_column: Column | None = 2

    def clean(self, line: str) -> str:
        return line

    def format_of(self, name: str, sample: list[str]) -> str:
        if self.format:
            return self.format
        if name.lower().endswith(".csv"):
            unquoted = [re.sub('"[^"]*"', "", line) for line in sample]
            return max(DELIMITERS, key=lambda format: sum(DELIMITERS[format] in line for line in unquoted))
        fields = [field.strip() for line in sample for field in line.split("\t")[:2]]
        return "quoted-tsv" if all(QUOTED.fullmatch(field) for field in fields if field) else "tsv"
