"""How arrays lie in memory. Kernels take one layout, which keeps their signatures few."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from jitops._core.arrays.kinds import Array, device_of, is_cupy, memory_order


class _Writable:
    """Presents a read-only array as writable, to kernels that only read it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = interface = array.__array_interface__  # a new dict
        interface["data"] = interface["data"][0], False


def dense(x: Array, dtype: Any = None) -> Array:
    """`x` as a kernel input: C-contiguous, aligned and of `dtype`. It is copied only if need be.

    Numba would compile a read-only array separately, so the result always claims to be writable.
    Never write to it or return it.
    """
    if type(x) is not ndarray:
        return x.astype(x.dtype if dtype is None else dtype, order="C", copy=False)
    flags = x.flags
    if dtype is None or x.dtype == dtype:
        if flags.carray:
            return x
        if flags.c_contiguous and flags.aligned and x.size:
            return np.asarray(_Writable(x))
    return np.array(x, dtype=dtype, order="C")


def is_permuted_dense(x: Array) -> bool:
    """Whether `x` is C-contiguous in some order of its axes."""
    return bool(x.flags.c_contiguous or x.transpose(memory_order(x)).flags.c_contiguous)


def dense_in_order(x: Array) -> Array:
    """`dense` with the axes in the order that they have in memory."""
    order = memory_order(x)
    return dense(x.transpose(order)).transpose([*map(order.index, range(x.ndim))])


def unexpanded(x: Array) -> Array:
    """The memory of a broadcast view, with length 1 on each axis that it only repeats."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None if stride else 1) for stride in x.strides)]


def extent(x: Array) -> tuple[int, int]:
    """The address of the first byte of `x`, and that after its last."""
    if isinstance(x, ndarray):
        return np.lib.array_utils.byte_bounds(x)
    reaches = [(n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)]
    first = x.data.ptr + sum(reach for reach in reaches if reach < 0)
    return first, first + sum(map(abs, reaches)) + x.itemsize


def may_overlap(a: Array, b: Array) -> bool:
    """``np.may_share_memory``. CuPy's sees nothing shared between two imports of one buffer."""
    if not (is_cupy(a) and is_cupy(b)):
        return device_of(a) == device_of(b) and np.may_share_memory(a, b)
    (start, end), (other_start, other_end) = extent(a), extent(b)
    return bool(a.size and b.size and start < other_end and other_start < end)
