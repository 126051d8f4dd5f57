"""Dilation by a structure, as the union of shifted copies of an image's plane of bits.

A structure is taken apart into *bars*, stretches along the last axis. They are added from the
longest to the shortest, and the union so far is smeared by the difference in length after each.
So a word of the result costs a few operations for each bar, whatever its length.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops.regions.bits.pack import pack_word
from jitops.regions.bits.planes import ALL, FOREGROUND, I64, ONE, ZERO, U, as_signed
from jitops.regions.bits.source import A_VALUE
from jitops.regions.bits.words import other_than, unpack
from jitops.regions.grid.neighbours import piece_at, pieces_of, sizes_of

# The columns of a table of bars: the flat offset of the first element and its step along the last
# axis, the other steps in the fields of `_fields`, and how much longer it is than the next.
_OFFSET, _SHIFT, _STEPS, _SMEAR = range(4)
_MARGIN = 2  # words before and after a plane, which a window may load but does not use


class Bars(NamedTuple):
    """A structure, for images of one shape."""

    table: np.ndarray
    sizes: tuple[int, ...]  # of the images
    widths: tuple[int, ...]


def _fields(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The bits for each coordinate of a row, so that one addition moves them all.

    The top bit of a field is set beforehand, and is lost if the coordinate becomes negative.
    """
    widths = tuple((size - 1).bit_length() + 2 if size > 1 else 0 for size in sizes[:-1])
    if sum(widths) > 63:
        raise ValueError(f"axes must name fewer spatial axes, got images of shape {sizes}")
    return widths


def bars_of(steps: np.ndarray, shape: tuple[int, ...]) -> Bars:
    """The bars that cover `steps`, a row of distinct coordinates for each element."""
    sizes = sizes_of(shape)
    widths = _fields(sizes)
    steps = np.pad(steps, ((0, 0), (len(sizes) - len(shape), 0)))
    steps = steps[(abs(steps) < sizes).all(1)]
    steps = steps[np.lexsort(steps.T[::-1])]
    begins, places = np.ones(len(steps), bool), np.arange(len(steps))
    begins[1:] = (np.diff(steps, axis=0) != [0] * len(widths) + [1]).any(1)
    (heads,) = ((places - np.maximum.accumulate(places * begins)) % 64 == 0).nonzero()
    lengths = np.diff(heads, append=len(steps))
    order = np.argsort(-lengths, kind="stable")
    firsts, lengths = steps[heads[order]], lengths[order]
    columns = (
        firsts @ [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))],
        firsts[:, -1],
        firsts[:, :-1] @ [1 << sum(widths[axis + 1 :]) for axis in range(len(widths))],
        -np.diff(lengths, append=1),
    )
    return Bars(np.ascontiguousarray(np.stack(columns, 1), np.int64), sizes, widths)


@Each
def _pack_cpu(word: Any, plane: Any, values: Any, zero: Any) -> None:
    at = 64 * I64(word)
    plane[word + U(_MARGIN)] = other_than(values, at, min(64, values.size - at), zero)


@Each
def _pack_cuda(word: Any, planes: Any, values: Any, zero: Any) -> None:
    pack_word(I64(word), planes, values, zero, A_VALUE, False, 1, 0, False)


@Variants
def _plane_of(values: Array, words: int) -> Array:
    plane = array_module(values).empty(words + 2 * _MARGIN, U)
    _pack_cpu.run(words, 8, plane, values, values.dtype.type(0))
    return plane


@_plane_of.defcuda
def _(values: Array, words: int) -> Array:
    planes = array_module(values).empty((words + 2 * _MARGIN, 4), U)
    _pack_cuda.run(words, 8, planes[_MARGIN - 1 :], values, values.dtype.type(0))
    return planes[:, FOREGROUND].copy()


