"""What the runs alone tell about each region.

Results have the slots along their last axis, and the caller's axes in the caller's order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops.regions.bits.planes import as_signed
from jitops.regions.measure.runs import Runs
from jitops.regions.measure.sweep import sweep


@rule
def coordinate(position: int, shape: Any, first: int, axis: int) -> Any:
    """One coordinate of a flat `position` in ``shape[first:]``."""
    for later in range(len(shape) - 1, first + axis, -1):
        position = split(position, shape[later])[0]
    return split(position, shape[first + axis])[1]


def coordinates_of(positions: Array, shape: tuple[int, ...]) -> list[Array]:
    """Like ``np.unravel_index``, but with no check, and so no wait for the GPU."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(positions % max(size, 1))
        positions = positions // max(size, 1)
    return coordinates[::-1]


def batch_columns(images: Array, batch: tuple[int, ...]) -> dict[str, Array]:
    """The columns of a table that say where in a `batch` each of the numbered `images` is."""
    return {f"batch-{k}": column for k, column in enumerate(coordinates_of(images, batch))}


def _area_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, data: Any, given: Any, numbers: Any
    ) -> None:
        add(tables, row, 0, end - start)

    return step


def areas(runs: Runs) -> Array:
    return sweep(_area_step, runs, sums=(1, np.int64))[0].ravel()


def _border_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, data: Any, border: Any, shape: Any
    ) -> None:
        span, (axes, margin) = end - start, border
        for axis in range(len(shape) - 1, -1, -1):
            start, at = split(start, shape[axis])
            if axes >> axis & 1 and (at <= margin or shape[axis] - at - span <= margin):
                add(tables, row, 0, 1)
            span = 1

    return step


def border_contacts(runs: Runs, axes: tuple[int, ...], margin: int) -> Array:
    """For each slot, a count that is 0 unless it comes within `margin` of an end of `axes`."""
    last, bits = len(runs.shape) - 1, 0
    for axis in axes:
        bits |= 1 << (last - axis if runs.backwards else axis)
    shape, border = runs.shape or (1,), (as_signed(bits), margin)
    table, _ = sweep(_border_step, runs, sums=(1, np.int64), given=border, numbers=shape)
    return table.ravel()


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


@Each
def _finish_extents(
    slot: Any, sums: Any, lows: Any, boxes: Any, centres: Any, backwards: bool, averaged: bool
) -> None:
    area, ndim = sums[slot, sums.shape[1] - 1], len(centres)
    boxes[2 * ndim, slot] = area
    for axis in range(ndim):
        own = ndim - 1 - axis if backwards else axis
        centres[axis, slot] = sums[slot, own] / area if averaged else sums[slot, own]
        boxes[axis, slot] = lows[slot, own] if area else 0
        boxes[ndim + axis, slot] = -lows[slot, ndim + own] if area else 0


def extents(runs: Runs, averaged: bool = True) -> tuple[Array, Array, Array]:
    """The area; the least coordinates and then the exclusive greatest; and their means or sums."""
    shape, ndim, rows = runs.shape or (1,), len(runs.shape), len(runs.ids)
    n = len(shape)
    sums, lows = sweep(
        _extent_step, runs, sums=(n + 1, np.float64), lows=(2 * n, np.int64), numbers=shape
    )
    xp = array_module(sums)
    boxes, centres = xp.empty((2 * ndim + 1, rows), np.int64), xp.empty((ndim, rows))
    _finish_extents.run(rows, 8 * n, sums, lows, boxes, centres, runs.backwards, averaged)
    return boxes[-1:], boxes[:-1], centres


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
    """The sums of products of the coordinates' distances from the centroid: (axes, axes, slots)."""
    xp, (ndim, rows) = array_module(centroids), centroids.shape
    if not ndim:
        return xp.zeros((0, 0, rows))
    centres = dense((centroids[::-1] if runs.backwards else centroids).T)
    sums, _ = sweep(
        _scatter_step, runs, sums=(ndim * ndim, np.float64), given=centres, numbers=runs.shape
    )
    lower = sums.T.reshape(ndim, ndim, rows)
    full = lower + lower.transpose(1, 0, 2) * (1 - xp.eye(ndim))[:, :, None]
    return full[::-1, ::-1] if runs.backwards else full
