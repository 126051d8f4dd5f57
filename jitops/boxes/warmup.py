"""Calls that compile the box ops' kernels, for the default metric."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import boxes as ops
from jitops.boxes.nms_cpu import FEW
from jitops.boxes.ranking_cuda import TILE
from jitops.boxes.tree import NO_GROUPS, UNSORTED_UP_TO, share_out


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    # Enough separate boxes for a sorted tree on the CPU, and for a merge on CUDA.
    n = max(UNSORTED_UP_TO, TILE) + 1
    ones, steps = put(np.ones(n, dtype)), np.arange(n, dtype=dtype)[:, None]
    many, turned = put(steps + np.array([0, 0, 1, 1], dtype)), put(np.ones((n, 5), dtype))
    ops.nms(many, ones, 0.5, max_output=2 * FEW)
    ops.rotated_nms(turned, ones, 0.5)
    share_out(NO_GROUPS, 1, np.empty(0, np.uint16))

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
