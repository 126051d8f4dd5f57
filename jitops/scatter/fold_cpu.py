"""Folding items into a table on the CPU.

Single values, and rows whose table fits the cache, are *streamed* in their own order. Other rows
are *grouped* by slot first, so that each slot is read and written once, by one thread.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.compile import Kernel, kernel, rule
from jitops._core.kinds import Array
from jitops._core.threads import GRAIN, run_parts, run_ranges, threads_for
from jitops.scatter.combine import ASSIGN, Combine, accumulator, identity
from jitops.scatter.prefetch import AHEAD, prefetch, prefetch_row
from jitops.scatter.slots import Items, Slots

u64 = np.uint64

SMALL = 1 << 13  # elements of table and items for which no plan is worth making
CACHED = 1 << 15  # elements of a table that stay in a core's cache
WIDE = 8  # elements of a row that is worth moving as a whole
SPARSE = 8  # slots for each item, above which no pass over the table is affordable
_FIXED_PARTS = 8
_TILE = 512  # values between two looks at whether the ids come in runs


@rule
def _has_long_runs(ids: Any, start: int) -> bool:
    alike = 0
    for at in range(start, start + 64, 8):
        alike += ids[u64(at)] == ids[u64(at + 4)]
    return alike >= 5


@functools.cache
def _streamer(combine: Combine, dtype: np.dtype[Any], staged: bool) -> Kernel:
    """`staged` says that the table's dtype is not `dtype`, so each plane is worked on in a copy."""
    apply, merge, wide = combine.apply, combine.among.apply, dtype.type

    @rule
    def stream_runs(table: Any, ids: Any, data: Any, step: Any, first: Any, stop: Any) -> int:
        """Join each run of one id in a register, or each update would wait for the last store."""
        missed, i = 0, first
        while i < stop:
            slot, run = ids[i], wide(data[i * step])
            i += u64(1)
            while i < stop and ids[i] == slot:
                run = wide(merge(run, wide(data[i * step])))
                i += u64(1)
            if u64(np.int64(slot)) < u64(table.size):
                table[u64(slot)] = apply(table[u64(slot)], run)
            else:
                missed += 1
        return missed

    @rule
    def stream_values(table: Any, ids: Any, data: Any, step: Any) -> int:
        missed = 0
        for start in range(0, ids.size, _TILE):
            stop = min(start + _TILE, ids.size)
            if stop < start + _TILE or _has_long_runs(ids, start):
                missed += stream_runs(table, ids, data, step, u64(start), u64(stop))
                continue
            for line in range(start, stop, 8):
                prefetch(ids, (line + _TILE) * ids.itemsize)
                prefetch(data, (line + _TILE) * data.itemsize * np.int64(step))
                for k in range(8):
                    slot = u64(np.int64(ids[u64(line + k)]))
                    if slot < u64(table.size):
                        table[slot] = apply(table[slot], wide(data[u64(line + k) * step]))
                    else:
                        missed += 1
        return missed

    @rule
    def stream_rows(table: Any, ids: Any, data: Any, step: Any, n: Any, inner: Any) -> int:
        missed = 0
        for i in range(u64(ids.size)):
            slot = u64(np.int64(ids[i]))
            if slot < n:
                for j in range(inner):
                    at = slot * inner + j
                    table[at] = apply(table[at], wide(data[i * step + j]))
            else:
                missed += 1
        return missed

    @kernel(allocates=staged)
    def stream(
        lo: int, hi: int, out: Any, ids: Any, n: int, inner: int, data: Any, plane: int, row: int
    ) -> int:
        missed, size = 0, n * inner
        if staged:
            table = np.empty(size, wide)
        for o in range(lo, hi):
            if staged:
                for at in range(size):
                    table[u64(at)] = out[u64(o * size + at)]
            else:
                table = out[o * size : (o + 1) * size]
            if inner == 1:
                missed += stream_values(table, ids, data[o * plane :], u64(row))
            else:
                missed += stream_rows(table, ids, data[o * plane :], u64(row), u64(n), u64(inner))
            if staged:
                for at in range(size):
                    out[u64(o * size + at)] = table[u64(at)]
        return missed

    return stream


@functools.cache
def _stream_for(combine: Combine, dtype: np.dtype[Any]) -> Kernel:
    wide = accumulator(combine, dtype)
    return _streamer(combine, wide, wide != dtype)


def _stream_in_parts(out: Array, items: Items, slots: Slots, combine: Combine, parts: int) -> int:
    """Stream each part of the items into a table of its own, then those into `out` in order."""
    wide, ids, (data, _, row) = accumulator(combine, out.dtype), slots.ids, items
    stream, tables = _stream_for(combine.among, wide), np.empty((parts, out.size), wide)

    def part(p: int) -> int:
        lo, hi = ids.size * p // parts, ids.size * (p + 1) // parts
        tables[p] = identity(combine, wide)
        return stream(0, 1, tables[p], ids[lo:hi], slots.n, slots.inner, data[lo * row :], 0, row)

    missed = sum(run_parts(part, parts))
    zeros = np.zeros(parts, np.int64)
    _stream_for(combine, out.dtype)(0, 1, out, zeros, 1, out.size, tables.ravel(), 0, out.size)
    return missed


