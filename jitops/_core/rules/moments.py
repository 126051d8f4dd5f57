"""The arithmetic of means and variances. A *scatter* is a sum of squared deviations."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import select

f64 = np.float64
_ROUNDING = 2.0**-50


@rule
def usable(pivot: Any) -> Any:
    """`pivot` as a float64, or 0 for one that would turn every deviation into NaN."""
    return f64(pivot) if abs(f64(pivot)) < np.inf else f64(0)


@rule
def long_difference(x: Any, pivot: float) -> float:
    """``x - pivot`` without first rounding a 64-bit integer."""
    high, low = f64(x >> type(x)(32)), f64(x & type(x)(2**32 - 1))
    return (high * 2.0**32 - pivot) + low


@rule
def mean_and_scatter(pivot: Any, linear: Any, squares: Any, count: Any) -> Any:
    """The mean, and the sum of squared deviations from it, given the sums around `pivot`."""
    drift = linear / count
    scatter = squares - linear * drift
    if squares == np.inf and abs(linear) < np.inf:
        scatter = squares
    elif scatter <= _ROUNDING * squares:
        scatter = f64(0)
    return pivot + drift, scatter


@rule
def variance_of_sums(linear: Any, squares: Any, count: Any, correction: Any) -> Any:
    """Given the sums around any pivot. It is NaN unless `count` exceeds the `correction`."""
    scatter = mean_and_scatter(f64(0), f64(linear), f64(squares), f64(count))[1]
    return scatter / (count - correction) if count > correction else f64(np.nan)


@rule
def merged(a: Any, mine: Any, b: Any, theirs: Any) -> Any:
    """The pairwise update of Chan, Golub and LeVeque, on (pivot, mean less it, scatter).

    `mine` and `theirs` are the weights. With a pivot from the data, a large common offset costs no
    accuracy.
    """
    gap, share = (b[0] - a[0]) + (b[1] - a[1]), theirs / (mine + theirs)
    return a[0], a[1] + gap * share, a[2] + (b[2] + (gap * share) * (gap * mine))


@rule
def merged_variances(a: Any, mine: Any, b: Any, theirs: Any) -> Any:
    """Like `merged` with variances for scatters, and means that may be infinite. Arrays will do."""
    mine, theirs = mine / (mine + theirs), theirs / (mine + theirs)
    pivot, drift, var = merged((a[0], a[1], a[2] * mine), mine, (b[0], b[1], b[2] * theirs), theirs)
    average = a[1] * mine + ((b[0] - a[0]) + b[1]) * theirs
    return pivot, select(abs(drift) < np.inf, drift, average), var
