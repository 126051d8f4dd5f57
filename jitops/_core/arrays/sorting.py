"""One order of sorting for NumPy and CuPy."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from jitops._core.arrays.kinds import Array, detach


def sortable(x: Array) -> Array:
    """`x` with NaN in a form that sorts last. CuPy puts one with its sign bit set first."""
    return x if type(x) is ndarray or x.dtype.kind != "f" else np.where(x != x, np.nan, x)


def best_first(x: Array) -> Array:
    """The indices that sort the last axis downwards. Ties keep their order, and NaN comes last."""
    reverse = 0 - x if x.dtype.kind == "f" else ~x  # negating an integer could overflow
    if type(reverse) is ndarray:
        return reverse.argsort(-1, "stable")
    return np.argsort(sortable(detach(reverse)), axis=-1, kind="stable")
