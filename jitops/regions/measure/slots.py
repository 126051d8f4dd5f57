"""From labels of any size to slots 0, 1, 2... in a table, at a cost that ignores the largest."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops.regions.bits.planes import I64, ONE, U, as_signed
from jitops.regions.bits.source import UNSIGNED

_DENSE_SPAN = 4  # a direct table may have this many entries for each value
_FIRST_TABLE_BITS = 12
_GOLDEN = U(0x9E3779B97F4A7C15)


def _sorted_slots(values: Array) -> tuple[Array, Array]:
    ids, slots = array_module(values).unique(values, return_inverse=True)
    return ids, slots.astype(np.int64, copy=False)


@rule
def scrambled(x: Any) -> Any:
    """A hash of a uint64, or of an array of them, that no two share. Its high bits are the best."""
    mixed = x * _GOLDEN  # mixed twice, or evenly spaced ids could share a cluster
    return (mixed ^ (mixed >> U(32))) * _GOLDEN


@kernel
def _hash(values: Any, bits: int, table: Any, distinct: Any, slots: Any) -> int:
    """Number the values as they first appear; return their count, or -1 if `distinct` fills."""
    count = 0
    for i in range(values.size):
        at = scrambled(U(values[i])) >> U(64 - bits)
        while table[at] >= 0 and distinct[U(table[at])] != values[i]:
            at = (at + ONE) & U(table.size - 1)
        if table[at] < 0:
            if count == distinct.size:
                return -1
            table[at], distinct[count] = count, values[i]
            count += 1
        slots[i] = table[at]
    return count


def _hashed_slots(values: Array) -> tuple[Array, Array]:
    unsigned, slots = values.view(UNSIGNED[values.itemsize]), np.empty(values.size, np.int64)
    bits, count = _FIRST_TABLE_BITS - 3, -1
    while count < 0:
        bits = min(bits + 3, (2 * values.size).bit_length())
        distinct = np.empty(1 << bits - 1, unsigned.dtype)
        count = _hash(unsigned, bits, np.full(1 << bits, -1, np.int64), distinct, slots)
    ids, ranks = _sorted_slots(distinct[:count].view(values.dtype))
    return ids, ranks[slots]


@kernel
def _extremes(values: Any) -> tuple[Any, Any]:
    low = high = values[0]
    for i in range(len(values)):
        value = values[i]
        low, high = value if value < low else low, value if value > high else high
    return low, high


@kernel
def _rank(values: Any, low: int, table: Any, ids: Any, slots: Any) -> int:
    """Fill `ids` and `slots`, given a `table` of zeros that begins at `low`; return the count."""
    for i in range(len(values)):
        slots[i] = I64(values[i]) - low  # this may wrap, but the result is small and so right
        table[U(slots[i])] = 1
    count = 0
    for offset in range(len(table)):  # the highest value is present, so `count` stays within `ids`
        ids[U(count)] = low + offset
        table[offset], count = count, count + table[offset]
    for i in range(len(values) if count < len(table) else 0):
        slots[i] = table[U(slots[i])]
    return count


def _fits_a_table(low: int, high: int, values: int) -> bool:
    return high - low <= _DENSE_SPAN * values + 1024


@Variants
def slots_of(values: Array) -> tuple[Array, Array]:
    """The distinct `values`, rising, and each value's position among them. `values` is dense."""
    n = len(values)
    if not n or values.dtype.kind == "f":
        return _sorted_slots(values)
    low, high = _extremes(values)
    if not _fits_a_table(low, high, n):
        return _hashed_slots(values)
    span = high - low + 1
    ids, slots = np.empty(n if n < span else span, values.dtype), np.empty(n, np.int64)
    return ids[: _rank(values, as_signed(low), np.zeros(span, np.int64), ids, slots)], slots


@slots_of.defcuda
def _slots_of_cuda(values: Array) -> tuple[Array, Array]:
    xp = array_module(values)
    if not values.size:
        return values.copy(), xp.empty(0, np.int64)
    if values.dtype.kind == "f":
        return _sorted_slots(values)
    low, high = xp.stack([values.min(), values.max()]).tolist()
    if not _fits_a_table(low, high, values.size):
        return _sorted_slots(values)
    origin, offsets = np.int64(as_signed(low)), values.astype(np.int64)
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
    if values.dtype.kind == rising.dtype.kind and values.itemsize <= rising.itemsize:
        cast, exact = values.astype(rising.dtype, copy=False), None
    else:
        with np.errstate(all="ignore"):
            cast = values.astype(rising.dtype)
            exact = (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))
    places = xp.minimum(xp.searchsorted(rising, cast), rising.size - 1)
    found = rising[places] == cast
    return xp.where(found if exact is None else found & exact, places, -1)


def exact_ids(index: Any, name: str = "index") -> Any:
    """A list of integers in one 64-bit type; NumPy would make ``[1, 2**63]`` floats."""
    if not isinstance(index, list | tuple) or not index:
        return index
    if not all(issubclass(each, numbers.Integral) for each in set(map(type, index))):
        return index
    ids = [int(each) for each in index]
    try:
        return list(np.array(ids, np.uint64 if max(ids) >= 2**63 else np.int64))
    except OverflowError:
        raise ValueError(
            f"{name} must fit one 64-bit integer dtype, got values from {min(ids)} to {max(ids)}"
        ) from None
