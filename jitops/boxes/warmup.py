"""Calls that compile the box ops' kernels, for the default metric."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import boxes as ops
from jitops.boxes.ranking_cuda import TILE
from jitops.boxes.tree import UNSORTED_UP_TO


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    # Enough boxes to be sorted along the curve on the CPU, and to be merged on CUDA.
    n = max(UNSORTED_UP_TO, TILE) + 1
    many, ones = put(np.tile(np.array([0, 0, 1, 1], dtype), (n, 1))), put(np.ones(n, dtype))
    turned = put(np.ones((n, 5), dtype))
    ops.nms(many, ones, 0.5)
    ops.rotated_nms(turned, ones, 0.5)

    few, scores = many[:2], ones[:2]
    ops.multiclass_nms(few[None], scores[None, :, None], 0.5, score_threshold=0.5, max_output=1)
    ops.soft_nms(few, scores)
    ops.fuse_boxes([few], [scores], [scores])
    for aligned in (False, True):
        ops.box_iou(few, few, aligned=aligned)
        ops.box_intersection(few, few, aligned=aligned)
        ops.rotated_box_iou(turned[:2], turned[:2], aligned=aligned)
    ops.box_area(few)
    ops.clip_boxes(few, 1, 1)
    ops.decode_boxes(few, ops.encode_boxes(few, few))
    for other, step in itertools.product(("yxyx", "xywh", "cxcywh"), (1, -1)):
        ops.box_convert(few, *("xyxy", other)[::step])
