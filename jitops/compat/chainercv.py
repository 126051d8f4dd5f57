"""ChainerCV's box functions. Boxes are ``(y_min, x_min, y_max, x_max)``.

As there, a box with flipped corners overlaps nothing. Where ChainerCV divides 0 by 0 the IoU is 0,
equal scores keep the lower index first, and a NaN given to the suppression raises `ValueError`.
"""

from __future__ import annotations

import numpy as np

from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
)
from jitops._core.checks import as_int, as_real
from jitops.boxes import box_iou, decode_boxes, nms
from jitops.boxes.arguments import as_box_list, as_boxes, kept_indices, new_boxes, paired
from jitops.boxes.precision import promotes
from jitops.boxes.transforms import collapse_flipped, encode

__all__ = ["bbox2loc", "bbox_iou", "loc2bbox", "non_maximum_suppression"]

# Every measure treats the two axes alike, so the columns need no swapping.


@op(bbox=Role.CONSTANT, score=Role.CONSTANT, results=lambda: Spec(kept_indices().shape, np.int32))
def non_maximum_suppression(
    bbox: Array, thresh: float, score: Array | None = None, limit: int | None = None
) -> Array:
    """The int32 indices of at most `limit` boxes; one goes when its IoU is at least `thresh`.

    Without `score` the boxes are taken in their order.

    Examples
    --------
    >>> from jitops.compat.chainercv import non_maximum_suppression
    >>> non_maximum_suppression([[0, 0, 2, 2], [0, 0, 2, 1]], 0.5)
    array([0], dtype=int32)
    """
    boxes, thresh = collapse_flipped(as_box_list("bbox", bbox)), as_real("thresh", thresh, 0, 1)
    limit = None if limit is None else as_int("limit", limit, minimum=0)
    return nms(boxes, score, thresh, max_output=limit, inclusive=True).astype(np.int32)


@promotes
@op("bbox_a", "bbox_b", results=lambda bbox_a, bbox_b: paired(bbox_a, bbox_b))
def bbox_iou(bbox_a: Array, bbox_b: Array) -> Array:
    """The (N, K) IoUs of N and K boxes. As in ChainerCV, other shapes raise `IndexError`."""
    for name, boxes in (("bbox_a", bbox_a), ("bbox_b", bbox_b)):
        if boxes.ndim != 2 or boxes.shape[1] != 4:
            raise IndexError(f"{name} must have shape (N, 4), got shape {boxes.shape}")
    dtype = float_dtype(bbox_a.dtype, bbox_b.dtype)
    return box_iou(*(collapse_flipped(cast(x, dtype)) for x in (bbox_a, bbox_b)))


@promotes
@op("src_bbox", "dst_bbox", results=new_boxes)
def bbox2loc(src_bbox: Array, dst_bbox: Array) -> Array:
    """The offsets ``(t_y, t_x, t_h, t_w)`` that lead from each source box to its destination."""
    source, target = as_boxes("src_bbox", src_bbox), as_boxes("dst_bbox", dst_bbox)
    smallest = float(np.finfo(float_dtype(source.dtype)).eps)
    return encode(source, target, (1.0, 1.0, 1.0, 1.0), 0, smallest)


@promotes
@op("src_bbox", "loc", results=new_boxes)
def loc2bbox(src_bbox: Array, loc: Array) -> Array:
    """The inverse of `bbox2loc`, with no limit on a box's growth."""
    return decode_boxes(as_boxes("src_bbox", src_bbox), as_boxes("loc", loc), max_exponent=None)
