"""Folding items into a table that is beyond the CPU's caches, a bucket at a time.

A *bucket* is a range of slots. The items are first listed by bucket, in linear time. Each bucket is
then built up in one thread's cache, in the order of its items whatever the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.threads import map_ranges, run_parts, threads_for
from jitops._core.rules.prefetch import PADDING, prefetch, prefetch_row
from jitops.scatter.kernels.combine import Combine, accumulator
from jitops.scatter.slots import Items, Slots

u64 = np.uint64

ELEMENTS = 1 << 11, 1 << 14  # the fewest and the most in a bucket
_BUCKETS = 256  # that can be written to side by side at full speed
_FEW = 8  # slots for each item, above which only the slots in use are worth visiting
# How many items ahead a row's first line is requested, and the rest of it. More requests in flight
# only hold each other up.
_LATER, _SOON = 12, 2


class Buckets(NamedTuple):
    """Bucket ``b`` has ``1 << bits`` slots, and the items ``entries[starts[b] : starts[b + 1]]``.

    An entry is an item's position, and in the low `bits` its slot within the bucket.
    """

    bits: int
    starts: Array
    entries: Array


def is_sparse(slots: Slots) -> bool:
    """Whether there are so few items that a pass over the slots would be most of the work."""
    return slots.n > _FEW * slots.ids.size


@kernel
def _list_items(lo: int, hi: int, ids: Any, n: int, bits: int, cursors: Any, entries: Any) -> None:
    """Advance the cursor of each item's bucket, leaving the item there if there are `entries`."""
    for i in range(u64(lo), u64(hi)):
        slot = u64(np.int64(ids[i]))
        if slot < u64(n):
            bucket = slot >> u64(bits)
            if entries.size:
                entries[u64(cursors[bucket])] = i << u64(bits) | slot - (bucket << u64(bits))
            cursors[bucket] += 1


@kernel
def _place_cursors(cursors: Any, starts: Any) -> None:
    """Turn each part's count in each bucket into where its items begin."""
    total = 0
    for bucket in range(starts.size - 1):
        starts[bucket] = total
        for part in range(len(cursors)):
            cursors[part, bucket], total = total, total + cursors[part, bucket]
    starts[-1] = total


def into_buckets(slots: Slots, width: int) -> Buckets:
    """List the items that have a slot, where each slot takes `width` elements to build up."""
    ids, m, n = slots.ids, slots.ids.size, slots.n
    elements = min(max(n * width // _BUCKETS, ELEMENTS[0]), ELEMENTS[1])
    bits = max(elements // width, 1).bit_length() - 1
    starts, parts = np.empty((n - 1 >> bits) + 2, np.int64), threads_for(2 * m)
    cursors, entries = np.zeros((parts, starts.size + PADDING), np.int64), np.empty(0, np.uint64)

    def list_part(p: int) -> None:
        _list_items(m * p // parts, m * (p + 1) // parts, ids, n, bits, cursors[p], entries)

    run_parts(list_part, parts)
    _place_cursors(cursors, starts)
    entries = np.empty(starts[-1], np.uint64)
    run_parts(list_part, parts)
    return Buckets(bits, starts, entries)


def run_buckets(loop: Callable[..., Any], buckets: Buckets, work: int, *args: Any) -> None:
    """Call ``loop(lo, hi, *buckets, *args)`` on ranges of buckets with equal shares of work."""
    bits, starts, entries = buckets
    # A bucket costs its items and its slots, which balances skewed ids.
    ends = starts + np.arange(starts.size) * (1 + (1 << bits) // _FEW)

    def part(first: int, stop: int) -> None:
        lo, hi = ends.searchsorted((first, stop)).tolist()
        loop(lo, hi, bits, starts, entries, *args)

    map_ranges(part, int(ends[-1]), work)


@rule
def slot_of(entry: Any, bits: int) -> Any:
    return entry & (u64(1) << u64(bits)) - u64(1)


@rule
def position_of(entry: Any, bits: int) -> Any:
    return np.int64(entry >> u64(bits))


@rule
def prefetch_items(entries: Any, p: Any, bits: int, data: Any, row: int, inner: int) -> None:
    """Ask for the rows of the entries after `p`, one line early on, to have its page looked up."""
    if p + _LATER < entries.size:
        prefetch(data, position_of(entries[u64(p + _LATER)], bits) * row * data.itemsize)
        if inner > 4:
            prefetch_row(data, position_of(entries[u64(p + _SOON)], bits) * row, inner)


@functools.cache
def _bucket_folder(combine: Combine, dtype: np.dtype[Any], scalar: bool) -> Kernel:
    apply, wide = combine.apply, dtype.type

    @rule
    def copy_used(target: Any, source: Any, entries: Any, bits: int, inner: int) -> None:
        for p in range(entries.size):
            at = slot_of(entries[u64(p)], bits) * u64(inner)
            for j in range(u64(inner)):
                target[at + j] = source[at + j]

    @kernel(allocates=True)
    def fold_buckets(
        lo: int,
        hi: int,
        bits: int,
        starts: Any,
        entries: Any,
        out: Any,
        sizes: Any,
        data: Any,
        is_new: bool,
        start: Any,
    ) -> None:
        outer, n, inner, plane, row = sizes
        inner = 1 if scalar else inner
        table = np.empty(inner << bits, wide)
        for o in range(outer):
            rows = data[o * plane :]
            for b in range(lo, hi):
                count = min(1 << bits, n - (b << bits))
                part = out[(o * n + (b << bits)) * inner :][: count * inner]
                own = entries[starts[b] : starts[b + 1]]
                has_few = count > _FEW * own.size
                if has_few:
                    if is_new:
                        part[:] = start
                    copy_used(table, part, own, bits, inner)
                elif is_new:
                    table[:] = start
                else:
                    for k in range(u64(part.size)):
                        table[k] = part[k]
                for p in range(starts[b], starts[b + 1]):
                    prefetch_items(entries, p, bits, rows, row, inner)
                    at = slot_of(entries[u64(p)], bits) * u64(inner)
                    source = u64(position_of(entries[u64(p)], bits) * row)
                    for j in range(u64(inner)):
                        table[at + j] = apply(table[at + j], wide(rows[source + j]))
                if has_few:
                    copy_used(part, table, own, bits, inner)
                else:
                    for k in range(u64(part.size)):
                        part[k] = table[k]

    return fold_buckets


def fold_in_buckets(out: Array, items: Items, slots: Slots, combine: Combine, start: Any) -> bool:
    """Like `accumulate_cpu.fold`; return whether an id was out of range."""
    (data, plane, row), inner, is_new = items, slots.inner, start is not None
    loop = _bucket_folder(combine, accumulator(combine, out.dtype), inner == 1)
    buckets, sizes = into_buckets(slots, inner), (slots.outer, slots.n, inner, plane, row)
    work = slots.outer * slots.ids.size * (inner + 2) + out.size // 2 * is_new
    run_buckets(loop, buckets, work, out, sizes, data, is_new, out.dtype.type(start or 0))
    return bool(slots.ids.size > buckets.entries.size)
