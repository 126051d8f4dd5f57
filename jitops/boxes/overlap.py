"""Areas and overlap measures."""

from __future__ import annotations

from typing import Any

from jitops._core.arrays.kinds import Array
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    floats,
)
from jitops._core.checks import as_bool, one_of
from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like
from jitops.boxes.arguments import as_boxes, as_offset, paired, rows_of
from jitops.boxes.formulas.formula import Formula
from jitops.boxes.formulas.mapping import apply
from jitops.boxes.formulas.rotated import rotated_iou
from jitops.boxes.formulas.upright import METRICS, area, corners, either_way, intersection


@rule
def _area(box: Any, _: Any, offset: Any) -> Any:
    return area(corners(box), like(box[0], offset))


def _upright(measure: Any) -> Formula:
    return Formula(either_way(measure), if_ordered=measure)


_AREA, _INTERSECTION = Formula(_area), _upright(intersection)
_ROTATED = Formula(rotated_iou, width=5, cost=16)
_METRICS = {name: _upright(function) for name, function in METRICS.items()}


def _measure(formula: Formula, a: Array, b: Array, aligned: bool, offset: int) -> Array:
    pairwise = not as_bool("aligned", aligned)
    a = as_boxes("a", a, ndim=1 + pairwise, width=formula.width)
    b = as_boxes("b", b, ndim=1 + pairwise, width=formula.width)
    return apply(formula, a, b, as_offset(offset), pairwise=pairwise)


@op("a", "b", results=paired, stacks=("a", "b"))
def box_iou(
    a: Array, b: Array, *, metric: str = "iou", aligned: bool = False, offset: int = 0
) -> Array:
    """Measure the overlap of every box in `a` with every box in `b`.

    Differentiable in both. Never waits for the GPU.

    Parameters
    ----------
    a, b : array, shapes (..., N, 4) and (..., M, 4)
        Rows ``(x1, y1, x2, y2)``, with the corners in either order. Batch axes broadcast.
    metric : {"iou", "ios", "giou", "diou", "ciou"}
        Intersection over union; intersection over the smaller area; or generalized, distance or
        complete IoU. A ratio whose denominator is 0 counts as 0.
    aligned : bool
        Measure row i of `a` against row i of `b` only. The shapes (..., 4) then broadcast.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.

    Returns
    -------
    array, shape (..., N, M), or (..., N) if `aligned`
        NaN where a box holds NaN.

    Examples
    --------
    >>> a, b = [[0, 0, 4, 4]], [[0, 0, 2, 2], [2, 0, 6, 4]]
    >>> jo.box_iou(a, b).round(3)
    array([[0.25 , 0.333]])
    >>> jo.box_iou(a, b, metric="ios")
    array([[1. , 0.5]])
    """
    return _measure(_METRICS[one_of("metric", metric, _METRICS)], a, b, aligned, offset)


@op("a", "b", narrow=None, results=paired, stacks=("a", "b"))
def box_intersection(a: Array, b: Array, *, aligned: bool = False, offset: int = 0) -> Array:
    """The area that each box in `a` shares with each box in `b`.

    Takes and returns shapes as `box_iou` does; half precision gives float32. Differentiable in
    both arguments. Never waits for the GPU.

    Examples
    --------
    >>> jo.box_intersection([[0, 0, 4, 4]], [[0, 0, 2, 2], [5, 5, 6, 6]])
    array([[4., 0.]])
    """
    return _measure(_INTERSECTION, a, b, aligned, offset)


@op("boxes", narrow=None, results=lambda boxes: floats(boxes, rows_of(boxes)), stacks=("boxes",))
def box_area(boxes: Array, *, offset: int = 0) -> Array:
    """The area of each box. Differentiable. Never waits for the GPU.

    Parameters
    ----------
    boxes : array, shape (..., 4)
        Rows ``(x1, y1, x2, y2)``, with the corners in either order.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.

    Returns
    -------
    array, shape (...)
        float32 for half precision, float64 for integers.

    Examples
    --------
    >>> jo.box_area([[0, 0, 4, 2], [3, 3, 0, 0]])
    array([8., 9.])
    """
    boxes = as_boxes("boxes", boxes)
    return apply(_AREA, boxes, None, as_offset(offset))


@op("a", "b", results=paired, stacks=("a", "b"))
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
