"""Partial results that several reductions share, and how two of them become one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, as_array
from jitops._core.rules.moments import merged_variances
from jitops.dask.arguments import Shape

_FAR = 2.0**16  # a squared mean of this many variances costs a merge 8 of its 53 bits


class Moments(NamedTuple):
    """Float64 arrays that broadcast together, and are 0 where nothing was seen.

    The mean is ``pivot + drift``. One float would round away the differences between the chunks'
    means, which under a large common offset are a part of the variance.
    """

    weight: Array
    pivot: Array  # always finite
    drift: Array
    var: Array

    def mean(self, missing: Any = np.nan) -> Array:
        return np.where(self.weight == 0, missing, self.pivot + self.drift)

    def variance(self, correction: float = 0, missing: Any = np.nan) -> Array:
        corrected = self.var * (self.weight / (self.weight - correction))
        return np.where(self.weight <= correction, missing, corrected)


def finite(x: Array) -> Array:
    """`x`, with 0 for what is infinite or NaN."""
    return np.where(np.isfinite(x), x, 0)


def moments_from(
    x: Array, weight: Array, mean: Array, var: Array, around: Callable[[Array], Any]
) -> Moments:
    """The `Moments` of a chunk `x`, given in float64.

    ``around(pivots)`` measures the mean and the variance of the `deviations` from `pivots`. It is
    called only if `x` has digits that `mean` lacks, and they matter.
    """
    pivot = finite(mean)
    drift = mean - pivot
    if x.dtype.itemsize == 8 and bool((pivot * pivot > _FAR * var).any()):
        drift, var = around(pivot)
    seen = weight != 0
    return Moments(weight, pivot, np.where(seen, drift, 0), np.where(seen, var, 0))


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Around the pivot of the heavier part."""
    first = a.weight >= b.weight
    mine, *heavy = (np.where(first, x, y) for x, y in zip(a, b, strict=True))
    theirs, *light = (np.where(first, y, x) for x, y in zip(a, b, strict=True))
    whole = merged_variances(heavy, np.where(mine == 0, 1, mine), light, theirs)
    return Moments(mine + theirs, *whole)


class Extremum(NamedTuple):
    value: Array
    position: Array  # flat, in the whole array; -1 where nothing was seen


def merge_extrema(beats: Any, a: Extremum, b: Extremum) -> Extremum:
    """The first NaN wins, else the first of the best. `beats` is ``np.less`` or ``np.greater``."""
    nan_a, nan_b = a.value != a.value, b.value != b.value
    tie = (a.value == b.value) | (nan_a & nan_b)
    better = np.where(tie, b.position < a.position, nan_b | beats(b.value, a.value))
    takes = (b.position >= 0) & (better | (a.position < 0))
    return Extremum(np.where(takes, b.value, a.value), np.where(takes, b.position, a.position))


def position_of(coordinates: Any, origin: Shape, shape: Shape, like: Array) -> Array:
    """The flat positions in an array of `shape` of `coordinates` within the chunk at `origin`."""
    positions = np.zeros_like(like, dtype=np.int64)
    for coordinate, start, size in zip(coordinates, origin, shape, strict=True):
        positions = positions * size + (coordinate + start)
    return positions


def finished(x: Array, dtype: Any) -> Array:
    """A copy of `x` in the dtype of the result."""
    return as_array(x).astype(dtype)
