"""The dtypes of results, and conversions to them."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array

_FLOAT64 = np.dtype(np.float64)


def float_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a float result: the widest float among `dtypes`, or float64 if there is none."""
    best = None
    for dtype in dtypes:
        if dtype.kind == "f" and (best is None or dtype.itemsize > best.itemsize):
            best = dtype
    return _FLOAT64 if best is None else best


def cast(x: Array, dtype: Any) -> Array:
    """`x`, an array or a Variable, in `dtype`; `x` itself if it already is."""
    return x if x.dtype == dtype else x.astype(dtype)


def as_float(x: Array) -> Array:
    """`x` if it holds floats, else a float64 copy."""
    return x if x.dtype.kind == "f" else x.astype(_FLOAT64)
