"""The target of each anchor, for training a detector."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_bool, as_real
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import cuda
from jitops._core.jit.threads import run_ranges, threads_for
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import larger, like
from jitops.boxes.arguments import as_box_list, require_finite
from jitops.boxes.formulas.formula import reader
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.formulas.upright import corners, iou
from jitops.boxes.suppression.kernels.criterion import cores_meet
from jitops.boxes.suppression.kernels.simd_cpu import on_stack

BACKGROUND, IGNORED = -1, -2
_TILE = 256  # anchors that a thread holds by column, with two more columns for what it finds
_TABLE = 6 * _TILE
_read = reader(4)


@rule
def _verdict(target: int, best: Any, favoured: bool, limits: Any) -> int:
    if favoured or best >= like(best, limits[0]):
        return target
    return IGNORED if best >= like(best, limits[1]) else BACKGROUND


@rule
def _load_tile(table: Any, anchors: Any, start: int, size: int) -> Any:
    """Fill the first four columns, repeating the last anchor; return the box around them all."""
    for i in range(_TILE):
        box = corners(_read(anchors, 4 * (start + min(i, size - 1)), 1))
        table[i], table[_TILE + i], table[2 * _TILE + i], table[3 * _TILE + i] = box
    x1 = y1 = x2 = y2 = like(anchors[0], -np.inf)
    for i in range(_TILE):
        a, b, c, d = _read(table, i, _TILE)
        x1, y1, x2, y2 = larger(x1, -a), larger(y1, -b), larger(x2, c), larger(y2, d)
    return -x1, -y1, x2, y2


@kernel
def _peaks_in_parts(lo: int, hi: int, anchors: Any, targets: Any, peaks: Any) -> None:
    """Each row of `peaks` gets the highest IoU of each target within one part of the anchors."""
    table, n, nothing = on_stack(anchors, _TABLE), len(anchors) // 4, like(anchors[0], -0.0)
    for part in range(lo, hi):
        for start in range(part * _TILE, n, len(peaks) * _TILE):
            around = _load_tile(table, anchors, start, min(_TILE, n - start))
            for j in range(peaks.shape[1]):
                target = corners(_read(targets, 4 * j, 1))
                if cores_meet(around, target):
                    peak = peaks[part, j]
                    for i in range(_TILE):
                        peak = larger(peak, iou(_read(table, i, _TILE), target, nothing))
                    peaks[part, j] = peak


@kernel
def _match_tiles(
    lo: int, hi: int, anchors: Any, targets: Any, peaks: Any, limits: Any, out: Any
) -> None:
    table, chosen = on_stack(anchors, _TABLE), on_stack(out, _TILE)
    best, favours, nothing = 4 * _TILE, 5 * _TILE, like(anchors[0], -0.0)
    for start in range(lo * _TILE, hi * _TILE, _TILE):
        size = min(_TILE, len(out) - start)
        around = _load_tile(table, anchors, start, size)
        for i in range(_TILE):
            table[best + i] = table[favours + i] = chosen[i] = 0
        for j in range(len(targets) // 4):
            target, peak = corners(_read(targets, 4 * j, 1)), nothing
            if not cores_meet(around, target):
                continue
            for part in range(len(peaks)):
                peak = max(peak, peaks[part, j])
            peak = peak if peak > 0 else like(peak, np.nan)
            # Maxima and sums, since a conditional store becomes a masked one, which is slow on AMD.
            for i in range(_TILE):
                value, before = iou(_read(table, i, _TILE), target, nothing), table[best + i]
                chosen[i] = max(chosen[i], j if value > before else 0)
                table[best + i] = larger(before, value)
                table[favours + i] += like(value, value == peak)
        for i in range(size):
            out[u64(start + i)] = _verdict(
                chosen[i], table[best + i], table[favours + i] > 0, limits
            )


@Each
def _raise_peaks(i: Any, anchors: Any, targets: Any, peaks: Any) -> None:
    anchor = corners(_read(anchors, 4 * i64(i), 1))
    for j in range(len(peaks)):
        value = iou(anchor, corners(_read(targets, 4 * j, 1)), like(anchor[0], 0))
        if value > 0 and value > peaks[j]:  # a peak only rises, so a stale one costs only time
            cuda.atomic.max(peaks, j, value)


@Each
def _match_anchor(i: Any, anchors: Any, targets: Any, peaks: Any, limits: Any, out: Any) -> None:
    anchor = corners(_read(anchors, 4 * i64(i), 1))
    chosen, best, favoured = 0, like(anchor[0], 0), False
    for j in range(len(targets) // 4):
        value = iou(anchor, corners(_read(targets, 4 * j, 1)), like(best, 0))
        if value > best:
            chosen, best = j, value
        if value > 0 and len(peaks) and value == peaks[j]:
            favoured = True
    out[i] = _verdict(chosen, best, favoured, limits)


@Variants
def _match(anchors: Array, targets: Array, keep_best: bool, limits: Any, out: Array) -> None:
    work = out.size * (8 + targets.size // 8)
    parts = threads_for(work) if keep_best else 0
    peaks = array_module(out).zeros((parts, targets.size // 4), anchors.dtype)
    if keep_best:
        run_ranges(_peaks_in_parts, parts, work, anchors, targets, peaks)
    run_ranges(_match_tiles, -(-out.size // _TILE), work, anchors, targets, peaks, limits, out)


@_match.defcuda
def _match_cuda(anchors: Array, targets: Array, keep_best: bool, limits: Any, out: Array) -> None:
    peaks = array_module(out).zeros(targets.size // 4 * keep_best, anchors.dtype)
    if keep_best:
        _raise_peaks.run(out.size, targets.size, anchors, targets, peaks)
    _match_anchor.run(out.size, targets.size, anchors, targets, peaks, limits, out)


@op(
    anchors=Role.CONSTANT | Role.DIRECT,
    targets=Role.CONSTANT,
    results=lambda anchors: Spec(anchors.shape[:1], np.int64),
)
def match_boxes(
    anchors: Array,
    targets: Array,
    high: float,
    low: float | None = None,
    *,
    keep_best: bool = False,
) -> Array:
    """Give each anchor the target that it overlaps most, as Faster R-CNN and RetinaNet do.

    It builds no matrix of anchors by targets. Waits for the GPU once, to check the boxes.

    Parameters
    ----------
    anchors, targets : array, shapes (N, 4) and (M, 4)
        Rows ``(x1, y1, x2, y2)``, with the corners in either order.
    high : float
        In [0, 1]. An anchor is matched if its highest IoU is at least this.
    low : float, optional
        At most `high`, which is the default. An anchor under it is background.
    keep_best : bool
        Also match each anchor that has some target's highest IoU, unless that is 0. It gets its
        own best target, which may be another one.

    Returns
    -------
    array of int64, shape (N,)
        The row of the target, the first among equals; -1 for background, which is all anchors if
        there are no targets; or -2 for an anchor between `low` and `high`, which a loss ignores.

    Raises
    ------
    ValueError
        If a box is not finite. The message names the row.

    Examples
    --------
    >>> anchors = [[0, 0, 10, 10], [0, 0, 10, 4], [20, 0, 30, 10], [40, 0, 50, 10]]
    >>> targets = [[0, 0, 10, 9], [20, 0, 22, 2]]
    >>> jo.match_boxes(anchors, targets, 0.7, 0.3)
    array([ 0, -2, -1, -1])
    >>> jo.match_boxes(anchors, targets, 0.7, 0.3, keep_best=True)
    array([ 0, -2,  1, -1])
    """
    # No targets often come as ``[]``, which must not decide the dtype.
    dtype = float_dtype(anchors.dtype, *[targets.dtype] * bool(targets.size))
    anchors, targets = as_box_list("anchors", anchors), as_box_list("targets", targets)
    high, keep_best = as_real("high", high, 0, 1), as_bool("keep_best", keep_best)
    limits = high, high if low is None else as_real("low", low, 0, high)
    require_finite(anchors=anchors, targets=targets)
    if not (len(anchors) and len(targets)):
        return filled(anchors, (len(anchors),), BACKGROUND, np.int64)
    out = array_module(anchors).empty(len(anchors), np.int64)
    _match(dense(anchors, dtype).ravel(), dense(targets, dtype).ravel(), keep_best, limits, out)
    return out
