"""Nested containers of arrays: lists, tuples, deques, mappings, dataclasses and namespaces."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from types import MappingProxyType, SimpleNamespace
from typing import Any

SEQUENCE, MAPPING, RECORD = "sequence", "mapping", "record"


class _Forms(dict[type, str | None]):
    def __missing__(self, cls: type) -> str | None:
        form = None
        if issubclass(cls, dict | UserDict | MappingProxyType):
            form = MAPPING
        elif issubclass(cls, list | tuple | deque | UserList):
            form = SEQUENCE
        elif dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace):
            form = RECORD
        return self.setdefault(cls, form)


FORMS = _Forms()
"""What kind of container each type is; None for a leaf."""


def items(node: Any) -> Iterable[tuple[Any, Any]]:
    """The positions, keys or field names of a container, with what they hold."""
    if (form := FORMS[type(node)]) is not RECORD:
        return node.items() if form is MAPPING else enumerate(node)
    if isinstance(node, SimpleNamespace):
        return vars(node).items()
    names = [field.name for field in dataclasses.fields(node)]
    return [(name, getattr(node, name)) for name in names if hasattr(node, name)]


def step(node: Any, key: Any) -> str:
    """How a path goes on from a container to one of its `items`."""
    return f".{key}" if FORMS[type(node)] is RECORD else f"[{key!r}]"


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if (form := FORMS[cls := type(tree)]) is None:
        return function(tree)
    if form is SEQUENCE:
        mapped = [map_leaves(function, x) if FORMS[type(x)] else function(x) for x in tree]
        return cls(*mapped) if hasattr(cls, "_fields") else cls(mapped)
    if cls is MappingProxyType:
        return cls(map_leaves(function, dict(tree)))
    # A copy, since a constructor may take other arguments, or check them.
    new = {} if cls is dict else copy.copy(tree)
    assign = cls.__setitem__ if form is MAPPING else object.__setattr__
    for key, item in items(tree):
        assign(new, key, map_leaves(function, item))
    return new


def leaves(tree: Any) -> list[Any]:
    if (form := FORMS[type(tree)]) is None:
        return [tree]
    found = []
    held = tree if form is SEQUENCE else (tree if form is MAPPING else dict(items(tree))).values()
    for item in held:
        found += leaves(item)
    return found


def named_leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    """Each leaf after its path, which reads like ``name['w'][0]``."""
    if FORMS[type(tree)] is None:
        return [(name, tree)]
    found = []
    for key, item in items(tree):
        found += named_leaves(item, name + step(tree, key))
    return found


def matched(like: Any, values: Any, name: str) -> list[tuple[str, Any]]:
    """The named part of `values` for each leaf of `like`. There, a list stands for an array."""
    if (form := FORMS[type(like)]) is None:
        return [(name, values)]
    mine, alike = dict(items(like)), FORMS[type(values)] is form
    if not alike or (theirs := dict(items(values))).keys() != mine.keys():
        got: Any = type(values).__name__
        if form is SEQUENCE:
            expected, got = f"a list or tuple of {len(mine)}", len(values) if alike else got
        else:
            kind = "dict" if form is MAPPING else type(like).__name__
            expected, got = f"a {kind} with the keys {list(mine)}", list(theirs) if alike else got
        raise ValueError(f"{name} must be {expected}, got {got}")
    return [x for k, item in mine.items() for x in matched(item, theirs[k], name + step(like, k))]


def map_named(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    """Rebuild `tree` from ``function(path, leaf)``."""
    return unflatten(tree, [function(*pair) for pair in named_leaves(tree, name)])


def unflatten(like: Any, values: Iterable[Any]) -> Any:
    """A tree shaped like `like` whose leaves are `values`."""
    supply = iter(values)
    return map_leaves(lambda _: next(supply), like)
