"""torchvision's measures of overlap."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops import boxes as ops
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, detach
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_finite, one_of
from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like, rounded_product, select
from jitops.boxes.arguments import as_boxes, paired
from jitops.boxes.formulas import upright
from jitops.boxes.formulas.formula import Formula
from jitops.boxes.formulas.mapping import apply, columns_of
from jitops.boxes.formulas.steps import positive, ratio
from jitops.boxes.transforms import collapse_flipped
from jitops.compat.torchvision.boxes import DEGREE, UPRIGHT, WIDTHS, converted, float_result

# These formulas leave the corners as they come. Their options are the `eps` of the union, that of
# the other denominator, and whether a flipped side of the hull counts as 0, as outside the losses.


@rule
def _iou_and_union(a: Any, b: Any, options: Any) -> Any:
    shared, first, second = upright.areas(a, b, like(a[0], 0))
    shared, union = upright.unless_nan(shared, first, second), first + second - shared
    return ratio(shared, union + like(union, options[0])), union


@rule
def _iou(a: Any, b: Any, options: Any) -> Any:
    return _iou_and_union(a, b, options)[0]


@rule
def _hull_sides(a: Any, b: Any, options: Any) -> Any:
    width, height = upright.sides(upright.hull(a, b), like(a[0], 0))
    floored = like(width, options[2]) > 0
    return select(floored, positive(width), width), select(floored, positive(height), height)


@rule
def _giou(a: Any, b: Any, options: Any) -> Any:
    (iou, union), (width, height) = _iou_and_union(a, b, options), _hull_sides(a, b, options)
    around = rounded_product(width, height)
    return iou - ratio(around - union, around + like(iou, options[1]))


@rule
def _diou(a: Any, b: Any, options: Any) -> Any:
    between, (width, height) = upright.distances(a, b, like(a[0], 0))[0], _hull_sides(a, b, options)
    across = rounded_product(width, width) + rounded_product(height, height)
    return _iou(a, b, options) - ratio(between, across + like(across, options[1]))


_IOU, _GIOU, _DIOU = Formula(_iou), Formula(_giou), Formula(_diou)


def _pair(boxes1: Array, boxes2: Array, ndim: int, width: int = 4) -> list[Array]:
    """Both in one float dtype, which integers do not widen."""
    dtype, named = float_dtype(boxes1.dtype, boxes2.dtype), {"boxes1": boxes1, "boxes2": boxes2}
    return [cast(as_boxes(name, x, ndim=ndim, width=width), dtype) for name, x in named.items()]


def _lean(boxes: Array) -> Array:
    """``arctan(w / h)``, or 0 for a point."""
    x1, y1, x2, y2 = columns_of(boxes)
    width, height = (x2 - x1)[..., 0], (y2 - y1)[..., 0]
    width, height = np.where(height < 0, -width, width), np.where(height < 0, -height, height)
    return np.arctan2(width, np.where((width == 0) & (height == 0), 1, height))


def penalized(metric: str, boxes1: Array, boxes2: Array, eps: float, *, pairwise: bool) -> Array:
    """A metric with torchvision's `eps` in its denominators, and CIoU's weight held constant."""
    eps, (a, b) = as_finite("eps", eps, 0), _pair(boxes1, boxes2, 1 + pairwise)
    options, names = (0.0 if pairwise else eps, eps, float(pairwise)), ("boxes1", "boxes2")
    value = apply(
        _GIOU if metric == "giou" else _DIOU, a, b, options, pairwise=pairwise, names=names
    )
    if metric == "ciou":
        iou = apply(_IOU, detach(a), detach(b), options, pairwise=pairwise)
        first, second = _lean(a), _lean(b)
        turn = first[..., :, None] - second[..., None, :] if pairwise else first - second
        v = 4 / np.pi**2 * turn * turn
        value = value - ratio(detach(v), 1 - iou + detach(v) + eps) * v
    return float_result(value, boxes1, boxes2)


def pair_results(boxes1: Spec, boxes2: Spec, reduction: str | None = None) -> Spec:
    """Those of a measure of all pairs or, with a `reduction`, of a loss."""
    each = paired(boxes1, boxes2, aligned=reduction is not None)
    dtype = each.dtype if "f" in (boxes1.dtype.kind, boxes2.dtype.kind) else np.float32
    return Spec(each.shape if reduction in (None, "none") else (), dtype)


def _in_radians(boxes: Array, fmt: str) -> Array:
    *rest, degrees = columns_of(converted(boxes, fmt, "cxcywhr"))
    return np.concatenate([*rest, degrees * -DEGREE], -1)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def box_iou(boxes1: Array, boxes2: Array, fmt: str = "xyxy") -> Array:
    """The (..., N, M) IoUs of boxes in any format of `box_convert`."""
    pair = _pair(boxes1, boxes2, 2, WIDTHS[one_of("fmt", fmt, WIDTHS)])
    if fmt in UPRIGHT:
        value = ops.box_iou(*(collapse_flipped(converted(x, fmt, "xyxy")) for x in pair))
    else:
        value = ops.rotated_box_iou(*(_in_radians(x, fmt) for x in pair))
    return float_result(value, boxes1, boxes2)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def generalized_box_iou(boxes1: Array, boxes2: Array) -> Array:
    """The (..., N, M) generalized IoUs."""
    return penalized("giou", boxes1, boxes2, 0.0, pairwise=True)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def distance_box_iou(boxes1: Array, boxes2: Array, eps: float = 1e-7) -> Array:
    """The (..., N, M) distance IoUs."""
    return penalized("diou", boxes1, boxes2, eps, pairwise=True)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def complete_box_iou(boxes1: Array, boxes2: Array, eps: float = 1e-7) -> Array:
    """The (..., N, M) complete IoUs. No gradient flows through the aspect term's weight."""
    return penalized("ciou", boxes1, boxes2, eps, pairwise=True)
