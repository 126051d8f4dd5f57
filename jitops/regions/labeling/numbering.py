"""The dtype of a label image, and the replacing of its labels."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.loops.index import Each

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


@functools.cache
def capacity(dtype: np.dtype[Any] | None) -> int:
    """The highest label that `dtype` holds. None stands for the default, int32."""
    dtype = _INT32 if dtype is None else dtype
    return 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)


def dtype_for(count: int, wanted: np.dtype[Any] | None) -> np.dtype[Any]:
    """The dtype for labels up to `count`: the `wanted` one, or int32 unless that is too narrow."""
    if wanted is None:
        return _INT32 if count <= capacity(None) else _INT64
    if count > capacity(wanted):
        raise ValueError(
            f"the output's dtype must hold every label, got {wanted}, which is too narrow for "
            f"{count:,} regions"
        )
    return wanted


@Each
def _look_up(at: Any, table: Any, labels: Any, out: Any) -> None:
    out[at] = table[np.uint64(labels[at])]


def look_up(table: Array, labels: Array, out: Array) -> Array:
    """Fill `out` with ``table[labels]``. All are dense, and `out` may be `labels`."""
    _look_up.run(labels.size, 2, table, labels.ravel(), out.ravel())
    return out
