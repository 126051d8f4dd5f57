"""Nested lists, tuples and dicts of arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

_BRANCHES = (dict, list, tuple)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    items = [map_leaves(function, x) if isinstance(x, _BRANCHES) else function(x) for x in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _BRANCHES):
        return [tree]
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(item)
    return found


def named_leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    """Each leaf after its path, which reads like ``name['w'][0]``."""
    if not isinstance(tree, _BRANCHES):
        return [(name, tree)]
    found = []
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        found += named_leaves(item, f"{name}[{key!r}]")
    return found


def map_named(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    """Rebuild `tree` from ``function(path, leaf)``."""
    return unflatten(tree, [function(*pair) for pair in named_leaves(tree, name)])


def unflatten(like: Any, values: Iterable[Any]) -> Any:
    """A tree shaped like `like` whose leaves are `values`."""
    supply = iter(values)
    return map_leaves(lambda _: next(supply), like)
