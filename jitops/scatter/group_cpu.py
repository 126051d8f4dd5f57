"""Folding items into a table on the CPU, slot by slot.

The items are first grouped by slot, in linear time. Each slot is then built up in one thread's
cache and written once, in the order of its items whatever the number of threads.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.compile import Kernel, kernel
from jitops._core.kinds import Array
from jitops._core.prefetch import AHEAD, PADDING, prefetch, prefetch_row
from jitops._core.threads import run_ranges
from jitops.scatter.combine import ASSIGN, Combine, accumulator
from jitops.scatter.slots import Items, Slots

u64 = np.uint64

# How many items ahead a row's first line is requested, and the rest of it. More requests in flight
# only hold each other up.
_LATER, _SOON = 12, 2


def is_sparse(slots: Slots) -> bool:
    """Whether there are so few items that a pass over the slots would be most of the work."""
    return slots.n > 8 * slots.ids.size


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
    if is_sparse(slots):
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
    def fold_range(
        out: Any, total: Any, groups: Any, items: Any, outer: int, is_new: bool, start: Any
    ) -> None:
        (distinct, starts, order), (data, plane, row) = groups, items
        inner, size = total.size, out.size // outer
        for o in range(outer):
            for g in range(distinct.size):
                first, stop = starts[g], starts[g + 1]
                at = u64(o * size + distinct[g] * inner)
                if is_new:
                    for j in range(u64(inner)):
                        total[j] = start
                elif first == stop:
                    continue
                else:
                    if g + AHEAD < distinct.size:
                        prefetch_row(out, o * size + distinct[g + AHEAD] * inner, inner)
                    for j in range(u64(inner)):
                        total[j] = out[at + j]
                for p in range(max(first, stop - 1) if only_last else first, stop):
                    if p + _LATER < order.size:  # one line early on, to have its page looked up
                        prefetch(data, (o * plane + order[u64(p + _LATER)] * row) * data.itemsize)
                        prefetch_row(data, o * plane + order[u64(p + _SOON)] * row, inner)
                    source = u64(o * plane + order[u64(p)] * row)
                    for j in range(u64(inner)):
                        total[j] = apply(total[j], wide(data[source + j]))
                for j in range(u64(inner)):
                    out[at + j] = total[j]

    return fold_range


def fold_groups(out: Array, items: Items, slots: Slots, combine: Combine, start: Any) -> bool:
    """Like `fold_cpu.fold`; return whether an id was out of range."""
    if start is not None and is_sparse(slots):
        out.fill(start)
        start = None
    distinct, starts, order = _group(slots)
    wide = accumulator(combine, out.dtype)
    fold_range = _group_folder(combine, wide)
    options = slots.outer, start is not None, wide.type(start or 0)

    def part(first: int, stop: int) -> None:
        """Fold the groups that start in this range of the order, which balances skewed ids."""
        lo, hi = starts.searchsorted((first, stop))
        total = np.empty(slots.inner + 2 * PADDING, wide)[PADDING:-PADDING]
        fold_range(out, total, (distinct[lo:hi], starts[lo:], order), items, *options)

    run_ranges(part, order.size + 1, slots.outer * slots.ids.size * slots.inner)
    return bool(slots.ids.size > order.size)
