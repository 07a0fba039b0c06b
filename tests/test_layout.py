"""The rules of docs/architecture.md."""

import ast
import graphlib

import minigrad as mg
from tests.helpers import ROOT

LAYERS = [
    ("minigrad.backends",),
    ("minigrad.core",),
    ("minigrad.tree", "minigrad.ops"),
    ("minigrad.nn", "minigrad.serialize"),
    ("minigrad.optim", "minigrad.distributed", "minigrad.derivatives"),
    ("minigrad.compiler",),
    ("minigrad.loops",),
    ("minigrad",),
    ("rnn.recurrence", "rnn.data"),
    ("rnn.seq2seq",),
    ("rnn.training",),
    ("rnn.text",),
    ("rnn",),
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
THE_EXCEPTION = ("minigrad.core.tensor", "minigrad")
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("minigrad", "rnn")
    for path in (ROOT / package).rglob("*.py")
}


def imports(package):
    """The importing module, the imported module and the name, for every import, even in a function or for types."""
    for module, path in PATHS.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if module.startswith(package) else ():
            if isinstance(node, ast.Import):
                yield from ((module, alias.name, None) for alias in node.names if alias.name in PATHS)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                yield from ((module, node.module, alias.name) for alias in node.names if node.module in PATHS)


def edges():
    every = [*imports("minigrad"), *imports("rnn")]
    return {(module, f"{source}.{name}" if f"{source}.{name}" in PATHS else source) for module, source, name in every}


def level(name):
    parts = name.split(".")
    return LEVELS.get(".".join(parts[:2]), LEVELS[parts[0]])


def test_imports_point_downward():
    assert [edge for edge in edges() if level(edge[0]) < level(edge[1])] == [THE_EXCEPTION]


def test_no_modules_import_each_other_in_a_circle():
    sorter = graphlib.TopologicalSorter()
    for edge in edges() - {THE_EXCEPTION}:
        sorter.add(*edge)
    assert len(list(sorter.static_order())) > 50


def test_rnn_uses_only_public_names():
    public = {"minigrad": mg.__all__, "minigrad.nn": mg.nn.__all__, "minigrad.optim": mg.optim.__all__}
    used = [(source, name) for _, source, name in imports("rnn") if source.startswith("minigrad") and name]
    assert {source for _, source, name in imports("rnn") if not name} <= {"minigrad", "rnn"}
    assert used and [(source, name) for source, name in used if name not in public.get(source, ())] == []
