"""Boxes: what a detector needs besides its layers, from training targets to tracks."""

from jitops.boxes.anchors import base_anchors, grid_anchors
from jitops.boxes.masks.measures import mask_iou
from jitops.boxes.masks.suppression import mask_nms
from jitops.boxes.matching.assignment import linear_assignment
from jitops.boxes.matching.targets import match_boxes
from jitops.boxes.overlap import box_area, box_intersection, box_iou, rotated_box_iou
from jitops.boxes.pooling.align import pyramid_roi_align, roi_align
from jitops.boxes.suppression.fusion import fuse_boxes
from jitops.boxes.suppression.greedy import batched_nms, nms, rotated_nms
from jitops.boxes.suppression.merging import merge_boxes
from jitops.boxes.suppression.multiclass import multiclass_nms
from jitops.boxes.suppression.soft import soft_nms
from jitops.boxes.transforms import box_convert, clip_boxes, decode_boxes, encode_boxes

__all__ = [
    "base_anchors",
    "batched_nms",
    "box_area",
    "box_convert",
    "box_intersection",
    "box_iou",
    "clip_boxes",
    "decode_boxes",
    "encode_boxes",
    "fuse_boxes",
    "grid_anchors",
    "linear_assignment",
    "mask_iou",
    "mask_nms",
    "match_boxes",
    "merge_boxes",
    "multiclass_nms",
    "nms",
    "pyramid_roi_align",
    "roi_align",
    "rotated_box_iou",
    "rotated_nms",
    "soft_nms",
]
