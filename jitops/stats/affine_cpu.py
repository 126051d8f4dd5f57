"""``(x - centre) * scale + offset + g * gain`` over large images on the CPU, by channel.

The image is cut into long pieces, and coefficients are looked up once for each. With channels last
they are first repeated to span a piece, so three channels are as fast as a thousand.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import FUSE, rule
from jitops._core.loops.axes import SHORT
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.row_steps import row_map
from jitops._core.loops.rows import Rows

SMALL = 1 << 18  # up to this many elements, the table costs more than it saves
WIDTH = 512  # of a piece whose coefficients vary
HELD_WIDTH = 4096  # of one whose coefficients do not


class _Layout(NamedTuple):
    """The array is stretches of `length`, which take the `entries` of a table in turn."""

    entries: int
    length: int
    channels: int  # coefficients in an entry, which repeat along its stretch


_common_shape = functools.lru_cache(maxsize=256)(np.broadcast_shapes)


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, coefficients: Shape) -> _Layout | None:
    axes = [(own != 1, n) for n, own in zip(shape, coefficients, strict=True) if n != 1]
    sizes = [math.prod(n for _, n in same) for _, same in itertools.groupby(axes, lambda a: a[0])]
    if not 0 < len(sizes) <= 3:
        return None
    first, middle, last = (1, 1, *sizes)[-3:]
    if axes[-1][0]:
        return _Layout(first, middle * last, last) if middle >= SHORT else None
    return _Layout(middle, last, 1) if last >= 2 * SHORT else None


@rule
def _whole(values: Any, j: Any) -> Any:
    return values


@rule
def _element(values: Any, j: Any) -> Any:
    return values[j]


@functools.cache
def _pieces(inputs: int, varying: bool) -> Rows:
    # A held coefficient is read before the loop, whose stores might otherwise change it.
    take, read = (_whole, _element) if varying else (_element, _whole)

    @rule(fastmath=FUSE)
    def value(j: Any, x: Any, g: Any, centre: Any, scale: Any, offset: Any, gain: Any) -> Any:
        result = (x[j] - read(centre, j)) * read(scale, j) + read(offset, j)
        return g[j] * read(gain, j) + result if inputs == 2 else result

    write = row_map(value, (0, 1)[:inputs])

    @Rows
    def map_piece(task: int, team: Any, x: Any, g: Any, cut: Any, table: Any, out: Any) -> None:
        (length, width, pieces, entries), (centre, scale, offset, gain) = cut, table
        stretch, piece = divmod(task, pieces)
        at, k = stretch * length + piece * width, stretch % entries * (len(centre) // entries)
        own = take(centre[k:], 0), take(scale[k:], 0), take(offset[k:], 0), take(gain[k:], 0)
        write(team, out[at : at + min(width, length - piece * width)], (x[at:], g[at:], *own))

    return map_piece


@Variants
def suits_linear_map(x: Array, *coefficients: Array) -> bool:
    """Whether `linear_map` takes coefficients that broadcast like these."""
    if x.size <= SMALL or not x.flags.c_contiguous:
        return False
    return _layout(x.shape, _common_shape(*[c.shape for c in coefficients])) is not None


suits_linear_map.defcuda(lambda *_: False)  # `map_rule` is as fast there, and needs no table


def linear_map(x: Array, g: Array, *coefficients: Array) -> Array:
    """The map, given (centre, scale, offset), and a gain after them unless `g` is None."""
    shape = _common_shape(*[c.shape for c in coefficients])
    layout = _layout(x.shape, shape)
    assert layout is not None
    entries, length, channels = layout
    repeats = max(1, min(WIDTH, length // SHORT) // channels) if channels > 1 else 1
    table = []
    for each in coefficients:
        rows = dense(np.broadcast_to(each, shape)).reshape(entries, 1, channels)
        table.append(dense(np.broadcast_to(rows, (entries, repeats, channels))).ravel())
    width = repeats * channels if channels > 1 else min(length, HELD_WIDTH)
    pieces = -(-length // width)
    out, flat = array_module(x).empty(x.shape, x.dtype), dense(x).ravel()
    other, cut = flat if g is None else dense(g).ravel(), (length, width, pieces, entries)
    args = flat, other, cut, (*table[:3], table[-1]), out.ravel()
    loop = _pieces(1 if g is None else 2, channels > 1)
    loop.run(x.size // length * pieces, WIDTH, width, 1, *args)
    return out
