"""The NMS, IoU and box functions of ``torchvision.ops``, for any kind of array.

As there, a box with flipped corners overlaps nothing and converts to a negative size, and rotated
formats are in degrees, anticlockwise. The differences are that 0 / 0 is 0, integers do not wrap,
classes are compared and never added to coordinates, and the suppression raises `ValueError` for NaN
or for a threshold outside [0, 1].
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops import boxes as ops
from jitops._core.arrays.dtypes import as_float, cast
from jitops._core.arrays.kinds import Array, array_module, detach
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Count,
    Spec,
)
from jitops._core.checks import as_finite, as_real, one_of
from jitops.boxes.arguments import (
    as_box_list,
    as_boxes,
    kept_indices,
    one_per_box,
    paired,
    rows_of,
)
from jitops.boxes.formulas import upright
from jitops.boxes.formulas.mapping import columns_of
from jitops.boxes.formulas.steps import ratio
from jitops.boxes.suppression import onnx_form
from jitops.boxes.transforms import collapse_flipped

__all__ = [
    "batched_nms",
    "box_area",
    "box_convert",
    "box_iou",
    "clip_boxes_to_image",
    "complete_box_iou",
    "complete_box_iou_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "masks_to_boxes",
    "nms",
    "remove_small_boxes",
]

_UPRIGHT = ("xyxy", "xywh", "cxcywh")
_WIDTHS = {**dict.fromkeys(_UPRIGHT, 4), "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
_DEGREE = math.pi / 180


def _suppression(boxes: Array, iou_threshold: float) -> tuple[Array, float, bool]:
    """The boxes, the threshold, and whether to include it."""
    boxes = collapse_flipped(as_box_list("boxes", boxes))
    threshold = as_real("iou_threshold", iou_threshold, 0, 1)
    # torchvision compares with the threshold unrounded, so one that rounds up is itself above it.
    return boxes, threshold, float(boxes.dtype.type(threshold)) > threshold


def _nms_in_onnx(
    graph: Any, boxes: Array, scores: Array, iou_threshold: float, idxs: Array = None
) -> Array:
    boxes = graph.torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2])], 1)
    inclusive = float(np.float32(iou_threshold)) > iou_threshold
    return onnx_form.greedy(graph, boxes, scores, iou_threshold, idxs, inclusive=inclusive)


@op(boxes=Role.CONSTANT, scores=Role.CONSTANT, results=kept_indices, onnx=_nms_in_onnx)
def nms(boxes: Array, scores: Array, iou_threshold: float) -> Array:
    """The int64 indices of the kept boxes, best score first, as torchvision's CPU op gives them.

    Examples
    --------
    >>> from jitops.compat import torchvision as ops
    >>> ops.nms([[0, 0, 4, 4], [0, 0, 4, 3]], [0.5, 0.9], 0.5)
    array([1])
    """
    boxes, threshold, inclusive = _suppression(boxes, iou_threshold)
    return ops.nms(boxes, scores, threshold, inclusive=inclusive)


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    idxs=Role.CONSTANT,
    results=kept_indices,
    onnx=_nms_in_onnx,
)
def batched_nms(boxes: Array, scores: Array, idxs: Array, iou_threshold: float) -> Array:
    """Like `nms`, within each category of `idxs`."""
    boxes, threshold, inclusive = _suppression(boxes, iou_threshold)
    groups = one_per_box("idxs", idxs, boxes)
    return ops.batched_nms(boxes, scores, groups, threshold, inclusive=inclusive)


def _signed(boxes: Array) -> Array:
    """Integers in a type whose differences and products do not wrap."""
    return boxes if boxes.dtype.kind == "f" else cast(boxes, np.int64)


def _float_result(value: Array, *inputs: Array) -> Array:
    """torch divides integers into float32."""
    return value if any(x.dtype.kind == "f" for x in inputs) else cast(value, np.float32)


@op(boxes=Role.CONSTANT, results=lambda: Spec([Count()], np.int64))
def remove_small_boxes(boxes: Array, min_size: float) -> Array:
    """The indices of the boxes whose sides are both at least `min_size`."""
    x1, y1, x2, y2 = columns_of(as_box_list("boxes", boxes))
    least = as_real("min_size", min_size)
    return np.flatnonzero((x2 - x1 >= least) & (y2 - y1 >= least))


@op("boxes", results=lambda boxes: Spec((*rows_of(boxes), 4), boxes.dtype))
def clip_boxes_to_image(boxes: Array, size: tuple[int, int]) -> Array:
    """Clip boxes to an image of `size`, which is ``(height, width)``."""
    if not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"size must be (height, width), got {size!r}")
    return cast(ops.clip_boxes(boxes, size[0], size[1]), boxes.dtype)


def _convert_upright(columns: Any, in_fmt: str, out_fmt: str) -> Any:
    a, b, c, d = columns
    if in_fmt == "xywh":
        c, d = a + c, b + d
    elif in_fmt == "cxcywh":
        a, b, c, d = a - c / 2, b - d / 2, a + c / 2, b + d / 2
    if out_fmt == "cxcywh":
        return (a + c) / 2, (b + d) / 2, c - a, d - b
    return (a, b, c - a, d - b) if out_fmt == "xywh" else (a, b, c, d)


def _convert_rotated(columns: Any, in_fmt: str, out_fmt: str) -> Any:
    if in_fmt == "xyxyxyxy":
        x, y, x2, y2, x3, y3 = columns[:6]
        w, h = np.hypot(x2 - x, y2 - y), np.hypot(x3 - x2, y3 - y2)
        degrees = np.arctan2(y - y2, x2 - x) / _DEGREE
    else:
        x, y, w, h, degrees = columns
    cos, sin = np.cos(degrees * _DEGREE), np.sin(degrees * _DEGREE)
    ux, uy, vx, vy = w * cos, -w * sin, h * sin, h * cos
    if in_fmt == "cxcywhr":
        x, y = x - (ux + vx) / 2, y - (uy + vy) / 2
    if out_fmt == "xyxyxyxy":
        return x, y, x + ux, y + uy, x + ux + vx, y + uy + vy, x + vx, y + vy
    if out_fmt == "cxcywhr":
        x, y = x + (ux + vx) / 2, y + (uy + vy) / 2
    return x, y, w, h, degrees


def _converted(boxes: Array, in_fmt: str, out_fmt: str) -> Array:
    if in_fmt == out_fmt:
        return boxes
    convert = _convert_upright if in_fmt in _UPRIGHT else _convert_rotated
    return np.concatenate(convert(columns_of(as_float(boxes)), in_fmt, out_fmt), -1)


def _converted_results(boxes: Spec, in_fmt: str, out_fmt: str) -> Spec:
    halved = boxes.dtype.kind != "f" and in_fmt != out_fmt and "cxcywh" in (in_fmt, out_fmt)
    return Spec((*rows_of(boxes), _WIDTHS[out_fmt]), np.float32 if halved else boxes.dtype)


@op("boxes", results=_converted_results)
def box_convert(boxes: Array, in_fmt: str, out_fmt: str) -> Array:
    """Convert among "xyxy", "xywh" and "cxcywh", or among "xywhr", "cxcywhr" and "xyxyxyxy"."""
    boxes = as_boxes("boxes", boxes, width=_WIDTHS[one_of("in_fmt", in_fmt, _WIDTHS)])
    if (in_fmt in _UPRIGHT) != (one_of("out_fmt", out_fmt, _WIDTHS) in _UPRIGHT):
        raise NotImplementedError(
            f"in_fmt and out_fmt must both be upright or both rotated, got {in_fmt} and {out_fmt}"
        )
    if in_fmt == out_fmt:
        return boxes.copy()
    result = _converted(boxes, in_fmt, out_fmt)
    if boxes.dtype.kind == "f" or "cxcywh" in (in_fmt, out_fmt):
        return _float_result(result, boxes)
    return np.rint(result).astype(boxes.dtype)


@op(
    "boxes",
    narrow=None,
    results=lambda boxes: Spec(
        rows_of(boxes), boxes.dtype if boxes.dtype.kind == "f" else np.int64
    ),
)
def box_area(boxes: Array, fmt: str = "xyxy") -> Array:
    """Width times height, with their signs; int64 for integers."""
    a, b, c, d = columns_of(_signed(as_boxes("boxes", boxes)))
    return ((c - a) * (d - b) if one_of("fmt", fmt, _UPRIGHT) == "xyxy" else c * d)[..., 0]


def _pair(boxes1: Array, boxes2: Array, fmt: str = "xyxy", ndim: int = 2) -> list[Array]:
    """Both arguments as floats in the convention of the box ops."""
    width, pair = _WIDTHS[one_of("fmt", fmt, _WIDTHS)], []
    for name, given in (("boxes1", boxes1), ("boxes2", boxes2)):
        boxes = as_boxes(name, given, ndim=ndim, width=width)
        if fmt in _UPRIGHT:
            pair.append(collapse_flipped(_converted(boxes, fmt, "xyxy")))
        else:
            *rest, degrees = columns_of(_converted(as_float(boxes), fmt, "cxcywhr"))
            pair.append(np.concatenate([*rest, degrees * -_DEGREE], -1))
    return pair


def _pair_results(boxes1: Spec, boxes2: Spec, reduction: str | None = None) -> Spec:
    """Those of a measure of all pairs or, with a `reduction`, of a loss."""
    each = paired(boxes1, boxes2, aligned=reduction is not None)
    dtype = each.dtype if "f" in (boxes1.dtype.kind, boxes2.dtype.kind) else np.float32
    return Spec(each.shape if reduction in (None, "none") else (), dtype)


@op("boxes1", "boxes2", narrow=None, results=_pair_results)
def box_iou(boxes1: Array, boxes2: Array, fmt: str = "xyxy") -> Array:
    """The (..., N, M) IoUs of boxes in any format of `box_convert`."""
    pair = _pair(boxes1, boxes2, fmt)
    measure = ops.box_iou if fmt in _UPRIGHT else ops.rotated_box_iou
    return _float_result(measure(*pair), boxes1, boxes2)


@op("boxes1", "boxes2", narrow=None, results=_pair_results)
def generalized_box_iou(boxes1: Array, boxes2: Array) -> Array:
    """The (..., N, M) generalized IoUs."""
    return _float_result(ops.box_iou(*_pair(boxes1, boxes2), metric="giou"), boxes1, boxes2)


def _penalized(metric: str, boxes1: Array, boxes2: Array, eps: float, *, pairwise: bool) -> Array:
    """A metric with torchvision's `eps` in its denominators, and CIoU's weight held constant."""
    eps = as_finite("eps", eps, 0)
    first, second = _pair(boxes1, boxes2, ndim=1 + pairwise)
    shared = ops.box_intersection(first, second, aligned=not pairwise)[..., None]
    if pairwise:
        first, second = first[..., :, None, :], second[..., None, :, :]
    a, b = columns_of(first), columns_of(second)
    union = upright.area(a, 0) + upright.area(b, 0) - shared
    value = iou = ratio(shared, union if pairwise else union + eps)
    if metric == "giou":
        around = upright.area(upright.hull(a, b), 0)
        value = iou - ratio(around - union, around + eps)
    else:
        between, across = upright.distances(a, b, 0)
        value = iou - ratio(between, across + eps)
    if metric == "ciou":
        v = upright.aspect_gap(a, b, 0)
        value = value - detach(ratio(v, 1 - iou + v + eps)) * v
    return _float_result(value[..., 0], boxes1, boxes2)


@op("boxes1", "boxes2", narrow=None, results=_pair_results)
def distance_box_iou(boxes1: Array, boxes2: Array, eps: float = 1e-7) -> Array:
    """The (..., N, M) distance IoUs."""
    return _penalized("diou", boxes1, boxes2, eps, pairwise=True)


@op("boxes1", "boxes2", narrow=None, results=_pair_results)
def complete_box_iou(boxes1: Array, boxes2: Array, eps: float = 1e-7) -> Array:
    """The (..., N, M) complete IoUs. No gradient flows through the aspect term's weight."""
    return _penalized("ciou", boxes1, boxes2, eps, pairwise=True)


