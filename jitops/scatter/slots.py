"""Indices, reduced to the one form that the kernels take.

A *table* is the array that is indexed, and the *items* are what is read from it or written to it.
Kernels see them as ``(outer, n, inner)`` and ``(outer, m, inner)``, with one id for each of the
`m` items. They skip an id outside ``[0, n)``, so that no index can reach the wrong memory.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.checks import as_axis, common_shape, one_of, require_integers
from jitops._core.compile import kernel, rule
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, array_module
from jitops._core.layout import dense
from jitops._core.loops import map_rule
from jitops._core.threads import run_ranges

Shape = tuple[int, ...]
MODES = ("raise", "drop", "clip", "wrap")
SURE_TO_FIT = 1 << 20  # elements of a result too small to compare with the memory
_UNSIGNED: dict[Any, Any] = {np.dtype(np.int32): np.uint32, np.dtype(np.int64): np.uint64}


Items = tuple[Array, int, int]
"""``(data, plane, row)``, in which element ``(o, i, j)`` is ``data[o * plane + i * row + j]``."""


class Slots:
    """The slot of a table that each item belongs to.

    The table has shape ``before + dims + after`` and the items ``before + shape + after``.
    """

    deterministic = False
    unchecked: tuple[str, Array] | None = None  # the name and the value of indices to `check`
    ordering: tuple[Array, Array] | None = None  # kept here by the kernels that sort the ids

    def __init__(self, ids: Array, before: Shape, dims: Shape, shape: Shape, after: Shape) -> None:
        self.ids, self.before, self.dims, self.shape, self.after = ids, before, dims, shape, after
        self.outer, self.n, self.inner = math.prod(before), math.prod(dims), math.prod(after)
        self.table_shape, self.items_shape = before + dims + after, before + shape + after

    def check(self) -> None:
        """Raise `IndexError` if ``mode="raise"`` forbids one of the ids.

        It is put off so that a CPU kernel, which meets every id anyway, can make it unnecessary.
        """
        if self.unchecked is not None:
            require_in_range(*self.unchecked, self.n)
            self.unchecked = None

    def redirected(self, ids: Array, dims: Shape | None = None) -> Slots:
        """The same items, sent to other slots."""
        other = Slots(ids, self.before, dims or self.dims, self.shape, self.after)
        other.deterministic = self.deterministic
        return other

    def alone(self) -> Slots:
        """The same ids, between a one-dimensional table and one-dimensional items."""
        self.check()
        return Slots(self.ids, (), (self.n,), self.ids.shape, ())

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
            if x.ndim <= len(self.after):
                row = x if x.size == self.inner else np.broadcast_to(x, self.after)
                return dense(row).ravel(), 0, 0
            x = np.broadcast_to(x, self.items_shape)
        return dense(x).ravel(), self.ids.size * self.inner, self.inner


@rule
def locate(position: Any, rows: Any, inner: Any) -> Any:
    """The coordinates of a flat `position` in an array of shape ``(outer, rows, inner)``."""
    row = np.int64(np.uint64(position) // np.uint64(inner))
    plane = np.int64(np.uint64(row) // np.uint64(rows))
    return plane, row - plane * rows, position - row * inner


@kernel
def _largest_in(lo: int, hi: int, x: Any) -> Any:
    best = x[np.uint64(lo)]
    for i in range(lo, hi):
        best = max(best, x[np.uint64(i)])
    return best


@Variants
def largest(x: Array) -> int:
    """The maximum of a flat, dense array of integers that is not empty."""
    return int(max(run_ranges(_largest_in, x.size, x.size // 2, x)))


largest.defcuda(lambda x: int(x.max()))


def _out_of_range(name: str, n: int, value: int) -> IndexError:
    return IndexError(f"{name} must be in [0, {n}), got {value}")


def require_in_range(name: str, index: Array, n: int) -> None:
    """Refuse an array of integers with one outside ``[0, n)``, naming the first."""
    ids = as_ids(index)
    # Read as unsigned, a negative id is larger than any other.
    if ids.size and largest(ids.view(_UNSIGNED[ids.dtype])) >= min(n, 1 << 8 * ids.itemsize - 1):
        first = int(((ids < 0) | (ids >= np.int64(n))).argmax())
        position = tuple(map(int, np.unravel_index(first, index.shape)))
        where = f"[{', '.join(map(str, position))}]" if position else ""
        raise _out_of_range(name + where, n, int(index[position]))


def as_ids(index: Array) -> Array:
    """Integers as a flat, dense array of int32 or int64. Those beyond int64 become negative."""
    return dense(index, None if index.dtype in _UNSIGNED else np.int64).ravel()


def _confined(name: str, index: Any, n: int, mode: str, like: Array) -> Array:
    """`index` as an array, with "clip" or "wrap" applied. A Python int is checked at once."""
    if type(index) in (bool, float):
        raise TypeError(f"{name} must hold integers, got {index!r}")
    if type(index) is int:
        if not 0 <= index < n:
            if mode == "raise" or (n == 0 and mode != "drop"):
                raise _out_of_range(name, n, index)
            index = -1 if mode == "drop" else index % n if mode == "wrap" else (n - 1) * (index > 0)
        xp = array_module(like)
        return np.array(index) if xp is np else xp.full((), index, np.int64)
    require_integers(name, index)
    if mode == "raise" or mode == "drop":
        return index if n < 2**31 or index.itemsize == 8 else index.astype(np.int64)
    if n == 0:
        require_in_range(name, index, n)
    flat = index.ravel() if index.dtype == np.uint64 else dense(index, np.int64).ravel()
    return (flat % n if mode == "wrap" else flat.clip(0, n - 1)).reshape(index.shape)


@rule
def _append_coordinate(slot: Any, coordinate: Any, size: Any) -> Any:
    return slot * size + coordinate if (slot >= 0) & (coordinate >= 0) & (coordinate < size) else -1


def _joined(
    name: str, indices: tuple[Any, ...], dims: Shape, mode: str, like: Array
) -> tuple[Array, Shape]:
    """Flat ids for a tuple of coordinates, each of which is held to its own axis."""
    parts = {}
    for k, (index, size) in enumerate(zip(indices, dims, strict=True)):
        part = _confined(f"{name}[{k}]", index, size, mode, like)
        if mode == "raise" and type(index) is not int:
            require_in_range(f"{name}[{k}]", part, size)
        parts[f"{name}[{k}]"] = dense(part, np.int64)
    shape = common_shape(**{label: part.shape for label, part in parts.items()})
    slot, *others = parts.values()
    if others:  # a first coordinate that is too large could overflow into a valid slot
        slot = map_rule(_append_coordinate, slot.shape, np.int64, 0, slot, dims[0])
    for part, size in zip(others, dims[1:], strict=True):
        slot = map_rule(_append_coordinate, shape, np.int64, slot, part, size)
    return as_ids(slot), shape


def resolve(name: str, indices: Any, table: Shape, axis: int, mode: str, like: Array) -> Slots:
    """Check `indices` into a `table` of that shape, on the device of `like`."""
    if type(mode) is not str or mode not in MODES:
        one_of("mode", mode, MODES)
    axis = as_axis(axis, len(table))
    if type(indices) is tuple:
        if not 0 < len(indices) <= len(table) - axis:
            raise ValueError(
                f"{name} must hold 1 to {len(table) - axis} indices for shape {table} from axis "
                f"{axis}, got {len(indices)}"
            )
        stop = axis + len(indices)
        ids, shape = _joined(name, indices, table[axis:stop], mode, like)
        return Slots(ids, table[:axis], table[axis:stop], shape, table[stop:])
    index = _confined(name, indices, table[axis], mode, like)
    slots = Slots(as_ids(index), table[:axis], (table[axis],), index.shape, table[axis + 1 :])
    if mode == "raise" and type(indices) is not int:
        slots.unchecked = name, index
    return slots
