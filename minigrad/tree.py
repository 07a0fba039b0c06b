"""Nested structures of tensors, such as a recurrent state: tuples, named tuples, dicts, and lists of tensors.

None is an empty structure. A list of numbers or arrays is not a structure, but data for one tensor.
"""

from collections.abc import Callable, Iterable
from typing import Any

from minigrad.core.tensor import Tensor

Tree = Any


def _is_branch(tree: Tree) -> bool:
    if type(tree) is not list:
        return isinstance(tree, (tuple, dict))
    first = next((item for item in tree if item is not None), None)
    return any(isinstance(leaf, Tensor) or leaf is ... for leaf in leaves(first))


def leaves(tree: Tree) -> list[Any]:
    """Everything in `tree` that is not a structure, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, tuple) and not _is_branch(tree):
        return [] if tree is None else [tree]
    found: list[Any] = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        found += [branch] if isinstance(branch, Tensor) else leaves(branch)
    return found


def structure(tree: Tree) -> Tree:
    """`tree` with `...` for every leaf. Two trees nest alike if their structures are equal."""
    return map(lambda leaf: ..., tree)


def unflatten(like: Tree, values: Iterable[Any]) -> Tree:
    """`values` nested as the leaves of `like` are."""
    remaining = iter(values)
    return map(lambda leaf: next(remaining), like)


def map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`function` applied to each leaf of `tree`, with the matching leaves of `others`. Dicts match by key."""
    if isinstance(tree, Tensor) or tree is ... or not (isinstance(tree, tuple) or _is_branch(tree)):
        return None if tree is None else function(tree, *others)
    if isinstance(tree, dict):
        return {key: map(function, branch, *[other[key] for other in others]) for key, branch in tree.items()}
    branches = []
    if others:
        for group in zip(tree, *others, strict=True):
            branches.append(map(function, *group))
    else:
        for branch in tree:
            branches.append(function(branch) if isinstance(branch, Tensor) else map(function, branch))
    kind = type(tree)
    return branches if kind is list else tuple.__new__(kind if hasattr(kind, "_fields") else tuple, branches)
