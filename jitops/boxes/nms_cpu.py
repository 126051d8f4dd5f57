"""Greedy suppression on the CPU: each kept box finds its victims in a tree and removes them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.compile import Kernel, kernel
from jitops._core.kinds import Array
from jitops.boxes.arithmetic import u64
from jitops.boxes.criterion import ROTATED, Criterion, overlap_rule
from jitops.boxes.tree import NO_GROUPS, allocate, build_rule, is_live, remove, same_group, search

_FIRST_TRY = 16  # candidates for each box asked for
_GROWTH = 4


@functools.cache
def _greedy(metric: str) -> Kernel:
    build, overlap = build_rule(metric == ROTATED), overlap_rule(metric)

    @kernel
    def greedy(
        boxes: Any,
        groups: Any,
        bound: Any,
        offset: Any,
        inset: Any,
        limit: int,
        rows: Any,
        bounds: Any,
        links: Any,
        first: int,
    ) -> int:
        """Write the kept rows over the start of `rows`, and return their number."""
        live, slots, queue = build(boxes, groups, offset, inset, rows, bounds, links, first)
        count = 0
        for row in range(len(rows)):
            slot = slots[u64(row)]
            if not is_live(live, slot):
                continue
            slots[u64(count)] = row
            count += 1
            if count == limit:
                break
            remove(live, slot)
            start, end = search(bounds, live, first, slot, queue)
            for k in range(start, end):
                near = queue[u64(k)]
                other = rows[u64(near - first)]
                if overlap(boxes, row, other, offset) > bound and same_group(groups, row, other):
                    remove(live, near)
        for k in range(count):
            rows[k] = slots[k]
        return count

    return greedy


def suppress(boxes: Array, rows: Array, groups: Array, criterion: Criterion, limit: int) -> Array:
    """The positions in `rows`, the ranked candidates, of the first `limit` that are kept.

    `groups` has an entry for each candidate, or none at all.
    """
    metric, bound, offset, inset = criterion
    if not (limit and len(rows)):
        return np.empty(0, np.int64)
    # No box depends on a worse one, so a short answer usually needs only the best candidates.
    size = _FIRST_TRY * limit
    while True:
        whole = 2 * size >= len(rows)
        ranked = boxes.take(rows if whole else rows[:size], 0)
        ids = groups if whole or groups is NO_GROUPS else groups[:size]
        tree = allocate(ranked, ids)
        count = _greedy(metric)(ranked.ravel(), ids, bound, offset, inset, limit, *tree)
        if whole or count == limit:
            return tree[0][:count]
        size *= _GROWTH
