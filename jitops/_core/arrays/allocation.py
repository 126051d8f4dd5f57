"""New arrays on the device of another, refused if they cannot fit."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module, device_of
from jitops._core.devices import device_name, total_memory

SURE_TO_FIT = 1 << 25  # elements of an array too small to compare with the memory


class TooLargeError(MemoryError, ValueError):
    """A result would not fit in the device's memory."""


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
    return (np if type(like) is np.ndarray else array_module(like)).empty(shape, dtype)


def filled(like: Array, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
    """A small array of `value` on the device of `like`, in a quarter of the time of ``full``."""
    array = (np if type(like) is np.ndarray else array_module(like)).empty(shape, dtype)
    array.fill(value)
    return array
