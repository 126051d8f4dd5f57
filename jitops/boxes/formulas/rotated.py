"""The IoU of two rotated boxes ``(cx, cy, w, h, radians)``, always computed in float64.

In the frame of the first box, the shared area is an integral along the four edges of the second,
clamped to the first. Each term is continuous in the corners. Unlike polygon clipping, nothing
depends on which side of an edge a point falls, so edges that nearly coincide cost no accuracy.
"""

from __future__ import annotations

import math
from typing import Any

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import clamp, cos, like, select, sin
from jitops.boxes.formulas.steps import compile_as, lesser, positive, ratio, widened
from jitops.boxes.formulas.upright import ordered


@rule
def half_extents(box: Any) -> Any:
    """The box in float64, with half its width and height."""
    width, height = abs(widened(box[2])), abs(widened(box[3]))
    return widened(box[0]), widened(box[1]), 0.5 * width, 0.5 * height, widened(box[4])


@rule
def _mean_excess(low: Any, high: Any, level: Any) -> Any:
    """The mean of ``max(y - level, 0)`` as y runs from `low` to `high`."""
    above = positive(high - level)
    return select(low >= level, 0.5 * (low + high) - level, 0.5 * above * ratio(above, high - low))


@rule(inline=False)
def _under_edge(x0: Any, y0: Any, x1: Any, y1: Any, w: Any, h: Any) -> Any:
    """Minus the integral of y, clamped to [-h, h], over the part of an edge with x in [-w, w]."""
    start, end = clamp(x0, -w, w), clamp(x1, -w, w)
    slope = ratio(y1 - y0, x1 - x0)
    low, high = ordered(y0 + (start - x0) * slope, y1 + (end - x1) * slope)
    mean = 0.5 * (low + high) - _mean_excess(low, high, h) + _mean_excess(-high, -low, h)
    return (start - end) * mean


@rule(inline=False)
def _iou(a: Any, b: Any) -> Any:
    ax, ay, aw, ah, a_turn = a
    bx, by, bw, bh, b_turn = b
    c, s = cos(a_turn), sin(a_turn)
    x, y = (bx - ax) * c + (by - ay) * s, (by - ay) * c - (bx - ax) * s
    c, s = cos(b_turn - a_turn), sin(b_turn - a_turn)
    ux, uy, vx, vy = bw * c, bw * s, -bh * s, bh * c
    px, py, qx, qy = ux + vx, uy + vy, vx - ux, vy - uy  # two corners; the others are opposite
    shared = (
        _under_edge(x + px, y + py, x + qx, y + qy, aw, ah)
        + _under_edge(x + qx, y + qy, x - px, y - py, aw, ah)
        + _under_edge(x - px, y - py, x - qx, y - qy, aw, ah)
        + _under_edge(x - qx, y - qy, x + px, y + py, aw, ah)
    )
    # The terms of disjoint boxes cancel only to rounding; a separating axis makes it exactly 0.
    apart = (
        (abs(x) >= aw + abs(ux) + abs(vx))
        | (abs(y) >= ah + abs(uy) + abs(vy))
        | (abs(x * c + y * s) >= bw + abs(aw * c) + abs(ah * s))
        | (abs(y * c - x * s) >= bh + abs(aw * s) + abs(ah * c))
    )
    first, second = 4 * aw * ah, 4 * bw * bh
    shared = lesser(lesser(first, second), positive(shared))
    return ratio(select(apart, like(shared, 0), shared), first + second - shared)


@rule
def rotated_iou(a: Any, b: Any, offset: Any) -> Any:
    """`offset` is unused: it makes the signature that of the upright measures."""
    return like(a[0], _iou(half_extents(a), half_extents(b)))


def _iou_unless_far(a: Any, b: Any, offset: Any) -> Any:
    p, q = half_extents(a), half_extents(b)
    reach = p[2] + p[3] + q[2] + q[3] + 0 * (p[4] + q[4])  # NaN if an angle is
    far = reach**2 < (p[0] - q[0]) ** 2 + (p[1] - q[1]) ** 2 < math.inf
    return like(a[0], 0.0 if far else _iou(p, q))


compile_as(rotated_iou, _iou_unless_far)
