"""Memory layout and dtypes: what keeps the number of kernel signatures small."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import ndarray

from jitops._core.arrays.kinds import Array, array_module, detach, device_of, is_cupy
from jitops._core.devices import device_name, total_memory

SURE_TO_FIT = 1 << 25  # elements of an array too small to compare with the memory
_FLOAT64 = np.dtype(np.float64)


class TooLargeError(MemoryError, ValueError):
    """A result would not fit in the device's memory."""


class _Writable:
    """Presents a read-only array as writable, to kernels that only read it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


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
    if x.flags.c_contiguous:
        return True
    by_stride = sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True)
    return x.transpose(by_stride).flags.c_contiguous


def unexpanded(x: Array) -> Array:
    """The memory of a broadcast view, with length 1 on each axis that it only repeats."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None if stride else 1) for stride in x.strides)]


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


def require_memory(what: str, shape: tuple[int, ...], dtype: Any, like: Array) -> None:
    """Refuse an array that exceeds the whole memory of the device that `like` is on.

    Linux would grant it, and kill the process once it is filled.
    """
    if (count := math.prod(shape)) <= SURE_TO_FIT:
        return
    if (size := count * np.dtype(dtype).itemsize) > total_memory(device := device_of(like)):
        raise TooLargeError(
            f"{what} of shape {shape} would take {size / 2**30:,.1f} GiB, but "
            f"{device_name(device)} has {total_memory(device) / 2**30:,.1f} GiB"
        )


def empty(like: Array, shape: tuple[int, ...], dtype: Any, what: str = "the result") -> Array:
    """An uninitialised array on the device of `like`, for a result whose size the caller chose."""
    if math.prod(shape) > SURE_TO_FIT:
        require_memory(what, shape, dtype, like)
    return array_module(like).empty(shape, dtype)


def filled(like: Array, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
    """A small array of `value` on the device of `like`, in a quarter of the time of ``full``."""
    array = array_module(like).empty(shape, dtype)
    array.fill(value)
    return array


def _extent(x: Array) -> tuple[int, int]:
    reaches = [(n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)]
    first = x.data.ptr + sum(reach for reach in reaches if reach < 0)
    return first, first + sum(map(abs, reaches)) + x.itemsize


def may_overlap(a: Array, b: Array) -> bool:
    """``np.may_share_memory``. CuPy's sees nothing shared between two imports of one buffer."""
    if not (is_cupy(a) and is_cupy(b)):
        return device_of(a) == device_of(b) and np.may_share_memory(a, b)
    (start, end), (other_start, other_end) = _extent(a), _extent(b)
    return bool(a.size and b.size and start < other_end and other_start < end)


def sortable(x: Array) -> Array:
    """`x` with NaN in a form that sorts last. CuPy puts one with its sign bit set first."""
    return x if type(x) is ndarray or x.dtype.kind != "f" else np.where(x != x, np.nan, x)


def best_first(x: Array) -> Array:
    """The indices that sort the last axis downwards. Ties keep their order, and NaN comes last."""
    reverse = 0 - x if x.dtype.kind == "f" else ~x  # negating an integer could overflow
    return np.argsort(sortable(detach(reverse)), axis=-1, kind="stable")
