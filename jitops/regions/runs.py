"""A label image as a list of runs, which is all that measuring and cleaning read of it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.compile import kernel
from jitops._core.cuda import cuda_kernel
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, array_module
from jitops._core.scalar import lowest_bit, popcount
from jitops._core.warp import thread_index
from jitops.regions.pack import block_shift, in_strips, pack_in_warp, pack_strips
from jitops.regions.slots import places_in, slots_of
from jitops.regions.words import (
    FOREGROUND,
    ONE,
    STARTS,
    ZERO,
    Source,
    U,
    comb_of,
    runs_backwards,
    source_of,
)

_NO_LINKS = np.zeros((0, 0), np.int64)


class Runs(NamedTuple):
    """Stretches of one label within one row, in memory order."""

    starts: Array  # flat positions in `shape`
    ends: Array
    slots: Array  # each run's label, as a position in `ids`
    ids: Array  # rising
    shape: tuple[int, ...]
    backwards: bool  # whether `shape` is the transpose of the caller's


@kernel
def _list(
    lo: int, hi: int, first: int, _: int, planes: Any, values: Any, spans: Any, labels: Any
) -> None:
    """List the runs that start or end in words `lo` to `hi`, after the `first` earlier ones."""
    carry = planes[lo, FOREGROUND] >> U(63)
    opened, closed = U(first), U(first) - carry
    for word in range(lo, hi):
        found, starts = planes[U(word + 1), FOREGROUND], planes[U(word + 1), STARTS]
        ends = ((found << ONE) | carry) & (starts | ~found)
        carry = found >> U(63)
        while starts:
            at = 64 * word + lowest_bit(starts)
            spans[0, opened], labels[opened] = at, values[U(at)]
            opened, starts = opened + ONE, starts & (starts - ONE)
        while ends:
            spans[1, closed] = 64 * word + lowest_bit(ends)
            closed, ends = closed + ONE, ends & (ends - ONE)
    if carry and 64 * hi == values.size:
        spans[1, closed] = values.size


@Variants
def _encode(values: Array, source: Source, row: int) -> tuple[Array, Array]:
    """The runs' starts and ends as two rows, and their values."""
    planes, strips = pack_strips(source, (True, row, comb_of(row), True, False, _NO_LINKS))
    count = strips[-1][-1]
    spans, labels = np.empty((2, count), np.int64), np.empty(count, values.dtype)
    in_strips(_list, strips, planes, values, spans, labels)
    return spans, labels


@cuda_kernel
def _count_runs(
    planes: Any, counts: Any, values: Any, background: Any, mode: int, row: int, comb: int
) -> None:
    word = thread_index()
    heads = pack_in_warp(word, planes, values, background, mode, True, row, comb, True)
    if word < counts.size:
        counts[word] = popcount(heads)


@cuda_kernel
def _list_runs(planes: Any, totals: Any, values: Any, spans: Any, labels: Any) -> None:
    """Runs end with their word here, so that no thread gets more than 64 elements to measure."""
    word = thread_index()
    if word < totals.size:
        found, starts = planes[word + 1, FOREGROUND], planes[word + 1, STARTS]
        heads = starts | (found & ONE)
        ends = (found << ONE) & (starts | ~found)
        for run in range(totals[word] - popcount(heads), totals[word]):
            at = 64 * word + lowest_bit(heads)
            spans[0, run], labels[run] = at, values[at]
            spans[1, run] = 64 * word + (lowest_bit(ends) if ends != ZERO else 64)
            heads, ends = heads & (heads - ONE), ends & (ends - ONE)


@_encode.defcuda
def _encode_cuda(values: Array, source: Source, row: int) -> tuple[Array, Array]:
    xp, words = array_module(values), (values.size + 63) >> 6
    shift = block_shift(words)
    grid = (-(-words >> shift), 1 << shift)
    planes, counts = xp.empty((words + 1, 4), U), xp.empty(words, np.int64)
    _count_runs.launch(*grid, planes, counts, *source, row, comb_of(row))
    totals = counts.cumsum()
    count = int(totals[-1])
    spans, labels = xp.empty((2, count), np.int64), xp.empty(count, values.dtype)
    if count:
        _list_runs.launch(*grid, planes, totals, values, spans, labels)
    return spans, labels


def runs_of(labels: Array, background: float | None = 0, *, c_order: bool = False) -> Runs:
    """The runs of every label but `background`. Unless `c_order`, they follow the layout."""
    backwards = not c_order and runs_backwards(labels)
    if backwards:
        labels = labels.T
    dtype = np.uint8 if labels.dtype.kind == "b" else labels.dtype
    if not labels.size:
        xp = array_module(labels)
        nothing = xp.empty(0, np.int64)
        return Runs(nothing, nothing, nothing, xp.empty(0, dtype), labels.shape, backwards)
    source = source_of(labels, background)
    spans, values = _encode(source[0], source, math.prod(labels.shape[-1:]))
    ids, slots = slots_of(values if values.dtype.kind == "f" else values.view(dtype))
    return Runs(spans[0], spans[1], slots, ids, labels.shape, backwards)


def runs_of_index(labels: Array, index: Array, *, c_order: bool = False) -> tuple[Runs, Array]:
    """The runs of the labels in the flat `index`, and the slot of each of its entries.

    A label that is absent has a slot and no runs.
    """
    xp = array_module(labels)
    wanted, rows = slots_of(index.astype(np.uint8) if index.dtype.kind == "b" else index)
    runs = runs_of(labels, None if (wanted == 0).any() else 0, c_order=c_order)
    starts, ends, places = runs.starts, runs.ends, places_in(wanted, runs.ids)
    slots = places[runs.slots]
    if (places < 0).any():
        kept = xp.flatnonzero(slots >= 0)
        starts, ends, slots = starts[kept], ends[kept], slots[kept]
    return Runs(starts, ends, slots, wanted, runs.shape, runs.backwards), rows
