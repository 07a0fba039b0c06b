"""Writes api.md from the docstrings: `python docs/write_api.py`. A test keeps the two in step."""

import inspect
from pathlib import Path

import minigrad as mg
import rnn
from rnn import plots

MODULES = {
    "mg": mg,
    "mg.nn": mg.nn,
    "mg.nn.init": mg.nn.init,
    "mg.optim": mg.optim,
    "mg.tree": mg.tree,
    "mg.distributed": mg.distributed,
    "rnn": rnn,
    "rnn.plots": plots,
}


def _is_documentable(value):
    return inspect.isfunction(value) or (inspect.isclass(value) and value.__module__.startswith(("minigrad", "rnn")))


def _public(module):
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    return [(name, value) for name in sorted(names, key=str.lower) if _is_documentable(value := getattr(module, name))]


def _call(name, value):
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    given = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return name + str(inspect.Signature(given))


def _text(name, value):
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):
        raise ValueError(f"{name} has no docstring")
    return inspect.cleandoc(value.__doc__)


def _entry(name, value):
    # A line that starts with "argument: " becomes an item of a list.
    lines = [
        f"- {line}" if line.partition(": ")[0].replace(", ", "").isidentifier() else line
        for line in _text(name, value).splitlines()
    ]
    entry = [f"### `{_call(name, value)}`", "\n".join(lines)]
    members = (
        {key: getattr(value, key) for key in vars(value) if not key.startswith("_")} if inspect.isclass(value) else {}
    )
    described = [
        f"- `.{_call(key, member)}`: {' '.join(_text(key, member).split())}"
        for key, member in members.items()
        if (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__
    ]
    return entry + ["\n".join(described)] * bool(described)


def reference():
    parts = ["# API reference", "Made from the docstrings, with `import minigrad as mg` and `import rnn`."]
    for title, module in MODULES.items():
        parts += [f"## `{title}`", *(part for entry in _public(module) for part in _entry(*entry))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
