"""From labels of any size to slots 0, 1, 2... in a table, at a cost that ignores the largest."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from jitops._core.compile import kernel
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, array_module
from jitops.regions.words import ONE, UNSIGNED, U

_DENSE_SPAN = 4  # a direct table may have this many entries for each value
_FIRST_TABLE_BITS = 12
_GOLDEN = U(0x9E3779B97F4A7C15)


def _sorted_slots(values: Array) -> tuple[Array, Array]:
    ids, slots = array_module(values).unique(values, return_inverse=True)
    return ids, slots.astype(np.int64, copy=False)


@kernel
def _hash(values: Any, bits: int, table: Any, distinct: Any, slots: Any) -> int:
    """Number the values as they first appear; return their count, or -1 if `distinct` fills."""
    count = 0
    for i in range(values.size):
        value = U(values[i])
        mixed = value * _GOLDEN  # mixed twice, or evenly spaced ids could share a cluster
        at = ((mixed ^ (mixed >> U(32))) * _GOLDEN) >> U(64 - bits)
        while table[at] >= 0 and distinct[U(table[at])] != values[i]:
            at = (at + ONE) & U(table.size - 1)
        if table[at] < 0:
            if count == distinct.size:
                return -1
            table[at], distinct[count] = count, values[i]
            count += 1
        slots[i] = table[at]
    return count


@Variants
def _sparse_slots(values: Array) -> tuple[Array, Array]:
    unsigned, slots = values.view(UNSIGNED[values.itemsize]), np.empty(values.size, np.int64)
    bits, count = _FIRST_TABLE_BITS - 3, -1
    while count < 0:
        bits = min(bits + 3, (2 * values.size).bit_length())
        distinct = np.empty(1 << bits - 1, unsigned.dtype)
        count = _hash(unsigned, bits, np.full(1 << bits, -1, np.int64), distinct, slots)
    ids, ranks = _sorted_slots(distinct[:count].view(values.dtype))
    return ids, ranks[slots]


_sparse_slots.defcuda(_sorted_slots)


def slots_of(values: Array) -> tuple[Array, Array]:
    """The distinct `values`, rising, and each value's position among them."""
    xp = array_module(values)
    if not values.size:
        return values.copy(), xp.empty(0, np.int64)
    if values.dtype.kind == "f":
        return _sorted_slots(values)
    low, high = int(values.min()), int(values.max())
    if high - low > _DENSE_SPAN * values.size + 1024:
        return _sparse_slots(xp.ascontiguousarray(values))
    # In 64 bits the subtraction may wrap, but its result is small and so right.
    origin = np.int64(low - (low >> 63 << 64) if low > 0 else low)
    offsets = values.astype(np.int64)
    offsets -= origin
    table = xp.zeros(high - low + 1, np.int64)
    table[offsets] = 1
    present = xp.flatnonzero(table)
    ids = (present + origin).astype(values.dtype)
    if present.size == table.size:
        return ids, offsets
    table[present] = xp.arange(present.size)
    return ids, table[offsets]


def places_in(rising: Array, values: Array) -> Array:
    """Each value's position in `rising`, or -1. They are compared exactly, whatever the dtypes."""
    xp = array_module(values)
    if not rising.size:
        return xp.full(values.size, -1, np.int64)
    with np.errstate(all="ignore"):
        cast = values.astype(rising.dtype)
        places = xp.minimum(xp.searchsorted(rising, cast), rising.size - 1)
        found = rising[places] == cast
        if cast.dtype != values.dtype:
            found &= (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))
    return xp.where(found, places, -1)


def exact_ids(index: Any) -> Any:
    """A list of integers in one 64-bit type; NumPy would make ``[1, 2**63]`` floats."""
    if not isinstance(index, list | tuple) or not index:
        return index
    if not all(isinstance(each, numbers.Integral) for each in index):
        return index
    ids = [int(each) for each in index]
    try:
        return list(np.array(ids, np.uint64 if max(ids) >= 2**63 else np.int64))
    except OverflowError:
        raise ValueError(
            f"index must fit one 64-bit integer dtype, got values from {min(ids)} to {max(ids)}"
        ) from None
