"""Folding items into a table on the CPU.

Single values, and rows whose table fits the cache, are *streamed* in their own order. Other rows
are grouped by slot first (`group_cpu`).
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.compile import Kernel, kernel, rule
from jitops._core.kinds import Array
from jitops._core.prefetch import PADDING, prefetch
from jitops._core.threads import GRAIN, run_parts, run_ranges, threads_for
from jitops.scatter.combine import ASSIGN, Combine, accumulator, identity
from jitops.scatter.group_cpu import fold_groups, is_sparse
from jitops.scatter.slots import Items, Slots

u64 = np.uint64

SMALL = 1 << 13  # elements of table and items for which no plan is worth making
CACHED = 1 << 15  # elements of a table that stay in a core's cache
WIDE = 8  # elements of a row that is worth moving as a whole
_FIXED_PARTS = 8
_NEAR_BYTES = 1 << 21  # of a table whose slots arrive soon enough unasked
_FAR = 32  # items between the request for a distant slot and its use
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
    def put(table: Any, slot: Any, value: Any) -> bool:
        if u64(np.int64(slot)) >= u64(table.size):
            return False
        table[u64(slot)] = apply(table[u64(slot)], wide(value))
        return True

    @rule
    def stream_runs(table: Any, ids: Any, data: Any, step: Any, first: Any, stop: Any) -> bool:
        """Join each run of one id in a register, or each update would wait for the last store."""
        missed, i = False, first
        while i < stop:
            slot, run = ids[i], wide(data[i * step])
            i += u64(1)
            while i < stop and ids[i] == slot:
                run = wide(merge(run, wide(data[i * step])))
                i += u64(1)
            if not put(table, slot, run):
                missed = True
        return missed

    @rule
    def stream_values(table: Any, ids: Any, data: Any, step: Any) -> bool:
        missed, is_far = False, table.size * table.itemsize > _NEAR_BYTES
        for start in range(0, ids.size, _TILE):
            first, stop = u64(start), u64(min(start + _TILE, ids.size))
            is_inside = start + _TILE + _FAR <= ids.size
            if step == 0 or (is_inside and _has_long_runs(ids, start)):
                missed |= stream_runs(table, ids, data, step, first, stop)
            elif is_far and is_inside:
                for i in range(first, stop):
                    prefetch(table, ids[i + u64(_FAR)] * table.itemsize)
                    if not put(table, ids[i], data[i]):
                        missed = True
            else:
                for i in range(first, stop):
                    if not put(table, ids[i], data[i]):
                        missed = True
        return missed

    @rule
    def stream_rows(table: Any, ids: Any, data: Any, step: Any, n: Any, inner: Any) -> bool:
        missed = False
        for i in range(u64(ids.size)):
            slot = u64(np.int64(ids[i]))
            if slot < n:
                for j in range(inner):
                    at = slot * inner + j
                    table[at] = apply(table[at], wide(data[i * step + j]))
            else:
                missed = True
        return missed

    @kernel(allocates=staged)
    def stream(
        lo: int, hi: int, out: Any, ids: Any, n: int, inner: int, data: Any, plane: int, row: int
    ) -> bool:
        """Return whether an id was out of range."""
        missed, size = False, n * inner
        if staged:
            table = np.empty(size, wide)
        for o in range(lo, hi):
            if staged:
                for at in range(size):
                    table[u64(at)] = out[u64(o * size + at)]
            else:
                table = out[o * size : (o + 1) * size]
            if inner == 1:
                missed |= stream_values(table, ids, data[o * plane :], u64(row))
            else:
                missed |= stream_rows(table, ids, data[o * plane :], u64(row), u64(n), u64(inner))
            if staged:
                for at in range(size):
                    out[u64(o * size + at)] = table[u64(at)]
        return missed

    return stream


@functools.cache
def _stream_for(combine: Combine, dtype: np.dtype[Any]) -> Kernel:
    wide = accumulator(combine, dtype)
    return _streamer(combine, wide, wide != dtype)


@functools.cache
def _joiner(combine: Combine) -> Kernel:
    apply, merge = combine.apply, combine.among.apply

    @kernel
    def join(out: Any, tables: Any) -> None:
        for part in range(1, len(tables)):
            for at in range(u64(out.size)):
                tables[0, at] = merge(tables[0, at], tables[part, at])
        for at in range(u64(out.size)):
            out[at] = apply(out[at], tables[0, at])

    return join


def _stream_in_parts(out: Array, items: Items, slots: Slots, combine: Combine, parts: int) -> bool:
    """Stream each part of the items into a table of its own, then those into `out` in order."""
    wide, ids, (data, _, row) = accumulator(combine, out.dtype), slots.ids, items
    stream, tables = _stream_for(combine.among, wide), np.empty((parts, out.size + PADDING), wide)

    def part(p: int) -> bool:
        lo, hi = ids.size * p // parts, ids.size * (p + 1) // parts
        tables[p] = identity(combine, wide)
        return stream(0, 1, tables[p], ids[lo:hi], slots.n, slots.inner, data[lo * row :], 0, row)

    missed = any(run_parts(part, parts))
    _joiner(combine)(out, tables)
    return missed


def _stream(out: Array, items: Items, slots: Slots, combine: Combine, work: int) -> bool:
    if work >= 2 * GRAIN and slots.outer == 1 and combine is not ASSIGN:
        most = _FIXED_PARTS if slots.deterministic else threads_for(work)
        parts = min(most, work // GRAIN, slots.ids.size // (2 * slots.n))
        if parts > 1:
            return _stream_in_parts(out, items, slots, combine, parts)
    stream = _stream_for(combine, out.dtype)
    return any(run_ranges(stream, slots.outer, work, out, slots.ids, slots.n, slots.inner, *items))


def fold(out: Array, items: Items, slots: Slots, combine: Combine, start: Any) -> None:
    """Combine `items` into the flat table `out`, which is spoilt if an unchecked id is refused.

    Unless `start` is None, `out` is uninitialised and each element begins as `start`.
    """
    inner = slots.inner
    work, size = slots.outer * slots.ids.size * inner, slots.n * inner
    is_small = work + size <= SMALL
    if not is_small and (
        (inner >= WIDE and size > CACHED and work >= 2 * GRAIN)
        or (is_sparse(slots) and accumulator(combine, out.dtype) != out.dtype)
    ):
        missed = fold_groups(out, items, slots, combine, start)
    else:
        if start is not None:
            out.fill(start)
        if is_small:
            stream = _stream_for(combine, out.dtype)
            missed = stream(0, slots.outer, out, slots.ids, slots.n, inner, *items)
        else:
            missed = _stream(out, items, slots, combine, work)
    if missed:
        slots.check()
    slots.unchecked = None
