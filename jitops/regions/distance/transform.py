"""The distance transform, and the growing of labels by a distance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_axes, as_bool, as_real
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import sqrt
from jitops.regions.bits.planes import I64, U
from jitops.regions.bits.source import MASK
from jitops.regions.checks import check_labels
from jitops.regions.distance.envelope import limit_for, position_dtype, squared_distances, unit_of
from jitops.regions.grid.frames import frame_of, spacing_of


def _dtype_of(dtype: DTypeLike | None) -> np.dtype[Any]:
    try:
        wanted = np.dtype(np.float32 if dtype is None else dtype).newbyteorder("=")
    except TypeError:
        wanted = None
    if wanted is None or wanted.char not in "fd":
        raise TypeError(f"dtype must be NumPy's float32 or float64, got {dtype!r}")
    return wanted


@Each
def _finish(at: Any, squares: Any, unit: float, squared: bool) -> None:
    x = squares[at] if squared else sqrt(squares[at])
    if unit != 1:
        x = type(x)(np.float64(x) * unit * (unit if squared else 1.0))
    squares[at] = x


@Each
def _unravel(at: Any, positions: Any, out: Any, stride: int, n: int) -> None:
    position = I64(positions[at])
    out[at] = -1 if position < 0 else split(split(position, stride)[0], n)[1]


def _results(mask: Spec, axes: Any, return_indices: bool, dtype: Any) -> Any:
    distances = Spec(mask.shape, _dtype_of(dtype), constant=True)
    indices = Spec((len(as_axes(axes, mask.ndim, "axes")), *mask.shape), np.int32)
    return (distances, indices) if return_indices else distances


@op(mask=MASK, narrow=None, results=_results)
def distance_transform(
    mask: Array,
    *,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
    by_value: bool = False,
    squared: bool = False,
    return_indices: bool = False,
    dtype: DTypeLike | None = None,
) -> Any:
    """Return the exact Euclidean distance from each nonzero element to the nearest zero.

    The edge of the array is not background, so an image with no zero is infinite everywhere. The
    time is linear in the elements. Results, ties included, are the same to the last bit on both
    devices and in any layout. It does not wait for the GPU.

    Parameters
    ----------
    mask : array
        Any number of dimensions. Zeros have distance 0.
    spacing : float or sequence of float, optional
        The step along each spatial axis; by default 1.
    axes : int or sequence of int, optional
        The spatial axes, in the order that `spacing` and the indices follow. The others are a
        batch.
    by_value : bool
        Measure to the nearest element of any other value, which transforms all labels at once.
    squared : bool
        Return the squares of the distances.
    return_indices : bool
        Also return where the nearest element is.
    dtype : float32 or float64, optional
        The default is float32. Squares are rounded to it after each axis, which changes none below
        2**24 if the steps are 1.

    Returns
    -------
    distances : array
        Of the mask's shape.
    indices : array
        Only with `return_indices`: ``indices[k]``, of the mask's shape, is the coordinate along
        the `k`-th spatial axis, or -1 where the distance is infinite. It is int32, or int64 from
        2**31 elements on.

    Examples
    --------
    >>> jo.distance_transform(np.array([0, 1, 1, 2, 2, 2]), spacing=0.5)
    array([0. , 0.5, 1. , 1.5, 2. , 2.5], dtype=float32)
    >>> jo.distance_transform(np.array([0, 1, 1, 2, 2, 2]), by_value=True, return_indices=True)
    (array([0., 1., 1., 1., 2., 3.], dtype=float32), array([[0, 0, 3, 2, 2, 2]], dtype=int32))
    """
    frame, wanted, size = frame_of(mask, axes), _dtype_of(dtype), mask.size
    ndim, squared = len(frame.shape), as_bool("squared", squared)
    steps, indices = spacing_of(spacing, ndim), None
    if as_bool("return_indices", return_indices):
        indices = array_module(mask).empty((ndim, size), position_dtype(size))
    distances = squared_distances(
        frame.bits(mask),
        frame,
        steps,
        wanted,
        by_value=as_bool("by_value", by_value) and mask.dtype.kind != "b",
        nearest=indices[-1] if indices is not None and ndim else None,
    )
    _finish.run(size, 2, distances, unit_of(steps), squared)
    if indices is None:
        return frame.restore(distances)
    for axis, place in enumerate(frame.places):  # the last row holds the positions until its turn
        stride = math.prod(frame.shape[place + 1 :])
        _unravel.run(size, 8, indices[-1], indices[axis], stride, frame.shape[place])
    return frame.restore(distances), frame.restore(indices, (ndim,))


@Each
def _copy_nearest(at: Any, squares: Any, nearest: Any, labels: Any, out: Any, limit: Any) -> None:
    out[at] = labels[U(nearest[at]) if squares[at] <= limit else at]


@op(labels=Role.CONSTANT, results=lambda labels: labels)
def expand_labels(
    labels: Array,
    distance: float,
    *,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Give each zero within `distance` of a region the label of the nearest one.

    Regions never overwrite each other. Between equally near ones, the choice is the same on both
    devices and in any layout. The cost does not grow with `distance`. It does not wait for the GPU.

    Parameters
    ----------
    labels : array of integers
    distance : float
        Euclidean and inclusive. It may be infinite.
    spacing, axes : optional
        As in `distance_transform`.

    Examples
    --------
    >>> jo.expand_labels(np.array([4, 0, 0, 0, 0, 0, 0, 9, 2]), 2)
    array([4, 4, 4, 0, 0, 9, 9, 9, 2])
    """
    labels, distance = check_labels(labels), as_real("distance", distance, 0)
    frame, xp, size = frame_of(labels, axes), array_module(labels), labels.size
    steps = spacing_of(spacing, len(frame.shape))
    limit, dtype = limit_for(distance, steps)
    values, nearest = frame.bits(labels), xp.empty(size, position_dtype(size))
    squares = squared_distances(
        values, frame, steps, dtype, to_zeros=False, nearest=nearest, limit=limit
    )
    out = xp.empty(size, labels.dtype)
    _copy_nearest.run(size, 2, squares, nearest, values, out.view(values.dtype), limit)
    return frame.restore(out)
