"""Folding items into a table on the CPU.

Items are *streamed* in their own order if the table stays in the caches or each slot has many.
Otherwise they are sorted into buckets first (`bucket_cpu`).
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import changes_coded
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.threads import GRAIN, run_ranges, threads_for
from jitops._core.rules.prefetch import PADDING, prefetch
from jitops.scatter.kernels.bucket_cpu import fold_in_buckets, is_sparse
from jitops.scatter.kernels.combine import ASSIGN, Combine, accumulator, identity
from jitops.scatter.kernels.sorted_cpu import seems_sorted, walker
from jitops.scatter.slots import Items, Slots

u64 = np.uint64

SMALL = 1 << 13  # elements of table and items for which no plan is worth making
CACHED = 1 << 15  # elements of a table that stay in a core's cache
WIDE = 8  # elements of a row that is worth moving as a whole
_FIXED_PARTS = 8
NEAR_BYTES = 1 << 21  # of a table whose slots arrive soon enough unasked
FAR = 32  # items between the request for a distant slot and its use
_TILE = 512  # values between two looks at whether the ids come in runs
_TOGETHER = 8  # short planes that are streamed side by side
_VALUES, _ROWS, _PLANES = range(3)


@rule
def _has_long_runs(ids: Any, start: int) -> bool:
    alike = 0
    for at in range(start, start + 64, 8):
        alike += ids[u64(at)] == ids[u64(at + 4)]
    return alike >= 5


@functools.cache
def _streamer(combine: Combine, dtype: np.dtype[Any], form: int) -> tuple[Kernel, bool]:
    """The kernel for a table of `dtype`, and whether it is *staged*: worked on in a wider copy."""
    apply, merge, wide = combine.apply, combine.among.apply, accumulator(combine, dtype).type
    staged, together = wide is not dtype.type, _TOGETHER if form == _PLANES else 1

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
    def stream_values(table: Any, ids: Any, data: Any, sizes: Any) -> bool:
        missed, step, is_far = False, sizes[3], table.size * table.itemsize > NEAR_BYTES
        for start in range(0, ids.size, _TILE):
            first, stop = u64(start), u64(min(start + _TILE, ids.size))
            is_inside = start + _TILE + FAR <= ids.size
            if step == 0 or (is_inside and _has_long_runs(ids, start)):
                missed |= stream_runs(table, ids, data, step, first, stop)
            elif is_far and is_inside:
                for i in range(first, stop):
                    prefetch(table, ids[i + u64(FAR)] * table.itemsize)
                    if not put(table, ids[i], data[i]):
                        missed = True
            else:
                for i in range(first, stop):
                    if not put(table, ids[i], data[i]):
                        missed = True
        return missed

    @rule
    def stream_rows(table: Any, ids: Any, data: Any, sizes: Any) -> bool:
        missed, (n, inner, _, step, _) = False, sizes
        for i in range(u64(ids.size)):
            slot = u64(np.int64(ids[i]))
            if slot < n:
                for j in range(inner):
                    at = slot * inner + j
                    table[at] = apply(table[at], wide(data[i * step + j]))
            else:
                missed = True
        return missed

    @rule
    def stream_planes(table: Any, ids: Any, data: Any, sizes: Any) -> bool:
        """Single values of several planes, which share each id and never wait for each other."""
        missed, (n, _, plane, step, count) = False, sizes
        for i in range(u64(ids.size)):
            slot = u64(np.int64(ids[i]))
            if slot < n:
                for o in range(u64(together)):
                    if o < count:
                        at = o * n + slot
                        table[at] = apply(table[at], wide(data[o * plane + i * step]))
            else:
                missed = True
        return missed

    body = (stream_values, stream_rows, stream_planes)[form]

    @changes_coded
    @kernel(allocates=staged)
    def stream(lo: int, hi: int, out: Any, ids: Any, shape: Any, start: Any, *items: Any) -> bool:
        """Return whether an id was out of range. `start` is whether there is one, and its value.

        The planes of `out` are so far `apart`. With a `share`, each has so many ids of its own.
        """
        (n, inner, apart, share), (data, plane, row) = shape, items
        missed, size = False, n * inner
        if staged:
            table = np.empty(size * together, wide)
        for o in range(lo, hi, together):
            count = min(together, hi - o)
            part = out[o * apart : o * apart + count * size]
            if not staged:
                table = part
            for at in range(u64(part.size if start[0] else 0)):
                table[at] = start[1]
            for at in range(u64(part.size if staged and not start[0] else 0)):
                table[at] = part[at]
            own = ids[o * share : o * share + share] if share else ids
            sizes = u64(n), u64(inner), u64(plane), u64(row), u64(count)
            missed |= body(table, own, data[o * plane :], sizes)
            if staged:
                for at in range(u64(part.size)):
                    part[at] = table[at]
        return missed

    return stream, staged


@functools.cache
def _sorted_rows(combine: Combine, dtype: np.dtype[Any]) -> Kernel:
    apply, wide = combine.apply, accumulator(combine, dtype).type

    @rule
    def of_rows(row: Any, own: Any, data: Any, first: int, stop: int, n: int, start: Any) -> None:
        for j in range(u64(n)):
            own[j] = apply(wide(start), wide(data[u64(first * n) + j]))
        for i in range(first + 1, stop):
            for j in range(u64(n)):
                own[j] = apply(own[j], wide(data[u64(i * n) + j]))
        for j in range(u64(n)):
            row[j] = own[j]

    return walker(of_rows, wide, 1)


def _form(slots: Slots) -> int:
    if slots.inner > 1:
        return _ROWS
    are_short = slots.ids.size < _TILE and slots.n < _TILE
    return _PLANES if slots.outer > 1 and are_short else _VALUES


@functools.cache
def _joiner(combine: Combine) -> Kernel:
    apply, merge = combine.apply, combine.among.apply

    @changes_coded
    @kernel
    def join(lo: int, hi: int, out: Any, tables: Any, apart: int, start: Any) -> None:
        for other in range(apart, len(tables), apart):
            for at in range(lo, hi):
                tables[u64(at)] = merge(tables[u64(at)], tables[u64(other + at)])
        for at in range(lo, hi):
            out[u64(at)] = apply(start[1] if start[0] else out[u64(at)], tables[u64(at)])

    return join


def _stream_in_parts(
    out: Array, items: Items, slots: Slots, combine: Combine, start: Any, parts: int
) -> bool:
    """Stream each part of the items into a table of its own, then those into `out` in order."""
    wide, ids, (data, _, row) = accumulator(combine, out.dtype), slots.ids, items
    stream, _ = _streamer(combine.among, wide, _form(slots))
    apart, share = out.size + PADDING, -(-ids.size // parts)
    tables, shape = (
        array_module(out).empty(parts * apart, wide),
        (slots.n, slots.inner, apart, share),
    )
    args = tables, ids, shape, (True, identity(combine, wide)), data, share * row, row
    missed = run_ranges(stream, parts, ids.size * slots.inner, *args)
    run_ranges(_joiner(combine), out.size, tables.size, out, tables, apart, start)
    return missed


def parts_for(slots: Slots, width: int, work: int, *, staged: bool, may_split: bool = True) -> int:
    """How many tables of `width` elements a slot to stream the items into; 0 to use buckets.

    A `staged` table is a copy, so it costs a pass over every slot.
    """
    m, n, size = slots.ids.size, slots.n, slots.n * width
    if work + size <= SMALL:
        return 1
    if staged and is_sparse(slots):
        return 0
    if size > CACHED and work >= 2 * GRAIN:
        if slots.inner >= WIDE:  # a table for each thread pays only if it is near and much used
            needs_buckets = not (may_split and m >= 16 * n and 4 * size <= NEAR_BYTES)
        else:
            needs_buckets = 8 * size > NEAR_BYTES and m < 4 * n and (staged or slots.inner > 1)
        if needs_buckets:
            return 0
    if slots.outer > 1 or not may_split:
        return 1
    most = _FIXED_PARTS if slots.deterministic else threads_for(work)
    return max(1, min(most, work // GRAIN, m // (2 * n)))


def fold(out: Array, items: Items, slots: Slots, combine: Combine, start: Any) -> None:
    """Combine `items` into the flat table `out`, which is spoilt if an unchecked id is refused.

    Unless `start` is None, `out` is uninitialised and each element begins as `start`.
    """
    ids, outer, inner = slots.ids, slots.outer, slots.inner
    work, (stream, staged) = outer * ids.size * inner, _streamer(combine, out.dtype, _form(slots))
    if start is not None and items[2] == inner > 1 and seems_sorted(slots):
        args = out, ids, slots.n, inner, items[0], out.dtype.type(start)
        if not run_ranges(_sorted_rows(combine, out.dtype), ids.size, work, *args):
            slots.report(False)
            return
    parts = parts_for(slots, inner, work, staged=staged, may_split=combine is not ASSIGN)
    first = start is not None, out.dtype.type(start or 0)
    if parts == 1:
        shape = slots.n, inner, slots.n * inner, 0
        missed = run_ranges(stream, outer, work, out, ids, shape, first, *items)
    elif parts:
        missed = _stream_in_parts(out, items, slots, combine, first, parts)
    else:
        missed = fold_in_buckets(out, items, slots, combine, start)
    slots.report(missed)
