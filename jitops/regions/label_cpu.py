"""Labeling on the CPU: union-find over runs.

Runs are numbered from 1 in memory order, and a union keeps the lower number, so a region's root is
its first run. Threads join the runs within a strip each; the seams follow. One ordered pass then
numbers the roots, which makes the result independent of the strips.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.compile import kernel, rule
from jitops._core.scalar import lowest_bit, popcount
from jitops._core.threads import run_ranges
from jitops.regions.links import Plan
from jitops.regions.numbering import dtype_for
from jitops.regions.pack import in_strips, pack_strips
from jitops.regions.vectors import RUNS_AHEAD, paint_eight
from jitops.regions.words import (
    DISTANCE,
    FOREGROUND,
    ONE,
    SPARE,
    STARTS,
    UNSIGNED,
    WIDE,
    ZERO,
    Source,
    U,
    contacts,
    inside,
    low_bits,
    window,
)

NARROW_LIMIT = 2**32 - 16  # runs and positions below it are kept in 32 bits
_OVERREAD = 9  # entries after the last run that `paint_eight` may load


@rule
def _runs_before(planes: Any, position: int) -> Any:
    row = U((position >> 6) + 1)
    return planes[row, SPARE] + U(popcount(planes[row, STARTS] & low_bits(position & 63)))


@rule
def _unite(parent: Any, a: Any, b: Any) -> None:
    """Rem's algorithm with splicing: climb from whichever side has the higher parent."""
    above_a, above_b = U(parent[a]), U(parent[b])
    while above_a != above_b:
        a, b = (a, b) if above_a > above_b else (b, a)
        above_a, above_b = max(above_a, above_b), min(above_a, above_b)
        parent[a] = above_b
        if a == above_a:
            break
        a, above_a = above_a, U(parent[above_a])


@rule
def _join_word(
    planes: Any, parent: Any, links: Any, link: int, word: int, fresh: bool, values: Any
) -> None:
    """Follow one link from one word. If `fresh`, no run that starts there has been joined yet."""
    distance = links[link, DISTANCE]
    facing, left, right = contacts(planes, word, distance, links[link, WIDE])
    todo = facing | left | right
    if not todo:
        return
    todo &= inside(links, link, word)
    here, there = 64 * word, 64 * word - distance
    ours, our_base = planes[U(word + 1), STARTS], planes[U(word + 1), SPARE]
    theirs, their_base = window(planes, STARTS, there), _runs_before(planes, there)
    if values is not None:
        for side in range(3):
            pairs = todo & (facing if side == 0 else left if side == 1 else right)
            while pairs:
                bit = lowest_bit(pairs)
                i, j = bit - (side >> 1), bit - (side & 1)
                if values[U(here + i)] == values[U(there + j)]:
                    below = (ONE << U(bit)) - ONE
                    a = our_base + U(popcount(ours & (below if i < bit else below + below + ONE)))
                    b = U(popcount(theirs & (below if j < bit else below + below + ONE)))
                    _unite(parent, a, their_base + b)
                pairs &= pairs - ONE
        return
    if fresh and ours == theirs and ours == todo:  # the same runs again, as along upright edges
        for k in range(1, popcount(ours) + 1):
            parent[our_base + U(k)] = parent[their_base + U(k)]
        return
    while todo:
        upto = todo ^ (todo - ONE)
        _unite(parent, our_base + U(popcount(ours & upto)), their_base + U(popcount(theirs & upto)))
        todo &= todo - ONE


@kernel
def _join(
    lo: int,
    hi: int,
    first: int,
    last: int,
    seam: bool,
    planes: Any,
    parent: Any,
    row: int,
    links: Any,
    values: Any,
) -> None:
    """Join the runs of the strip of words `lo` to `hi`, which follow run `first` and end at `last`.

    Links that may reach an earlier strip's runs are left for a second call, the `seam`.
    """
    if not seam:
        for run in range(first + 1, last + 1):
            parent[U(run)] = run
        for word in range(lo, hi if first else lo):
            planes[U(word + 1), SPARE] += U(first)
    own = (64 * lo + row - 1) // row * row  # the first row that begins in the strip
    for link in range(len(links)):
        distance = links[link, DISTANCE]
        reaching = max(lo, distance >> 6)
        within = (own + distance + 63) >> 6 if lo else reaching
        for word in range(reaching if seam else within, min(within, hi) if seam else hi):
            _join_word(planes, parent, links, link, word, link == 0 and not seam, values)


