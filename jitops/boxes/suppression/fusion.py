"""Weighted box fusion: one list of detections from those of several models."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float, float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Count,
    Spec,
)
from jitops._core.checks import as_finite, as_real, one_of
from jitops.boxes.arguments import as_box_list, as_groups, candidates, one_per_box, rounded
from jitops.boxes.precision import across_models
from jitops.boxes.suppression.kernels.fusion_kernels import (
    BEST,
    COLUMNS,
    LEADER,
    MEMBERS,
    WEIGHT,
    cluster,
)

_LISTS = Role.CONSTANT | Role.SEQUENCE


def _count(name: str, entries: Any, models: int | None = None) -> int:
    try:
        found = len(entries)
    except TypeError:
        raise TypeError(f"{name} must have an entry for each model, got {entries!r}") from None
    if found == 0 or models not in (None, found):
        raise ValueError(
            f"{name} must have an entry for each of {models or 'one or more'} models, got {found}"
        )
    return found


def _as_weights(weights: Any, models: int) -> list[float]:
    if weights is None:
        return [1.0] * models
    _count("weights", weights, models)
    numbers = [as_finite(f"weights[{i}]", weight, 0) for i, weight in enumerate(weights)]
    if not any(numbers):
        raise ValueError(f"weights must not all be 0, got {numbers}")
    return numbers


def _place(sizes: list[int], row: int) -> str:
    """Where a `row` of all the models' boxes came from."""
    model = bisect.bisect_right([*itertools.accumulate(sizes)], row)
    return f"row {row - sum(sizes[:model])} of model {model}"


def _sorted_by(major: Array, minor: Array) -> Array:
    order = np.argsort(minor, kind="stable")
    return order[np.argsort(major[order], kind="stable")]


def _fused_results(boxes_list: Any, scores_list: Any, classes_list: Any) -> tuple[Spec, ...]:
    def joined(parts: Any, dtype_of: Any) -> Any:
        used = [x for x in parts if type(x.shape[0]) is not int or x.shape[0]] or parts[:1]
        return np.result_type(*[dtype_of(x.dtype) for x in used])

    count = Count()
    return (
        Spec((count, 4), joined(boxes_list, float_dtype)),
        Spec([count], joined(scores_list, float_dtype)),
        Spec([count], joined(classes_list, np.dtype)),
    )


@op(
    boxes_list=_LISTS,
    scores_list=_LISTS,
    classes_list=_LISTS,
    narrow=("boxes_list", "scores_list"),
    prepare=across_models,
    results=_fused_results,
)
def fuse_boxes(
    boxes_list: Sequence[Array],
    scores_list: Sequence[Array],
    classes_list: Sequence[Array],
    *,
    weights: Sequence[float] | None = None,
    iou_threshold: float = 0.55,
    score_threshold: float = 0.0,
    score: str = "mean",
) -> tuple[Array, Array, Array]:
    """Merge the detections of several models by averaging those that agree.

    This is weighted box fusion (Solovyev et al., 2021). In the order of score times model weight,
    each box joins the fused box of its class that it overlaps most, or starts a new one. A fused
    box is the mean of its members, weighted by that product. Waits for the GPU.

    Parameters
    ----------
    boxes_list, scores_list, classes_list : sequences of arrays
        For each model, arrays of shapes (N, 4), (N,) and (N,). Coordinates may have any scale.
    weights : sequence of float, optional
        One for each model, by default all 1. A model of weight 0 is left out.
    iou_threshold : float
        In [0, 1]. A box joins only if its IoU is above this.
    score_threshold : float
        At least 0. Only scores above it take part.
    score : {"mean", "max"}
        ``"mean"`` is the mean weighted score, times ``min(members, models) / sum(weights)``, which
        marks down what few models found, but never more than the members' best score. ``"max"`` is
        the highest weighted score, over the highest weight.

    Returns
    -------
    boxes, scores, classes : arrays, shapes (K, 4), (K,) and (K,)
        Best score first.

    Examples
    --------
    >>> jo.fuse_boxes([[[0, 0, 8, 8]], [[0, 0, 8, 12]]], [[0.75], [0.25]], [[3], [3]])
    (array([[0., 0., 8., 9.]]), array([0.5]), array([3]))
    """
    models = _count("boxes_list", boxes_list)
    _count("scores_list", scores_list, models)
    _count("classes_list", classes_list, models)
    trust = _as_weights(weights, models)
    threshold = as_real("iou_threshold", iou_threshold, 0, 1)
    floor = as_real("score_threshold", score_threshold, 0)
    one_of("score", score, ("mean", "max"))

    parts = []
    for i in range(models):
        boxes = as_box_list(f"boxes_list[{i}]", boxes_list[i])
        scores = as_float(one_per_box(f"scores_list[{i}]", scores_list[i], boxes))
        classes = one_per_box(f"classes_list[{i}]", classes_list[i], boxes)
        chosen = scores > rounded(floor if trust[i] else np.inf, scores.dtype)
        parts.append((boxes, scores, classes, chosen))
    # A model that found nothing often gives ``[]``, which must not decide the dtypes.
    columns = zip(*([part for part in parts if len(part[0])] or parts[:1]), strict=True)
    boxes, scores, classes, chosen = map(np.concatenate, columns)
    sizes = [len(part[0]) for part in parts]
    rows = candidates(boxes, chosen, functools.partial(_place, sizes))
    if len(rows) == 0:
        return boxes[:0], scores[:0], classes[:0]

    xp, labels = array_module(boxes), as_groups("classes_list", classes, boxes)
    weighted = scores.astype(np.float64)
    for end, size, weight in zip(itertools.accumulate(sizes), sizes, trust, strict=True):
        if weight not in (0, 1):
            weighted[end - size : end] *= weight
    order = rows[_sorted_by(labels[rows], -weighted[rows])]
    labels, edges = labels[order], xp.empty(len(order) + 1, np.bool_)
    edges[:: len(order)], edges[1:-1] = True, labels[1:] != labels[:-1]
    table = xp.zeros((len(order), COLUMNS))
    listed = dense(boxes.take(order, 0), np.float64)
    merits = xp.empty((len(order), 2))
    merits[:, 0], merits[:, 1] = weighted[order], scores[order]
    cluster(listed, merits, edges.nonzero()[0], threshold, table)

    table = table.take(table[:, MEMBERS].nonzero()[0], 0)
    leaders, members = order[table[:, LEADER].astype(np.int64)], table[:, MEMBERS]
    if score == "max":
        fused = weighted[leaders] / max(trust)
    else:
        fused = table[:, WEIGHT] / members * np.minimum(members, sum(map(bool, trust))) / sum(trust)
        fused = np.minimum(fused, table[:, BEST])
    best = _sorted_by(-fused, leaders)
    return (
        table.take(best, 0)[:, :4].astype(boxes.dtype),
        fused[best].astype(scores.dtype),
        classes[leaders[best]],
    )
