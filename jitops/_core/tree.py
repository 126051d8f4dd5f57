"""Nested lists, tuples and dicts of arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any


def map_named(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    """Rebuild `tree` from ``function(path, leaf)``; a path reads like ``name['w'][0]``."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_named(function, item, f"{name}[{key!r}]")
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_named(function, item, f"{name}[{i}]") for i, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(name, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_named(lambda _, leaf: function(leaf), tree, "")


def named_leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(path: str, leaf: Any) -> Any:
        found.append((path, leaf))
        return leaf

    map_named(note, tree, name)
    return found


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree, "")]


def unflatten(like: Any, values: Iterable[Any]) -> Any:
    """A tree shaped like `like` whose leaves are `values`."""
    supply = iter(values)
    return map_leaves(lambda _: next(supply), like)
