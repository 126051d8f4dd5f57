"""torchvision's suppression, and its functions of one list of boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops import boxes as ops
from jitops._core.arrays.dtypes import as_float, cast
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Count,
    Spec,
)
from jitops._core.checks import as_real, one_of
from jitops.boxes.arguments import (
    as_box_list,
    as_boxes,
    kept_indices,
    one_per_box,
    rows_of,
)
from jitops.boxes.formulas.mapping import columns_of
from jitops.boxes.precision import rounds
from jitops.boxes.suppression import onnx_form
from jitops.boxes.transforms import collapse_flipped

UPRIGHT = ("xyxy", "xywh", "cxcywh")
WIDTHS = {**dict.fromkeys(UPRIGHT, 4), "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
DEGREE = math.pi / 180


def _suppression(boxes: Array, iou_threshold: float) -> tuple[Array, float, bool]:
    """The boxes, the threshold, and whether to include it."""
    boxes = collapse_flipped(as_box_list("boxes", boxes if boxes.size else boxes.reshape(0, 4)))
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


def _first_four(boxes: Array) -> Array:
    """More columns may follow, such as a score."""
    return as_boxes("boxes", boxes[..., :4] if boxes.ndim else boxes)


def _signed(boxes: Array) -> Array:
    """Integers in a type whose differences and products do not wrap."""
    return boxes if boxes.dtype.kind == "f" else cast(boxes, np.int64)


def float_result(value: Array, *inputs: Array) -> Array:
    """torch divides integers into float32."""
    return value if any(x.dtype.kind == "f" for x in inputs) else cast(value, np.float32)


def _large_in_onnx(graph: Any, boxes: Array, min_size: float) -> Array:
    large = boxes[:, 2:4] - boxes[:, :2] >= as_real("min_size", min_size)
    return (large[:, 0] & large[:, 1]).nonzero()[:, 0]


@op(
    boxes=Role.CONSTANT,
    prepare=rounds("min_size", like="boxes"),
    results=lambda: Spec([Count()], np.int64),
    onnx=_large_in_onnx,
)
def remove_small_boxes(boxes: Array, min_size: float) -> Array:
    """The indices of the boxes whose sides are both at least `min_size`."""
    x1, y1, x2, y2 = columns_of(as_box_list("boxes", _first_four(boxes)))
    least = as_real("min_size", min_size)
    return np.flatnonzero((x2 - x1 >= least) & (y2 - y1 >= least))


def _clipped_results(boxes: Spec) -> Spec:
    return Spec((0, 4) if boxes.ndim == 1 and rows_of(boxes) else boxes.shape, boxes.dtype)


def _clipped_in_onnx(graph: Any, boxes: Array, size: Any) -> Array:
    """A side may be a number, a symbol or a tensor."""
    height, width = (boxes.new_ones(()) * side for side in size)
    limits = graph.torch.stack([width, height] * (int(boxes.shape[-1]) // 2))
    return boxes.clamp(min=0).minimum(limits.to(boxes.dtype))


@op("boxes", results=_clipped_results, onnx=_clipped_in_onnx)
def clip_boxes_to_image(boxes: Array, size: tuple[int, int]) -> Array:
    """Clip rows ``(x, y, x, y, ...)`` to an image whose `size` is ``(height, width)``."""
    if not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"size must be (height, width), got {size!r}")
    if boxes.ndim == 0 or boxes.shape[-1] % 2:
        raise ValueError(f"boxes must have an even number of columns, got shape {boxes.shape}")
    if boxes.shape[-1] == 4 or boxes.shape == (0,):
        return cast(ops.clip_boxes(boxes, size[0], size[1]), boxes.dtype)
    points = boxes.reshape(boxes.size // 2, 2)
    clipped = ops.clip_boxes(np.concatenate([points, points], 1), size[0], size[1])
    return cast(clipped[:, :2].reshape(boxes.shape), boxes.dtype)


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
        degrees = np.arctan2(y - y2, x2 - x) / DEGREE
    else:
        x, y, w, h, degrees = columns
    cos, sin = np.cos(degrees * DEGREE), np.sin(degrees * DEGREE)
    ux, uy, vx, vy = w * cos, -w * sin, h * sin, h * cos
    if in_fmt == "cxcywhr":
        x, y = x - (ux + vx) / 2, y - (uy + vy) / 2
    if out_fmt == "xyxyxyxy":
        return x, y, x + ux, y + uy, x + ux + vx, y + uy + vy, x + vx, y + vy
    if out_fmt == "cxcywhr":
        x, y = x + (ux + vx) / 2, y + (uy + vy) / 2
    return x, y, w, h, degrees


def converted(boxes: Array, in_fmt: str, out_fmt: str) -> Array:
    if in_fmt == out_fmt:
        return boxes
    convert = _convert_upright if in_fmt in UPRIGHT else _convert_rotated
    return np.concatenate(convert(columns_of(as_float(boxes)), in_fmt, out_fmt), -1)


def _converted_results(boxes: Spec, in_fmt: str, out_fmt: str) -> Spec:
    halved = boxes.dtype.kind != "f" and in_fmt != out_fmt and "cxcywh" in (in_fmt, out_fmt)
    return Spec((*rows_of(boxes), WIDTHS[out_fmt]), np.float32 if halved else boxes.dtype)


@op("boxes", results=_converted_results)
def box_convert(boxes: Array, in_fmt: str, out_fmt: str) -> Array:
    """Convert among "xyxy", "xywh" and "cxcywh", or among "xywhr", "cxcywhr" and "xyxyxyxy"."""
    boxes = as_boxes("boxes", boxes, width=WIDTHS[one_of("in_fmt", in_fmt, WIDTHS)])
    if (in_fmt in UPRIGHT) != (one_of("out_fmt", out_fmt, WIDTHS) in UPRIGHT):
        raise NotImplementedError(
            f"in_fmt and out_fmt must both be upright or both rotated, got {in_fmt} and {out_fmt}"
        )
    if in_fmt == out_fmt:
        return boxes.copy()
    result = converted(boxes, in_fmt, out_fmt)
    if boxes.dtype.kind == "f" or "cxcywh" in (in_fmt, out_fmt):
        return float_result(result, boxes)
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
    a, b, c, d = columns_of(_signed(_first_four(boxes)))
    return ((c - a) * (d - b) if one_of("fmt", fmt, UPRIGHT) == "xyxy" else c * d)[..., 0]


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
