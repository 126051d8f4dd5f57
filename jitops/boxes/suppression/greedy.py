"""Greedy non-maximum suppression of one list of boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.transfer import after_reading
from jitops._core.checks import as_bool, as_real, one_of
from jitops.boxes.arguments import (
    as_box_list,
    as_groups,
    as_limit,
    as_ndim,
    as_offset,
    dense_floats,
    kept_indices,
    nan_error,
    one_per_box,
    rounded,
)
from jitops.boxes.formulas.upright import METRICS
from jitops.boxes.precision import rounds
from jitops.boxes.suppression import onnx_form
from jitops.boxes.suppression.kernels import (
    nms_cpu,
    nms_cuda,
    ranking_cpu,
    ranking_cuda,
    sieve_cuda,
)
from jitops.boxes.suppression.kernels.criterion import ROTATED, Criterion, criterion, in_dimensions
from jitops.boxes.suppression.kernels.tree_cpu import NO_GROUPS

SIFTED = 16384  # boxes that may be kept, from which the sieve's twenty launches pay for themselves


def as_criterion(
    metric: str, iou_threshold: Any, inclusive: Any, offset: Any, boxes: Array
) -> Criterion:
    threshold = as_real("iou_threshold", iou_threshold, 0, 1)
    return criterion(
        metric, threshold, as_bool("inclusive", inclusive), as_offset(offset), boxes.dtype
    )


def as_score_threshold(score_threshold: Any, scores: Array) -> float:
    """The threshold, rounded to the scores' dtype. Kernels take NaN for none."""
    if score_threshold is None:
        return math.nan
    return float(rounded(as_real("score_threshold", score_threshold), scores.dtype))


@Variants
def select(
    boxes: Array, scores: Array, groups: Array, floor: float, test: Criterion, limit: int
) -> Array:
    order, bad = ranking_cpu.rank(boxes, scores, floor)
    if bad >= 0:
        raise nan_error(f"row {bad}")
    groups = NO_GROUPS if groups is None else groups[order]
    return order[nms_cpu.suppress(boxes, order, groups, test, limit)]


@select.defcuda
def _select_cuda(
    boxes: Array, scores: Array, groups: Array, floor: float, test: Criterion, limit: int
) -> Array:
    n = len(boxes)
    kept = array_module(boxes).empty(min(n, limit), np.int64)
    if n == 0:
        return kept
    if kept.size >= SIFTED:
        state = sieve_cuda.suppress(boxes, scores, groups, floor, test, kept[None])
    else:
        order, state = ranking_cuda.rank(boxes, scores[None], floor)
        if limit:
            nms_cuda.suppress(
                boxes, 1 if groups is None else groups, test, order, state, kept[None]
            )

    def trimmed(kept: Array, outcome: Sequence[int]) -> Array:
        if outcome[ranking_cuda.FIRST_NAN]:
            raise nan_error(f"row {n - outcome[ranking_cuda.FIRST_NAN]}")
        return kept[: outcome[ranking_cuda.KEPT]]

    return after_reading(state, trimmed, kept)


