"""``tf.image``."""

from __future__ import annotations

import math

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
)
from jitops._core.checks import as_int
from jitops.boxes import nms
from jitops.boxes.arguments import kept_indices
from jitops.boxes.precision import rounds

__all__ = ["non_max_suppression"]


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    prepare=rounds("score_threshold", like="scores"),
    results=lambda: Spec(kept_indices().shape, np.int32),
)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_size: int,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
    name: str | None = None,
) -> Array:
    """The int32 indices of the boxes ``(y1, x1, y2, x2)`` that `jitops.nms` keeps.

    `name` is ignored. Unlike in TensorFlow, a NaN coordinate that takes part raises `ValueError`.

    Examples
    --------
    >>> from jitops.compat.tf.image import non_max_suppression
    >>> non_max_suppression([[0, 0, 4, 4], [0, 0, 4, 3]], [0.5, 0.9], 10)
    array([1], dtype=int32)
    """
    limit = as_int("max_output_size", max_output_size, minimum=0)
    kept = nms(boxes, scores, iou_threshold, score_threshold=score_threshold, max_output=limit)
    return kept.astype(np.int32)
