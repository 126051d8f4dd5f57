"""Calls that compile the box ops' kernels, for the default metric."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import boxes as ops
from jitops.autodiff import grad
from jitops.boxes.pooling.passes import MANY_CHANNELS
from jitops.boxes.suppression.kernels.nms_cpu import FEW
from jitops.boxes.suppression.kernels.ranking_cuda import TILE
from jitops.boxes.suppression.kernels.tree_cpu import NO_GROUPS, UNSORTED_UP_TO, lay_out, share_out


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    # Enough boxes for a merge on CUDA, and enough kept ones for the tree on the CPU.
    steps = np.arange(TILE + 1, dtype=dtype)
    many, ranks = put(steps[:, None] + np.array([0, 0, 1, 1], dtype)), put(-steps)
    ops.nms(many, ranks, 0.5, score_threshold=-FEW - 1)
    # What the CPU runs only for larger inputs.
    share_out(NO_GROUPS, 1, np.empty(0, np.uint16))
    for width in (4, 5):
        lay_out(np.ones((1, width), dtype), np.zeros(UNSORTED_UP_TO + 1, np.int64), NO_GROUPS)

    few, scores, turned = many[:2], put(np.ones(2, dtype)), put(np.ones((2, 5), dtype))
    ops.rotated_nms(turned, scores, 0.5)
    ops.multiclass_nms(few[None], scores[None, :, None], 0.5, score_threshold=0.5, max_output=1)
    ops.soft_nms(few, scores)
    ops.fuse_boxes([few], [scores], [scores])
    for aligned in (False, True):
        ops.box_iou(few, few, aligned=aligned)
        ops.box_intersection(few, few, aligned=aligned)
        ops.rotated_box_iou(turned, turned, aligned=aligned)
    ops.box_area(few)
    ops.clip_boxes(few, 1, 1)
    ops.decode_boxes(few, ops.encode_boxes(few, few))
    for other, step in itertools.product(("yxyx", "xywh", "cxcywh"), (1, -1)):
        ops.box_convert(few, *("xyxy", other)[::step])
    _warm_up_detection(put, dtype, few, scores)


def _warm_up_detection(put: Callable[[Any], Any], dtype: Any, boxes: Any, scores: Any) -> None:
    ops.merge_boxes(boxes, scores, 0.5)
    ops.match_boxes(boxes, boxes, 0.5, keep_best=True)
    ops.linear_assignment(boxes)
    masks = put(np.ones((2, 1, 1), bool))
    ops.mask_iou(masks, masks)
    ops.mask_nms(masks, scores, 0.5)
    for channels in (1, MANY_CHANNELS):
        features = put(np.ones((1, channels, 2, 2), dtype))
        grad(lambda x: ops.roi_align(x, boxes, 1).sum())(features)
