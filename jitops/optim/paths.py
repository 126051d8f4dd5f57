"""Finding the arrays in modules and containers. Their paths are part of the checkpoint format."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import kind_of


def _is_setting(x: Any) -> bool:
    return isinstance(x, str | int) or inspect.isroutine(x) or isinstance(x, np.ufunc)


def _items(name: str, node: Any, path: str) -> Iterable[tuple[Any, Any]]:
    if (form := tree.FORMS[type(node)]) is tree.SEQUENCE:
        return enumerate(node)
    if hasattr(node, "named_parameters"):
        return node.named_parameters()
    if isinstance(node, Mapping):
        return node.items()
    if form is tree.RECORD:  # which may hold settings too
        return [(key, None if _is_setting(x) else x) for key, x in tree.items(node)]
    raise TypeError(
        f"{name} must be a module, an array, or a dict, list or dataclass of them, got "
        f"{type(node).__name__}{f' at {path!r}' if path else ''}"
    )


def _collect(name: str, items: Any, prefix: str, found: dict[str, Any]) -> None:
    for key, item in items:
        path = f"{prefix}{key}"
        if kind_of(item) is None and item is not None and not isinstance(item, np.generic):
            _collect(name, _items(name, item, path), path and f"{path}.", found)
        elif path in found:
            raise ValueError(f"{name} must not have two arrays at the path {path!r}")
        else:
            found[path] = item


def by_path(name: str, root: Any) -> dict[str, Any]:
    """The arrays in a module, or in nested dicts and lists of modules and arrays, by dotted path.

    None is a leaf too.
    """
    found: dict[str, Any] = {}
    _collect(name, (("", root),), "", found)
    return found


def distinct(name: str, root: Any) -> dict[str, Any]:
    """`by_path` without None, and with each shared array once, under its first path."""
    first, seen = {}, {id(None)}
    for path, leaf in by_path(name, root).items():
        if id(leaf) not in seen:
            seen.add(id(leaf))
            first[path] = leaf
    return first
