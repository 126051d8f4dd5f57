"""The dtype of a label image, and the replacing of its labels."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.compile import kernel
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array
from jitops._core.threads import run_ranges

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


@kernel
def _look_up(lo: int, hi: int, table: Any, labels: Any, out: Any) -> None:
    for at in range(np.uint64(lo), np.uint64(hi)):
        out[at] = table[np.uint64(labels[at])]


@Variants
def look_up(table: Array, labels: Array, out: Array = None) -> Array:
    """``table[labels]`` for dense `labels` that are all within it. `out` may be `labels`."""
    out = np.empty(labels.shape, table.dtype) if out is None else out
    run_ranges(_look_up, labels.size, 2 * labels.size, table, labels.ravel(), out.ravel())
    return out


@look_up.defcuda
def _look_up_cuda(table: Array, labels: Array, out: Array = None) -> Array:
    return table.take(labels, out=out)
