"""Nested tuples of tensors, such as a recurrent state. Named tuples keep their type, and None is empty."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Tree = Any


def leaves(tree: Tree) -> list[Any]:
    """Everything in `tree` that is not a tuple or None, in order."""
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def structure(tree: Tree) -> Tree:
    """`tree` with `...` for every leaf. Two trees nest alike if their structures are equal."""
    return map(lambda leaf: ..., tree)


def unflatten(like: Tree, values: Iterable[Any]) -> Tree:
    """`values` nested as the leaves of `like` are."""
    return _fill(like, iter(values))


def _fill(like: Tree, values: Iterator[Any]) -> Tree:
    if not isinstance(like, tuple):
        return None if like is None else next(values)
    branches = [_fill(branch, values) for branch in like]
    return type(like)(*branches) if hasattr(like, "_fields") else tuple(branches)


def map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`function` applied to each leaf of `tree`, with the matching leaves of `others`."""
    return unflatten(tree, [function(*group) for group in zip(leaves(tree), *[leaves(t) for t in others], strict=True)])