def _loss(metric: str, boxes1: Array, boxes2: Array, reduction: str, eps: float) -> Array:
    one_of("reduction", reduction, ("none", "mean", "sum"))
    loss = 1 - _penalized(metric, boxes1, boxes2, eps, pairwise=False)[None]
    if reduction != "none":
        loss = loss.reshape(1, -1).sum(1) / (max(loss.size, 1) if reduction == "mean" else 1)
    return loss[0, ...]  # the extra axis keeps NumPy from returning a scalar


@op("boxes1", "boxes2", results=_pair_results)
def generalized_box_iou_loss(
    boxes1: Array, boxes2: Array, reduction: str = "none", eps: float = 1e-7
) -> Array:
    """One minus the generalized IoU of corresponding boxes."""
    return _loss("giou", boxes1, boxes2, reduction, eps)


@op("boxes1", "boxes2", results=_pair_results)
def distance_box_iou_loss(
    boxes1: Array, boxes2: Array, reduction: str = "none", eps: float = 1e-7
) -> Array:
    """One minus the distance IoU of corresponding boxes."""
    return _loss("diou", boxes1, boxes2, reduction, eps)


@op("boxes1", "boxes2", results=_pair_results)
def complete_box_iou_loss(
    boxes1: Array, boxes2: Array, reduction: str = "none", eps: float = 1e-7
) -> Array:
    """One minus the complete IoU of corresponding boxes."""
    return _loss("ciou", boxes1, boxes2, reduction, eps)


@op(
    masks=Role.CONSTANT | Role.KEEP_HALF,
    narrow=None,
    results=lambda masks: Spec((masks.shape[0], 4), np.float32),
)
def masks_to_boxes(masks: Array) -> Array:
    """The first and last pixel of each of (N, H, W) masks, as float32 xyxy; zeros if empty."""
    if masks.ndim != 3:
        raise ValueError(f"masks must have shape (N, H, W), got shape {masks.shape}")
    boxes = array_module(masks).zeros((len(masks), 4), np.float32)
    for column, across in enumerate((1, 2) if masks.size else ()):
        used = masks.any(across)
        boxes[:, column] = used.argmax(1)
        boxes[:, column + 2] = (used.shape[1] - 1 - used[:, ::-1].argmax(1)) * used.any(1)
    return boxes
