"""Pooling that reads the maps where they lie: on CUDA, and on the CPU for maps of few channels.

One index stands for one bin, or one cell, in four channels, which share the work of locating the
samples. `maps` is ``(flat arrays, heights, widths)`` with an entry for each level, and `sizes` is
``(channels, rows of bins, columns of bins, channels last)``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jitops._core.jit.coded import reads_coded, takes_coded
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import cuda
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import like
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.pooling.sampling import (
    frame_at,
    over_samples,
    share_of_sample,
    steps_between,
    window_around,
    window_of_map,
)


@rule
def groups_of(channels: int) -> int:
    """Group g holds the channels g + k * groups, so that neighbouring groups lie side by side."""
    return (channels + 3) >> 2


@rule
def _locate(index: int, cells: int, sizes: Any) -> Any:
    """The image, the group and the cell of an index. They run in the order of the memory."""
    if sizes[3]:
        rest, group = split(index, groups_of(sizes[0]))
        image, cell = split(rest, cells)
    else:
        rest, cell = split(index, cells)
        image, group = split(rest, groups_of(sizes[0]))
    return image, group, cell


@rule
def _lanes(image: int, group: int, cells: int, sizes: Any) -> Any:
    """Where a group's first channel starts, the steps to its next one and to the next cell, and
    how many channels it has."""
    channels, groups = sizes[0], groups_of(sizes[0])
    channel, cell = (1, channels) if sizes[3] else (cells, 1)
    left = channels - group
    count = 1 + i64(left > groups) + i64(left > 2 * groups) + i64(left > 3 * groups)
    return image * cells * channels + group * channel, groups * channel, cell, count


@rule
def _read(x: Any, lanes: Any, cell: int) -> Any:
    at, step, count = lanes[0] + cell * lanes[2], lanes[1], lanes[3]
    first = x[u64(at)]
    return (
        first,
        x[u64(at + step)] if count > 1 else first,
        x[u64(at + 2 * step)] if count > 2 else first,
        x[u64(at + 3 * step)] if count > 3 else first,
    )


@rule
def _plus_scaled(sums: Any, weight: Any, values: Any) -> Any:
    a, b, c, d = values
    return sums[0] + weight * a, sums[1] + weight * b, sums[2] + weight * c, sums[3] + weight * d


def _writer(put: Callable[..., None]) -> Callable[..., None]:
    @rule
    def write(x: Any, lanes: Any, cell: int, weight: Any, values: Any) -> None:
        at, step, count = lanes[0] + cell * lanes[2], lanes[1], lanes[3]
        put(x, u64(at), weight * values[0])
        if count > 1:
            put(x, u64(at + step), weight * values[1])
        if count > 2:
            put(x, u64(at + 2 * step), weight * values[2])
        if count > 3:
            put(x, u64(at + 3 * step), weight * values[3])

    return write


@rule
def _store(x: Any, at: int, value: Any) -> None:
    x[at] = value


@rule
def _add(x: Any, at: int, value: Any) -> None:
    x[at] += value


@rule
def _add_atomically(x: Any, at: int, value: Any) -> None:
    cuda.atomic.add(x, at, value)


_write = _writer(_store)


@rule
def _source(k: int, group: int, frames: Any, places: Any, maps: Any, sizes: Any) -> Any:
    """The grid of box `k`, and the map and the lanes that it reads."""
    frame, level, counts = frame_at(frames, k), places[k, 0], (places[k, 2], places[k, 3])
    height, width = maps[1][level], maps[2][level]
    grid = frame, counts, window_of_map(frame, sizes[1:3], height, width), height, width
    return grid, maps[0][level], _lanes(places[k, 1], group, height * width, sizes)


@rule
def _interpolate(sums: Any, args: Any, cells: Any, weights: Any) -> Any:
    x, lanes = args
    sums = _plus_scaled(sums, weights[0], _read(x, lanes, cells[0]))
    sums = _plus_scaled(sums, weights[1], _read(x, lanes, cells[1]))
    sums = _plus_scaled(sums, weights[2], _read(x, lanes, cells[2]))
    return _plus_scaled(sums, weights[3], _read(x, lanes, cells[3]))


@functools.cache
def pool_bins(rotated: bool) -> Each:
    walk = over_samples(_interpolate, rotated)

    @takes_coded
    @Each
    def pool_bin(index: Any, pooled: Any, frames: Any, places: Any, maps: Any, sizes: Any) -> None:
        bins = sizes[1] * sizes[2]
        k, group, at = _locate(i64(index), bins, sizes)
        grid, x, lanes = _source(k, group, frames, places, maps, sizes)
        (i, j), zero = split(at, sizes[2]), like(grid[0][0], 0)
        sums = walk((zero, zero, zero, zero), (x, lanes), grid, i, j)
        _write(pooled, _lanes(k, group, bins, sizes), at, share_of_sample(grid[0], grid[1]), sums)

    return pool_bin


def _spreader(put: Callable[..., None], rotated: bool) -> Callable[..., None]:
    write = _writer(put)

    @rule
    def deposit(values: Any, args: Any, cells: Any, weights: Any) -> Any:
        x, lanes, share = args
        for corner in range(4):
            write(x, lanes, cells[corner], share * weights[corner], values)
        return values

    walk = over_samples(deposit, rotated)

    @rule
    def spread(
        k: int, group: int, at: int, pooled: Any, frames: Any, places: Any, rest: Any
    ) -> None:
        maps, sizes = rest
        grid, x, lanes = _source(k, group, frames, places, maps, sizes)
        values = _read(pooled, _lanes(k, group, sizes[1] * sizes[2], sizes), at)
        i, j = split(at, sizes[2])
        walk(values, (x, lanes, share_of_sample(grid[0], grid[1])), grid, i, j)

    return spread


@functools.cache
def spread_bins(rotated: bool) -> Each:
    """The gradient on CUDA, by atomic additions."""
    spread = _spreader(_add_atomically, rotated)

    @reads_coded
    @Each
    def spread_bin(index: Any, g: Any, frames: Any, places: Any, maps: Any, sizes: Any) -> None:
        k, group, at = _locate(i64(index), sizes[1] * sizes[2], sizes)
        spread(k, group, at, g, frames, places, (maps, sizes))

    return spread_bin


@functools.cache
def spread_groups(rotated: bool) -> Each:
    """The gradient on the CPU, where a thread has a group of channels to itself."""
    spread = _spreader(_add, rotated)

    @reads_coded
    @Each
    def spread_group(group: Any, g: Any, frames: Any, places: Any, maps: Any, sizes: Any) -> None:
        for k in range(len(frames)):
            for at in range(sizes[1] * sizes[2]):
                spread(k, i64(group), at, g, frames, places, (maps, sizes))

    return spread_group


@rule
def _weight_on(total: Any, cell: int, cells: Any, weights: Any) -> Any:
    for corner in range(4):
        if cells[corner] == cell:
            total += weights[corner]
    return total


@functools.cache
def collect_cells(rotated: bool) -> Each:
    """The gradient of one level on CUDA, in a fixed order: each cell goes through the boxes."""
    walk = over_samples(_weight_on, rotated)

    @reads_coded
    @Each
    def collect_cell(index: Any, g: Any, frames: Any, places: Any, target: Any, sizes: Any) -> None:
        out, level, height, width = target
        image, group, cell = _locate(i64(index), height * width, sizes)
        zero, one, (rows, columns) = like(g[0], 0), like(g[0], 1), sizes[1:3]
        sums, (y, x) = (zero, zero, zero, zero), split(cell, width)
        for k in range(len(frames)):
            if places[k, 0] != level or places[k, 1] != image:
                continue
            frame, counts = frame_at(frames, k), (places[k, 2], places[k, 3])
            window = window_around(frame, (rows, columns), like(one, y), like(one, x), one, one)
            i_start, i_end = steps_between(window[0], window[1], frame[0], frame[2], rows)
            j_start, j_end = steps_between(window[2], window[3], frame[1], frame[3], columns)
            for i in range(i_start, i_end):
                for j in range(j_start, j_end):
                    weight = walk(zero, cell, (frame, counts, window, height, width), i, j)
                    if weight:
                        values = _read(g, _lanes(k, group, rows * columns, sizes), i * columns + j)
                        sums = _plus_scaled(sums, weight * share_of_sample(frame, counts), values)
        _write(out, _lanes(image, group, height * width, sizes), cell, one, sums)

    return collect_cell
