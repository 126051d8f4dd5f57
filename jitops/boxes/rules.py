"""Scalar rules for boxes."""

from __future__ import annotations

from typing import Any

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like
from jitops.boxes.formulas import upright
from jitops.boxes.formulas.steps import real

__all__ = ["iou"]


@rule
def _floats(box: Any) -> Any:
    return upright.corners((real(box[0]), real(box[1]), real(box[2]), real(box[3])))


@rule
def iou(a: Any, b: Any, offset: int = 0) -> float:
    """The intersection over union of two boxes, bit for bit as `jitops.box_iou` computes it.

    Parameters
    ----------
    a, b : tuple or 1-D array
        ``(x1, y1, x2, y2)``, with the corners in either order. Integers are computed in float64.
    offset : {0, 1}
        1 selects the legacy width ``x2 - x1 + 1``.

    Examples
    --------
    >>> import numba
    >>> @numba.njit
    ... def first_two(boxes):
    ...     return jo.rules.iou(boxes[0], boxes[1])
    >>> first_two(np.array([[0, 0, 2, 2], [0, 0, 2, 1]]))
    0.5
    """
    first = _floats(a)
    return upright.iou(first, _floats(b), like(first[0], offset))
