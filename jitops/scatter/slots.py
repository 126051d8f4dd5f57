"""Indices, reduced to the one form that the kernels take.

A *table* is the array that is indexed, and the *items* are what is read from it or written to it.
Kernels see them as ``(outer, n, inner)`` and ``(outer, m, inner)``, with one id for each of the
`m` items. They skip an id outside ``[0, n)``, so that no index can reach the wrong memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import in_full
from jitops._core.calls.indices import as_ids, largest, out_of_range, require_in_range
from jitops._core.checks import as_axis, as_int, common_shape, one_of, require_integers
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import Shape, split
from jitops._core.loops.elementwise import map_rule

MODES = ("raise", "drop", "clip", "wrap")


Items = tuple[Array, int, int]
"""``(data, plane, row)``, in which element ``(o, i, j)`` is ``data[o * plane + i * row + j]``."""


@functools.lru_cache(maxsize=1024)
def _dimensions(table: Shape, axis: int, stop: int, shape: Shape) -> tuple[Any, ...]:
    parts = before, _, after = table[:axis], table[axis:stop], table[stop:]
    return *parts, *map(math.prod, parts), before + shape + after


class Slots:
    """The slot of a table that each item belongs to.

    The axes of `table` from `axis` up to `stop` are indexed. Its shape is ``before + dims + after``
    and that of the items ``before + shape + after``.
    """

    deterministic = False
    unchecked: Sequence[tuple[str, Array, int]] = ()  # indices to `check`: name, value and bound
    ordering: tuple[Array, Array] | None = None  # kept here by the kernels that sort the ids

    def __init__(self, ids: Array, table: Shape, axis: int, stop: int, shape: Shape) -> None:
        self.ids, self.table_shape, self.shape = ids, table, shape
        found = _dimensions(table, axis, stop, shape)
        self.before, self.dims, self.after, self.outer, self.n, self.inner, self.items_shape = found

    @property
    def arrays(self) -> list[Array]:
        """What the tape must find unchanged."""
        return [self.ids]

    def check(self) -> None:
        """Raise `IndexError` if ``mode="raise"`` forbids one of the ids.

        It is put off so that a CPU kernel, which meets every id anyway, can make it unnecessary.
        """
        for name, index, n in self.unchecked:
            require_in_range(name, index, n)
        self.unchecked = ()

    def report(self, missed: bool) -> None:
        """Say whether a kernel that has met every id found one out of range."""
        if missed:
            self.check()
        self.unchecked = ()

    def redirected(
        self, ids: Array, dims: Shape | None = None, shape: Shape | None = None
    ) -> Slots:
        """The same items, or items of another `shape`, sent to other slots."""
        axis, dims = len(self.before), self.dims if dims is None else dims
        table, shape = self.before + dims + self.after, self.shape if shape is None else shape
        other = Slots(ids, table, axis, axis + len(dims), shape)
        other.deterministic = self.deterministic
        return other

    def alone(self) -> Slots:
        """The same ids, between a one-dimensional table and one-dimensional items."""
        self.check()
        return Slots(self.ids, (self.n,), 0, 1, self.ids.shape)

    def per_item(self, x: Array) -> Array:
        """`x`, which has a value for each id, shaped to broadcast against the items."""
        return x.reshape(self.shape + (1,) * len(self.after))

    def valid(self) -> Array:
        return (self.ids >= 0) & (self.ids < self.n)

    def key(self, ids: Array) -> tuple[Any, ...]:
        """The NumPy index that selects the slots `ids`, which must be valid, from the table."""
        parts = []
        for size in self.dims[:0:-1]:
            ids, part = np.divmod(ids.astype(np.int64), size)
            parts.append(part)
        return (slice(None),) * len(self.before) + (ids, *parts[::-1])

    def items(self, x: Array) -> Items:
        """`x`, which broadcasts to the items. One row for all of them is not repeated."""
        if x.shape != self.items_shape:
            x = in_full(x)
            if x.ndim <= len(self.after):
                row = x if x.size == self.inner else np.broadcast_to(x, self.after)
                return dense(row).ravel(), 0, 0
            x = np.broadcast_to(x, self.items_shape)
        return dense(x).ravel(), self.ids.size * self.inner, self.inner


@rule
def locate(position: Any, rows: Any, inner: Any) -> Any:
    """The coordinates of a flat `position` in an array of shape ``(outer, rows, inner)``."""
    row, column = split(position, inner)
    plane, row = split(row, rows)
    return plane, row, column


@rule
def _wrapped(index: Any, n: Any) -> Any:
    return np.int64(index) if (index >= 0) & (index < n) else np.int64(index % n)


@rule
def _clipped(index: Any, n: Any) -> Any:
    return np.int64(n) - 1 if index >= n else max(np.int64(index), 0)


def _confined(name: str, index: Any, n: int, mode: str, like: Array) -> Array:
    """`index` as an array, with "clip" or "wrap" applied. A Python int is checked at once."""
    if type(index) in (bool, int, float):
        if type(index) is not int:
            raise TypeError(f"{name} must hold integers, got {index!r}")
        if not 0 <= index < n:
            if mode == "raise" or (n == 0 and mode != "drop"):
                raise out_of_range(name, n, index)
            index = -1 if mode == "drop" else index % n if mode == "wrap" else (n - 1) * (index > 0)
        return filled(like, (), index, np.int64)
    require_integers(name, index)
    if mode == "raise" or mode == "drop":
        return index if n < 2**31 or index.itemsize == 8 else index.astype(np.int64)
    if n == 0:
        require_in_range(name, index, n)
    index = dense(index, None if index.dtype == np.uint64 else np.int64)
    confine = _wrapped if mode == "wrap" else _clipped
    return map_rule(confine, index.shape, np.int64, index, index.dtype.type(n))


@rule
def _append_coordinate(slot: Any, slots: Any, coordinate: Any, size: Any) -> Any:
    is_inside = (slot >= 0) & (slot < slots) & (coordinate >= 0) & (coordinate < size)
    return slot * size + coordinate if is_inside else -1


def _joined(
    name: str, indices: tuple[Any, ...], table: Shape, axis: int, mode: str, like: Array
) -> Slots:
    """The slots of a tuple of coordinates, each of which is held to its own axis."""
    if not 0 < len(indices) <= len(table) - axis:
        raise ValueError(
            f"{name} must hold 1 to {len(table) - axis} indices for shape {table} from axis "
            f"{axis}, got {len(indices)}"
        )
    parts, shapes, unchecked = [], {}, []
    for k, index in enumerate(indices):
        label, size = f"{name}[{k}]", table[axis + k]
        part = _confined(label, index, size, mode, like)
        if mode == "raise" and type(index) is not int:
            unchecked.append((label, part, size))
        parts.append(dense(part, np.int64))
        shapes[label] = part.shape
    shape, ids, n = common_shape(**shapes), parts[0], table[axis]
    for k in range(1, len(parts)):
        ids = map_rule(_append_coordinate, shape, np.int64, ids, n, parts[k], table[axis + k])
        n *= table[axis + k]
    slots = Slots(ids.ravel(), table, axis, axis + len(parts), shape)
    slots.unchecked = unchecked
    return slots


def segment_count(name: str, ids: Array, given: int | None) -> int:
    """The `num_segments` that is `given`, or else one more than the largest of `ids`."""
    if given is None:
        require_integers(name, ids)
        given = max(largest(as_ids(ids)) + 1, 0) if ids.size else 0
    return as_int("num_segments", given, minimum=0)


def resolve(name: str, indices: Any, table: Shape, axis: int, mode: str, like: Array) -> Slots:
    """Check `indices` into a `table` of that shape, on the device of `like`."""
    if type(mode) is not str or mode not in MODES:
        one_of("mode", mode, MODES)
    axis = as_axis(axis, len(table))
    if type(indices) is tuple:
        return _joined(name, indices, table, axis, mode, like)
    index = _confined(name, indices, table[axis], mode, like)
    slots = Slots(as_ids(index), table, axis, axis + 1, index.shape)
    if mode == "raise" and type(indices) is not int:
        slots.unchecked = ((name, index, table[axis]),)
    return slots
