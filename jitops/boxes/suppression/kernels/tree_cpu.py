"""A search tree over the boxes' cores, for the CPU.

The boxes are laid along a Z-order curve and packed 16 to a node, so that one vector comparison
finds the children that a query meets. Bounds come from the boxes themselves and not from a grid,
so neither an outlier nor a mix of sizes makes a search slow.

Node i has the children ``16 * i + 1`` to ``16 * i + 16``; the children of the lowest nodes are the
boxes' *slots*. For each child a node stores the lower ends along x, y and the group, and then the
negated upper ends, which makes every comparison ``<=`` and every union a minimum. A bit for each
child says whether anything below it is still in the tree.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.threads import map_ranges, run_ranges
from jitops._core.rules.prefetch import prefetch_row
from jitops._core.rules.scalar import like, lowest_bit
from jitops.boxes.formulas.steps import greater, i64, lesser, u64
from jitops.boxes.suppression.kernels.criterion import core_rule
from jitops.boxes.suppression.kernels.ranking_cpu import sort_keys
from jitops.boxes.suppression.kernels.simd_cpu import LANES, at_most, least, on_stack

NO_GROUPS = np.empty(0, np.int64)
UNSORTED_UP_TO = 512  # boxes, among which a search is cheaper than sorting them

_NODE = 6 * LANES
_GROUP_BITS, _SIZE_BITS, _AXIS_BITS = 16, 2, 16
_SAMPLES = 32
_SAMPLE_SIZE = 3 * _SAMPLES


@rule
def _bucket(groups: Any, row: int) -> int:
    """A small hash of the group, exact as a float32. Groups that collide only cost time."""
    if len(groups) == 0:
        return 0
    return i64(u64(groups[u64(row)]) * u64(0x9E3779B97F4A7C15) >> u64(64 - _GROUP_BITS))


@kernel
def share_out(groups: Any, parts: int, shares: Any) -> None:
    """Give each box the number of a part, the same for all of a group."""
    for row in range(len(groups)):
        shares[u64(row)] = _bucket(groups, row) * parts >> _GROUP_BITS


@rule
def _spread(cell: Any) -> Any:
    """Put a zero before each of 16 bits."""
    cell = np.uint32((cell | cell << 8) & 0x00FF00FF)
    cell = np.uint32((cell | cell << 4) & 0x0F0F0F0F)
    cell = np.uint32((cell | cell << 2) & 0x33333333)
    return np.uint32((cell | cell << 1) & 0x55555555)


@functools.cache
def _curve_kernel(width: int) -> Kernel:
    second, third, last_column = {2: (0, 1, 0), 6: (1, 3, 4)}.get(width, (1, 2, 3))

    @rule
    def place(boxes: Any, row: int) -> Any:
        """The centre and the size, up to a factor."""
        at = width * row
        a, b = boxes[u64(at)], boxes[u64(at + second)]
        c, d = boxes[u64(at + third)], boxes[u64(at + last_column)]
        if width == 5:
            return a, b, abs(c) + abs(d)
        return a + c, b + d, abs(c - a) + abs(d - b)

    @kernel
    def curve_keys(lo: int, hi: int, boxes: Any, groups: Any, bits: int, keys: Any) -> None:
        """Keys that sort by group, then by class of size, then along the curve, then by row."""
        n, taken, sample = len(keys), 0, on_stack(boxes, _SAMPLE_SIZE)
        sample[0] = sample[1] = sample[2] = 0
        for k in range(_SAMPLES):  # an insertion sort of each of three columns
            found = place(boxes, k * n // _SAMPLES)
            if math.isfinite(found[0] + found[1]) and found[2] > 0:
                for axis in range(3):
                    at = 3 * taken + axis
                    while at > axis and sample[at - 3] > found[axis]:
                        sample[at] = sample[at - 3]
                        at -= 3
                    sample[at] = found[axis]
                taken += 1
        # Quantiles, so that a few outliers cannot squeeze the other boxes into one cell.
        low, high = 3 * (taken // 8), 3 * max(taken - 1 - taken // 8, 0)
        span = greater(sample[high] - sample[low], sample[high + 1] - sample[low + 1])
        left, top, small = sample[low] - span, sample[low + 1] - span, sample[low + 2]
        free = 63 - bits - _SIZE_BITS - (_GROUP_BITS if len(groups) else 0)
        axis_bits = min(free // 2, _AXIS_BITS)
        zero, last = like(span, 0), like(span, (1 << axis_bits) - 1)
        scale = last / (span + span + span)
        large, larger, largest = (
            like(span, 6) * small,
            like(span, 24) * small,
            like(span, 96) * small,
        )
        for row in range(lo, hi):
            x, y, size = place(boxes, row)
            column = np.int32(lesser(greater((x - left) * scale, zero), last))
            line = np.int32(lesser(greater((y - top) * scale, zero), last))
            kind = i64(size > large) + i64(size > larger) + i64(size > largest)
            cell = i64(_spread(column)) << 1 | i64(_spread(line))
            keys[u64(row)] = (kind << 2 * axis_bits | cell) << bits | row
        for row in range(lo, hi if len(groups) else lo):
            keys[u64(row)] |= _bucket(groups, row) << bits + 2 * axis_bits + _SIZE_BITS

    return curve_keys


def _take(boxes: Array, rows: Array) -> Array:
    out = np.empty((len(rows), boxes.shape[1]), boxes.dtype)
    map_ranges(lambda lo, hi: boxes.take(rows[lo:hi], 0, out[lo:hi], "clip"), len(rows), out.size)
    return out


def lay_out(
    boxes: Array, ranked: Array, groups: Array
) -> tuple[Array, Array, Array, Array, Array, int]:
    """The parts of a tree over ``boxes[ranked]``, for `build_rule`'s rule to fill.

    They are the flat boxes, their groups and their ranks, all in the order of the slots so that
    neighbours share cache lines; room for the bounds and the links; and the first slot.
    """
    n, first = len(ranked), 1
    while (LANES - 1) * first + 1 < n:
        first = LANES * first + 1
    nodes = (first + n + LANES - 2) // LANES
    if n <= UNSORTED_UP_TO:
        boxes, rows = boxes.take(ranked, 0), np.arange(n)
    else:
        boxes, rows = _take(boxes, ranked), np.empty(n, np.int64)
        keys = _curve_kernel(boxes.shape[1])
        run_ranges(keys, n, 4 * n, boxes.ravel(), groups, n.bit_length(), rows)
        sort_keys(rows)
        rows &= (1 << n.bit_length()) - 1
        boxes, groups = _take(boxes, rows), groups[rows] if len(groups) else groups
    bounds, links = np.empty(nodes * _NODE, boxes.dtype), np.empty(2 * (nodes + n), np.int64)
    return boxes.ravel(), groups, rows, bounds, links, first


@rule
def _field(child: int) -> int:
    """Where the first of a child's six bounds is."""
    return ((child - 1) >> 4) * _NODE + ((child - 1) & 15)


