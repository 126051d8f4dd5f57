"""Images as streams of bits, 64 elements to a word: the rules that both devices share.

The stream ignores the ends of rows, so a thin image fills its words as well as a wide one. A *run*
is a stretch of foreground within one row whose elements are known to belong together.

``planes[w + 1]`` describes word `w`. Row 0 is zeros, and stands for what precedes the image.
"""

from __future__ import annotations

import functools
import math
import numbers
import sys
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.checks import as_real
from jitops._core.jit.compile import rule

U: Any = np.uint64
I64: Any = np.int64
ZERO, ONE, ALL = U(0), U(1), U(2**64 - 1)

# The columns of `planes`. BEFORE marks the elements whose left neighbour is foreground.
FOREGROUND, STARTS, BEFORE, SPARE = range(4)
# The columns of a table of links. From BANDS on, each four are the arguments of `band`.
DISTANCE, WIDE, END, BANDS = range(4)
# What the background is.
A_VALUE, NAN, NOTHING = range(3)

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


Source = tuple[Array, Any, int]
"""An image for packing: its flat values, the background in their dtype, and what that stands for.

Integers are viewed as unsigned, which halves the number of signatures.
"""


def as_signed(word: int) -> int:
    """The signed integer with the same 64 bits, so that kernels get one type for any value."""
    return word - (1 << 64) if word >= 1 << 63 else word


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
    value, mode = _background(image.dtype, background)
    flat = dense(image if background == 0 else as_numbers(image)).ravel()
    if type(value) is np.float16:
        return flat.astype(np.float32), np.float32(value), mode
    return flat.view(value.dtype), value, mode


def runs_backwards(x: Array, first: int = 0) -> bool:
    """Whether the axes from `first` on are nearer to Fortran order than to C order."""
    if x.flags.c_contiguous:
        return False
    strides = [
        abs(s) for n, s in zip(x.shape[first:], x.strides[first:], strict=True) if n > 1 and s
    ]
    return len(strides) > 1 and strides[0] < strides[-1]


@functools.lru_cache(maxsize=256)
def comb_of(period: int) -> int:
    """A word with every `period`-th bit set, as a signed integer."""
    return as_signed(sum(1 << bit for bit in range(0, 64, period)))


@rule
def is_foreground(x: Any, background: Any, mode: int) -> bool:
    return x != background if mode == A_VALUE else mode == NOTHING or x == x


@rule
def low_bits(count: int) -> Any:
    """A word with its lowest `count` bits set. `count` may be any integer."""
    return ALL if count >= 64 else (ONE << U(max(count, 0))) - ONE


@rule
def band_from(phase: int, period: int, width: int, comb: int) -> Any:
    """The bits `k` for which ``(phase + k) % period < width``; `comb` is ``comb_of(period)``."""
    head = low_bits(width - phase)
    if period - phase >= 64:
        return head
    teeth = U(comb) << U(period - phase)
    return head | ((teeth << U(width) if width < 64 else ZERO) - teeth)


@rule
def band(position: int, period: int, width: int, comb: int) -> Any:
    return band_from(I64(U(position) % U(period)), period, width, comb)


@rule
def inside(links: Any, link: int, word: int) -> Any:
    """The elements of a word from which a link does not leave the image."""
    mask = ALL
    for at in range(BANDS, links[link, END], 4):
        position = 64 * word + links[link, at]
        mask &= band(position, links[link, at + 1], links[link, at + 2], links[link, at + 3])
    return mask


@rule
def window(planes: Any, plane: int, position: int) -> Any:
    """The 64 bits of a plane from `position` on, which is at least -64."""
    row, shift = U((position >> 6) + 1), U(position & 63)
    return (planes[row, plane] >> shift) | (planes[row + ONE, plane] << ONE << (U(63) - shift))


@rule
def contacts(planes: Any, word: int, distance: int, wide: int) -> tuple[Any, Any, Any]:
    """Where the runs of a word first touch the runs that lie `distance` elements earlier.

    With ``j = i - distance``, bit `i` of the three masks stands for the pairs ``(i, j)``,
    ``(i, j - 1)`` and ``(i - 1, j)``. The last two are corners, which only a `wide` link has.
    """
    row, there = U(word + 1), 64 * word - distance
    ours, our_starts = planes[row, FOREGROUND], planes[row, STARTS]
    theirs, their_starts = window(planes, FOREGROUND, there), window(planes, STARTS, there)
    facing = ours & theirs & (our_starts | their_starts)
    if not wide:
        return facing, ZERO, ZERO
    left = our_starts & window(planes, BEFORE, there) & (their_starts | ~theirs)
    right = their_starts & planes[row, BEFORE] & (our_starts | ~ours)
    return facing, left, right
