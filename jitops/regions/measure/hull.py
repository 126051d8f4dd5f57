"""The convex hull of each region of an image, as scikit-image draws it.

It is the hull of the middles of the pixels' edges, so coordinates are doubled to keep them whole.
Each side of it is a *chain* of corners from top to bottom; the left one has its columns negated.
The *convex image* is the pixels whose centres lie in the hull or on it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import sqrt
from jitops.regions.bits.planes import I64
from jitops.regions.measure.runs import Runs

_MOST_CORNERS = 1 << 20  # in the scratch of all workers, for each of their four chains
_RUN_COST = 100  # in simple operations


@rule(inline=False)
def _add_pixel(chain: Any, n: int, row: int, column: int) -> int:
    """Extend a chain of `n` corners by a pixel below them; return how many it then has."""
    for k in range(3):
        y, x = 2 * row + k - 1, 2 * column + (k & 1)
        if n and chain[n - 1, 0] == y:
            x, n = max(x, chain[n - 1, 1]), n - 1
        while n > 1:
            y0, x0 = chain[n - 2, 0], chain[n - 2, 1]
            if (x - x0) * (chain[n - 1, 0] - y0) < (chain[n - 1, 1] - x0) * (y - y0):
                break
            n -= 1
        chain[n, 0], chain[n, 1], n = y, x, n + 1
    return n


@rule
def _last_inside(chain: Any, edge: int, row: int) -> tuple[int, int]:
    """The outermost column that a chain allows in a row, and the edge there, from `edge` on."""
    while chain[edge + 1, 0] < 2 * row:
        edge += 1
    y, x = chain[edge, 0], chain[edge, 1]
    down, across = chain[edge + 1, 0] - y, chain[edge + 1, 1] - x
    return (x * down + across * (2 * row - y)) // (2 * down), edge


@Each
def _measure(
    worker: Any, scratch: Any, runs: Any, areas: Any, diameters: Any, width: int, spacing: Any
) -> None:
    (starts, ends, edges), own = runs, scratch[worker]
    for slot in range(I64(worker), len(areas), len(scratch)):
        lefts = rights = area = I64(0)
        run, stop, top, row = edges[slot], edges[slot + 1], I64(0), I64(-1)
        while run < stop:
            row, column = split(starts[run], width)
            top = top if lefts else row
            while run < stop and starts[run] < (row + 1) * width:
                run += 1
            lefts = _add_pixel(own[0], lefts, row, -column)
            rights = _add_pixel(own[1], rights, row, ends[run - 1] - 1 - row * width)
        lefts = rights = left_edge = right_edge = I64(0)
        for y in range(top, row + 1):
            left, left_edge = _last_inside(own[0], left_edge, y)
            right, right_edge = _last_inside(own[1], right_edge, y)
            if left + right >= 0:
                area += left + right + 1
                if len(diameters):  # that of the convex image, whose own hull may be larger
                    lefts = _add_pixel(own[2], lefts, y, left)
                    rights = _add_pixel(own[3], rights, y, right)
        areas[slot], longest = area, 0.0
        for a in range(lefts):
            for b in range(rights):
                down = np.float64(own[2, a, 0] - own[3, b, 0]) * spacing[0]
                across = np.float64(own[2, a, 1] + own[3, b, 1]) * spacing[1]
                longest = max(longest, down * down + across * across)
        if len(diameters):
            diameters[slot] = sqrt(longest) / 2


def hulls(runs: Runs, height: int, spacing: tuple[float, ...], feret: bool) -> tuple[Array, Array]:
    """The pixels in each convex image and, if `feret`, its diameter. No region exceeds `height`."""
    xp, count = array_module(runs.starts), len(runs.ids)
    order = xp.argsort(runs.slots, kind="stable")
    edges = xp.searchsorted(runs.slots[order], xp.arange(count + 1))
    workers = min(count, max(_MOST_CORNERS // (2 * height + 1), 1))
    scratch = xp.empty((workers, 4, 2 * height + 1, 2), np.int64)
    areas, diameters = xp.empty(count, np.int64), xp.empty(count if feret else 0)
    by_slot, cost = (runs.starts[order], runs.ends[order], edges), _RUN_COST * len(order)
    how = runs.shape[-1], spacing
    _measure.run(workers, cost // max(workers, 1), scratch, by_slot, areas, diameters, *how)
    return areas, diameters