@functools.cache
def build_rule(width: int) -> Callable[..., Any]:
    """A rule that fills the tree.

    It returns three parts of `links`: each node's bits, each row's slot, and a queue for `search`.
    """
    core = core_rule(width)

    @rule
    def build(tree: Any, offset: Any, inset: Any) -> Any:
        boxes, groups, rows, bounds, links, first = tree
        n, nodes = len(rows), len(bounds) // _NODE
        live, slots, queue = links[:nodes], links[nodes : nodes + n], links[nodes + n :]
        for position in range(n):
            slots[u64(rows[u64(position)])] = first + position
        for position in range(n):
            x1, y1, x2, y2 = core(boxes, position, offset, inset)
            z, at = like(inset, _bucket(groups, position)), _field(first + position)
            bounds[u64(at)], bounds[u64(at + 3 * LANES)] = x1, -x2
            bounds[u64(at + LANES)], bounds[u64(at + 4 * LANES)] = y1, -y2
            bounds[u64(at + 2 * LANES)], bounds[u64(at + 5 * LANES)] = z, -z
        start, count = first, n
        while start:  # one level: `count` children from `start` on, under the nodes from `above`
            above, parents = (start - 1) >> 4, (count + LANES - 1) >> 4
            for child in range(start + count, start + parents * LANES):
                for k in range(6):
                    bounds[u64(_field(child) + k * LANES)] = math.inf
            for node in range(above, above + parents):
                live[u64(node)] = (1 << min(count - (node - above) * LANES, LANES)) - 1
                for k in range(6 if node else 0):
                    bounds[u64(_field(node) + k * LANES)] = least(bounds, node * _NODE + k * LANES)
            start, count = above, parents
        return live, slots, queue

    return build


@rule
def is_live(live: Any, child: int) -> int:
    return live[u64((child - 1) >> 4)] >> ((child - 1) & 15) & 1


@rule
def remove(live: Any, child: int) -> None:
    """Take a slot out of the tree, and with it every node that this leaves empty."""
    while child:
        node = (child - 1) >> 4
        live[u64(node)] &= ~(1 << ((child - 1) & 15))
        child = 0 if live[u64(node)] else node


@rule
def search(bounds: Any, live: Any, first: int, slot: int, queue: Any) -> tuple[int, int]:
    """Find the live slots whose cores meet that of `slot`; return their range in `queue`."""
    at = _field(slot)
    limits = (
        -bounds[u64(at + 3 * LANES)],
        -bounds[u64(at + 4 * LANES)],
        -bounds[u64(at + 5 * LANES)],
        -bounds[u64(at)],
        -bounds[u64(at + LANES)],
        -bounds[u64(at + 2 * LANES)],
    )
    queue[0], head, tail = 0, 0, 1
    while head < tail and queue[u64(head)] < first:
        node = queue[u64(head)]
        head += 1
        hits = at_most(bounds, node * _NODE, limits) & live[u64(node)]
        while hits:
            queue[u64(tail)] = LANES * node + 1 + lowest_bit(hits)
            tail += 1
            hits &= hits - 1
    return head, tail


@rule
def prefetch_around(tree: Any, slot: int, width: int) -> None:
    """Start loading the two lowest nodes above `slot`, and the boxes in the lower one."""
    boxes, _, _, bounds, _, first = tree
    node = (slot - 1) >> 4
    prefetch_row(bounds, node * _NODE, _NODE)
    prefetch_row(bounds, ((node - 1) >> 4) * _NODE, _NODE)
    prefetch_row(boxes, (LANES * node + 1 - first) * width, LANES * width)


@rule
def same_group(groups: Any, row: int, other: int) -> bool:
    return len(groups) == 0 or groups[u64(row)] == groups[u64(other)]
