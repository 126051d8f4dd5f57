"""The check that indices are in range, which reads the data and so takes a kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.calls.transfer import is_set
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import map_ranges
from jitops._core.loops.elementwise import sum_rule

_UNSIGNED: dict[Any, Any] = {np.dtype(np.int32): np.uint32, np.dtype(np.int64): np.uint64}


@kernel
def _largest_in(lo: int, hi: int, x: Any) -> Any:
    best = x[np.uint64(lo)]
    for i in range(lo, hi):
        best = max(best, x[np.uint64(i)])
    return best


@Variants
def largest(x: Array) -> int:
    """The maximum of a flat, dense array of integers that is not empty."""
    return int(max(map_ranges(_largest_in, x.size, x.size // 2, x)))


largest.defcuda(lambda x: int(x.max()))


@rule
def _is_outside(index: Any, n: int) -> Any:
    return np.int64((index < 0) | (index >= n))


@Variants
def _any_outside(ids: Array, n: int) -> bool:
    # Read as unsigned, a negative id is larger than any other.
    return largest(ids.view(_UNSIGNED[ids.dtype])) >= min(n, 1 << 8 * ids.itemsize - 1)


_any_outside.defcuda(
    lambda ids, n: is_set(sum_rule(_is_outside, ids.shape, np.int64, ids, n, result=np.int64))
)


def out_of_range(name: str, n: int, value: int) -> IndexError:
    return IndexError(f"{name} must be in [0, {n}), got {value}")


def require_in_range(name: str, index: Array, n: int) -> None:
    """Refuse an array of integers with one outside ``[0, n)``, naming the first."""
    ids = as_ids(index)
    if ids.size and _any_outside(ids, n):
        first = int(((ids < 0) | (ids >= np.int64(n))).argmax())
        position = tuple(map(int, np.unravel_index(first, index.shape)))
        where = f"[{', '.join(map(str, position))}]" if position else ""
        raise out_of_range(name + where, n, int(index[position]))


def as_ids(index: Array) -> Array:
    """Integers as a flat, dense array of int32 or int64. Those beyond int64 become negative."""
    return dense(index, None if index.dtype in _UNSIGNED else np.int64).ravel()
