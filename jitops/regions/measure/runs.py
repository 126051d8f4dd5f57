"""A label image as a list of runs, which is all that measuring and cleaning read of it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import cuda_kernel
from jitops._core.rules.scalar import lowest_bit, popcount
from jitops._core.rules.warp import thread_index
from jitops.regions.bits.pack import (
    block_shift,
    count_runs,
    in_strips,
    over_strips,
    pack_strips,
    pack_word,
)
from jitops.regions.bits.planes import FOREGROUND, ONE, STARTS, ZERO, U, comb_of
from jitops.regions.bits.source import Source, as_numbers, runs_backwards, source_of
from jitops.regions.measure.slots import places_in, slots_of

_INT64 = np.dtype(np.int64)


class Runs(NamedTuple):
    """Stretches of one label within one row, in memory order."""

    starts: Array  # flat positions in `shape`
    ends: Array
    slots: Array  # each run's label, as a position in `ids`
    ids: Array  # rising
    shape: tuple[int, ...]
    backwards: bool  # whether `shape` is the transpose of the caller's


@over_strips
@rule
def _list(
    lo: int, hi: int, first: int, _: int, planes: Any, values: Any, at: Any, to: Any, labels: Any
) -> None:
    """List the runs that start or end in words `lo` to `hi`, after the `first` earlier ones."""
    carry = planes[lo, FOREGROUND] >> U(63)
    opened, closed = U(first), U(first) - carry
    for word in range(lo, hi):
        found, starts = planes[U(word + 1), FOREGROUND], planes[U(word + 1), STARTS]
        ends = ((found << ONE) | carry) & (starts | ~found)
        carry = found >> U(63)
        while starts:
            start = 64 * word + lowest_bit(starts)
            at[opened], labels[opened] = start, values[U(start)]
            opened, starts = opened + ONE, starts & (starts - ONE)
        while ends:
            to[closed] = 64 * word + lowest_bit(ends)
            closed, ends = closed + ONE, ends & (ends - ONE)
    if carry and 64 * hi == values.size:
        to[closed] = values.size


@Variants
def _encode(values: Array, source: Source, row: int) -> tuple[Array, Array, Array]:
    """The runs' starts, ends and values."""
    planes, strips = pack_strips(source, (True, row, comb_of(row), True, None))
    count = count_runs(strips)
    listed = np.empty(count, _INT64), np.empty(count, _INT64), np.empty(count, values.dtype)
    in_strips(_list, strips, planes, values, *listed)
    return listed


@cuda_kernel
def _count_runs(
    planes: Any, counts: Any, values: Any, background: Any, mode: int, row: int, comb: int
) -> None:
    word = thread_index()
    heads = pack_word(word, planes, values, background, mode, True, row, comb, True)
    if word < counts.size:
        counts[word] = popcount(heads)


@cuda_kernel
def _list_runs(planes: Any, totals: Any, values: Any, at: Any, to: Any, labels: Any) -> None:
    """Runs end with their word here, so that no thread gets more than 64 elements to measure."""
    word = thread_index()
    if word < totals.size:
        found, starts = planes[word + 1, FOREGROUND], planes[word + 1, STARTS]
        heads = starts | (found & ONE)
        ends = (found << ONE) & (starts | ~found)
        for run in range(totals[word] - popcount(heads), totals[word]):
            start = 64 * word + lowest_bit(heads)
            at[run], labels[run] = start, values[start]
            to[run] = 64 * word + (lowest_bit(ends) if ends != ZERO else 64)
            heads, ends = heads & (heads - ONE), ends & (ends - ONE)


@_encode.defcuda
def _encode_cuda(values: Array, source: Source, row: int) -> tuple[Array, Array, Array]:
    xp, words = array_module(values), (values.size + 63) >> 6
    shift = block_shift(words)
    grid = (-(-words >> shift), 1 << shift)
    planes, counts = xp.empty((words + 1, 4), U), xp.empty(words, np.int64)
    _count_runs.launch(*grid, planes, counts, *source, row, comb_of(row))
    totals = counts.cumsum()
    count = int(totals[-1])
    listed = xp.empty(count, np.int64), xp.empty(count, np.int64), xp.empty(count, values.dtype)
    if count:
        _list_runs.launch(*grid, planes, totals, values, *listed)
    return listed


def runs_of(labels: Array, background: float | None = 0, *, c_order: bool = False) -> Runs:
    """The runs of every label but `background`. Unless `c_order`, they follow the layout."""
    labels, backwards = as_numbers(labels), not c_order and runs_backwards(labels)
    if backwards:
        labels = labels.T
    shape, dtype = labels.shape, labels.dtype
    if 0 in shape:
        xp = array_module(labels)
        nothing = xp.empty(0, np.int64)
        return Runs(nothing, nothing, nothing, xp.empty(0, dtype), shape, backwards)
    source = source_of(labels, background)
    starts, ends, values = _encode(source[0], source, shape[-1] if shape else 1)
    ids, slots = slots_of(values if dtype.kind == "f" else values.view(dtype))
    return Runs(starts, ends, slots, ids, shape, backwards)


def runs_of_index(labels: Array, index: Array, *, c_order: bool = False) -> tuple[Runs, Array]:
    """The runs of the labels in the flat `index`, and the slot of each of its entries.

    A label that is absent has a slot and no runs.
    """
    wanted, rows = slots_of(dense(as_numbers(index)))
    runs = runs_of(labels, None if np.count_nonzero(wanted) < len(wanted) else 0, c_order=c_order)
    starts, ends, places = runs.starts, runs.ends, places_in(wanted, runs.ids)
    slots = places[runs.slots]
    if np.count_nonzero(places < 0):
        (kept,) = (slots >= 0).nonzero()
        starts, ends, slots = starts[kept], ends[kept], slots[kept]
    return Runs(starts, ends, slots, wanted, runs.shape, runs.backwards), rows


def split_by_image(runs: Runs, *, present: bool = True) -> tuple[Runs, Array]:
    """Give each label a slot in each image along the first axis; also return each slot's image.

    Slots are sorted by image. Only those that are `present` are kept, or else all.
    """
    count, size = max(len(runs.ids), 1), max(math.prod(runs.shape[1:]), 1)
    slots = runs.starts // size * count + runs.slots
    if present:
        keys, slots = slots_of(slots)
    else:
        keys = array_module(slots).arange(runs.shape[0] * len(runs.ids))
    return runs._replace(slots=slots, ids=runs.ids[keys % count]), keys // count
