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
    if isinstance(tree, Tensor) or not _is_branch(tree):
        return [] if tree is None else [tree]
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, Tensor):
            found.append(branch)
        else:
            found += leaves(branch)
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
    if isinstance(tree, Tensor) or not _is_branch(tree):
        return None if tree is None else function(tree, *others)
    if isinstance(tree, dict):
        return {key: map(function, branch, *[other[key] for other in others]) for key, branch in tree.items()}
    if others:
        branches = [map(function, *group) for group in zip(tree, *others, strict=True)]
    else:
        branches = [function(branch) if isinstance(branch, Tensor) else map(function, branch) for branch in tree]
    if type(tree) is list:
        return branches
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
