"""What the runs alone tell about each region, and painting a value over each.

Results have a row for each slot, and the caller's axes in the caller's order.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.compile import rule
from jitops._core.kinds import Array, array_module
from jitops._core.layout import dense
from jitops.regions.runs import Runs
from jitops.regions.sweep import sweep
from jitops.regions.words import I64, UNSIGNED, U


@rule
def split(position: int, size: int) -> tuple[Any, Any]:
    """``divmod`` without its care for signs."""
    outer = I64(U(position) // U(size))
    return outer, position - outer * size


@rule
def coordinate(position: int, shape: Any, first: int, axis: int) -> Any:
    """One coordinate of a flat `position` in ``shape[first:]``."""
    for later in range(len(shape) - 1, first + axis, -1):
        position = split(position, shape[later])[0]
    return split(position, shape[first + axis])[1]


def _area_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, data: Any, given: Any, numbers: Any
    ) -> None:
        add(tables, row, 0, end - start)

    return step


def areas(runs: Runs) -> Array:
    return sweep(_area_step, runs, sums=(1, np.int64))[0].ravel()


def _extent_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, data: Any, given: Any, shape: Any
    ) -> None:
        ndim, length = len(shape), end - start
        add(tables, row, ndim, np.float64(length))
        span = length
        for axis in range(ndim - 1, -1, -1):
            at = start
            if axis:
                start, at = split(start, shape[axis])
            add(tables, row, axis, np.float64(length) * (np.float64(2 * at + span - 1) * 0.5))
            lower(tables, row, axis, at)
            lower(tables, row, ndim + axis, -at - span)
            span = 1

    return step


def in_callers_order(runs: Runs, table: Array) -> Array:
    """`table`, whose second axis follows the axes of the runs."""
    return table[:, ::-1] if runs.backwards else table


def extents(runs: Runs) -> tuple[Array, Array, Array, Array]:
    """Each slot's area, sums of coordinates, least coordinates and exclusive greatest ones."""
    shape = runs.shape or (1,)
    n, ndim = len(shape), len(runs.shape)
    sums, lows = sweep(
        _extent_step, runs, sums=(n + 1, np.float64), lows=(2 * n, np.int64), numbers=shape
    )
    # In Fortran order, arithmetic on the tables runs along their long axis.
    sums, lows = map(array_module(sums).asfortranarray, (sums, lows))
    parts = (sums[:, :ndim], lows[:, :ndim], -lows[:, n : n + ndim])
    totals, firsts, ends = (in_callers_order(runs, part) for part in parts)
    return sums[:, n].astype(np.int64), totals, firsts, ends


def _scatter_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, data: Any, centres: Any, shape: Any
    ) -> None:
        ndim, length = len(shape), np.float64(end - start)
        for a in range(ndim):
            off_a = coordinate(start, shape, 0, a) - centres[slot, a]
            off_a += (length - 1) / 2 if a == ndim - 1 else 0.0
            for b in range(a + 1):
                off_b = off_a if b == a else coordinate(start, shape, 0, b) - centres[slot, b]
                own = (length * length - 1) / 12 if b == ndim - 1 else 0.0  # the run's variance
                add(tables, row, a * ndim + b, length * (off_a * off_b + own))

    return step


def scatter_matrices(runs: Runs, centroids: Array) -> Array:
    """Each slot's sums of products of the coordinates' distances from its centroid."""
    xp, ndim = array_module(centroids), len(runs.shape)
    if not ndim:
        return xp.zeros((runs.ids.size, 0, 0))
    centres = dense(in_callers_order(runs, centroids))
    sums, _ = sweep(
        _scatter_step, runs, sums=(ndim * ndim, np.float64), given=centres, numbers=runs.shape
    )
    lower = sums.reshape(runs.ids.size, ndim, ndim)
    full = lower + lower.transpose(0, 2, 1) * (1 - xp.eye(ndim))
    return full[:, ::-1, ::-1] if runs.backwards else full


def _paint_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, out: Any, values: Any, numbers: Any
    ) -> None:
        channels = numbers[0]
        for channel in range(channels):
            value = values[U(slot), U(channel)]
            for at in range(start, end):
                out[U(at * channels + channel)] = value

    return step


def paint(runs: Runs, values: Array) -> Array:
    """An image with ``values[slot]`` over each run and zeros elsewhere."""
    trailing, bits = values.shape[1:], UNSIGNED[values.dtype.itemsize]
    channels = math.prod(trailing)
    out = array_module(values).zeros(math.prod(runs.shape) * channels, values.dtype)
    table = dense(values).ravel().view(bits).reshape(runs.ids.size, channels)
    sweep(_paint_step, runs, data=out.view(bits), given=table, numbers=(channels,))
    out, ndim = out.reshape(runs.shape + trailing), len(runs.shape)
    return out.transpose(*range(ndim)[::-1], *range(ndim, out.ndim)) if runs.backwards else out


def _position_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, offset: int, start: int, end: int, out: Any, given: Any, numbers: Any
    ) -> None:
        for k in range(end - start):
            out[U(offset + k)] = start + k

    return step


def grouped(runs: Runs) -> tuple[Array, Array]:
    """The flat positions of the elements, slot by slot, and the edges of the slots among them."""
    xp = array_module(runs.starts)
    order = xp.argsort(runs.slots, kind="stable")
    starts, ends = runs.starts[order], runs.ends[order]
    lengths = ends - starts
    edges = xp.zeros(runs.ids.size + 1, np.int64)
    edges[1:] = areas(runs).cumsum()
    positions = xp.empty(int(edges[-1]), np.int64)
    placed = runs._replace(starts=starts, ends=ends, slots=lengths.cumsum() - lengths)
    sweep(_position_step, placed, data=positions)
    return positions, edges
