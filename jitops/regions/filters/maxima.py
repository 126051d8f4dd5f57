"""Local maxima, from the highest value in a box about each element.

The box grows along one axis at a time. A pass multiplies its width by up to ``_TAPS + 1``, so the
cost follows the logarithm of the distance, and never the data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.unwidened import own_dtype, result_like
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import as_int, as_real, item_of, require_shape
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops.regions.bits.planes import U
from jitops.regions.bits.source import IMAGE, as_numbers
from jitops.regions.grid.frames import as_mask, frame_of, mask_bytes
from jitops.regions.grid.neighbours import piece_at, pieces_of

_TAPS = 6  # on each side, in one pass
_SPAN = 2048


@rule
def _higher(top: Any, x: Any) -> Any:
    return x if x > top else top  # a NaN takes no part


@rule
def _raise(tops: Any, values: Any, lo: int, hi: int, away: int) -> None:
    for at in range(lo, hi):
        tops[U(at)] = _higher(tops[U(at)], values[U(at + away)])


@rule
def _top_about(values: Any, at: int, gap: int, back: int, ahead: int, lowest: Any) -> Any:
    """The highest of the `values` that are each `gap` away, up to so far `back` and `ahead`."""
    top = _higher(lowest, values[U(at)])
    for tap in range(1, _TAPS + 1):
        top = _higher(top, values[U(at - min(tap * gap, back))])
        top = _higher(top, values[U(at + min(tap * gap, ahead))])
    return top


@rule
def _middle(lo: int, hi: int, size: int, reach: int) -> tuple[int, int]:
    """The part of a piece that is at least `reach` from both ends."""
    start = min(max(lo, reach), hi)
    return start, max(min(hi, size - reach), start)


@Each
def _widen(piece: Any, values: Any, tops: Any, cut: Any, gap: int, reach: int, lowest: Any) -> None:
    """Take the highest of the `values` that are each `gap` away, up to `reach`, within a slab."""
    slab, lo, hi = piece_at(piece, cut)
    first, (start, stop) = slab * cut[0], _middle(lo, hi, cut[0], reach)
    for at in range(first + start, first + stop):
        tops[U(at)] = _top_about(values, at, gap, reach, reach, lowest)
    for begin, end in ((lo, start), (stop, hi)):
        for at in range(first + begin, first + end):
            tops[U(at)] = _higher(lowest, values[U(at)])
        away = 0 if begin < end else reach
        while away < reach:
            away = min(away + gap, reach)
            _raise(tops, values, first + begin, first + min(end, cut[0] - away), away)
            _raise(tops, values, first + max(begin, away), first + end, -away)


@Each
def _hide(at: Any, values: Any, mask: Any, out: Any, lowest: Any) -> None:
    x = values[at]
    out[at] = x if mask[at] else lowest


@Each
def _mark(
    piece: Any, values: Any, tops: Any, mask: Any, out: Any, cut: Any, reach: int, least: Any
) -> None:
    """The last pass, of at most `_TAPS` steps along a row, whose box is compared and not stored."""
    line, lo, hi = piece_at(piece, cut)
    first, (start, stop) = line * cut[0], _middle(lo, hi, cut[0], reach)
    for at in range(first + start, first + stop):
        out[U(at)] = values[U(at)] >= _top_about(tops, at, 1, reach, reach, least)
    for begin, end in ((lo, start), (stop, hi)):
        for k in range(begin, end):
            top = _top_about(tops, first + k, 1, min(reach, k), min(reach, cut[0] - 1 - k), least)
            out[U(first + k)] = values[U(first + k)] >= top
    for at in range(first + lo, first + hi if len(mask) else first):
        out[U(at)] &= mask[U(at)] != 0


def _least_above(threshold: Any, dtype: np.dtype[Any]) -> Any:
    """The lowest value of `dtype` above `threshold`; None if there is none."""
    if dtype.kind == "f":
        if threshold is None:
            return -math.inf
        with np.errstate(over="ignore"):
            rounded = dtype.type(as_real("threshold", threshold))
            return None if rounded == np.inf else np.nextafter(rounded, dtype.type(np.inf))
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if threshold is None:
        return low
    exact = item_of(threshold)
    exact = exact if type(exact) is int else as_real("threshold", threshold)
    return None if exact >= high else low if exact < low else math.floor(exact) + 1


def _distances_of(min_distance: Any, ndim: int) -> list[int]:
    if not isinstance(min_distance, tuple | list) and getattr(min_distance, "ndim", 0) != 1:
        return [as_int("min_distance", min_distance, minimum=0)] * ndim
    if len(min_distance) != ndim:
        raise ValueError(
            f"min_distance must be one integer or {ndim}, one for each axis, got {min_distance}"
        )
    return [as_int("min_distance", each, minimum=0) for each in min_distance]


def _box_tops(
    values: Array, inside: Array, shape: tuple[int, ...], distances: Sequence[int]
) -> Array:
    size, dtype = values.size, values.dtype
    lowest = dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min)
    tops, spare = values, None
    if inside.size:
        tops = result_like(values, (size,), dtype)
        _hide.run(size, 1, values, inside, tops, lowest)
    for axis, (n, distance) in enumerate(zip(shape, distances, strict=True)):
        stride, done = math.prod(shape[axis + 1 :]), 0
        count, cut = pieces_of(values, size // (n * stride), n * stride, _SPAN)
        # Taps as far apart as the box so far is wide on one side leave no gap at an end.
        while (reach := min(_TAPS * (done + 1), min(distance, n - 1) - done)) > 0:
            wider = result_like(values, (size,), dtype) if spare is None else spare
            _widen.run(
                count, 2 * cut[1], tops, wider, cut, (done + 1) * stride, reach * stride, lowest
            )
            tops, spare, done = wider, None if tops is values else tops, done + reach
    return tops


@op(image=IMAGE, mask=Role.CONSTANT, narrow=None, results=as_mask)
def local_maxima(
    image: Array,
    *,
    min_distance: int | Sequence[int] = 1,
    threshold: float | None = None,
    mask: Array = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Mark the elements that no other within `min_distance` exceeds.

    Equal elements do not suppress each other, so `label` makes one marker of a flat top. A flat
    background is marked too, unless `threshold` or `mask` excludes it. A NaN is never marked and
    suppresses nothing. It does not wait for the GPU.

    Parameters
    ----------
    image : array
        Any number of dimensions.
    min_distance : int or sequence of int
        How far to look along every spatial axis, or along each: the window is a box.
    threshold : number, optional
        Only elements above it are marked.
    mask : array, optional
        Of the image's shape. Elements where it is 0 take no part.
    axes : int or sequence of int, optional
        The spatial axes. The others are a batch.

    Returns
    -------
    array of bool

    Examples
    --------
    >>> jo.local_maxima(np.array([1, 0, 3, 3, 0, 2, 0]), threshold=1).astype(int)
    array([0, 0, 1, 1, 0, 1, 0])
    """
    frame, xp, image = frame_of(image, axes), array_module(image), as_numbers(image)
    distances = frame.arranged(_distances_of(min_distance, len(frame.shape)))
    least = _least_above(threshold, own_dtype(image))
    if mask is not None:
        require_shape("mask", mask, image.shape, "the image")
    if least is None or not image.size:
        return xp.zeros(image.shape, np.bool_)
    values = frame.flat(image.astype(np.float32) if image.dtype == np.float16 else image)
    inside, out = mask_bytes(frame, mask, values), xp.empty(values.size, np.bool_)
    shape, (*others, across) = frame.shape or (1,), distances or (0,)
    reach = min(across, _TAPS) if shape[-1] > 4 * _TAPS else 0  # a row's ends are not vectorized
    tops = _box_tops(values, inside, shape, (*others, across - reach))
    row = shape[-1] if reach else values.size
    count, cut = pieces_of(values, values.size // row, row, _SPAN)
    least = values.dtype.type(least)
    _mark.run(count, 2 * cut[1], values, tops, inside, out.view(np.uint8), cut, reach, least)
    return frame.restore(out)