def _stream(out: Array, items: Items, slots: Slots, combine: Combine, work: int) -> int:
    if work >= 2 * GRAIN and slots.outer == 1 and combine is not ASSIGN:
        most = _FIXED_PARTS if slots.deterministic else threads_for(work)
        parts = min(most, work // GRAIN, slots.ids.size // (2 * slots.n))
        if parts > 1:
            return _stream_in_parts(out, items, slots, combine, parts)
    stream = _stream_for(combine, out.dtype)
    return sum(run_ranges(stream, slots.outer, work, out, slots.ids, slots.n, slots.inner, *items))


@kernel
def _renumber(ids: Any, n: int, shift: int, buckets: Any, distinct: Any, numbers: Any) -> int:
    """Number the distinct valid `ids` from 0 through a hash table; return how many there are."""
    count = 0
    for i in range(ids.size):
        slot = np.int64(ids[i])
        number = -1
        if 0 <= slot < n:
            at = u64(slot) * u64(0x9E3779B97F4A7C15) >> u64(shift)
            while buckets[at] and distinct[buckets[at] - 1] != slot:
                at = (at + u64(1)) & u64(buckets.size - 1)
            if not buckets[at]:
                distinct[count] = slot
                count += 1
                buckets[at] = count
            number = buckets[at] - 1
        numbers[i] = number
    return count


@kernel
def _counting_sort(ids: Any, starts: Any, order: Any) -> None:
    """List the items of group ``g`` in ``order[starts[g] : starts[g + 1]]``. `starts` is zeros."""
    groups = u64(starts.size - 2)
    for i in range(ids.size):
        group = u64(np.int64(ids[i]))
        if group < groups:
            starts[group + u64(2)] += 1
    for g in range(2, starts.size):
        starts[g] += starts[g - 1]
    for i in range(ids.size):
        group = u64(np.int64(ids[i]))
        if group < groups:
            order[u64(starts[group + u64(1)])] = i
            starts[group + u64(1)] += 1


def _group(slots: Slots) -> tuple[Array, Array, Array]:
    """The slot of each group, where each starts in the order of the items, and that order."""
    ids, m = slots.ids, slots.ids.size
    if slots.n > SPARSE * m:
        bits = m.bit_length() + 1
        distinct, ids = np.empty(m, np.int64), np.empty(m, np.int64)
        buckets = np.zeros(1 << bits, np.int64)
        distinct = distinct[: _renumber(slots.ids, slots.n, 64 - bits, buckets, distinct, ids)]
    else:
        distinct = np.arange(slots.n)
    starts, order = np.zeros(distinct.size + 2, np.int64), np.empty(m, np.int64)
    _counting_sort(ids, starts, order)
    return distinct, starts, order[: starts[-1]]


@functools.cache
def _group_folder(combine: Combine, dtype: np.dtype[Any]) -> Kernel:
    apply, only_last, wide = combine.apply, combine is ASSIGN, dtype.type

    @kernel
    def fold_groups(
        out: Any,
        total: Any,
        distinct: Any,
        starts: Any,
        order: Any,
        outer: int,
        data: Any,
        plane: int,
        row: int,
    ) -> None:
        inner, size = total.size, out.size // outer
        for o in range(outer):
            for g in range(distinct.size):
                first, stop = starts[g], starts[g + 1]
                if first == stop:
                    continue
                if g + AHEAD < distinct.size:
                    prefetch_row(out, o * size + distinct[g + AHEAD] * inner, inner)
                at = u64(o * size + distinct[g] * inner)
                for j in range(u64(inner)):
                    total[j] = out[at + j]
                for p in range(stop - 1 if only_last else first, stop):
                    if p + AHEAD < order.size:
                        prefetch_row(data, o * plane + order[u64(p + AHEAD)] * row, inner)
                    source = u64(o * plane + order[u64(p)] * row)
                    for j in range(u64(inner)):
                        total[j] = apply(total[j], wide(data[source + j]))
                for j in range(u64(inner)):
                    out[at + j] = total[j]

    return fold_groups


def _fold_groups(out: Array, items: Items, slots: Slots, combine: Combine, work: int) -> int:
    distinct, starts, order = _group(slots)
    wide = accumulator(combine, out.dtype)
    fold_groups = _group_folder(combine, wide)

    def fold_range(first: int, stop: int) -> None:
        """Fold the groups that start in this range of the order, which balances skewed ids."""
        lo, hi = starts.searchsorted((first, stop))
        total = np.empty(slots.inner, wide)
        fold_groups(out, total, distinct[lo:hi], starts[lo:], order, slots.outer, *items)

    run_ranges(fold_range, order.size, work)
    return slots.ids.size - order.size


def fold(out: Array, items: Items, slots: Slots, combine: Combine) -> None:
    """Combine `items` into the flat table `out`, which is spoilt if an unchecked id is refused."""
    m, inner = slots.ids.size, slots.inner
    work, size = slots.outer * m * inner, slots.n * inner
    if work + size <= SMALL:
        stream = _stream_for(combine, out.dtype)
        missed = stream(0, slots.outer, out, slots.ids, slots.n, inner, *items)
    elif (inner >= WIDE and size > CACHED and work >= 2 * GRAIN) or (
        slots.n > SPARSE * m and accumulator(combine, out.dtype) != out.dtype
    ):
        missed = _fold_groups(out, items, slots, combine, work)
    else:
        missed = _stream(out, items, slots, combine, work)
    if missed:
        slots.check()
    slots.unchecked = None