@rule
def _room(line: int, sizes: Any, widths: Any) -> tuple[int, int, int]:
    """The rows before and after a row along each axis, as fields, and those fields' top bits."""
    before = after = tops = place = I64(0)
    for axis in range(len(widths) - 1, -1, -1):
        line, at = split(line, sizes[axis])
        before, after = before | at << place, after | (sizes[axis] - 1 - at) << place
        place += widths[axis]
        tops |= I64(1) << place >> 1
    return before | tops, after | tops, tops


@rule
def _joined(low: Any, high: Any, shift: Any) -> Any:
    """The 64 bits from `shift` on, which is below 64."""
    return low >> shift | high << ONE << (U(63) - shift)


@rule
def _inside(first: int, row: int) -> Any:
    """Which of the 64 columns from `first` on are in a row. Unlike `low_bits`, it vectorizes."""
    lo, hi = max(-first, 0), min(row - first, 64)
    return ALL >> U(64 - hi & 63) & ALL << U(lo & 63) if lo < hi else ZERO


@Each
def _unite(
    piece: Any, plane: Any, unions: Any, bars: Any, sizes: Any, widths: Any, cut: Any, flip: int
) -> None:
    """Each word of a row has its own union of 128 columns, whose lower half is the result."""
    line, lo, hi = piece_at(piece, cut)
    row, (before, after, tops) = sizes[len(sizes) - 1], _room(line, sizes, widths)
    lows, highs, own = unions[0], unions[1], line * cut[0]
    for word in range(own + lo, own + hi):
        lows[U(word)] = highs[U(word)] = ZERO
    for bar in range(len(bars)):
        steps, column = bars[U(bar), _STEPS], bars[U(bar), _SHIFT]
        if (before + steps) & (after - steps) & tops == tops:
            at = line * row + bars[U(bar), _OFFSET]
            first, shift = (at >> 6) + _MARGIN, U(at & 63)
            for word in range(max(lo, (-column >> 6) - 1), min(hi, (row - column + 63) >> 6)):
                middle = plane[U(first + word + 1)]
                near = _joined(plane[U(first + word)], middle, shift) ^ U(flip)
                far = _joined(middle, plane[U(first + word + 2)], shift) ^ U(flip)
                lows[U(own + word)] |= near & _inside(column + 64 * word, row)
                highs[U(own + word)] |= far & _inside(column + 64 * word + 64, row)
        rest, done = bars[U(bar), _SMEAR], I64(1)
        while rest:
            by = min(rest, done)
            for word in range(own + lo, own + hi):
                low, high = lows[U(word)], highs[U(word)]
                lows[U(word)], highs[U(word)] = (
                    low | _joined(low, high, U(by)),
                    high | high >> U(by),
                )
            rest, done = rest - by, done + by


@Each
def _spread_out(piece: Any, words: Any, out: Any, cut: Any, flip: int) -> None:
    line, lo, hi = piece_at(piece, cut)
    first = line * ((cut[0] + 63) >> 6)
    for column in range(lo, hi, 64):
        word = (words[0, U(first + (column >> 6))] ^ U(flip)) >> U(column & 63)
        unpack(out, line * cut[0] + column, min(64, hi - column), word)


def shifted_union(values: Array, bars: Bars, of_zeros: bool) -> Array:
    """Whether some step leads to a nonzero element; or with `of_zeros`, whether none to a zero.

    `values` is flat and not empty. Steps that leave an image lead to neither.
    """
    xp, row, flip = array_module(values), bars.sizes[-1], as_signed(int(ALL)) * of_zeros
    rows, across = values.size // row, (row + 63) >> 6
    plane, words = _plane_of(values, (values.size + 63) >> 6), xp.empty((2, rows * across), U)
    count, cut = pieces_of(values, rows, across, 64)
    cost = 8 * cut[1] * (len(bars.table) + 1)
    _unite.run(count, cost, plane, words, xp.asarray(bars.table), *bars[1:], cut, flip)
    out = xp.empty(values.size, np.bool_)
    count, cut = pieces_of(values, rows, row, 4096)
    _spread_out.run(count, 8 + cut[1] // 8, words, out.view(np.uint8), cut, flip)
    return out
