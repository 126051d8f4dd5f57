"""Greedy suppression on the CPU.

While few boxes are kept, each is measured against all the candidates in vector registers.
Beyond that, each kept box finds its victims in a tree and removes them.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.jit.compile import Kernel, kernel
from jitops._core.jit.threads import run_parts, threads_for
from jitops._core.rules.scalar import like
from jitops.boxes.formulas.formula import reader
from jitops.boxes.formulas.steps import u64
from jitops.boxes.formulas.upright import METRICS, corners
from jitops.boxes.suppression.kernels.criterion import Criterion, overlap_rule, width_of
from jitops.boxes.suppression.kernels.simd_cpu import LANES, on_stack
from jitops.boxes.suppression.kernels.tree_cpu import (
    build_rule,
    is_live,
    lay_out,
    prefetch_around,
    remove,
    same_group,
    search,
    share_out,
)

_FIRST_TRY = 16  # candidates for each box asked for
_GROWTH = 4
_COST = 48  # of a candidate, in simple operations
_CHUNK = 512  # candidates in the table that the kept boxes sweep
_TABLE = 5 * _CHUNK
_NO_OWNERS = np.empty(0, np.int64)
FEW = 48  # kept boxes, beyond which the tree is faster


@functools.cache
def _sweep(metric: str, legacy: bool) -> Kernel:
    measure, read = METRICS[metric], reader(4)
    added = 1.0 if legacy else -0.0  # LLVM drops additions of -0.0, which are a quarter of them all

    @kernel
    def sweep(boxes: Any, rows: Any, groups: Any, bound: Any, limit: int, kept: Any) -> int:
        """Return the number kept, or -1 as soon as that exceeds `FEW`.

        `table` holds a chunk of candidates by column, and then how often each has been hit.
        With `groups` it does not vectorize, and suits only a handful of boxes.
        """
        count, hits, table = 0, 4 * _CHUNK, on_stack(boxes, _TABLE)
        bound, offset = like(boxes[0], bound), like(boxes[0], added)
        for start in range(0, len(rows), _CHUNK):
            size = min(_CHUNK, len(rows) - start)
            padded = (size + LANES - 1) & -LANES  # which leaves the vector loop no remainder
            for j in range(padded):
                box = corners(read(boxes, 4 * rows[u64(start + min(j, size - 1))], 1))
                for c in range(4):
                    table[u64(c * _CHUNK + j)] = box[c]
                table[u64(hits + j)] = 0
            settled = 0
            for k in range(FEW + 1):
                if k == count:  # every kept box has swept, so the first one not hit is kept too
                    while settled < size and table[u64(hits + settled)]:
                        settled += 1
                    if settled == size:
                        break
                    if count == FEW:
                        return -1
                    kept[u64(count)] = start + settled
                    count, settled = count + 1, settled + 1
                    if count == limit:
                        return count
                box = corners(read(boxes, 4 * rows[u64(kept[u64(k)])], 1))
                if len(groups):
                    for j in range(settled, size):
                        if same_group(groups, kept[u64(k)], start + j):
                            close = measure(box, read(table, j, _CHUNK), offset) > bound
                            table[u64(hits + j)] += like(bound, close)
                    continue
                # A sum, since a conditional store becomes a masked one, which is slow on AMD.
                for j in range(settled & -LANES, padded):
                    close = measure(box, read(table, j, _CHUNK), offset) > bound
                    table[u64(hits + j)] += like(bound, close)
        return count

    return sweep


@functools.cache
def _greedy(metric: str) -> Kernel:
    build, overlap = build_rule(width := width_of(metric)), overlap_rule(metric)

    @kernel
    def greedy(
        bound: float, offset: float, inset: float, limit: int, owners: Any, *tree: Any
    ) -> int:
        """Write the kept rows over the start of `rows`, and return their number.

        Unless it is empty, `owners` gets for each row the number of the kept one that removed it.
        """
        boxes, groups, rows, bounds, _, first = tree
        bound, offset = like(boxes[0], bound), like(boxes[0], offset)
        live, slots, queue = build(tree, offset, like(boxes[0], inset))
        count = upcoming = 0
        while upcoming < len(rows):
            row, slot = upcoming, slots[u64(upcoming)]
            upcoming += 1
            while upcoming < len(rows) and not is_live(live, slots[u64(upcoming)]):
                upcoming += 1
            if upcoming < len(rows):  # the next box to be kept, unless this one removes it
                prefetch_around(tree, slots[u64(upcoming)], width)
            if not is_live(live, slot):
                continue
            slots[u64(count)] = row
            if len(owners):
                owners[u64(row)] = count
            count += 1
            if count == limit:
                break
            remove(live, slot)
            start, end = search(bounds, live, first, slot, queue)
            for k in range(start, end):
                mine, other = slot - first, queue[u64(k)] - first
                if overlap(boxes, mine, other, offset) > bound and same_group(groups, mine, other):
                    remove(live, first + other)
                    if len(owners):
                        owners[u64(rows[u64(other)])] = count - 1
        for k in range(count):
            rows[k] = slots[k]
        return count

    return greedy


def _by_tree(
    boxes: Array,
    rows: Array,
    groups: Array,
    criterion: Criterion,
    limit: int,
    owners: Array = _NO_OWNERS,
) -> Array:
    metric, bound, offset, inset = criterion
    tree = lay_out(boxes, rows, groups)
    return tree[2][: _greedy(metric)(bound, offset, inset, limit, owners, *tree)]


def _by_trees(boxes: Array, rows: Array, groups: Array, criterion: Criterion, limit: int) -> Array:
    """Groups are independent, so each thread can take some of them."""
    parts = threads_for(len(groups) * _COST)
    if parts == 1:
        return _by_tree(boxes, rows, groups, criterion, limit)
    shares = np.empty(len(groups), np.uint16)
    share_out(groups, parts, shares)

    def part(share: int) -> Array:
        mine = np.flatnonzero(shares == share)
        return (
            mine[_by_tree(boxes, rows[mine], groups[mine], criterion, limit)] if len(mine) else mine
        )

    return np.sort(np.concatenate(run_parts(part, parts)))[:limit]


def suppress(boxes: Array, rows: Array, groups: Array, criterion: Criterion, limit: int) -> Array:
    """The positions in `rows`, the ranked candidates, of the first `limit` that are kept.

    `groups` has an entry for each candidate, or none at all.
    """
    metric, bound, offset, _ = criterion
    if not (limit and len(rows)):
        return rows[:0]
    if metric in METRICS and len(groups) <= FEW:
        kept = np.empty(FEW, np.int64)
        count = _sweep(metric, offset > 0)(boxes.ravel(), rows, groups, bound, limit, kept)
        if count >= 0:
            return kept[:count]
    # No box depends on a worse one, so a short answer usually needs only the best candidates.
    size = _FIRST_TRY * limit
    while 2 * size < len(rows):
        kept = _by_trees(boxes, rows[:size], groups[:size], criterion, limit)
        if len(kept) == limit:
            return kept
        size *= _GROWTH
    return _by_trees(boxes, rows, groups, criterion, limit)


def suppress_with_owners(
    boxes: Array, rows: Array, groups: Array, criterion: Criterion
) -> tuple[Array, Array]:
    """What `suppress` gives with no limit, and which of those owns each candidate."""
    owners = np.empty(len(rows), np.int64)
    return _by_tree(boxes, rows, groups, criterion, len(rows), owners), owners
