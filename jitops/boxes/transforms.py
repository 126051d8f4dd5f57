"""Conversion, clipping, and the encoding of boxes as offsets from anchors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from jitops._core.arrays.kinds import Array
from jitops._core.calls.op import op
from jitops._core.checks import as_positive, as_real, one_of
from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import clamp, exp, itself, like, log, select
from jitops.boxes.arguments import as_boxes, as_offset, new_boxes
from jitops.boxes.formulas.formula import Formula
from jitops.boxes.formulas.mapping import apply
from jitops.boxes.formulas.upright import corners, sides
from jitops.boxes.precision import promotes

_MAX_EXPONENT = math.log(1000 / 16)
_UNWEIGHTED = (1.0, 1.0, 1.0, 1.0)


@rule
def _swapped(box: Any) -> Any:
    return box[1], box[0], box[3], box[2]


@rule
def _from_xywh(box: Any) -> Any:
    return box[0], box[1], box[0] + box[2], box[1] + box[3]


@rule
def _to_xywh(box: Any) -> Any:
    x1, y1, x2, y2 = corners(box)
    return x1, y1, x2 - x1, y2 - y1


@rule
def _from_cxcywh(box: Any) -> Any:
    half = like(box[0], 0.5)
    dx, dy = half * box[2], half * box[3]
    return box[0] - dx, box[1] - dy, box[0] + dx, box[1] + dy


@rule
def _to_cxcywh(box: Any) -> Any:
    x1, y1, x2, y2 = corners(box)
    half = like(x1, 0.5)
    return half * x1 + half * x2, half * y1 + half * y2, x2 - x1, y2 - y1


# For each format, the rules that lead to xyxy and back.
_FORMATS = {
    "xyxy": (itself, itself),
    "yxyx": (_swapped, _swapped),
    "xywh": (_from_xywh, _to_xywh),
    "cxcywh": (_from_cxcywh, _to_cxcywh),
}


@functools.cache
def _conversion(in_format: str, out_format: str) -> Formula:
    read, write = _FORMATS[in_format][0], _FORMATS[out_format][1]
    if in_format == out_format:
        read = write = itself

    @rule
    def convert(box: Any, _: Any, __: Any) -> Any:
        return write(read(box))

    return Formula(convert, gives_box=True)


@op("boxes", results=new_boxes, stacks=("boxes",))
def box_convert(boxes: Array, in_format: str, out_format: str) -> Array:
    """Convert boxes from one format to another. Differentiable. Never waits for the GPU.

    Parameters
    ----------
    boxes : array, shape (..., 4)
    in_format, out_format : {"xyxy", "yxyx", "xywh", "cxcywh"}
        Two corners, with x or y first; the lower corner and the size; the centre and the size.
        Corners in either order give a size that is not negative.

    Returns
    -------
    array, shape (..., 4)
        float64 for integers.

    Examples
    --------
    >>> jo.box_convert([[5, 4, 2, 6]], "cxcywh", "xyxy")
    array([[4., 1., 6., 7.]])
    """
    formula = _conversion(
        one_of("in_format", in_format, _FORMATS), one_of("out_format", out_format, _FORMATS)
    )
    boxes = as_boxes("boxes", boxes)
    return apply(formula, boxes, None, 0)


@rule
def _clip(box: Any, _: Any, ends: Any) -> Any:
    zero, right, bottom = like(box[0], 0.0), like(box[0], ends[0]), like(box[0], ends[1])
    x1, x2 = clamp(box[0], zero, right), clamp(box[2], zero, right)
    return x1, clamp(box[1], zero, bottom), x2, clamp(box[3], zero, bottom)


@rule
def _collapse(box: Any, _: Any, __: Any) -> Any:
    x1, y1, x2, y2 = box
    return x1, y1, select(x2 < x1, x1, x2), select(y2 < y1, y1, y2)


@rule
def _centred(box: Any, offset: Any) -> Any:
    box = corners(box)
    width, height = sides(box, offset)
    half = like(offset, 0.5)
    return box[0] + half * width, box[1] + half * height, width, height


@rule
def _six_like(x: Any, numbers: Any) -> Any:
    a, b, c, d, e, f = numbers
    return like(x, a), like(x, b), like(x, c), like(x, d), like(x, e), like(x, f)


@rule
def _encode(anchor: Any, target: Any, options: Any) -> Any:
    wx, wy, ww, wh, offset, smallest = _six_like(anchor[0], options)
    ax, ay, aw, ah = _centred(anchor, offset)
    x, y, w, h = _centred(target, offset)
    aw, ah = select(aw < smallest, smallest, aw), select(ah < smallest, smallest, ah)
    return wx * (x - ax) / aw, wy * (y - ay) / ah, ww * log(w / aw), wh * log(h / ah)


@rule
def _decode(anchor: Any, delta: Any, options: Any) -> Any:
    wx, wy, ww, wh, offset, most = _six_like(anchor[0], options)
    ax, ay, aw, ah = _centred(anchor, offset)
    dw, dh = delta[2] / ww, delta[3] / wh
    w, h = aw * exp(select(dw > most, most, dw)), ah * exp(select(dh > most, most, dh))
    x1, y1, x2, y2 = _from_cxcywh((ax + delta[0] / wx * aw, ay + delta[1] / wy * ah, w, h))
    return x1, y1, x2 - offset, y2 - offset


_CLIP, _COLLAPSE = Formula(_clip, gives_box=True), Formula(_collapse, gives_box=True)
_ENCODE, _DECODE = Formula(_encode, gives_box=True), Formula(_decode, gives_box=True)


def collapse_flipped(boxes: Array) -> Array:
    """Give no area to a box whose corners are flipped, as most other libraries in effect do."""
    return apply(_COLLAPSE, boxes, None, 0)


@op("boxes", results=new_boxes, stacks=("boxes",))
def clip_boxes(boxes: Array, height: float, width: float, *, offset: int = 0) -> Array:
    """Move each corner into an image. Differentiable. Never waits for the GPU.

    Parameters
    ----------
    boxes : array, shape (..., 4)
        Rows ``(x1, y1, x2, y2)``.
    height, width : float
        x is clamped to ``[0, width - offset]`` and y to ``[0, height - offset]``.
    offset : {0, 1}
        1 is for the legacy convention, in which a box names its last pixel.

    Examples
    --------
    >>> jo.clip_boxes([[-3, 2, 50, 50]], 20, 30)
    array([[ 0.,  2., 30., 20.]])
    """
    boxes, offset = as_boxes("boxes", boxes), as_offset(offset)
    ends = as_real("width", width, offset) - offset, as_real("height", height, offset) - offset
    return apply(_CLIP, boxes, None, ends)


def _as_weights(weights: Any) -> Sequence[float]:
    if weights is _UNWEIGHTED:
        return weights
    try:
        count = len(weights)
    except TypeError:
        raise TypeError(f"weights must be four numbers, got {weights!r}") from None
    if count != 4:
        raise ValueError(f"weights must be four numbers, got {weights!r}")
    return [as_positive("weights", weight) for weight in weights]


def encode(anchors: Array, targets: Array, weights: Any, offset: int, smallest: float) -> Array:
    """`encode_boxes`, with no side of an anchor taken to be under `smallest`."""
    anchors, targets = as_boxes("anchors", anchors), as_boxes("targets", targets)
    options = (*_as_weights(weights), float(as_offset(offset)), smallest)
    return apply(_ENCODE, anchors, targets, options, names=("anchors", "targets"))


@promotes
@op("anchors", "targets", results=new_boxes, stacks=("anchors", "targets"))
def encode_boxes(
    anchors: Array, targets: Array, *, offset: int = 0, weights: Sequence[float] = _UNWEIGHTED
) -> Array:
    """Express boxes as Faster R-CNN's offsets from their anchors.

    Differentiable in both. Never waits for the GPU.

    Parameters
    ----------
    anchors, targets : arrays, shapes (..., 4) that broadcast
        Rows ``(x1, y1, x2, y2)``. A side of length 0 gives an offset that is not finite.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.
    weights : four floats
        Factors for the four offsets, such as ``(10, 10, 5, 5)``.

    Returns
    -------
    array, shape (..., 4)
        Rows ``((x - xa) / wa, (y - ya) / ha, log(w / wa), log(h / ha))`` times `weights`, where x
        and y are centres.

    Examples
    --------
    >>> jo.encode_boxes([[0, 0, 10, 10]], [[5, 0, 15, 20]]).round(3)
    array([[0.5  , 0.5  , 0.   , 0.693]])
    """
    return encode(anchors, targets, weights, offset, 0.0)


@promotes
@op("anchors", "deltas", results=new_boxes, stacks=("anchors", "deltas"))
def decode_boxes(
    anchors: Array,
    deltas: Array,
    *,
    offset: int = 0,
    weights: Sequence[float] = _UNWEIGHTED,
    max_exponent: float | None = _MAX_EXPONENT,
) -> Array:
    """The inverse of `encode_boxes`. Differentiable in both arrays. Never waits for the GPU.

    Parameters
    ----------
    anchors, deltas : arrays, shapes (..., 4) that broadcast
        For deltas of shape (N, C, 4), pass ``anchors[:, None]``.
    offset, weights
        As given to `encode_boxes`.
    max_exponent : float or None
        The most that the logarithm of a side's growth may be, so that a wild prediction does not
        overflow. The default is ``log(1000 / 16)``; None sets no limit.

    Returns
    -------
    array, shape (..., 4)
        Rows ``(x1, y1, x2, y2)``.

    Examples
    --------
    >>> jo.decode_boxes([[0, 0, 10, 10]], [[0.5, 0.5, 0, np.log(2)]])
    array([[ 5.,  0., 15., 20.]])
    """
    anchors, deltas = as_boxes("anchors", anchors), as_boxes("deltas", deltas)
    most = math.inf if max_exponent is None else as_real("max_exponent", max_exponent)
    options = (*_as_weights(weights), float(as_offset(offset)), most)
    return apply(_DECODE, anchors, deltas, options, names=("anchors", "deltas"))
