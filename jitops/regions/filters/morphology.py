"""Binary morphology, by a ball or by any structure."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.op import op
from jitops._core.calls.transfer import to_host
from jitops._core.checks import as_real
from jitops.regions.bits.source import MASK
from jitops.regions.distance.envelope import limit_for, squared_distances, unit_of
from jitops.regions.filters.shifts import Bars, bars_of, shifted_union
from jitops.regions.grid.frames import Frame, as_mask, frame_of, spacing_of

_MOST_BARS = 128  # beyond which the distance transform is faster; see `Dilate` in the benchmarks
_ERODE, _DILATE = True, False


@functools.lru_cache(maxsize=64)
def _ball(frame: Frame, radius: float, spacing: tuple[float, ...]) -> Bars | None:
    """The elements that the distance transform puts within `radius`, unless they are too many."""
    unit, limit = unit_of(spacing), float(limit_for(radius, spacing)[0])
    sizes = [frame.shape[place] for place in frame.places]
    reach = [int(min(radius / step + 1, n - 1)) for step, n in zip(spacing, sizes, strict=True)]
    if math.prod(2 * each + 1 for each in reach) > 256 * _MOST_BARS:
        return None
    squares = np.zeros(())
    for each, step in zip(reach, spacing, strict=True):
        squares = squares[..., None] + np.square(np.arange(-each, each + 1) * (step / unit))
    steps = np.argwhere(squares <= limit) - np.array(reach, np.int64)
    bars = bars_of(steps[:, list(frame.arranged(range(len(sizes))))], frame.shape)
    return bars if len(bars.table) <= _MOST_BARS else None


def steps_in(structure: np.ndarray, ndim: int) -> np.ndarray:
    """The coordinates of a structure's elements from its centre, a row for each."""
    if structure.dtype.kind not in "biuf":
        raise TypeError(f"structure must hold booleans or numbers, got dtype {structure.dtype}")
    if structure.ndim != ndim or not structure.size:
        raise ValueError(
            f"structure must have {ndim} axes, one for each spatial axis, and not be empty, "
            f"got shape {structure.shape}"
        )
    return np.argwhere(structure) - np.array(structure.shape, np.int64) // 2


@functools.lru_cache(maxsize=16)
def _bars(frame: Frame, steps: bytes, count: int) -> Bars:
    table = np.frombuffer(steps, np.int64).reshape(count, len(frame.shape))
    return bars_of(table[:, list(frame.arranged(range(len(frame.shape))))], frame.shape)


def by_steps(values: Array, frame: Frame, steps: np.ndarray, erodes: bool) -> Array:
    """Erode or dilate the flat `values`, which are not empty, by the structure of `steps_in`."""
    steps = (steps if erodes else -steps).astype(np.int64, copy=False)
    return shifted_union(values, _bars(frame, steps.tobytes(), len(steps)), erodes)


def _by_ball(values: Array, frame: Frame, ball: tuple[float, Any], erodes: bool) -> Array:
    if (bars := _ball(frame, *ball)) is not None:
        return shifted_union(values, bars, erodes)
    limit, dtype = limit_for(*ball)
    squares = squared_distances(values, frame, ball[1], dtype, to_zeros=erodes, limit=limit)
    return squares > limit if erodes else squares <= limit


def _morph(mask: Array, radius: Any, structure: Any, spacing: Any, axes: Any, *turns: bool) -> Any:
    frame, radius = frame_of(mask, axes), as_real("radius", radius, 0)
    apply: Callable[[Array, Frame, Any, bool], Array]
    element: Any
    if structure is None:
        apply, element = _by_ball, (radius, spacing_of(spacing, len(frame.shape)))
    elif radius == 1 and spacing is None:
        apply, element = by_steps, steps_in(to_host("structure", structure), len(frame.shape))
    else:
        raise ValueError(
            "radius and spacing must not be given with a structure, which takes the place of their "
            f"ball, got radius={radius:g} and spacing={spacing}"
        )
    if not mask.size:
        return array_module(mask).empty(mask.shape, np.bool_)
    values = frame.bits(mask)
    for erodes in turns:
        result = apply(values, frame, element, erodes)
        values = result.view(np.uint8)
    return frame.restore(result)


@op(mask=MASK, narrow=None, results=as_mask)
def erode(
    mask: Array,
    radius: float = 1,
    *,
    structure: Array = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Keep the nonzero elements that have no zero within `radius`.

    The edge of the array erodes nothing. No radius costs more than a `distance_transform`, and a
    small one far less. It waits for the GPU only to read a `structure` that is there.

    Parameters
    ----------
    mask : array
        Any number of dimensions. Zeros are background.
    radius : float
        Of a Euclidean ball, inclusive. 1 reaches the face neighbours, and 1.5 a whole 3 x 3 square.
    structure : array, optional
        In place of the ball: its nonzero elements, about the one at ``shape // 2``. It has the
        spatial axes, of any sizes. It may be on either device, and is read on the host.
    spacing : float or sequence of float, optional
        The step along each spatial axis, in the unit of `radius`; by default 1.
    axes : int or sequence of int, optional
        The spatial axes, in the order that `structure` and `spacing` follow. The others are a
        batch.

    Returns
    -------
    array of bool

    Examples
    --------
    >>> jo.erode(np.array([1, 1, 0, 1, 1, 1, 0])).astype(int)
    array([1, 0, 0, 0, 1, 0, 0])
    """
    return _morph(mask, radius, structure, spacing, axes, _ERODE)


@op(mask=MASK, narrow=None, results=as_mask)
def dilate(
    mask: Array,
    radius: float = 1,
    *,
    structure: Array = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Mark the elements within `radius` of a nonzero one.

    With a `structure`, a copy of it is placed on each nonzero element, as in SciPy. The arguments,
    the cost and the wait for the GPU are those of `erode`.

    Examples
    --------
    >>> jo.dilate(np.array([0, 0, 0, 1, 0, 0, 0]), 2).astype(int)
    array([0, 1, 1, 1, 1, 1, 0])
    >>> jo.dilate(np.array([0, 0, 0, 1, 0, 0, 0]), structure=[0, 1, 1]).astype(int)
    array([0, 0, 0, 1, 1, 0, 0])
    """
    return _morph(mask, radius, structure, spacing, axes, _DILATE)


@op(mask=MASK, narrow=None, results=as_mask)
def opening(
    mask: Array,
    radius: float = 1,
    *,
    structure: Array = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Erode and then dilate, which removes what the ball or `structure` does not fit into.

    The arguments and the wait for the GPU are those of `erode`.

    Examples
    --------
    >>> jo.opening(np.array([0, 1, 0, 1, 1, 1, 0])).astype(int)
    array([0, 0, 0, 1, 1, 1, 0])
    """
    return _morph(mask, radius, structure, spacing, axes, _ERODE, _DILATE)


@op(mask=MASK, narrow=None, results=as_mask)
def closing(
    mask: Array,
    radius: float = 1,
    *,
    structure: Array = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Dilate and then erode, which fills the gaps that the ball or `structure` does not fit into.

    It removes nothing, not even at the edge. The arguments and the wait for the GPU are those of
    `erode`.

    Examples
    --------
    >>> jo.closing(np.array([1, 0, 1, 0, 0, 0, 1])).astype(int)
    array([1, 1, 1, 0, 0, 0, 1])
    """
    return _morph(mask, radius, structure, spacing, axes, _DILATE, _ERODE)
