"""Boxes: everything between a detector's raw output and its final detections."""

from jitops.boxes.overlap import box_area, box_intersection, box_iou, rotated_box_iou
from jitops.boxes.suppression import batched_nms, nms, rotated_nms

__all__ = [
    "batched_nms",
    "box_area",
    "box_intersection",
    "box_iou",
    "nms",
    "rotated_box_iou",
    "rotated_nms",
]
