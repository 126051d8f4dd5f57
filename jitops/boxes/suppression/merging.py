"""Suppression that joins the boxes that it would drop to the ones that it keeps."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec, floats
from jitops._core.checks import one_of
from jitops._core.loops.index import Each
from jitops.boxes.arguments import (
    NO_LIMIT,
    as_box_list,
    as_groups,
    dense_floats,
    kept_indices,
    nan_error,
    one_per_box,
    require_finite,
)
from jitops.boxes.formulas.steps import i64
from jitops.boxes.formulas.upright import METRICS
from jitops.boxes.suppression.greedy import as_criterion, select
from jitops.boxes.suppression.kernels import nms_cpu, ranking_cpu
from jitops.boxes.suppression.kernels.criterion import Criterion, in_precision, overlap_rule
from jitops.boxes.suppression.kernels.tree_cpu import NO_GROUPS, same_group
from jitops.scatter import segment_max, segment_min


@functools.cache
def _find_owners(metric: str) -> Each:
    overlap = overlap_rule(metric)

    @Each
    def find_owner(i: Any, boxes: Any, groups: Any, kept: Any, test: Any, owners: Any) -> None:
        (bound, offset, _), row, k = in_precision(boxes, test), i64(i), 0
        while k < len(kept) - 1 and kept[k] != row:  # if no other box owns it, the last one does
            if same_group(groups, kept[k], row) and overlap(boxes, kept[k], row, offset) > bound:
                break
            k += 1
        owners[i] = k

    return find_owner


@Variants
def _cluster(boxes: Array, scores: Array, groups: Array, test: Criterion) -> tuple[Array, Array]:
    """The kept rows, and for each row the position among those of the first that suppresses it."""
    order, bad = ranking_cpu.rank(boxes, scores, np.nan)
    if bad >= 0:
        raise nan_error(f"row {bad}")
    groups, owners = NO_GROUPS if groups is None else groups[order], np.empty(len(order), np.int64)
    kept, owners[order] = nms_cpu.suppress_with_owners(boxes, order, groups, test)
    return order[kept], owners


@_cluster.defcuda
def _cluster_cuda(boxes: Array, scores: Array, groups: Array, test: Criterion) -> Any:
    kept = select(boxes, scores, groups, np.nan, test, NO_LIMIT)
    owners, ids = array_module(boxes).empty(len(boxes), np.int64), groups
    args = boxes.ravel(), kept[:0] if ids is None else ids, kept, test[1:], owners
    _find_owners(test.metric).run(len(boxes), len(kept), *args)
    return kept, owners


def _merged_results(boxes: Spec, scores: Spec) -> tuple[Spec, ...]:
    (count,) = kept_indices().shape
    return floats(boxes, (count, 4)), floats(scores, [count]), Spec(scores.shape, np.int64)


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    groups=Role.CONSTANT,
    narrow=("boxes", "scores"),
    cpu_plans=False,
    results=_merged_results,
)
def merge_boxes(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    groups: Array | None = None,
    metric: str = "iou",
) -> tuple[Array, Array, Array]:
    """Like `nms`, but each kept box grows to enclose the boxes that it suppresses.

    With ``metric="ios"`` this joins the fragments that tile borders cut from an object, even if a
    fragment scores higher than the whole. Overlaps are judged before any box grows. A box that is
    not finite raises `ValueError`. Waits for the GPU twice. Other parameters are those of `nms`.

    Parameters
    ----------
    groups : array of shape (N,), optional
        As for `batched_nms`.

    Returns
    -------
    boxes : array, shape (K, 4)
        Best score first, with the lower corner first.
    scores : array, shape (K,)
        Those of the kept boxes, unchanged.
    owner : array of int64, shape (N,)
        For each input row, the output row that it has gone into: the first that suppresses it.

    Examples
    --------
    >>> boxes = [[0, 0, 100, 50], [80, 0, 100, 50], [200, 0, 250, 50]]
    >>> jo.merge_boxes(boxes, [0.8, 0.9, 0.7], 0.5, metric="ios")
    (array([[  0.,   0., 100.,  50.],
            [200.,   0., 250.,  50.]]), array([0.9, 0.7]), array([0, 0, 1]))
    """
    boxes = as_box_list("boxes", boxes)
    test = as_criterion(one_of("metric", metric, METRICS), iou_threshold, False, 0, boxes)
    scores = dense_floats(one_per_box("scores", scores, boxes))
    groups = None if groups is None else as_groups("groups", groups, boxes)
    require_finite(boxes=boxes)
    if not len(boxes):
        return boxes.copy(), scores.copy(), array_module(boxes).empty(0, np.int64)
    kept, owners = _cluster(boxes, scores, groups, test)
    ends = boxes[:, :2], boxes[:, 2:]
    low = segment_min(np.minimum(*ends), owners, len(kept), mode="drop")
    high = segment_max(np.maximum(*ends), owners, len(kept), mode="drop")
    return np.concatenate([low, high], 1), scores[kept], owners
