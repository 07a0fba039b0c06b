"""The rules of docs/architecture.md."""

import ast

import minigrad as mg
from tests.helpers import ROOT

LAYERS = [
    ("minigrad.arrays", "minigrad.instructions"),
    ("minigrad.backends",),
    ("minigrad.ops",),
    ("minigrad",),
    ("minigrad.nn", "minigrad.optim", "minigrad.distributed", "minigrad.gradcheck"),
    ("minigrad.loops",),
    ("minigrad.__init__",),
    ("rnn.recurrence", "rnn.data"),
    ("rnn.seq2seq",),
    ("rnn.training",),
    ("rnn.text",),
    ("rnn",),
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports(package):
    """The importing module, the imported module and the name, for each `from` statement at the top of a file."""
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("minigrad", "rnn"):
                module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
                yield from ((module, node.module, alias.name) for alias in node.names)


def level(name):
    parts = name.split(".")
    return LEVELS.get(".".join(parts[:2]), LEVELS[parts[0]])


def test_imports_point_downward():
    every = [*imports("minigrad"), *imports("rnn")]
    assert every and [entry for entry in every if level(entry[0]) < level(".".join(entry[1:]))] == []


def test_rnn_uses_only_public_names():
    public = {"minigrad": mg.__all__, "minigrad.nn": mg.nn.__all__, "minigrad.optim": mg.optim.__all__}
    used = [(source, name) for _, source, name in imports("rnn") if source.startswith("minigrad")]
    assert used and [(source, name) for source, name in used if name not in public.get(source, ())] == []
