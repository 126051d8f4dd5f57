"""Greedy non-maximum suppression of masks."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec
from jitops._core.calls.transfer import after_reading
from jitops._core.checks import as_real, one_of
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import FULL_MASK, WARP, cuda, cuda_kernel
from jitops._core.loops.broadcast import split
from jitops._core.rules.scalar import lowest_bit
from jitops._core.rules.warp import thread_count, thread_index
from jitops.boxes.arguments import as_groups, as_limit, dense_floats, one_per_box
from jitops.boxes.formulas.steps import i64
from jitops.boxes.masks.measures import (
    MASKS,
    METRICS,
    as_masks,
    extents_meet,
    overlap,
    overlap_by_warp,
)
from jitops.boxes.masks.packing import AREA, pack, shared_pixels
from jitops.boxes.precision import rounds
from jitops.boxes.suppression.greedy import as_score_threshold
from jitops.boxes.suppression.kernels import ranking_cpu, ranking_cuda
from jitops.boxes.suppression.kernels.ranking_cuda import CANDIDATES, FIRST_NAN, KEPT


def _nan_error(row: int) -> ValueError:
    return ValueError(f"scores must not hold NaN where they take part, got one in row {row}")


@rule
def _may_suppress(masks: Any, groups: Any, i: int, j: int, metric: int, bound: float) -> bool:
    """What the groups, the extents and the areas can tell."""
    if (len(groups) and groups[i] != groups[j]) or not extents_meet(masks, i, masks, j):
        return False
    first, second = masks[1][i, AREA], masks[1][j, AREA]
    return overlap(min(first, second), first, second, metric) > bound


@kernel
def _greedy(order: Any, masks: Any, groups: Any, metric: int, bound: float, limit: int) -> int:
    """Write the kept rows over the start of `order`, and return their number."""
    count = 0
    for j in order:
        if count == limit:
            break
        for i in order[:count]:
            if _may_suppress(masks, groups, i, j, metric, bound):
                shared = shared_pixels(masks, i, masks, j, 0, 1)
                if overlap(shared, masks[1][i, AREA], masks[1][j, AREA], metric) > bound:
                    break
        else:
            order[count] = j
            count += 1
    return count


@cuda_kernel
def _find_victims(
    order: Any, state: Any, victims: Any, masks: Any, groups: Any, metric: int, bound: float
) -> None:
    """Give each candidate a bit for each later one that it would suppress. A warp takes a word."""
    count, lane = state[0, CANDIDATES], i64(cuda.laneid)
    words = (count + WARP - 1) // WARP
    for task in range(thread_index() // WARP, count * words, thread_count() // WARP):
        rank, word = split(task, words)
        i, other, found = i64(order[0, rank]), WARP * word + lane, 0
        near = rank < other < count and _may_suppress(
            masks, groups, i, i64(order[0, other]), metric, bound
        )
        todo = i64(np.uint32(cuda.ballot_sync(FULL_MASK, near)))
        while todo:
            bit = lowest_bit(todo)
            todo &= todo - 1
            if overlap_by_warp(masks, i, masks, i64(order[0, WARP * word + bit]), metric) > bound:
                found |= 1 << bit
        if lane == 0:
            victims[rank, word] = found


@cuda_kernel
def _sweep(order: Any, state: Any, victims: Any, gone: Any, kept: Any) -> None:
    """One warp goes through the candidates. Each lane looks after its own words of `gone`."""
    count, lane, total = state[0, CANDIDATES], i64(cuda.laneid), 0
    for rank in range(count):
        word = rank // WARP
        if total == len(kept):
            break
        if not cuda.any_sync(FULL_MASK, word % WARP == lane and gone[word] >> rank % WARP & 1 != 0):
            for mine in range(lane, (count + WARP - 1) // WARP, WARP):
                gone[mine] |= victims[rank, mine]
            if lane == 0:
                kept[total] = order[0, rank]
            total += 1
    if lane == 0:
        state[0, KEPT] = total


@Variants
def _select(scores: Array, floor: float, limit: int, *test: Any) -> Array:
    order, bad = ranking_cpu.rank(scores[:, None], scores, floor)
    if bad >= 0:
        raise _nan_error(bad)
    return order[: _greedy(order, *test, limit)].copy()


@_select.defcuda
def _select_cuda(scores: Array, floor: float, limit: int, *test: Any) -> Array:
    xp, n, words = array_module(scores), len(scores), -(-len(scores) // WARP)
    order, state = ranking_cuda.rank(scores.reshape(n, 1), scores[None], floor)
    victims = empty(scores, (n, words), np.uint32, "the table of overlaps")
    kept = xp.empty(min(n, limit), np.int64)
    _find_victims.cover(victims.size * WARP, order, state, victims, *test)
    _sweep.launch(1, WARP, order, state, victims, xp.zeros(words, np.uint32), kept)

    def trimmed(kept: Array, outcome: Any) -> Array:
        if outcome[FIRST_NAN]:
            raise _nan_error(n - outcome[FIRST_NAN])
        return kept[: outcome[KEPT]]

    return after_reading(state, trimmed, kept)


@op(
    masks=MASKS,
    scores=Role.CONSTANT,
    groups=Role.CONSTANT,
    prepare=rounds("score_threshold", like="scores"),
    results=lambda: Spec([Count()], np.int64),
)
def mask_nms(
    masks: Array,
    scores: Array,
    iou_threshold: float,
    *,
    groups: Array | None = None,
    score_threshold: float | None = None,
    max_output: int | None = None,
    metric: str = "iou",
) -> Array:
    """Like `nms`, for masks and by `mask_iou`.

    Overlaps are compared in float64, and both devices keep the same masks. Waits for the GPU once.
    The other parameters and the result are those of `nms`.

    Parameters
    ----------
    masks : array, shape (N, H, W)
        Of any dtype. A pixel that is not 0 is inside.
    groups : array of shape (N,), optional
        As for `batched_nms`.
    metric : {"iou", "ios"}

    Examples
    --------
    >>> masks = [[[1, 1, 1, 0]], [[1, 1, 0, 0]], [[0, 0, 1, 1]]]
    >>> jo.mask_nms(masks, [0.8, 0.9, 0.7], 0.5)
    array([1, 2])
    """
    masks, xp = as_masks("masks", masks), array_module(masks)
    code = METRICS.index(one_of("metric", metric, METRICS[:2]))
    bound, limit = as_real("iou_threshold", iou_threshold, 0, 1), as_limit(max_output)
    scores = dense_floats(one_per_box("scores", scores, masks, "mask"))
    ids = xp.empty(0, np.int64) if groups is None else as_groups("groups", groups, masks, "mask")
    floor = as_score_threshold(score_threshold, scores)
    if not len(masks):
        return xp.empty(0, np.int64)
    return _select(scores, floor, limit, tuple(pack(masks)), ids, code, bound)