def _nms(
    boxes: Array,
    scores: Array,
    groups: Array,
    test: Criterion,
    score_threshold: Any,
    max_output: Any,
) -> Array:
    if scores is not None:
        scores = dense_floats(one_per_box("scores", scores, boxes))
    elif score_threshold is None:
        scores = array_module(boxes).zeros(len(boxes), boxes.dtype)  # ties keep their order
    else:
        raise ValueError(f"score_threshold needs scores, got {score_threshold!r} and scores=None")
    if groups is not None:
        groups = as_groups("groups", groups, boxes)
    floor = as_score_threshold(score_threshold, scores)
    return select(boxes, scores, groups, floor, test, as_limit(max_output))


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    nullable=("scores",),
    prepare=rounds("score_threshold", like="scores"),
    results=kept_indices,
    onnx=onnx_form.greedy,
)
def nms(
    boxes: Array,
    scores: Array | None,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output: int | None = None,
    inclusive: bool = False,
    offset: int = 0,
    metric: str = "iou",
    ndim: int = 2,
) -> Array:
    """Keep each box that overlaps no better-scored box that is kept.

    This is the exact greedy algorithm, in memory linear in the boxes, with the same indices on
    both devices. It waits for the GPU once, for the size of the result.

    Parameters
    ----------
    boxes : array, shape (N, 4)
        Rows ``(x1, y1, x2, y2)``, with the corners in either order. float32 and half precision
        are compared in float32, with the threshold rounded to it; anything else in float64.
    scores : array of shape (N,), or None
        Among equal scores the lower index comes first. None means that `boxes` is already sorted.
    iou_threshold : float
        In [0, 1]. A box goes when its overlap with a kept box is above this.
    score_threshold : float, optional
        Only scores above it, in their own precision, take part; a NaN score never is.
    max_output : int, optional
        Stop when this many boxes are kept.
    inclusive : bool
        Also drop a box whose overlap equals `iou_threshold`.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.
    metric : {"iou", "ios", "giou", "diou", "ciou"}
        See `box_iou`.
    ndim : {1, 2, 3}
        1 is for intervals ``(start, end)``, and 3 for rows ``(x1, y1, z1, x2, y2, z2)``.

    Returns
    -------
    array of int64, shape (K,)
        The indices of the kept boxes, best score first.

    Raises
    ------
    ValueError
        If a score or a coordinate that takes part is NaN. The message names the row.

    Examples
    --------
    >>> boxes = [[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]]
    >>> jo.nms(boxes, [0.8, 0.9, 0.7], 0.5)
    array([1, 2])
    """
    ndim = as_ndim(ndim, one_of("metric", metric, METRICS))
    boxes = as_box_list("boxes", boxes, 2 * ndim)
    test = as_criterion(in_dimensions(metric, ndim), iou_threshold, inclusive, offset, boxes)
    return _nms(boxes, scores, None, test, score_threshold, max_output)


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    groups=Role.CONSTANT,
    nullable=("scores",),
    prepare=rounds("score_threshold", like="scores"),
    results=kept_indices,
    onnx=onnx_form.greedy,
)
def batched_nms(
    boxes: Array,
    scores: Array | None,
    groups: Array,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output: int | None = None,
    inclusive: bool = False,
    offset: int = 0,
    metric: str = "iou",
    ndim: int = 2,
) -> Array:
    """Like `nms`, but boxes of different groups never suppress each other.

    Waits for the GPU once. The other parameters are those of `nms`; `max_output` limits the total.

    Parameters
    ----------
    groups : array, shape (N,)
        A class or image id for each box, of any size or sign. Ids are only compared.

    Returns
    -------
    array of int64, shape (K,)
        The indices of the kept boxes of all groups, best score first.

    Examples
    --------
    >>> boxes = [[0, 0, 10, 10], [1, 1, 10, 10], [0, 1, 10, 10]]
    >>> jo.batched_nms(boxes, [0.8, 0.9, 0.7], [0, 0, 1], 0.5)
    array([1, 2])
    """
    ndim = as_ndim(ndim, one_of("metric", metric, METRICS))
    boxes = as_box_list("boxes", boxes, 2 * ndim)
    test = as_criterion(in_dimensions(metric, ndim), iou_threshold, inclusive, offset, boxes)
    return _nms(boxes, scores, groups, test, score_threshold, max_output)


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    groups=Role.CONSTANT,
    nullable=("scores",),
    prepare=rounds("score_threshold", like="scores"),
    results=kept_indices,
)
def rotated_nms(
    boxes: Array,
    scores: Array | None,
    iou_threshold: float,
    *,
    groups: Array | None = None,
    score_threshold: float | None = None,
    max_output: int | None = None,
    inclusive: bool = False,
) -> Array:
    """Like `nms`, for rotated boxes and by `rotated_box_iou`.

    Waits for the GPU once. The devices may differ on an overlap within rounding of the threshold.
    The other parameters and the result are those of `nms`.

    Parameters
    ----------
    boxes : array, shape (N, 5)
        Rows ``(cx, cy, w, h, radians)``.
    groups : array of shape (N,), optional
        As for `batched_nms`.

    Examples
    --------
    >>> boxes = [[0, 0, 10, 2, 0.0], [0, 0, 10, 2, 0.1], [0, 0, 10, 2, 1.5]]
    >>> jo.rotated_nms(boxes, [0.9, 0.8, 0.7], 0.5)
    array([0, 2])
    """
    boxes = as_box_list("boxes", boxes, width=5)
    test = as_criterion(ROTATED, iou_threshold, inclusive, 0, boxes)
    return _nms(boxes, scores, groups, test, score_threshold, max_output)
