"""Soft-NMS on both devices. Each step takes the best box left and visits only its neighbours."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.cuda import FULL_MASK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.rules.scalar import exp, like, lowest_bit
from jitops._core.rules.warp import power_of_two, team_reducer
from jitops.boxes.arguments import candidates, nan_error
from jitops.boxes.formulas.steps import greater, i64, lesser, u64
from jitops.boxes.suppression.kernels import ranking_cpu
from jitops.boxes.suppression.kernels.criterion import (
    Criterion,
    better,
    core_rule,
    cores_meet,
    in_precision,
    overlap_rule,
    precedes,
)
from jitops.boxes.suppression.kernels.tree_cpu import (
    NO_GROUPS,
    build_rule,
    is_live,
    lay_out,
    remove,
    same_group,
    search,
)

THREADS = 512
VISITS = 1 << 16  # the most tiles that a warp visits in a launch, which a watchdog may cut short
_warp_min, _warp_max = (team_reducer(each, within_warp=True) for each in (lesser, greater))
_warp_best = team_reducer(better, pairs=True, within_warp=True)
_block_best = team_reducer(better, pairs=True)


@rule
def _decayed(score: Any, overlap: Any, sigma: float) -> Any:
    """Gaussian, or linear if `sigma` is 0."""
    x = np.float64(overlap)
    return like(score, score * (exp(-x * x / sigma) if sigma else 1.0 - x))


@rule(inline=False)
def _sink(keys: Any, heap: Any, size: int, names: Any, key: Any, item: int) -> None:
    """Put `item` in place of the top of a binary heap. `names` breaks ties."""
    at, child = 0, 1
    while child < size:
        right = min(child + 1, size - 1)
        if keys[u64(right)] == keys[u64(child)]:
            child += names[u64(heap[u64(right)])] < names[u64(heap[u64(child)])]
        else:
            child += keys[u64(right)] > keys[u64(child)]
        if key > keys[u64(child)] or precedes(
            key, names[u64(item)], keys[u64(child)], names[u64(heap[u64(child)])]
        ):
            break
        keys[u64(at)], heap[u64(at)] = keys[u64(child)], heap[u64(child)]
        at, child = child, 2 * child + 1
    keys[u64(at)], heap[u64(at)] = key, item


@functools.cache
def _soften_cpu(metric: str) -> Kernel:
    build, overlap = build_rule(4), overlap_rule(metric)

    @kernel
    def soften(test: Any, decay: Any, ranking: Any, tree: Any, kept: Any) -> int:
        """A score only falls, so the heap may hold a stale one until that comes to the top."""
        (scores, names, keys, heap), (boxes, groups, rows, bounds, _, first) = ranking, tree
        (bound, offset, inset), (sigma, floor) = in_precision(boxes, test), decay
        live, slots, queue = build(tree, offset, inset)
        size, count = len(heap), 0
        while size and count < len(kept):
            row = heap[0]
            present = is_live(live, slots[row])
            if present and keys[0] != scores[row]:
                _sink(keys, heap, size, names, scores[row], row)
                continue
            size -= 1
            _sink(keys, heap, size, names, keys[size], heap[size])
            if not present:
                continue
            kept[count] = row
            count += 1
            remove(live, slots[row])
            start, end = search(bounds, live, first, slots[row], queue)
            for k in range(start, end):
                mine, near = slots[row] - first, queue[u64(k)] - first
                value = overlap(boxes, mine, near, offset)
                if value > bound and same_group(groups, mine, near):
                    other = rows[u64(near)]
                    scores[u64(other)] = _decayed(scores[u64(other)], value, sigma)
                    if not scores[u64(other)] > floor:
                        remove(live, queue[u64(k)])
        return count

    return soften


@Variants
def soften(
    boxes: Array,
    scores: Array,
    groups: Array,
    test: Criterion,
    sigma: float,
    floor: Any,
    limit: int,
) -> tuple[Array, Array]:
    """The rows in the order in which they are taken, and their scores at that moment."""
    order, bad = ranking_cpu.rank(boxes, scores, float(floor))
    if bad >= 0:
        raise nan_error(f"row {bad}")
    scores, kept = scores[order], np.empty(min(len(order), limit), np.int64)
    if len(kept):
        groups = NO_GROUPS if groups is None else groups[order]
        ranking = scores, order, scores.copy(), np.arange(len(order))  # sorted, so a heap already
        args = test[1:], (sigma, float(floor)), ranking, lay_out(boxes, order, groups)
        kept = kept[: _soften_cpu(test.metric)(*args, kept)]
    return order[kept], scores[kept]


@functools.cache
def _soften_cuda(metric: str, threads: int) -> CudaKernel:
    core, overlap = core_rule(4), overlap_rule(metric)
    warps = threads // WARP

    @cuda_kernel(max_threads=threads, min_blocks=1)
    def soften(
        boxes: Any,
        groups: Any,
        test: Any,
        sigma: float,
        floor: Any,
        rows: Any,
        scores: Any,
        spans: Any,
        leaders: Any,
        leads: Any,
        kept: Any,
        kept_scores: Any,
        steps: Any,
    ) -> None:
        """One block. `rows` run from left to right, in tiles of a warp's width.

        A tile has a span along x and a leader with its score, all private to one thread.
        """
        bound, offset, inset = in_precision(boxes, test)
        if steps[0] and kept_scores[steps[0] - 1] == 0:  # an earlier launch took the last box
            return
        lane, zero, taken = i64(cuda.laneid), like(floor, 0), kept[steps[0] - 1] if steps[0] else -1
        for step in range(steps[0], steps[1]):
            reach = core(boxes, max(taken, 0), offset, inset)
            best, best_row = zero, i64(-1)
            for base in range(i64(cuda.threadIdx.x // WARP), len(leads), threads):
                own = base + lane * warps  # neighbouring tiles go to different warps
                stale = own < len(leads) and (
                    step == 0
                    or leaders[own] == taken
                    or (leads[own] > 0 and spans[own, 0] <= reach[2] and reach[0] <= spans[own, 1])
                )
                todo = np.uint32(cuda.ballot_sync(FULL_MASK, stale))
                while todo:
                    owner = lowest_bit(todo)
                    todo = np.uint32(todo & np.uint32(todo - 1))
                    at = (base + owner * warps) * WARP + lane
                    row = rows[min(at, len(rows) - 1)]
                    score = scores[at] if at < len(rows) and row != taken else zero
                    mine = core(boxes, row, offset, inset)
                    if step == 0:
                        left, right = _warp_min(mine[0], WARP), _warp_max(mine[2], WARP)
                        if lane == owner:
                            spans[own, 0], spans[own, 1] = left, right
                    elif score > 0 and cores_meet(mine, reach) and groups[row] == groups[taken]:
                        value = overlap(boxes, taken, row, offset)
                        if value > bound:
                            score = _decayed(score, value, sigma)
                            score = score if score > floor else zero
                    if at < len(rows):
                        scores[at] = score
                    score, row = _warp_best((score, row), WARP)
                    if lane == owner:
                        leads[own], leaders[own] = score, row
                if own < len(leads) and precedes(leads[own], leaders[own], best, best_row):
                    best, best_row = leads[own], leaders[own]
            best, taken = _block_best((best, best_row), i64(cuda.blockDim.x))
            if best == 0:
                return
            if cuda.threadIdx.x == 0:
                kept[step], kept_scores[step] = taken, best

    return soften


@soften.defcuda
def _soften_on_cuda(
    boxes: Array,
    scores: Array,
    groups: Array,
    test: Criterion,
    sigma: float,
    floor: Any,
    limit: int,
) -> tuple[Array, Array]:
    xp, rows = array_module(boxes), candidates(boxes, scores > floor)
    size, tiles = min(len(rows), limit), math.ceil(len(rows) / WARP)
    kept, kept_scores = xp.empty(size, np.int64), xp.zeros(size, scores.dtype)
    if size == 0:
        return kept, kept_scores
    rows = rows[xp.argsort((boxes[:, 0] + boxes[:, 2])[rows])]
    groups = xp.zeros(len(boxes), np.int64) if groups is None else groups
    by_tile = (
        xp.empty((tiles, 2), boxes.dtype),
        xp.empty(tiles, np.int64),
        xp.empty(tiles, scores.dtype),
    )
    args = boxes.ravel(), groups, test[1:], sigma, floor, rows, scores[rows], *by_tile
    threads = min(THREADS, WARP * power_of_two(tiles))
    take = _soften_cuda(test.metric, THREADS)
    steps = max(1, VISITS // -(-tiles * WARP // threads))
    for start in range(0, size, steps):
        take.launch(1, threads, *args, kept, kept_scores, (start, min(start + steps, size)))
    count = int(xp.count_nonzero(kept_scores))
    return kept[:count], kept_scores[:count]
