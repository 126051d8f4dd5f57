"""Anchor boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.dtypes import as_float, cast, float_dtype
from jitops._core.arrays.kinds import Array, array_module, detach
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Count,
    Spec,
    floats,
)
from jitops._core.checks import as_int, as_positive
from jitops.boxes.arguments import as_boxes, as_offset


def _as_factors(name: str, values: Array, dtype: np.dtype[np.generic]) -> Array:
    if values.ndim > 1:
        raise ValueError(f"{name} must be a number or a list of them, got shape {values.shape}")
    if np.count_nonzero((values > 0) & np.isfinite(values)) < values.size:
        raise ValueError(f"{name} must be finite and above 0, got {detach(values)}")
    return cast(values, dtype).reshape(-1, 1, 1)


def _base_results(ratios: Spec, scales: Spec) -> Spec:
    count = math.prod(ratios.shape) * math.prod(scales.shape)
    return Spec((count, 4), float_dtype(ratios.dtype, scales.dtype))


@op("ratios", "scales", cpu_plans=False, results=_base_results)
def base_anchors(size: float, ratios: Array, scales: Array, *, offset: int = 0) -> Array:
    """The anchors of one cell: a box for each aspect ratio and scale, centred on the cell.

    Waits for the GPU if `ratios` and `scales` are on one.

    Parameters
    ----------
    size : float
        The side of the cell ``(0, 0, size, size)``.
    ratios : array, shape (R,)
        Heights over widths.
    scales : array, shape (S,)
        An anchor's area is ``(size * scale) ** 2``.
    offset : {0, 1}
        1 gives the anchors of py-faster-rcnn, which rounds each ratio's sides to whole pixels
        before scaling them and has the width ``x2 - x1 + 1``.

    Returns
    -------
    array, shape (R * S, 4)
        Rows ``(x1, y1, x2, y2)``; the scale changes fastest.

    Examples
    --------
    >>> jo.base_anchors(16, [1, 4], [2])
    array([[ -8.,  -8.,  24.,  24.],
           [  0., -24.,  16.,  40.]])
    """
    size, offset = as_positive("size", size), as_offset(offset)
    dtype = float_dtype(ratios.dtype, scales.dtype)
    ratios, scales = _as_factors("ratios", ratios, dtype), _as_factors("scales", scales, dtype)
    widths = size / np.sqrt(ratios)
    widths = np.rint(widths) if offset else widths
    heights = np.rint(widths * ratios) if offset else widths * ratios
    halves = (np.concatenate([widths, heights], 2) * scales[:, 0] - offset) / 2
    return np.concatenate([-halves, halves], 2).reshape(-1, 4) + (size - offset) / 2


def _grid_results(base: Spec, height: Any, width: Any) -> Spec:
    traced = isinstance(height, Spec) or isinstance(width, Spec)
    rows = Count("give height and width as ints") if traced else height * width * base.shape[0]
    return floats(base, (rows, 4))


@op("base", cpu_plans=False, results=_grid_results)
def grid_anchors(
    base: Array, stride: float | tuple[float, float], height: int, width: int
) -> Array:
    """Repeat a cell's anchors over a feature map. Differentiable. Never waits for the GPU.

    Parameters
    ----------
    base : array, shape (A, 4)
        The anchors of the first cell, as from `base_anchors`.
    stride : float, or a pair of them
        The distance between cells; a pair is along y and then along x.
    height, width : int
        The numbers of cells.

    Returns
    -------
    array, shape (height * width * A, 4)
        In the order of an array of shape (height, width, A, 4).

    Examples
    --------
    >>> jo.grid_anchors([[0, 0, 4, 4]], 8, 1, 2)
    array([[ 0.,  0.,  4.,  4.],
           [ 8.,  0., 12.,  4.]])
    """
    base = as_float(as_boxes("base", base))
    if base.ndim != 2:
        raise ValueError(f"base must have shape (A, 4), got shape {base.shape}")
    strides = stride if isinstance(stride, tuple | list) else (stride, stride)
    if len(strides) != 2:
        raise ValueError(f"stride must be a number or a pair of them, got {stride!r}")
    down, across = (as_positive("stride", step) for step in strides)
    height, width = as_int("height", height, minimum=0), as_int("width", width, minimum=0)
    require_memory("the anchors", (height, width, len(base), 4), base.dtype, base)
    xp = array_module(base)
    if height * width * len(base) == 0:
        return base[:0].copy()
    rows, line = xp.zeros((height, 1, 4), base.dtype), xp.zeros((width, 1, 4), base.dtype)
    rows[..., 1::2] = (xp.arange(height) * down)[:, None, None]
    line[..., 0::2] = (xp.arange(width) * across)[:, None, None]
    return (rows[:, None] + (line + base)).reshape(-1, 4)
