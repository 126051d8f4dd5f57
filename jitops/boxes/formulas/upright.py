"""Overlap measures of two upright boxes, as formulas ``(a, b, offset)``.

A box is four scalars in a kernel and four arrays on the tape; see `steps`. The measures need
the lower corner first, and `either_way` lifts that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like, rounded_product, select
from jitops.boxes.formulas.steps import angle, greater, lesser, positive, ratio


@rule
def ordered(p: Any, q: Any) -> Any:
    """The lower and the higher. A NaN stays one of the two, and a tie keeps its gradients apart."""
    flipped = q < p
    return select(flipped, q, p), select(flipped, p, q)


@rule
def corners(box: Any) -> Any:
    """`box` with its lower corner first."""
    x1, x2 = ordered(box[0], box[2])
    y1, y2 = ordered(box[1], box[3])
    return x1, y1, x2, y2


@functools.cache
def either_way(measure: Callable[..., Any]) -> Callable[..., Any]:
    """`measure` for boxes whose corners may come in either order."""

    @rule
    def with_corners(a: Any, b: Any, offset: Any) -> Any:
        return measure(corners(a), corners(b), like(a[0], offset))

    return with_corners


@rule
def sides(box: Any, offset: Any) -> Any:
    return box[2] - box[0] + offset, box[3] - box[1] + offset


@rule
def area(box: Any, offset: Any) -> Any:
    width, height = sides(box, offset)
    return rounded_product(width, height)


@rule
def hull(a: Any, b: Any) -> Any:
    """The smallest box around both."""
    return lesser(a[0], b[0]), lesser(a[1], b[1]), greater(a[2], b[2]), greater(a[3], b[3])


@rule
def areas(a: Any, b: Any, offset: Any) -> Any:
    """The areas of the intersection, of `a` and of `b`."""
    common = greater(a[0], b[0]), greater(a[1], b[1]), lesser(a[2], b[2]), lesser(a[3], b[3])
    width, height = sides(common, offset)
    return rounded_product(positive(width), positive(height)), area(a, offset), area(b, offset)


@rule
def unless_nan(value: Any, first: Any, second: Any) -> Any:
    """Restores the NaN that a compiled `lesser` or `greater` may have dropped."""
    return select((first != first) | (second != second), like(value, math.nan), value)


@rule
def intersection(a: Any, b: Any, offset: Any) -> Any:
    shared, first, second = areas(a, b, offset)
    return unless_nan(shared, first, second)


@rule
def iou(a: Any, b: Any, offset: Any) -> Any:
    shared, first, second = areas(a, b, offset)
    return ratio(shared, first + second - shared)


@rule
def ios(a: Any, b: Any, offset: Any) -> Any:
    shared, first, second = areas(a, b, offset)
    return unless_nan(ratio(shared, lesser(first, second)), first, second)


@rule
def ioa(a: Any, b: Any, offset: Any) -> Any:
    shared, first, second = areas(a, b, offset)
    return unless_nan(ratio(shared, first), first, second)


@rule
def giou(a: Any, b: Any, offset: Any) -> Any:
    shared, first, second = areas(a, b, offset)
    union, around = first + second - shared, area(hull(a, b), offset)
    return ratio(shared, union) - ratio(positive(around - union), around)


@rule
def _squared_length(x: Any, y: Any) -> Any:
    return rounded_product(x, x) + rounded_product(y, y)


@rule
def distances(a: Any, b: Any, offset: Any) -> Any:
    """The squares of the distance between the centres, and of the hull's diagonal."""
    half = like(a[0], 0.5)
    dx, dy = (a[0] - b[0] + (a[2] - b[2])) * half, (a[1] - b[1] + (a[3] - b[3])) * half
    width, height = sides(hull(a, b), offset)
    return _squared_length(dx, dy), _squared_length(width, height)


@rule
def diou(a: Any, b: Any, offset: Any) -> Any:
    between, across = distances(a, b, offset)
    return iou(a, b, offset) - ratio(between, across)


@rule
def aspect_gap(a: Any, b: Any, offset: Any) -> Any:
    """CIoU's ``v``: the square of the angle between the diagonals, in right angles."""
    (wa, ha), (wb, hb) = sides(a, offset), sides(b, offset)
    cross = rounded_product(wa, hb) - rounded_product(wb, ha)
    dot = rounded_product(wa, wb) + rounded_product(ha, hb)
    turn = angle(select(cross < 0, -cross, cross), dot) * like(dot, 2 / math.pi)
    return rounded_product(turn, turn)


@rule
def ciou(a: Any, b: Any, offset: Any) -> Any:
    v = aspect_gap(a, b, offset)
    return diou(a, b, offset) - ratio(v * v, like(v, 1) - iou(a, b, offset) + v)


# Those that treat the two boxes alike, as suppression needs.
METRICS = {"iou": iou, "ios": ios, "giou": giou, "diou": diou, "ciou": ciou}