@kernel
def _number(planes: Any, parent: Any, runs: int, size: int, counts: Any) -> int:
    """Replace each run's parent by its label; return the highest count of an image."""
    done, highest = 0, 0
    for image in range(counts.size):
        end = runs
        if image + 1 < counts.size:
            end = np.int64(_runs_before(planes, (image + 1) * (size // counts.size)))
        count = 0
        for run in range(done + 1, end + 1):
            above = parent[U(run)]
            count += np.int64(above) == run
            parent[U(run)] = count  # read back at once if the run is a root
            parent[U(run)] = parent[above]
        counts[image], highest, done = count, max(highest, count), end
    return highest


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
def _rank_firsts(firsts: Any, marks: Any, ranks: Any, size: int, counts: Any) -> None:
    """Replace each position by its rank in its image. A bitmap sorts them in linear time."""
    for region in range(1, firsts.size):
        marks[U(firsts[region]) >> U(6)] |= ONE << (U(firsts[region]) & U(63))
    for word in range(1, marks.size):
        ranks[word] = np.int64(ranks[word - 1]) + popcount(marks[word - 1])
    done = 0
    for image in range(counts.size):
        end = (image + 1) * size
        last = np.int64(ranks[end >> 6]) + popcount(marks[end >> 6] & low_bits(end & 63))
        for region in range(done + 1, last + 1):
            word, bit = U(firsts[region]) >> U(6), np.int64(firsts[region]) & 63
            firsts[region] = (
                np.int64(ranks[word]) + popcount(marks[word] & low_bits(bit + 1)) - done
            )
        counts[image], done = last - done, last


@kernel
def _look_up(lo: int, hi: int, table: Any, numbers: Any) -> None:
    for run in range(lo + 1, hi + 1):
        table[U(run)] = numbers[table[U(run)]]


def _number_reversed(
    planes: np.ndarray, parent: np.ndarray, shape: tuple[int, ...], counts: np.ndarray
) -> int:
    """Like `_number`, for images of `shape` that are the transposes of the caller's."""
    runs, size = parent.size - _OVERREAD, math.prod(shape)
    total = size * counts.size
    regions = _number(planes, parent, runs, total, counts[:1])
    dtype = np.uint32 if total < NARROW_LIMIT else np.uint64
    firsts = np.full(regions + 1, total, dtype)
    _find_firsts(planes, parent, np.array([n for n in shape if n > 1] or [1]), firsts)
    marks = np.zeros(len(planes), U)
    _rank_firsts(firsts, marks, np.zeros(marks.size, dtype), size, counts)
    run_ranges(_look_up, runs, 2 * runs, parent, firsts)
    return int(counts.max())


@kernel
def _paint(lo: int, hi: int, planes: Any, table: Any, out: Any) -> None:
    for word in range(lo, hi):
        row, at = U(word + 1), 64 * word
        found, starts = planes[row, FOREGROUND], planes[row, STARTS]
        run = np.int64(planes[row, SPARE])
        if at + 64 > out.size:
            for k in range(out.size - at):
                run += np.int64(starts >> U(k) & ONE)
                out[at + k] = table[run] if found >> U(k) & ONE else 0
            break
        for k in range(0, 64, 8):
            byte = np.int64(starts >> U(k)) & 255
            paint_eight(out, at + k, table, run + (byte & 1), RUNS_AHEAD, 8 * byte, found >> U(k))
            run += popcount(byte)


def _forest(source: Source, plan: Plan, by_value: bool) -> tuple[np.ndarray, np.ndarray]:
    """The planes, with SPARE counting the runs before each word, and each run's parent."""
    bridges = plan.bridges and not by_value
    planes, strips = pack_strips(
        source, by_value, plan.row, plan.comb, plan.joins_rows, bridges, plan.links
    )
    runs = strips[-1][-1]
    parent = np.empty(runs + _OVERREAD, np.uint32 if runs < NARROW_LIMIT else np.uint64)
    forest = (planes, parent, plan.row, plan.links, source.values if by_value else None)
    in_strips(_join, strips, False, *forest)
    for strip in strips[1:]:
        _join(*strip, True, *forest)
    return planes, parent


def label_stack(
    source: Source,
    plan: Plan,
    by_value: bool,
    dtype: np.dtype[Any] | None,
    out: np.ndarray | None,
    reversed_shape: tuple[int, ...] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Flat labels, in `out` if given, and each image's count.

    With `reversed_shape`, the images have that shape and are numbered in Fortran order.
    """
    size = source.values.size
    planes, table = _forest(source, plan, by_value)
    counts = np.empty(plan.images, np.int64)
    if reversed_shape is None:
        highest = _number(planes, table, table.size - _OVERREAD, size, counts)
    else:
        highest = _number_reversed(planes, table, reversed_shape, counts)
    dtype = dtype_for(highest, dtype)
    if out is None:
        out = np.empty(size, dtype)
    bits = UNSIGNED[dtype.itemsize]
    if table.dtype != bits:
        table = table.astype(bits)
    run_ranges(_paint, len(planes) - 1, size, planes, table, out.view(bits))
    return out, counts
