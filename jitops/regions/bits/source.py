"""An image as packing reads it: its order, its values, and which of them are background."""

from __future__ import annotations

import functools
import math
import numbers
import sys
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import is_half, own_dtype
from jitops._core.calls.boundary import Role
from jitops._core.checks import as_real
from jitops._core.jit.compile import rule

IMAGE, MASK = Role.CONSTANT | Role.DIRECT | Role.KEEP_HALF, Role.CONSTANT | Role.DIRECT
# What the background is.
A_VALUE, NAN, NOTHING = range(3)
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
Source = tuple[Array, Any, int]
"""An image for packing: its flat values, the background in their dtype, and what that stands for.

Integers are viewed as unsigned, which halves the number of signatures.
"""


def as_numbers(x: Array) -> Array:
    """`x`, with booleans as 0 and 1. A view would not do: Pillow stores True as 255."""
    return x.astype(np.uint8) if x.dtype.kind == "b" else x


def as_background(name: str, value: Any) -> float | None:
    """`value` as None, an exact int or a float, which may be NaN."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if value is None or isinstance(value, numbers.Integral):
        return None if value is None else int(value)
    return math.nan if isinstance(value, float) and math.isnan(value) else as_real(name, value)


@functools.lru_cache(maxsize=256)
def _background(dtype: np.dtype[Any], value: float | None) -> tuple[Any, int]:
    if dtype.kind == "f":
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            value = None
        with np.errstate(over="ignore"):
            rounded = dtype.type(value or 0)
        if value is None or (np.isinf(rounded) and not math.isinf(value)):
            return rounded, NOTHING
        return rounded, NAN if math.isnan(value) else A_VALUE
    unsigned = UNSIGNED[dtype.itemsize].type
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if value is None or not low <= value <= high or value != int(value):
        return unsigned(0), NOTHING
    return unsigned(int(value) % (1 << 8 * dtype.itemsize)), A_VALUE


def source_of(image: Array, background: float | None) -> Source:
    """`image` for packing. A `background` that its dtype cannot hold matches nothing."""
    value, mode = _background(own_dtype(image), background)
    flat = dense(image if background == 0 else as_numbers(image)).ravel()
    if value.dtype.kind == "f":
        flat = flat.astype(np.float32) if flat.dtype == np.float16 else flat
        return flat, flat.dtype.type(value), mode
    return flat.view(value.dtype), value, mode


def zeros_in(x: Array) -> Array:
    """``x == 0``."""
    return (x.bits == 0) | (x.bits == 0x8000) if is_half(x) else x == 0


def runs_backwards(x: Array, first: int = 0) -> bool:
    """Whether the axes from `first` on are nearer to Fortran order than to C order."""
    if x.flags.c_contiguous:
        return False
    strides = [
        abs(s) for n, s in zip(x.shape[first:], x.strides[first:], strict=True) if n > 1 and s
    ]
    return len(strides) > 1 and strides[0] < strides[-1]


@rule
def is_foreground(x: Any, background: Any, mode: int) -> bool:
    return x != background if mode == A_VALUE else mode == NOTHING or x == x
