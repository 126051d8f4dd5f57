"""Images as streams of bits, 64 elements to a word: the rules that both devices share.

The stream ignores the ends of rows, so a thin image fills its words as well as a wide one. A *run*
is a stretch of foreground within one row whose elements are known to belong together.

``planes[w + 1]`` describes word `w`. Row 0 is zeros, and stands for what precedes the image.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.jit.compile import rule

U: Any = np.uint64
I64: Any = np.int64
ZERO, ONE, ALL = U(0), U(1), U(2**64 - 1)

# The columns of `planes`. BEFORE marks the elements whose left neighbour is foreground.
FOREGROUND, STARTS, BEFORE, SPARE = range(4)
# The columns of a table of links. From BANDS on, each four are the arguments of `band`.
DISTANCE, WIDE, END, BANDS = range(4)


def as_signed(word: int) -> int:
    """The signed integer with the same 64 bits, so that kernels get one type for any value."""
    return word - (1 << 64) if word >= 1 << 63 else word


@functools.lru_cache(maxsize=256)
def comb_of(period: int) -> int:
    """A word with every `period`-th bit set, as a signed integer."""
    return as_signed(sum(1 << bit for bit in range(0, 64, period)))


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
