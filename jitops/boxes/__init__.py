"""Boxes: everything between a detector's raw output and its final detections."""

from jitops.boxes.anchors import base_anchors, grid_anchors
from jitops.boxes.overlap import box_area, box_intersection, box_iou, rotated_box_iou
from jitops.boxes.suppression.fusion import fuse_boxes
from jitops.boxes.suppression.greedy import batched_nms, nms, rotated_nms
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
    "multiclass_nms",
    "nms",
    "rotated_box_iou",
    "rotated_nms",
    "soft_nms",
]
