"""Greedy suppression in ONNX's own operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.checks import as_bool, as_real
from jitops.boxes.arguments import NO_LIMIT, as_limit, as_offset


def greedy(
    graph: Any,
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    groups: Array = None,
    score_threshold: float | None = None,
    max_output: int | None = None,
    inclusive: bool = False,
    offset: int = 0,
    metric: str = "iou",
    ndim: int = 2,
) -> Array:
    """The operator is given ranks for scores, which leaves it no ties to break."""
    torch = graph.torch
    graph.require(metric == "iou" and ndim == 2, "it has only the IoU of 2-D boxes")
    graph.require(boxes.dtype != torch.float64, "it would round float64 boxes")
    bound = np.float32(as_real("iou_threshold", iou_threshold, 0, 1))
    if as_bool("inclusive", inclusive):
        graph.require(bound > 0, "it has no inclusive threshold of 0")
        bound = np.nextafter(bound, np.float32(0))
    boxes = boxes.float()
    if as_offset(offset):
        first, second = boxes[:, :2], boxes[:, 2:]
        boxes = torch.cat([first.minimum(second), first.maximum(second) + 1], 1)
    places = torch.ones_like(boxes[:, 0], dtype=torch.int64).cumsum(0)
    order = places - 1 if scores is None else graph.order(scores.double(), largest=True)
    ranks = (places.sum() * 0 + boxes.shape[0] + 1 - places).float()[None]  # 0 leaves a box out
    if score_threshold is not None:
        ranks = ranks * (scores[order] > as_real("score_threshold", score_threshold))
    if groups is not None:
        groups = groups if groups.is_floating_point() else groups.long()
        distinct = graph.node("Unique", groups, dtype=groups.dtype, shape=[None])
        ranks = ranks * (groups[order] == distinct[:, None])
    limits = np.array([NO_LIMIT]), np.array([bound]), np.zeros(1, np.float32)
    inputs = boxes[order][None], ranks[None], *limits
    chosen = graph.node("NonMaxSuppression", *inputs, dtype=torch.int64, shape=[None, 3])[:, 2]
    kept = order[chosen if groups is None else chosen[graph.order(chosen, largest=False)]]
    return kept if max_output is None else kept[: as_limit(max_output)]
