"""Pooling on the CPU, for maps of many channels.

A task takes 32 channels of one image and level. It copies the part that its boxes touch into a
*slab*, where the channels of a cell are adjacent, so that a sample costs four vector operations.
The gradient goes the same way backwards. No two tasks share a cell, so it needs no atomics and
does not depend on the number of threads.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.threads import run_ranges, threads_for
from jitops._core.rules.prefetch import LINE
from jitops._core.rules.scalar import like
from jitops.boxes.formulas.steps import u64
from jitops.boxes.pooling.sampling import (
    frame_at,
    over_samples,
    share_of_sample,
    slack,
    steps_between,
    window_of_map,
)
from jitops.boxes.pooling.simd_cpu import CHANNELS, TILE, add_scaled, set_scaled, transpose_tile
from jitops.boxes.suppression.kernels.simd_cpu import on_stack


@rule(inline=False)
def _transpose(target: Any, to: Any, source: Any, at: Any, rows: int, columns: int) -> None:
    """`to` and `at` are a start and the step between rows. The source has `rows` of `columns`."""
    if rows < TILE or columns < TILE:
        for i in range(rows):
            for j in range(columns):
                target[u64(to[0] + j * to[1] + i)] = source[u64(at[0] + i * at[1] + j)]
        return
    for top in range(0, rows, TILE):
        i = min(top, rows - TILE)  # the last tile overlaps the one before
        for left in range(0, columns, TILE):
            j = min(left, columns - TILE)
            transpose_tile(
                target, to[0] + j * to[1] + i, to[1], source, at[0] + i * at[1] + j, at[1]
            )


@rule(inline=False)
def _copy(target: Any, to: Any, source: Any, at: Any, rows: int, columns: int) -> None:
    for i in range(rows):
        start, origin = to[0] + i * to[1], at[0] + i * at[1]
        if columns == CHANNELS:
            set_scaled(target, start, like(source[0], 1), source, origin)
        else:
            for j in range(columns):
                target[u64(start + j)] = source[u64(origin + j)]


@rule
def _places(part: Any, start: int) -> Any:
    """Where a cell lies in a slab and in one image, and how many channels the slab has of it."""
    image, cells, first, channels, last = part
    if last:
        there = (image * cells + start) * channels + first, channels
    else:
        there = (image * channels + first) * cells + start, cells
    return (start * CHANNELS, CHANNELS), there, min(CHANNELS, channels - first)


@rule
def _move_in(slab: Any, x: Any, part: Any, start: int, end: int) -> None:
    """Copy the cells from `start` to `end` of one image of `x` into a slab."""
    here, there, count = _places(part, start)
    if part[4]:
        _copy(slab, here, x, there, end - start, count)
    else:
        _transpose(slab, here, x, there, count, end - start)


@rule
def _move_out(slab: Any, x: Any, part: Any, start: int, end: int) -> None:
    """The reverse. One rule for both would not compile for `CodedArray`, which go only one way."""
    here, there, count = _places(part, start)
    if part[4]:
        _copy(x, there, slab, here, end - start, count)
    else:
        _transpose(x, there, slab, here, end - start, count)


@rule
def _mark(spans: Any, frame: Any, bins: Any, height: int, width: int) -> None:
    """Widen the span of columns of each row that the frame's samples can read."""
    top, left, tall, wide, y, x, c, s = frame
    one, half = like(y, 1), like(y, 0.5)
    dv, du = half * tall * like(y, bins[0]), half * wide * like(y, bins[1])
    y, x = y + (left + du) * s + (top + dv) * c, x + (left + du) * c - (top + dv) * s
    spare = slack(frame, bins) + one
    dy, dx = abs(du * s) + abs(dv * c) + spare, abs(du * c) + abs(dv * s) + spare
    # A sample up to one cell outside reads the two cells nearest to it.
    first, end = steps_between(x - dx, x + dx + one, like(y, 0), one, width)
    rows = steps_between(y - dy, y + dy + one, like(y, 0), one, height)
    for row in range(rows[0], rows[1] if first < end else 0):
        spans[0, u64(row)] = min(spans[0, u64(row)], first)
        spans[1, u64(row)] = max(spans[1, u64(row)], end)


@rule
def _interpolate(sums: Any, slab: Any, cells: Any, weights: Any) -> Any:
    add_scaled(sums, 0, weights[0], slab, CHANNELS * cells[0])
    add_scaled(sums, CHANNELS, weights[1], slab, CHANNELS * cells[1])
    add_scaled(sums, 0, weights[2], slab, CHANNELS * cells[2])
    add_scaled(sums, CHANNELS, weights[3], slab, CHANNELS * cells[3])
    return sums


