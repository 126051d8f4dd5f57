"""Labeling on the CPU: union-find over runs.

Runs are numbered from 1 in memory order, and a union keeps the lower number, so a region's root is
its first run. Threads join the runs within a strip each; the seams follow. One ordered pass then
numbers the roots, which makes the result independent of the strips.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit import threads
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import run_ranges
from jitops._core.rules.scalar import lowest_bit, popcount
from jitops.regions.bits.pack import (
    count_runs,
    in_strips,
    over_strips,
    pack,
    pack_strips,
    planes_for,
    runs_up_to,
)
from jitops.regions.bits.planes import (
    ALL,
    DISTANCE,
    FOREGROUND,
    I64,
    ONE,
    SPARE,
    STARTS,
    WIDE,
    ZERO,
    U,
    contacts,
    inside,
    low_bits,
    window,
)
from jitops.regions.bits.simd_cpu import (
    MASKS,
    SPREADS,
    copy_within,
    differ,
    differ_from,
    differ_from_ramp,
    paint_eight,
)
from jitops.regions.bits.source import UNSIGNED, Source
from jitops.regions.labeling.links import Plan
from jitops.regions.labeling.numbering import capacity, dtype_for
from jitops.regions.labeling.reorder import reorder

NARROW_LIMIT = 2**32 - 16  # runs and positions below it are kept in 32 bits
_RUN, _LABEL, _COUNT = np.dtype(np.uint32), np.dtype(np.int32), np.dtype(np.int64)
_FEW = 1 << 12  # elements that may as well have a run each
_CHUNK = 256  # words that all links visit in turn, while their runs are in the cache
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
def _equal(values: Any, here: int, there: int) -> Any:
    """The bits ``values[here + k] == values[there + k]``, where both exist."""
    if there >= 0 and here + 64 <= values.size:
        return ~differ(values, here, there)
    equal = ZERO
    for k in range(max(0, -there), min(64, values.size - here)):
        equal |= U(values[here + k] == values[there + k]) << U(k)
    return equal


@rule
def _join_word(
    planes: Any, parent: Any, links: Any, link: Any, word: int, fresh: bool, values: Any
) -> None:
    """Follow one link from one word. If `fresh`, no run that starts there has been joined yet."""
    number, distance, wide = link
    facing, left, right = contacts(planes, word, distance, wide)
    todo = facing | left | right
    if not todo:
        return
    todo &= inside(links, number, word)
    here, there = 64 * word, 64 * word - distance
    ours, our_base = planes[U(word + 1), STARTS], planes[U(word + 1), SPARE]
    theirs, their_base = window(planes, STARTS, there), _runs_before(planes, there)
    if values is not None:
        equal = _equal(values, here, there)
        # A run that equals the one it faces differs from that one's neighbours.
        corners = todo & (left | right) & ~(equal | (equal << ONE))
        todo &= facing & equal
        while corners:
            bit, upto = lowest_bit(corners), corners ^ (corners - ONE)
            a, b = our_base + U(popcount(ours & upto)), their_base + U(popcount(theirs & upto))
            if left >> U(bit) & ONE and values[here + bit] == values[there + bit - 1]:
                _unite(parent, a, b - (theirs >> U(bit) & ONE))
                fresh = False
            if right >> U(bit) & ONE and values[here + bit - 1] == values[there + bit]:
                _unite(parent, a - (ours >> U(bit) & ONE), b)
                fresh = False
            corners &= corners - ONE
    if fresh and ours == theirs and ours == todo:  # the same runs again, as along upright edges
        for k in range(1, popcount(ours) + 1):
            parent[our_base + U(k)] = parent[their_base + U(k)]
        return
    while todo:
        upto = todo ^ (todo - ONE)
        _unite(parent, our_base + U(popcount(ours & upto)), their_base + U(popcount(theirs & upto)))
        todo &= todo - ONE


@rule(inline=False)
def _join(
    lo: int,
    hi: int,
    first: int,
    last: int,
    planes: Any,
    parent: Any,
    row: int,
    links: Any,
    values: Any,
    seam: bool,
) -> bool:
    """Join the runs of the strip of words `lo` to `hi`, which follow run `first` and end at `last`.

    Links that may reach an earlier strip's runs are left for a second call, the `seam`. It does
    nothing and returns True if `parent` has no room for the runs.
    """
    if last + _OVERREAD > parent.size:
        return True
    for word in range(lo, hi if first and not seam else lo):
        planes[U(word + 1), SPARE] += U(first)
    own = (64 * lo + row - 1) // row * row  # the first row that begins in the strip
    for start in range(lo, hi, _CHUNK):
        stop = min(start + _CHUNK, hi)
        if not seam:
            end = I64(planes[stop + 1, SPARE]) if stop < hi else last
            for run in range(I64(planes[start + 1, SPARE]) + 1, end + 1):
                parent[U(run)] = run
        for number in range(len(links)):
            link = (number, links[number, DISTANCE], links[number, WIDE])
            reaching = link[1] >> 6
            within = (own + link[1] + 63) >> 6 if lo else reaching
            for word in range(
                max(start, reaching if seam else within), min(stop, within) if seam else stop
            ):
                _join_word(planes, parent, links, link, word, number == 0 and not seam, values)
    return False


@rule
def _number_runs(parent: Any, lo: int, hi: int, count: int) -> int:
    """Label runs `lo` to `hi`, which follow `count` roots; return the new count."""
    if hi - lo == 64 and differ_from_ramp(parent, lo, lo) == ALL:  # no roots
        first = parent[lo]
        if not differ_from(parent, lo, first):  # one large region
            label = parent[first]
            for k in range(64):
                parent[U(lo + k)] = label
        elif I64(first) + 64 <= lo and not differ_from_ramp(parent, lo, first):  # upright stripes
            copy_within(parent, lo, I64(first))
        else:
            for k in range(64):
                parent[U(lo + k)] = parent[parent[U(lo + k)]]
        return count
    for run in range(lo, hi):
        above = parent[U(run)]
        count += I64(above) == run
        parent[U(run)] = count  # read back at once if the run is a root
        parent[U(run)] = parent[above]
    return count


@rule(inline=False)
def _number(planes: Any, parent: Any, runs: int, size: int, counts: Any, unique: bool) -> None:
    """Replace each run's parent by its label."""
    done, count = 0, I64(0)
    for image in range(counts.size):
        end = runs
        if image + 1 < counts.size:
            end = I64(_runs_before(planes, (image + 1) * (size // counts.size)))
        count = first = count if unique else I64(0)
        for run in range(done + 1, end + 1, 64):
            count = _number_runs(parent, run, min(run + 64, end + 1), count)
        counts[image], done = count - first, end


@rule(inline=False)
def _paint(lo: int, hi: int, first: int, last: int, planes: Any, table: Any, out: Any) -> None:
    for word in range(lo, hi):
        row, at = U(word + 1), 64 * word
        found, starts = planes[row, FOREGROUND], planes[row, STARTS]
        run = I64(planes[row, SPARE])
        if at + 64 > out.size:
            for k in range(out.size - at):
                run += I64(starts >> U(k) & ONE)
                out[at + k] = table[run] if found >> U(k) & ONE else 0
            break
        for eighth in range(8):
            k = 8 * eighth
            byte, mask = I64(starts >> U(k)) & 255, MASKS + 8 * (I64(found >> U(k)) & 255)
            paint_eight(out, at + k, table, run + (byte & 1), SPREADS, 8 * byte, mask)
            run += popcount(byte)


_join_strip, _paint_strip = over_strips(_join), over_strips(_paint)


@kernel
def _number_all(
    lo: int, hi: int, edges: Any, planes: Any, parent: Any, size: int, counts: Any, unique: bool
) -> None:
    _number(planes, parent, runs_up_to(edges, len(edges) - 1), size, counts, unique)


@kernel
def _label_alone(
    zero: int,
    _: int,
    planes: Any,
    parent: Any,
    row: int,
    links: Any,
    compared: Any,
    out: Any,
    counts: Any,
    unique: bool,
    *packing: Any,
) -> bool:
    """All steps in one call, which is most of the cost of a small image. It returns as `_join`."""
    words = len(planes) - 1
    runs = pack(zero, words, planes, *packing)
    if _join(zero, words, zero, runs, planes, parent, row, links, compared, words < 0):
        return True
    _number(planes, parent, runs, out.size, counts, unique)
    _paint(zero, words, zero, runs, planes, parent, out)
    return False


def _index_dtype(highest: int) -> Any:
    return UNSIGNED[4 if highest < NARROW_LIMIT else 8]


def _likely_runs(size: int) -> int:
    """Room for runs not yet counted. Noise has one for every four elements."""
    return size if size < _FEW else _FEW + (size - _FEW) // 3


def label_stack(
    source: Source,
    plan: Plan,
    by_value: bool,
    dtype: np.dtype[Any] | None,
    out: Array,
    reversed_shape: tuple[int, ...] | None,
    unique: bool,
) -> tuple[Array, Array]:
    """Flat labels, in `out` if given, and each image's count.

    With `reversed_shape`, the images have that shape and are numbered in Fortran order. A call
    that is replayed cannot wait for the number of runs, so it gives up if they do not fit.
    """
    images, row, comb, joins_rows, bridges, links = plan
    xp, size, planning = array_module(values := source[0]), values.size, threads.is_planning()
    links = xp.constant(links) if planning else links
    how = (by_value, row, comb, joins_rows, links if bridges and not by_value else None)
    joining, counts = (row, links, values if by_value else None), xp.empty(images, _COUNT)
    if size < 2 * threads.GRAIN and dtype is None and not reversed_shape:
        table, labels = xp.empty(_likely_runs(size) + _OVERREAD, _RUN), xp.empty(size, _LABEL)
        forest = (planes_for(xp, size), table, *joining)
        if not run_ranges(_label_alone, 1, 1, *forest, labels, counts, unique, *source, *how):
            return labels, counts
        del table, labels, forest  # packing again is rare, and counting first slows every call
    planes, strips = pack_strips(source, how)
    guesses = planning and (dtype is None or dtype.itemsize == 4)  # others convert the whole table
    runs = _likely_runs(size) if guesses else count_runs(strips)
    table = xp.empty(runs + _OVERREAD, _index_dtype(runs))
    in_strips(_join_strip, strips, planes, table, *joining, False)
    if len(strips) > 2:  # the seams, one after another
        run_ranges(_join_strip, len(strips) - 1, 1, strips, planes, table, *joining, True)
    counted = counts[:1] if reversed_shape else counts
    run_ranges(_number_all, 1, 1, strips, planes, table, size, counted, unique)
    if reversed_shape:
        labels, count = table[: runs + 1], counts.item(0)
        reorder(planes, labels, count, reversed_shape, _index_dtype(size), counts, unique)
    highest = runs if runs <= capacity(dtype) else int(counts.sum() if unique else counts.max())
    dtype = dtype_for(highest, dtype)
    if out is None:
        out = xp.empty(size, dtype)
    bits = UNSIGNED[dtype.itemsize]
    table = table.astype(bits, copy=False)
    # The same strips again, so that each core finds its planes and runs in its own cache.
    in_strips(_paint_strip, strips, planes, table, out.view(bits))
    return out, counts
