"""When one box suppresses another, and the cheap test that rules out nearly every pair.

Each box has a *core*, an upright rectangle chosen so that two boxes whose cores do not meet cannot
overlap by more than the threshold. Searches go by cores; the exact measure has the last word.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import cos, like, sin
from jitops.boxes.formulas.formula import reader
from jitops.boxes.formulas.rotated import half_extents, rotated_iou
from jitops.boxes.formulas.solid import measures
from jitops.boxes.formulas.upright import METRICS, corners, either_way, ordered, sides

ROTATED = "rotated"
_MARGIN = 1e-4  # of a side: far more than rounding can add to an overlap
_NOWHERE, _EVERYWHERE = 1.0, -1.0  # insets of boxes that can suppress nothing, and anything


class Criterion(NamedTuple):
    """A box goes when its overlap is above `bound`. The boxes' dtype holds the numbers exactly.

    They are Python's floats, which Numba takes several times faster than NumPy's.
    """

    metric: str
    bound: float
    offset: float
    inset: float  # the part of a side, at each end, that is outside the core


def in_dimensions(metric: str, ndim: int) -> str:
    """The name by which the kernels know a metric."""
    return metric if ndim == 2 else f"{metric} {ndim}"


def width_of(metric: str) -> int:
    """The number of values in a box."""
    return 5 if metric == ROTATED else 2 * int(metric.partition(" ")[2] or 2)


@functools.lru_cache(maxsize=256)
def criterion(
    metric: str, threshold: float, inclusive: bool, offset: int, dtype: np.dtype[Any]
) -> Criterion:
    number = dtype.type
    bound = number(threshold)
    if inclusive:
        bound = np.nextafter(bound, number(-1)) if bound else -np.finfo(dtype).tiny
    if not 0 <= bound < 1:
        inset = _EVERYWHERE if bound < 0 else _NOWHERE
    elif metric.startswith(("ios", ROTATED)):
        inset = 0.0
    else:
        # IoU > t means I > t / (1 + t) * (A + B). The intersection is no taller than either box,
        # so its width exceeds that part of the two widths' sum. The other metrics are below IoU.
        inset = max(threshold / (1 + threshold) - _MARGIN, 0.0)
    return Criterion(metric, float(bound), float(offset), float(number(inset)))


@rule
def in_precision(boxes: Any, numbers: Any) -> Any:
    """The three numbers of a `Criterion` in the dtype of the flat `boxes`."""
    return like(boxes[0], numbers[0]), like(boxes[0], numbers[1]), like(boxes[0], numbers[2])


@rule
def _upright_core(box: Any, offset: Any, inset: Any) -> Any:
    box = corners(box)
    width, height = sides(box, offset)
    dx = dy = like(inset, 0)
    if 1e-30 < width * height < 1e37:  # elsewhere an area is too coarse for the argument above
        dx, dy = inset * width, inset * height
    core = box[0] + dx, box[1] + dy, box[2] + (offset - dx), box[3] + (offset - dy)
    return core, width * height > 0


@rule
def _interval_core(box: Any, offset: Any, inset: Any) -> Any:
    core, has_length = _upright_core(
        (box[0], like(inset, 0), box[1], like(inset, 1)), offset, inset
    )
    return (core[0], like(inset, 0), core[2], like(inset, 0)), has_length


@rule
def _cuboid_core(box: Any, offset: Any, inset: Any) -> Any:
    """That of its shadow on the first two axes."""
    (width, height), (near, far) = (
        sides(corners(box[:2] + box[3:5]), offset),
        ordered(box[2], box[5]),
    )
    volume = width * height * (far - near + offset)
    inset = inset if 1e-30 < volume < 1e37 else like(inset, 0)
    return _upright_core(box[:2] + box[3:5], offset, inset)[0], volume > 0


@rule
def _rotated_core(box: Any, offset: Any, inset: Any) -> Any:
    x, y, w, h, turn = half_extents(box)
    c, s = abs(cos(turn)) + _MARGIN, abs(sin(turn)) + _MARGIN
    dx, dy = w * c + h * s, w * s + h * c
    core = like(inset, x - dx), like(inset, y - dy), like(inset, x + dx), like(inset, y + dy)
    return core, w * h > 0 and math.isfinite(x + y + dx + dy)


@functools.cache
def core_rule(width: int) -> Callable[..., Any]:
    """A rule ``(flat boxes, row, offset, inset)`` for a core as ``(x1, y1, x2, y2)``."""
    outline = {2: _interval_core, 4: _upright_core, 5: _rotated_core, 6: _cuboid_core}[width]
    read = reader(width)

    @rule
    def core(boxes: Any, row: int, offset: Any, inset: Any) -> Any:
        bounds, has_area = outline(read(boxes, width * row, 1), offset, inset)
        far = like(inset, math.inf)
        if inset == _EVERYWHERE:
            return -far, -far, far, far
        # An empty core keeps a pile of zero boxes, a common padding, from being compared in pairs.
        return bounds if has_area and inset != _NOWHERE else (far, far, -far, -far)

    return core


@functools.cache
def overlap_rule(metric: str) -> Callable[..., Any]:
    """A rule ``(flat boxes, row, other row, offset)`` for the exact overlap."""
    read = reader(width := width_of(metric))
    if width == 4:
        measure = either_way(METRICS[metric])
    else:
        measure = rotated_iou if metric == ROTATED else measures(width // 2)[metric.split()[0]]

    @rule
    def overlap(boxes: Any, row: int, other: int, offset: Any) -> Any:
        return measure(read(boxes, width * row, 1), read(boxes, width * other, 1), offset)

    return overlap


@rule
def cores_meet(a: Any, b: Any) -> Any:
    return (a[0] <= b[2]) & (b[0] <= a[2]) & (a[1] <= b[3]) & (b[1] <= a[3])


@rule
def holds_nan(boxes: Any, row: int, width: int) -> Any:
    found = False
    for k in range(row * width, (row + 1) * width):
        found |= math.isnan(boxes[np.uint64(k)])
    return found


@rule
def precedes(score: Any, index: Any, other_score: Any, other_index: Any) -> Any:
    """The order of candidates: the better score first, and then the lower index."""
    return (score > other_score) | ((score == other_score) & (index < other_index))


@rule
def better(a: Any, b: Any) -> Any:
    """Of two pairs (score, index), the one that `precedes` the other."""
    return b if precedes(b[0], b[1], a[0], a[1]) else a