@rule
def _deposit(values: Any, slab: Any, cells: Any, weights: Any) -> Any:
    add_scaled(slab, CHANNELS * cells[0], weights[0], values, 0)
    add_scaled(slab, CHANNELS * cells[1], weights[1], values, 0)
    add_scaled(slab, CHANNELS * cells[2], weights[2], values, 0)
    add_scaled(slab, CHANNELS * cells[3], weights[3], values, 0)
    return values


_TWO_SUMS = 2 * CHANNELS  # which halves the wait for each addition before the next


@functools.cache
def _by_slabs(rotated: bool, forward: bool) -> Kernel:
    walk = over_samples(_interpolate if forward else _deposit, rotated)

    @rule(inline=False)
    def one_box(bins: Any, slab: Any, grid: Any, rows: int, columns: int) -> None:
        held, share = on_stack(slab, _TWO_SUMS), share_of_sample(grid[0], grid[1])
        for i in range(rows):
            for j in range(columns):
                at = CHANNELS * (i * columns + j)
                if forward:
                    for c in range(_TWO_SUMS):
                        held[c] = 0
                    walk(held, slab, grid, i, j)
                    add_scaled(held, 0, like(share, 1), held, CHANNELS)
                    set_scaled(bins, at, share, held, 0)
                else:
                    set_scaled(held, 0, share, bins, at)
                    walk(held, slab, grid, i, j)

    @takes_coded
    @kernel
    def by_slabs(lo: int, hi: int, scratch: Any, all_spans: Any, tasks: Any, args: Any) -> None:
        pooled, frames, places, maps, (channels, rows, columns, last) = args
        levels, images, blocks = tasks
        count = rows * columns
        for worker in range(lo, hi):
            own, spans, marked = scratch[worker], all_spans[worker], -1
            own = own[(-np.int64(own.ctypes.data) & LINE - 1) // own.itemsize :]
            bins, slab = own[: count * CHANNELS], own[count * CHANNELS :]
            if channels % CHANNELS:  # spare lanes must not hold denormals, which are slow
                own[:] = 0
            for task in range(worker, levels * images * blocks, len(scratch)):
                plane, first = task // blocks, task % blocks * CHANNELS
                level, image = plane // images, plane % images
                x, height, width = maps[0][level], maps[1][level], maps[2][level]
                if plane != marked:
                    spans[0], spans[1], marked = width, 0, plane
                    for k in range(len(frames)):
                        if places[k, 0] == level and places[k, 1] == image:
                            _mark(spans, frame_at(frames, k), (rows, columns), height, width)
                part = image, height * width, first, channels, last
                for y in range(height):
                    start, end = y * width + spans[0, y], y * width + spans[1, y]
                    if forward:
                        _move_in(slab, x, part, start, end)
                    else:
                        for at in range(start * CHANNELS, end * CHANNELS):
                            slab[u64(at)] = 0
                for k in range(len(frames)):
                    if places[k, 0] == level and places[k, 1] == image:
                        frame, counts = frame_at(frames, k), (places[k, 2], places[k, 3])
                        window = window_of_map(frame, (rows, columns), height, width)
                        if not forward:
                            _move_in(bins, pooled, (k, count, first, channels, last), 0, count)
                        one_box(bins, slab, (frame, counts, window, height, width), rows, columns)
                        if forward:
                            _move_out(bins, pooled, (k, count, first, channels, last), 0, count)
                if not forward:
                    for y in range(height):
                        _move_out(slab, x, part, y * width + spans[0, y], y * width + spans[1, y])

    return by_slabs


def run_slabs(rotated: bool, forward: bool, levels: int, images: int, *args: Array) -> None:
    """Fill the pooled array from the maps, or add it to zeroed maps. `args` are as in `direct`."""
    pooled, _, _, (_, heights, widths), (channels, rows, columns, _) = args
    tasks, work = (levels, images, -(-channels // CHANNELS)), 4 * pooled.size
    workers, xp = min(threads_for(work), levels * images * tasks[2]), array_module(pooled)
    cells = max(h * w for h, w in zip(heights, widths, strict=True)) + rows * columns
    scratch = xp.empty((workers, cells * CHANNELS + LINE), pooled.dtype)
    spans = xp.empty((workers, 2, max(heights)), np.int64)
    run_ranges(_by_slabs(rotated, forward), workers, work, scratch, spans, tasks, args)
