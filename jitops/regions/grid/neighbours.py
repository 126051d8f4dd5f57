"""Steps to the neighbours of an element in a flat array, and pieces of rows to take them from.

An element's *sides* have a bit for each border of its image that it lies on. A *link* is a step
that can be taken unless one of its `BLOCKERS` is among them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import split
from jitops.regions.bits.planes import I64
from jitops.regions.labeling.links import Step, steps_within

# The columns of a table of links. SHIFT is the step along the last axis; TAG is the user's.
OFFSET, BLOCKERS, SHIFT, TAG = range(4)
ROW_ENDS = 3  # the sides of the last axis
_MOST_AXES = 31


def sizes_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An image's `shape` for a kernel, so that up to three dimensions share one build."""
    return (1,) * (3 - len(shape)) + shape


def side(axis: int, ndim: int, upper: bool) -> int:
    return 1 << 2 * (ndim - 1 - axis) + upper


@rule
def sides_of(position: int, sizes: Any) -> int:
    sides = I64(0)
    for k in range(len(sizes)):
        size = sizes[len(sizes) - 1 - k]
        position, at = split(position, size)
        sides |= (I64(at == 0) | I64(at == size - 1) << 1) << 2 * k
    return sides


def links_along(steps: Iterable[tuple[Step, int]], shape: tuple[int, ...]) -> np.ndarray:
    """The table for pairs of a step, of at most 1 along each axis, and its tag."""
    if (ndim := len(shape)) > _MOST_AXES:
        raise ValueError(f"axes must name at most {_MOST_AXES} spatial axes, got {ndim}")
    rows = [
        (
            sum(move * math.prod(shape[axis + 1 :]) for axis, move in enumerate(step)),
            sum(side(axis, ndim, move > 0) for axis, move in enumerate(step) if move),
            step[-1],
            tag,
        )
        for step, tag in steps
    ]
    return np.array(rows, np.int64).reshape(-1, 4)


def steps_inside(shape: tuple[int, ...], rank: int) -> list[Step]:
    """The steps along at most `rank` axes that an image has room for, rising."""
    axes = tuple(axis for axis, size in enumerate(shape) if size > 1)
    return sorted(steps_within(rank, axes, len(shape)))


@functools.lru_cache(maxsize=256)
def links_within(shape: tuple[int, ...], rank: int) -> np.ndarray:
    """The table of all `steps_inside`, each tagged with the number of axes that it moves along."""
    return links_along([(s, len(s) - s.count(0)) for s in steps_inside(shape, rank)], shape)


@Variants
def _span(like: Array, wanted: int) -> int:
    return wanted


_span.defcuda(lambda like, wanted: 1)


def cut_rows(rows: int, row: int, span: int) -> tuple[int, tuple[int, int, int]]:
    """The number of pieces of at most `span` elements, and what `piece_at` needs to find one."""
    parts = -(-row // span)
    return rows * parts, (row, span, parts)


def pieces_of(like: Array, rows: int, row: int, span: int) -> tuple[int, tuple[int, int, int]]:
    """`cut_rows` on the CPU, where a loop over a piece vectorizes; single elements on CUDA."""
    return cut_rows(rows, row, min(_span(like, span), row))


@rule
def piece_at(number: Any, cut: Any) -> tuple[int, int, int]:
    """A piece's row, its first column, and the column after its last."""
    row, span, parts = cut
    line, part = split(I64(number), parts)
    return line, part * span, min(part * span + span, row)


@rule
def columns_for(links: Any, link: int, sides: int, lo: int, hi: int, row: int) -> tuple[int, int]:
    """Those of the columns `lo` to `hi` of a row with `sides` from which a link can be taken."""
    if sides & links[link, BLOCKERS] & ~ROW_ENDS:
        return lo, lo
    return max(lo, -links[link, SHIFT]), min(hi, row - links[link, SHIFT])
