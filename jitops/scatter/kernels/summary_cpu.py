"""A `Summary` of each segment on the CPU, in one pass over the items.

A table of states gives each slot a count, and then `inner` values for each number of the state.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.threads import run_parts, run_ranges
from jitops._core.rules.prefetch import PADDING, prefetch
from jitops.scatter.kernels.accumulate_cpu import FAR, parts_for
from jitops.scatter.kernels.bucket_cpu import (
    into_buckets,
    position_of,
    prefetch_items,
    run_buckets,
    slot_of,
)
from jitops.scatter.kernels.sorted_cpu import seems_sorted, walker
from jitops.scatter.kernels.summaries import Summary
from jitops.scatter.slots import Slots

u64 = np.uint64


class _Kernels(NamedTuple):
    kind: Any  # of the states
    planes: Kernel
    part: Kernel
    join: Kernel
    buckets: Kernel
    runs: Kernel


@functools.cache
def _kernels(summary: Summary, dtype: np.dtype[Any], scalar: bool) -> _Kernels:
    """With `scalar`, an item is one value, and the loops over a row fold away."""
    width, of_item, merge, finish = summary.width, summary.of_item, summary.merge, summary.finish
    kind: Any = np.float64
    if summary.compares and dtype.kind != "f":
        kind = np.uint64 if dtype == np.uint64 else np.int64

    @rule
    def load(table: Any, at: Any, inner: int) -> Any:
        second, third = u64(inner * min(1, width - 1)), u64(inner * min(2, width - 1))
        return (table[at], table[at + second], table[at + third])[:width]

    @rule
    def absorb(table: Any, at: Any, inner: int, mine: Any, other: Any, theirs: Any) -> None:
        state = merge(load(table, at, inner), mine, other, theirs) if mine else other
        for k in range(width):
            table[at + u64(k * inner)] = state[k]

    @rule
    def put(table: Any, slot: Any, inner: int, data: Any, i: int) -> None:
        at = slot * u64(1 + width * inner)
        count = table[at]
        table[at] = count + kind(1)
        for j in range(inner):
            item = of_item(kind(data[u64(i * inner + j)]), kind(i))
            absorb(table, at + u64(1 + j), inner, count, item, kind(1))

    @rule
    def stream(table: Any, ids: Any, lo: int, hi: int, n: int, inner: int, data: Any) -> bool:
        missed, slot_bytes = False, 8 * (1 + width * inner)
        for i in range(lo, hi):
            prefetch(table, ids[u64(min(i + FAR, hi - 1))] * slot_bytes)
            slot = u64(np.int64(ids[u64(i)]))
            if slot < u64(n):
                put(table, slot, inner, data, i)
            else:
                missed = True
        return missed

    @rule
    def emit(out: Any, table: Any, n: int, inner: int, correction: float, fill: Any) -> None:
        for slot in range(n):
            at = u64(slot * (1 + width * inner))
            count = table[at] - correction
            for j in range(inner):
                result = out.dtype.type(finish(load(table, at + u64(1 + j), inner), count))
                out[u64(slot * inner + j)] = result if count > 0 else fill

    @takes_coded
    @kernel(allocates=True)
    def summarize_planes(
        lo: int, hi: int, out: Any, ids: Any, n: int, inner: int, data: Any, *ending: Any
    ) -> bool:
        inner, missed = 1 if scalar else inner, False
        table = np.empty(n * (1 + width * inner), kind)
        for o in range(lo, hi):
            table[:] = 0
            missed |= stream(table, ids, 0, ids.size, n, inner, data[o * ids.size * inner :])
            emit(out[o * n * inner :], table, n, inner, *ending)
        return missed

    @kernel
    def summarize_part(
        table: Any, ids: Any, lo: int, hi: int, n: int, inner: int, data: Any
    ) -> bool:
        table[:] = 0
        return stream(table, ids, lo, hi, n, 1 if scalar else inner, data)

    @kernel
    def join_parts(out: Any, tables: Any, n: int, inner: int, *ending: Any) -> None:
        first, inner = tables[0], 1 if scalar else inner
        for part in range(1, len(tables)):
            for slot in range(n):
                at = u64(slot * (1 + width * inner))
                mine, theirs = first[at], tables[part, at]
                first[at] = mine + theirs
                for j in range(inner if theirs else 0):
                    other = load(tables[part], at + u64(1 + j), inner)
                    absorb(first, at + u64(1 + j), inner, mine, other, theirs)
        emit(out, first, n, inner, *ending)

    @kernel(allocates=True)
    def summarize_buckets(
        lo: int,
        hi: int,
        bits: int,
        starts: Any,
        entries: Any,
        out: Any,
        sizes: Any,
        data: Any,
        *ending: Any,
    ) -> None:
        outer, m, n, inner = sizes
        inner = 1 if scalar else inner
        table = np.empty((1 + width * inner) << bits, kind)
        for o in range(outer):
            rows = data[o * m * inner :]
            for b in range(lo, hi):
                table[:] = 0
                for p in range(starts[b], starts[b + 1]):
                    prefetch_items(entries, p, bits, rows, inner, inner)
                    entry = entries[u64(p)]
                    put(table, slot_of(entry, bits), inner, rows, position_of(entry, bits))
                count = min(1 << bits, n - (b << bits))
                emit(out[(o * n + (b << bits)) * inner :], table, count, inner, *ending)

    @rule
    def item_at(data: Any, i: int) -> Any:
        return of_item(kind(data[u64(i)]), kind(i))

    @rule
    def of_values(
        row: Any, _: Any, data: Any, first: int, stop: int, __: int, correction: float, fill: Any
    ) -> None:
        """In registers. The two halves of a long run do not wait for each other."""
        state, half, one = item_at(data, first), (stop - first) >> 1, kind(1)
        done = first + 1
        if half > 3:
            other, done = item_at(data, first + half), first + 2 * half
            for k in range(1, half):
                state = merge(state, kind(k), item_at(data, first + k), one)
                other = merge(other, kind(k), item_at(data, first + half + k), one)
            state = merge(state, kind(half), other, kind(half))
        for i in range(done, stop):
            state = merge(state, kind(i - first), item_at(data, i), one)
        count = stop - first - correction
        row[0] = row.dtype.type(finish(state, count)) if count > 0 else fill

    @rule
    def of_rows(
        row: Any,
        table: Any,
        data: Any,
        first: int,
        stop: int,
        inner: int,
        correction: float,
        fill: Any,
    ) -> None:
        table[0] = 0
        for i in range(first, stop):
            put(table, u64(0), inner, data, i)
        emit(row, table, 1, inner, correction, fill)

    runs = walker(of_values if scalar else of_rows, kind, width)
    return _Kernels(kind, summarize_planes, summarize_part, join_parts, summarize_buckets, runs)


def summarize(out: Array, data: Array, slots: Slots, summary: Summary, *ending: Any) -> None:
    """Fill the flat table `out`. `ending` is the correction, and what an empty segment holds."""
    ids, m, outer, n, inner = slots.ids, slots.ids.size, slots.outer, slots.n, slots.inner
    loops, width = _kernels(summary, data.dtype, inner == 1), 1 + summary.width * inner
    work = outer * m * width
    if seems_sorted(slots) and not run_ranges(
        loops.runs, m, work, out, ids, n, inner, data, *ending
    ):
        slots.report(False)
        return
    parts = parts_for(slots, width, work, staged=True)
    if parts == 1:
        missed = run_ranges(loops.planes, outer, work, out, ids, n, inner, data, *ending)
    elif parts:
        tables = np.empty((parts, n * width + PADDING), loops.kind)

        def part(p: int) -> bool:
            return loops.part(tables[p], ids, m * p // parts, m * (p + 1) // parts, n, inner, data)

        missed = any(run_parts(part, parts))
        loops.join(out, tables, n, inner, *ending)
    else:
        buckets, sizes = into_buckets(slots, width), (outer, m, n, inner)
        run_buckets(loops.buckets, buckets, work + out.size, out, sizes, data, *ending)
        missed = m > buckets.entries.size
    slots.report(missed)
