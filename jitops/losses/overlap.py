"""Losses on the overlap of boxes."""

from __future__ import annotations

from jitops._core.arrays.kinds import Array, is_recorded
from jitops._core.arrays.unwidened import seen_as
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    EVERYWHERE,
)
from jitops._core.checks import require_shape
from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like
from jitops.autodiff.weighted import Loss, defused, evaluate
from jitops.boxes import box_iou
from jitops.losses.declarations import of_rows


@rule
def _shortfall(overlap: float, _: float) -> float:
    return like(overlap, 1) - overlap


@rule
def _shortfall_slopes(overlap: float, _: float) -> tuple[float, float]:
    return like(overlap, -1), like(overlap, 0)


SHORTFALL = Loss(_shortfall, _shortfall_slopes)


@op("predictions", "targets", "weights", rowwise=True, results=of_rows, autocast=EVERYWHERE)
def box_iou_loss(
    predictions: Array,
    targets: Array,
    *,
    metric: str = "iou",
    weights: Array = None,
    reduction: str = "mean",
) -> Array:
    """One minus the overlap of each predicted box with its target.

    Parameters
    ----------
    predictions, targets : array of shape (..., 4)
        Rows of ``(x1, y1, x2, y2)``.
    metric : {"iou", "ios", "ioa", "giou", "diou", "ciou"}
        As in `jitops.box_iou`. The last three have a gradient for boxes that do not touch.
    weights : array, optional
        Broadcasts to (...).
    reduction : {"mean", "sum", "none"}

    Examples
    --------
    >>> jo.losses.box_iou_loss([[0.0, 0, 2, 2]], [[0.0, 0, 2, 1]])
    array(0.5)
    """
    if predictions.shape[-1:] != (4,):
        raise ValueError(f"predictions must have shape (..., 4), got {predictions.shape}")
    require_shape("targets", targets, predictions.shape, "predictions")
    boxes = seen_as(predictions)
    if is_recorded(boxes, targets):
        boxes, targets = defused(boxes, weights), defused(targets, weights)
    overlap = box_iou(boxes, seen_as(targets, boxes.dtype), metric=metric, aligned=True)
    return evaluate(SHORTFALL, overlap, boxes.dtype.type(0), weights, reduction)
