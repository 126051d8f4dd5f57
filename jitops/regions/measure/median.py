"""The median of each region: by selection on the CPU, by sorting on CUDA."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.unwidened import in_full
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import run_ranges
from jitops.regions.bits.planes import U
from jitops.regions.measure.intensity import Pixels
from jitops.regions.measure.painting import grouped
from jitops.regions.measure.runs import Runs

_SELECT_COST = 20  # for each element, in simple operations


@rule
def _select(values: Any, lo: int, hi: int, rank: int) -> None:
    """Hoare's selection in ``values[lo:hi]``, with scrambled pivots so that no order is slow."""
    state, last = U(lo), hi - 1
    while lo < last:
        state = state * U(6364136223846793005) + U(1442695040888963407)
        pivot = values[U(lo) + (state >> U(16)) % U(last - lo + 1)]
        i, j = lo, last
        while i <= j:
            while values[U(i)] < pivot:
                i += 1
            while pivot < values[U(j)]:
                j -= 1
            if i <= j:
                values[U(i)], values[U(j)] = values[U(j)], values[U(i)]
                i, j = i + 1, j - 1
        lo, last = i if j < rank else lo, j if rank < i else last


@kernel
def _select_middles(lo: int, hi: int, values: Any, edges: Any, middles: Any) -> None:
    for slot in range(lo, hi):
        start, end = edges[slot], edges[slot + 1]
        if start < end:
            lower, upper = (start + end - 1) // 2, (start + end) // 2
            _select(values, start, end, lower)
            above = values[upper]
            for i in range(upper, end):
                above = values[U(i)] if values[U(i)] < above else above
            middles[0, slot], middles[1, slot] = values[lower], above


@Variants
def _middles(values: Array, edges: Array) -> tuple[Array, Array]:
    """The two middle values of each group. `values` is reordered."""
    middles = np.zeros((2, edges.size - 1), values.dtype)
    run_ranges(_select_middles, edges.size - 1, values.size * _SELECT_COST, values, edges, middles)
    return middles[0], middles[1]


@_middles.defcuda
def _middles_cuda(values: Array, edges: Array) -> tuple[Array, Array]:
    xp = array_module(values)
    order = xp.argsort(values)
    order = order[xp.argsort(xp.searchsorted(edges, order, side="right"), kind="stable")]
    ends = edges[:-1] + edges[1:]
    lower, upper = (values[order[xp.clip(n // 2, 0, values.size - 1)]] for n in (ends - 1, ends))
    return lower, upper


def medians(pixels: Pixels, runs: Runs) -> Array:
    """In float64, (channels, slots); NaN for a region with no element, arbitrary with a NaN."""
    (channels, step, channel_step), xp = pixels.layout, array_module(pixels.values)
    positions, edges = grouped(runs)
    positions *= step
    result = xp.zeros((channels, runs.ids.size))
    for channel in range(channels if positions.size else 0):
        values = in_full(pixels.values[channel * channel_step :][positions])
        lower, upper = (x.astype(np.float64) for x in _middles(values, edges))
        result[channel] = xp.where(lower == upper, lower, lower / 2 + upper / 2)
    return xp.where(edges[:-1] < edges[1:], result, np.nan)
