"""Nested tuples of tensors, such as a recurrent state. Named tuples keep their type, and None is empty."""

from collections.abc import Callable, Iterable
from typing import Any

Tree = Any


def leaves(tree: Tree) -> list[Any]:
    """Everything in `tree` that is not a tuple or None, in order."""
    if not isinstance(tree, tuple):
        return [] if tree is None else [tree]
    found = []
    for branch in tree:
        if isinstance(branch, tuple):
            found += leaves(branch)
        elif branch is not None:
            found.append(branch)
    return found


def structure(tree: Tree) -> Tree:
    """`tree` with `...` for every leaf. Two trees nest alike if their structures are equal."""
    return map(lambda leaf: ..., tree)


def unflatten(like: Tree, values: Iterable[Any]) -> Tree:
    """`values` nested as the leaves of `like` are."""
    remaining = iter(values)
    return map(lambda leaf: next(remaining), like)


def map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`function` applied to each leaf of `tree`, with the matching leaves of `others`."""
    if others:
        groups = zip(leaves(tree), *[leaves(other) for other in others], strict=True)
        return unflatten(tree, [function(*group) for group in groups])
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree)
    branches = []
    for branch in tree:
        branches.append(map(function, branch) if branch is None or isinstance(branch, tuple) else function(branch))
    return tuple(branches) if type(tree) is tuple or not hasattr(tree, "_fields") else type(tree)(*branches)
