"""Counting the pairs of labels that lie a link apart, 64 elements at a time.

Each stretch of one pair becomes an *entry*: the two labels, a tag, and the stretch's length. The
CPU sums entries in a hash table for each thread. CUDA lists them. Either way a pair may come twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import cuda, cuda_kernel
from jitops._core.jit.threads import run_parts, threads_for
from jitops._core.loops.broadcast import split
from jitops._core.rules.scalar import lowest_bit
from jitops._core.rules.warp import thread_count, thread_index
from jitops.regions.bits.planes import I64, ONE, U
from jitops.regions.bits.words import other_than, unequal
from jitops.regions.grid.neighbours import OFFSET, TAG, columns_for, cut_rows, piece_at, sides_of
from jitops.regions.measure.slots import scrambled

_LENGTH = 3  # the column of an entry
_SPAN = 512
_ELEMENTS_PER_ENTRY = 16  # CUDA's first guess; if that is too few, it counts again


def _scanner(note: Callable[..., None]) -> Callable[..., None]:
    @rule
    def scan(piece: int, sink: Any, a: Any, b: Any, links: Any, how: Any) -> None:
        sizes, cut, rows, tags, touching = how
        line, lo, hi = piece_at(piece, cut)
        sides, image = sides_of(line * cut[0], sizes), split(line, rows)[0]
        for link in range(len(links)):
            start, stop = columns_for(links, link, sides, lo, hi, cut[0])
            for column in range(start, stop, 64):
                here, count = line * cut[0] + column, min(64, stop - column)
                there = here + links[link, OFFSET]
                ours = other_than(a, here, count, type(a[0])(0))
                theirs = other_than(b, there, count, type(b[0])(0))
                live = ours & theirs & unequal(a, here, count, there) if touching else ours | theirs
                if not live:
                    continue
                lasts = unequal(a, here, count - 1, here + 1) | ONE << U(count - 1)
                lasts |= unequal(b, there, count - 1, there + 1)
                heads = live & (lasts << ONE | ONE)
                while heads:
                    k, heads = lowest_bit(heads), heads & (heads - ONE)
                    x, y = I64(a[U(here + k)]), I64(b[U(there + k)])
                    x, y = (min(x, y), max(x, y)) if touching else (x, y)
                    note(sink, x, y, image * tags + links[link, TAG], lowest_bit(lasts >> U(k)) + 1)

    return scan


@rule
def _add(sink: Any, x: int, y: int, tag: int, length: int) -> None:
    table, used = sink
    mask = U(len(table) - 1)
    at = scrambled(U(x) + U(y) * U(0xD6E8FEB86659FD93) + (U(tag) << U(40))) >> U(32) & mask
    while table[at, _LENGTH] and (table[at, 0] ^ x) | (table[at, 1] ^ y) | (table[at, 2] ^ tag):
        at = (at + ONE) & mask
    if not table[at, _LENGTH]:
        table[at, 0], table[at, 1], table[at, 2] = x, y, tag
        used[0] += 1
    table[at, _LENGTH] += length


@rule
def _append(sink: Any, x: int, y: int, tag: int, length: int) -> None:
    table, used = sink
    at = I64(cuda.atomic.add(used, 0, ONE))
    if at < len(table):
        table[at, 0], table[at, 1], table[at, 2], table[at, _LENGTH] = x, y, tag, length


_scan_adding, _scan_appending = _scanner(_add), _scanner(_append)


@kernel
def _fill_table(lo: int, hi: int, sink: Any, a: Any, b: Any, links: Any, how: Any) -> int:
    """Return the first piece that is left when the table is half full."""
    while lo < hi and 2 * sink[1][0] < len(sink[0]):
        _scan_adding(lo, sink, a, b, links, how)
        lo += 1
    return lo


@cuda_kernel
def _fill_list(pieces: int, sink: Any, a: Any, b: Any, links: Any, how: Any) -> None:
    for piece in range(thread_index(), pieces, thread_count()):
        _scan_appending(I64(piece), sink, a, b, links, how)


@Variants
def _entries(a: Array, b: Array, links: np.ndarray, sizes: Any, rest: Any) -> Array:
    pieces, cut = cut_rows(a.size // sizes[-1], sizes[-1], min(sizes[-1], _SPAN))
    parts = min(threads_for(a.size * len(links)), pieces)

    def tables(part: int) -> list[Array]:
        lo, hi, found = pieces * part // parts, pieces * (part + 1) // parts, []
        size = 4 << (cut[1] * len(links)).bit_length()  # so that no piece can fill the second half
        while lo < hi:
            table = np.zeros((size, 4), I64)
            lo = _fill_table(lo, hi, (table, np.zeros(1, I64)), a, b, links, (sizes, cut, *rest))
            found.append(table.compress(table[:, _LENGTH] != 0, 0))
            size *= 4
        return found

    return np.concatenate([table for found in run_parts(tables, parts) for table in found])


@_entries.defcuda
def _(a: Array, b: Array, links: np.ndarray, sizes: Any, rest: Any) -> Array:
    xp, (pieces, cut) = array_module(a), cut_rows(a.size // sizes[-1], sizes[-1], 64)
    size, links = a.size // _ELEMENTS_PER_ENTRY + 64, xp.asarray(links)
    while True:
        table, used = xp.empty((size, 4), I64), xp.zeros(1, U)
        _fill_list.cover(pieces, pieces, (table, used), a, b, links, (sizes, cut, *rest))
        if (size := int(used[0])) <= len(table):
            return table[:size]


def tally(
    a: Array, b: Array, links: np.ndarray, sizes: tuple[int, ...], tags: int, touching: bool
) -> Array:
    """The entries of the flat, unsigned `a` and `b`, which hold images of `sizes`, as 4 rows.

    An entry's tag is ``image * tags`` plus its link's. If `touching`, `b` is `a`, and only pairs
    of two different regions count; otherwise all but two zeros do.
    """
    if not a.size or not len(links):
        return array_module(a).empty((4, 0), I64)
    return _entries(a, b, links, sizes, (math.prod(sizes[:-1]), tags, touching)).T.copy()
