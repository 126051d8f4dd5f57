"""Tables whose rows are sorted by their keys, with no key twice.

The keys are the ``image`` if there is a batch, the ``label``, and in some tables one ``other``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array
from jitops.regions.measure.slots import places_in, slots_of

Table = dict[str, Any]
KEYS = ("image", "label", "other")


def rows_of(table: Table, rows: Array) -> Table:
    return tree.map_leaves(lambda column: column.take(rows, 0), table)


def keys_of(table: Table) -> Table:
    return {name: table[name] for name in KEYS if name in table}


def firsts_of(*keys: Array) -> Array:
    """Whether each row differs from the one before."""
    is_first = np.zeros_like(keys[0], dtype=np.bool_)
    is_first[:1] = True
    for key in keys:
        is_first[1:] |= key[1:] != key[:-1]
    return is_first


def _added(a: Table, b: Table) -> Table:
    return {name: a[name] if name in KEYS else a[name] + b[name] for name in a}


def merge(a: Table, b: Table, merge_rows: Callable[[Table, Table], Table] = _added) -> Table:
    """The rows of both. Those that share their keys become one; by default, their sum."""
    both = tree.unflatten(a, map(np.concatenate, zip(tree.leaves(a), tree.leaves(b), strict=True)))
    *major, minor = keys = list(keys_of(both).values())
    order = np.argsort(minor, kind="stable")
    for key in major[::-1]:
        order = order[np.argsort(key[order], kind="stable")]
    is_first = firsts_of(*(key[order] for key in keys))
    seconds = np.flatnonzero(~is_first)
    shared = merge_rows(rows_of(both, order[seconds - 1]), rows_of(both, order[seconds]))
    for column, values in zip(tree.leaves(both), tree.leaves(shared), strict=True):
        column[order[seconds - 1]] = values
    return rows_of(both, order[is_first])


class Lookup(NamedTuple):
    """Finds a table's rows by image and label."""

    labels: Array  # distinct and rising
    numbers: Array  # for each row, one that rises with its keys; None without a batch

    def rows(self, keys: Table) -> Array:
        """-1 for keys that the table lacks."""
        slots = places_in(self.labels, keys["label"])
        if self.numbers is None:
            return slots
        numbers = np.where(slots < 0, -1, keys["image"] * len(self.labels) + slots)
        return places_in(self.numbers, numbers)


def lookup_of(table: Table) -> Lookup:
    if "image" not in table:
        return Lookup(table["label"], None)
    labels, slots = slots_of(table["label"].copy())
    return Lookup(labels, table["image"] * len(labels) + slots)
