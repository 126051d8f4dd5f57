"""Packing an image into the bit planes that `planes` describes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.cuda import BLOCK, WARP
from jitops._core.jit.threads import is_planning, run_ranges, threads_for
from jitops._core.rules.quads import WIDEST, fetcher, positions, unrolled
from jitops._core.rules.scalar import popcount
from jitops.regions.bits.planes import (
    ALL,
    BEFORE,
    DISTANCE,
    FOREGROUND,
    I64,
    ONE,
    SPARE,
    STARTS,
    ZERO,
    U,
    band,
    band_from,
    inside,
    window,
)
from jitops.regions.bits.simd_cpu import differ, differ_from
from jitops.regions.bits.source import A_VALUE, NOTHING, Source, is_foreground

_WORD, _INDEX = np.dtype(U), np.dtype(I64)  # NumPy allocates sooner by a dtype than by a type
BLOCK_SHIFT = BLOCK.bit_length() - 1


@rule
def _read_word(values: Any, background: Any, mode: int, by_value: bool, at: int) -> tuple[Any, Any]:
    """Which of 64 elements are foreground and, if `by_value`, which differ from the previous."""
    found = changes = ZERO
    if at + 64 > values.size or (by_value and at == 0):
        for k in range(min(64, values.size - at)):
            x = values[U(at + k)]
            found |= U(is_foreground(x, background, mode)) << U(k)
            changes |= U(by_value and x != values[U(max(at + k - 1, 0))]) << U(k)
        return found, changes
    if mode == A_VALUE:
        found = differ_from(values, at, background)
    else:
        found = ALL if mode == NOTHING else ~differ(values, at, at)
    if by_value and found:
        changes = differ(values, at, at - 1)
    return found, changes


@rule
def pack(
    lo: int,
    hi: int,
    planes: Any,
    values: Any,
    background: Any,
    mode: int,
    by_value: bool,
    row: int,
    comb: int,
    joins_rows: bool,
    bridges: Any,
) -> int:
    """Describe words `lo` to `hi`; return how many runs start there.

    SPARE becomes the number of runs that start in those words before each. Given links as
    `bridges`, a run goes on across a gap of one element that has foreground over it, along the
    first link. With full connectivity both sides touch that element; a checkerboard's row becomes
    one run. With None, that part is not compiled.
    """
    carry = gap = ZERO
    if lo:
        carry = U(is_foreground(values[64 * lo - 1], background, mode))
    else:
        for plane in range(4):
            planes[0, plane] = ZERO
    runs, column, advance = 0, 64 * lo % row, 64 % row
    for word in range(lo, hi):
        found, changes = _read_word(values, background, mode, by_value, 64 * word)
        before = ((found << ONE) | carry) & ~band_from(column, row, 1, comb) if joins_rows else ZERO
        starts = found & (changes | ~before)
        at = U(word + 1)
        planes[at, FOREGROUND], planes[at, BEFORE], planes[at, SPARE] = found, before, U(runs)
        if bridges is not None:
            after_gap = starts & ((before << ONE) | gap)
            if after_gap and 64 * (word - lo) >= bridges[0, DISTANCE]:
                over = window(planes, BEFORE, 64 * word - bridges[0, DISTANCE])
                starts &= ~(after_gap & over & inside(bridges, 0, word))
        planes[at, STARTS] = starts
        runs += popcount(starts)
        carry, gap = found >> U(63), before >> U(63)
        column += advance - (row if column + advance >= row else 0)
    return runs


@kernel
def _pack_each(lo: int, hi: int, edges: Any, planes: Any, *args: Any) -> None:
    words, parts = len(planes) - 1, len(edges) - 1
    if lo == 0:
        edges[0, 0] = edges[0, 1] = 0
    for k in range(lo, hi):
        end = edges[k + 1, 0] = words * (k + 1) // parts
        edges[k + 1, 1] = pack(words * k // parts, end, planes, *args)


def planes_for(xp: Any, size: int) -> Array:
    return xp.empty(((size + 127) >> 6, 4), _WORD)


def pack_strips(source: Source, how: tuple[Any, ...]) -> tuple[Array, Array]:
    """Run `pack` in a strip for each thread. `how` is its arguments from `by_value` on.

    Gives the planes, and the edges of the strips: for each, a row of its word and the runs that
    start since the edge before.
    """
    xp, size = array_module(source[0]), source[0].size
    planes = planes_for(xp, size)
    edges = xp.empty((min(threads_for(size) + 1, len(planes)), 2), _INDEX)
    in_strips(_pack_each, edges, planes, *source, *how)
    return planes, edges


def count_runs(edges: np.ndarray) -> int:
    return edges.item(-1) if len(edges) == 2 else sum(edges[:, 1].tolist())


@rule
def runs_up_to(edges: Any, edge: int) -> int:
    runs = I64(0)
    for k in range(edge + 1):
        runs += edges[k, 1]
    return runs


def over_strips(work: Callable[..., Any]) -> Kernel:
    """The kernel for `in_strips` of the rule ``work(lo, hi, runs before, runs after, *args)``.

    It stops and says so if that returns True.
    """

    @kernel
    def strips(lo: int, hi: int, edges: Any, *args: Any) -> bool:
        for k in range(lo, hi):
            first = runs_up_to(edges, k)
            if work(edges[k, 0], edges[k + 1, 0], first, first + edges[k + 1, 1], *args):
                return True
        return False

    return strips


def in_strips(work: Kernel, edges: Array, planes: Array, *args: Any) -> None:
    """Give each strip a thread."""
    if len(edges) == 2 and not is_planning():
        work(0, 1, edges, planes, *args)
    else:
        run_ranges(work, len(edges) - 1, 64 * len(planes), edges, planes, *args)


def block_shift(words: int) -> int:
    """The base-2 logarithm of the block size for a thread per word."""
    return min(BLOCK_SHIFT, max(words - 1, WARP - 1).bit_length())


u32: Any = np.uint32
_sixteen = fetcher(16)


def _bits_where(test: Callable[[int, Any, Any], bool]) -> Callable[[Any, Any], Any]:
    return unrolled(rule(lambda bits, k, values: u32(bits | u32(test(k, *values)) << k)))


_other_than = _bits_where(rule(lambda k, xs, value: xs[k] != value))
_numbers = _bits_where(rule(lambda k, xs, always: always | (xs[k] == xs[k])))
_changes = _bits_where(rule(lambda k, xs, previous: xs[k] != (xs[k - 1] if k else previous)))


@rule
def _describe(xs: Any, previous: Any, background: Any, mode: int, by_value: bool) -> Any:
    """Which of a few elements are foreground and, if `by_value`, which differ from the previous."""
    if mode == A_VALUE:
        found = _other_than(u32(0), (xs, background))
    else:
        found = _numbers(u32(0), (xs, mode == NOTHING))
    return U(found), U(_changes(u32(0), (xs, previous))) if by_value else ZERO


@rule
def pack_word(
    word: int,
    planes: Any,
    values: Any,
    background: Any,
    mode: int,
    by_value: bool,
    row: int,
    comb: int,
    joins_rows: bool,
) -> Any:
    """Describe a `word` on CUDA; return the heads of its runs, which end with the word."""
    first, size = 64 * word, I64(values.size)
    if first >= size:
        return ZERO
    found = changes = ZERO
    previous = values[U(max(first - 1, 0))]
    if first + 64 <= size and positions((values,))[0] * values.itemsize % WIDEST == 0:
        for k in range(4):
            (xs,) = _sixteen((values,), first + 16 * k, 0)
            here, differs = _describe(xs, previous, background, mode, by_value)
            found, changes, previous = (
                found | here << U(16 * k),
                changes | differs << U(16 * k),
                xs[15],
            )
    else:
        for k in range(min(64, size - first)):
            x = values[U(first + k)]
            here, differs = _describe((x,), previous, background, mode, by_value)
            found, changes, previous = found | here << U(k), changes | differs << U(k), x
    before = ZERO
    if joins_rows:
        carry = word > 0 and is_foreground(values[64 * word - 1], background, mode)
        before = ((found << ONE) | (ONE if carry else ZERO)) & ~band(64 * word, row, 1, comb)
    starts = found & (changes | ~before)
    planes[word + 1, FOREGROUND] = found
    planes[word + 1, STARTS] = starts
    planes[word + 1, BEFORE] = before
    return starts | (found & ONE)
