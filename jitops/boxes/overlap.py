"""Areas and overlap measures."""

from __future__ import annotations

import functools
from typing import Any

from jitops._core.arrays.kinds import Array
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    floats,
)
from jitops._core.checks import as_bool, one_of
from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like
from jitops.boxes.arguments import as_boxes, as_ndim, as_offset, paired, rows_of
from jitops.boxes.formulas.formula import Formula
from jitops.boxes.formulas.mapping import apply
from jitops.boxes.formulas.rotated import rotated_iou
from jitops.boxes.formulas.solid import measures
from jitops.boxes.formulas.upright import METRICS, area, corners, either_way, intersection, ioa
from jitops.boxes.precision import promotes


@rule
def _area(box: Any, _: Any, offset: Any) -> Any:
    return area(corners(box), like(box[0], offset))


_ROTATED = Formula(rotated_iou, width=5, cost=16)
_METRICS = {**METRICS, "ioa": ioa}


@functools.cache
def _formula(name: str, ndim: int) -> Formula:
    if ndim != 2:
        return Formula(measures(ndim)[name], width=2 * ndim)
    if name == "area":
        return Formula(_area)
    measure = intersection if name == "intersection" else _METRICS[name]
    return Formula(either_way(measure), if_ordered=measure)


def _measure(formula: Formula, a: Array, b: Array, aligned: bool, offset: int) -> Array:
    pairwise = not as_bool("aligned", aligned)
    a = as_boxes("a", a, ndim=1 + pairwise, width=formula.width)
    b = as_boxes("b", b, ndim=1 + pairwise, width=formula.width)
    return apply(formula, a, b, as_offset(offset), pairwise=pairwise)


@promotes
@op(a=Role.DIRECT, b=Role.DIRECT, pairwise=True, results=paired, stacks=("a", "b"))
def box_iou(
    a: Array,
    b: Array,
    *,
    metric: str = "iou",
    aligned: bool = False,
    offset: int = 0,
    ndim: int = 2,
) -> Array:
    """Measure the overlap of every box in `a` with every box in `b`.

    Differentiable in both. Never waits for the GPU.

    Parameters
    ----------
    a, b : array, shapes (..., N, 4) and (..., M, 4)
        Rows ``(x1, y1, x2, y2)``, with the corners in either order. Batch axes broadcast.
    metric : {"iou", "ios", "ioa", "giou", "diou", "ciou"}
        The intersection over the union, the smaller area, or the area of `a`; or generalized,
        distance or complete IoU, the last only in 2-D. A ratio whose denominator is 0 counts as 0.
    aligned : bool
        Measure row i of `a` against row i of `b` only. The shapes (..., 4) then broadcast.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.
    ndim : {1, 2, 3}
        1 is for intervals ``(start, end)``, and 3 for rows ``(x1, y1, z1, x2, y2, z2)``.

    Returns
    -------
    array, shape (..., N, M), or (..., N) if `aligned`
        In the wider float dtype of the two. NaN where a box holds NaN.

    Examples
    --------
    >>> a, b = [[0, 0, 4, 4]], [[0, 0, 2, 2], [2, 0, 6, 4]]
    >>> jo.box_iou(a, b).round(3)
    array([[0.25 , 0.333]])
    >>> jo.box_iou(a, b, metric="ios")
    array([[1. , 0.5]])
    """
    formula = _formula(one_of("metric", metric, _METRICS), as_ndim(ndim, metric))
    return _measure(formula, a, b, aligned, offset)


@op("a", "b", narrow=None, results=paired, stacks=("a", "b"))
def box_intersection(
    a: Array, b: Array, *, aligned: bool = False, offset: int = 0, ndim: int = 2
) -> Array:
    """The area that each box in `a` shares with each box in `b`.

    Takes and returns shapes as `box_iou` does; half precision gives float32. Differentiable in
    both arguments. Never waits for the GPU.

    Examples
    --------
    >>> jo.box_intersection([[0, 0, 4, 4]], [[0, 0, 2, 2], [5, 5, 6, 6]])
    array([[4., 0.]])
    """
    return _measure(_formula("intersection", as_ndim(ndim)), a, b, aligned, offset)


@op("boxes", narrow=None, results=lambda boxes: floats(boxes, rows_of(boxes)), stacks=("boxes",))
def box_area(boxes: Array, *, offset: int = 0, ndim: int = 2) -> Array:
    """The area, length or volume of each box. Differentiable. Never waits for the GPU.

    Parameters
    ----------
    boxes : array, shape (..., 4)
        Rows ``(x1, y1, x2, y2)``, with the corners in either order.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.
    ndim : {1, 2, 3}
        1 is for intervals ``(start, end)``, and 3 for rows ``(x1, y1, z1, x2, y2, z2)``.

    Returns
    -------
    array, shape (...)
        float32 for half precision, float64 for integers.

    Examples
    --------
    >>> jo.box_area([[0, 0, 4, 2], [3, 3, 0, 0]])
    array([8., 9.])
    """
    formula = _formula("area", as_ndim(ndim))
    return apply(formula, as_boxes("boxes", boxes, width=formula.width), None, as_offset(offset))


@promotes
@op(a=Role.DIRECT, b=Role.DIRECT, pairwise=True, results=paired, stacks=("a", "b"))
def rotated_box_iou(a: Array, b: Array, *, aligned: bool = False) -> Array:
    """The IoU of every rotated box in `a` with every one in `b`.

    Computed in float64 by a method that stays exact where edges nearly coincide. Differentiable
    in both arguments. Never waits for the GPU.

    Parameters
    ----------
    a, b : array, shapes (..., N, 5) and (..., M, 5)
        Rows ``(cx, cy, w, h, radians)``. The side of length w points along ``(cos, sin)``, so a
        positive angle turns clockwise in an image whose y points down.
    aligned : bool
        Measure row i of `a` against row i of `b` only. The shapes (..., 5) then broadcast.

    Returns
    -------
    array, shape (..., N, M), or (..., N) if `aligned`

    Examples
    --------
    >>> jo.rotated_box_iou([[0, 0, 2, 2, 0]], [[0, 0, 2, 2, np.pi / 4]]).round(4)
    array([[0.7071]])
    """
    return _measure(_ROTATED, a, b, aligned, 0)
