"""Numbering the regions of a Fortran-ordered image in C order, without transposing it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.jit.compile import kernel
from jitops._core.rules.scalar import lowest_bit, popcount
from jitops.regions.bits.planes import I64, ONE, STARTS, ZERO, U, low_bits
from jitops.regions.labeling.numbering import look_up


@kernel
def _find_firsts(planes: Any, table: Any, shape: Any, firsts: Any) -> None:
    """Lower each region's entry to its least position, with each image's axes reversed."""
    row, size = shape[-1], 1
    for axis in range(shape.size):
        size *= shape[axis]
    run, row_end, origin, step = ZERO, 0, 0, size // row
    for word in range(len(planes) - 1):
        starts = planes[U(word + 1), STARTS]
        while starts:
            at = 64 * word + lowest_bit(starts)
            if at >= row_end:
                rest, origin = at // row, 0
                row_end = (rest + 1) * row
                for axis in range(shape.size - 2, -1, -1):
                    origin, rest = origin * shape[axis] + rest % shape[axis], rest // shape[axis]
                origin += rest * size - (row_end - row) * step
            run += ONE
            firsts[table[run]] = min(U(firsts[table[run]]), U(origin + at * step))
            starts &= starts - ONE


@kernel
def _rank_firsts(firsts: Any, marks: Any, ranks: Any, size: int, counts: Any, unique: bool) -> None:
    """Replace each position by its rank, in its image unless `unique`. A bitmap sorts them."""
    for region in range(1, firsts.size):
        marks[U(firsts[region]) >> U(6)] |= ONE << (U(firsts[region]) & U(63))
    for word in range(1, marks.size):
        ranks[word] = I64(ranks[word - 1]) + popcount(marks[word - 1])
    done = 0
    for image in range(counts.size):
        end = (image + 1) * size
        last = I64(ranks[end >> 6]) + popcount(marks[end >> 6] & low_bits(end & 63))
        first = 0 if unique else done
        for region in range(done + 1, last + 1):
            word, bit = U(firsts[region]) >> U(6), I64(firsts[region]) & 63
            firsts[region] = I64(ranks[word]) + popcount(marks[word] & low_bits(bit + 1)) - first
        counts[image], done = last - done, last


def reorder(
    planes: np.ndarray,
    table: np.ndarray,
    regions: int,
    shape: tuple[int, ...],
    position_dtype: Any,
    counts: np.ndarray,
    unique: bool,
) -> None:
    """Renumber the runs' labels in `table` for the transposes of the images, which have `shape`.

    The labels come numbered through the whole stack. Unless `unique`, each image's then start at 1.
    """
    size, labels = math.prod(shape), table[1:]
    firsts = np.full(regions + 1, size * counts.size, position_dtype)
    _find_firsts(planes, table, np.array([n for n in shape if n > 1] or [1]), firsts)
    marks = np.zeros(len(planes), U)
    _rank_firsts(firsts, marks, np.zeros(marks.size, position_dtype), size, counts, unique)
    look_up(firsts, labels, labels)
