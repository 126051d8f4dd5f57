"""What the surroundings of each run tell about its region: outlines, and the Euler number.

The steps count whole numbers, so their results do not depend on the order of work. `values` is the
flat label image, and `shape` that of one image in it, both in the order of the runs.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import split
from jitops._core.rules.scalar import popcount
from jitops.regions.bits.planes import I64, ONE, ZERO, U, low_bits
from jitops.regions.bits.words import other_than
from jitops.regions.grid.neighbours import (
    BLOCKERS,
    OFFSET,
    TAG,
    columns_for,
    links_along,
    sides_of,
    sizes_of,
)
from jitops.regions.labeling.links import Step, steps_within
from jitops.regions.measure.runs import Runs
from jitops.regions.measure.sweep import sweep

_PIECE = 60  # elements of a run that a word holds, with two more on each side
_PERIMETER_WEIGHTS = (1.0, math.sqrt(2), (1 + math.sqrt(2)) / 2)


@rule
def _window(values: Any, label: Any, place: Any, down: int, sizes: Any) -> Any:
    """Which elements have the `label`, so many rows `down` from a piece and two before it on."""
    (at, y, x, count), height, width = place, sizes[1], sizes[2]
    if not 0 <= y + down < height:
        return ZERO
    lo, hi = max(x - 2, 0), min(x + count + 2, width)
    others = other_than(values, at + down * width + lo - x, hi - lo, label)
    return (others ^ low_bits(hi - lo)) << U(lo - x + 2)


@rule
def _rim(above: Any, row: Any, below: Any) -> Any:
    return row & ~(above & below & row << ONE & row >> ONE)


@rule
def _how_many(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any]:
    """The bits that are set in none, one, two and three of four words."""
    odd, pair = a ^ b ^ c ^ d, (a & b) ^ (c & d) ^ ((a ^ b) & (c ^ d))
    return ~(a | b | c | d), odd & ~pair, pair & ~odd, pair & odd


def _perimeter_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, values: Any, _: Any, sizes: Any
    ) -> None:
        line, x = split(start, sizes[2])
        y, label = split(line, sizes[1])[1], values[U(start)]
        for at in range(start, end, _PIECE):
            place = (at, y, x + at - start, min(_PIECE, end - at))
            up, down = (
                _window(values, label, place, -1, sizes),
                _window(values, label, place, 1, sizes),
            )
            here = _window(values, label, place, 0, sizes)
            over = _rim(_window(values, label, place, -2, sizes), up, here)
            under = _rim(here, down, _window(values, label, place, 2, sizes))
            rim = _rim(up, here, down)
            faces = _how_many(over, under, rim << ONE, rim >> ONE)
            corners = _how_many(over << ONE, over >> ONE, under << ONE, under >> ONE)
            rim &= low_bits(place[3]) << U(2)
            straight = (faces[2] | faces[3]) & (corners[0] | corners[1] | corners[2])
            add(tables, row, 0, popcount(rim & straight))
            add(tables, row, 1, popcount(rim & (faces[0] & corners[2] | faces[1] & corners[3])))
            add(tables, row, 2, popcount(rim & faces[1] & (corners[1] | corners[2])))

    return step


def _weighted(counts: Array, weights: Any) -> Array:
    return sum(counts[:, k] * weight for k, weight in enumerate(weights))


def perimeters(runs: Runs, values: Array, shape: tuple[int, ...]) -> Array:
    """The length of a line through the centres of the pixels on the rim, in pixels.

    Each counts as straight, diagonal or a turn, by the rim's pixels at its faces and its corners.
    """
    how = {"sums": (3, np.int64), "data": values, "numbers": sizes_of(shape)}
    return _weighted(sweep(_perimeter_step, runs, **how)[0], _PERIMETER_WEIGHTS)


def _exit_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, values: Any, links: Any, sizes: Any
    ) -> None:
        width, label, sides = sizes[len(sizes) - 1], values[U(start)], sides_of(start, sizes)
        x = split(start, width)[1]
        for link in range(len(links)):
            lo, hi = columns_for(links, link, sides, x, x + end - start, width)
            exits, there = end - start - max(hi - lo, 0), start - x + links[link, OFFSET]
            for column in range(lo, hi, 64):
                exits += popcount(other_than(values, there + column, min(64, hi - column), label))
            add(tables, row, link, exits)

    return step


def _share_of_sphere(own: np.ndarray, others: np.ndarray) -> float:
    """The share of all directions in space that are nearer to `own` than to the `others`."""
    walls = own - others
    corners = np.cross(walls[:, None], walls).reshape(-1, 3)
    corners = corners[(lengths := np.linalg.norm(corners, axis=1)) > 0] / lengths[lengths > 0, None]
    corners = corners[(corners @ walls.T > -1e-9 * np.linalg.norm(walls, axis=1)).all(1)]
    east = np.cross(own, corners[0])
    a = corners[np.argsort(np.arctan2(corners @ np.cross(own, east), corners @ east))]
    b = np.roll(a, 1, 0)
    halves = np.arctan2(abs(np.cross(a, b) @ own), 1 + a @ own + b @ own + (a * b).sum(1))
    return float(halves.sum() / (2 * math.pi))


@functools.lru_cache(maxsize=64)
def _crofton_weights(spacing: tuple[float, ...]) -> dict[Step, float]:
    """What each line that leaves a region along a step adds to its outline."""
    ndim = len(spacing)
    steps = sorted(steps_within(ndim, tuple(range(ndim)), ndim))
    vectors = np.array(steps) * spacing
    lengths = np.linalg.norm(vectors, axis=1)
    units, weights = vectors / lengths[:, None], {}
    for k in range(len(steps) // 2):
        share = 1 / 8 if ndim == 2 else _share_of_sphere(units[k], np.delete(units, k, 0))
        # The outline is π, or in space 4, times the mean of the shadows in all directions.
        shadow = math.prod(spacing) / float(lengths[k])
        weights[steps[k]] = (math.pi if ndim == 2 else 4) * 2 * share * shadow
    return weights


def crofton(runs: Runs, values: Array, shape: tuple[int, ...], spacing: tuple[float, ...]) -> Array:
    """The perimeter or the surface area, from the lines in 4 or 13 directions that cross it."""
    weights = _crofton_weights(spacing)
    links = array_module(values).asarray(links_along([(step, 0) for step in weights], shape))
    how = {"sums": (len(links), np.int64), "data": values, "numbers": sizes_of(shape)}
    return _weighted(sweep(_exit_step, runs, given=links, **how)[0], weights.values())


@functools.lru_cache(maxsize=64)
def _cells(shape: tuple[int, ...]) -> np.ndarray:
    """For each face, edge or corner that a row shares with others, the links that can claim it.

    Over such a cell, those rows' runs merge into stretches. A run begins one unless an element of
    its region lies just before it in any of them, or beside it in an earlier one. The last link of
    a cell is tagged with the cell's sign.
    """
    tagged = []
    for cell in itertools.product(*[(-1, 0, 1) if n > 1 else (1,) for n in shape[:-1]]):
        rows = list(itertools.product(*[sorted({0, side}) for side in cell]))
        tagged += [((*row, 0), 0) for row in rows if row < (0,) * len(row)]
        tagged += [((*row, -1), 0) for row in rows]
        tagged[-1] = tagged[-1][0], (-1) ** cell.count(0)
    return links_along(tagged, shape)


def _euler_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, values: Any, links: Any, sizes: Any
    ) -> None:
        label, sides, total, claimed = values[U(start)], sides_of(start, sizes), I64(0), False
        for link in range(len(links)):
            if not sides & links[link, BLOCKERS]:
                claimed |= values[U(start + links[link, OFFSET])] == label
            total += 0 if claimed else links[link, TAG]
            claimed &= links[link, TAG] == 0
        add(tables, row, 0, total)

    return step


def euler_numbers(runs: Runs, values: Array, shape: tuple[int, ...]) -> Array:
    """Those of the unions of closed cubes, in which elements connect at corners too."""
    links = array_module(values).asarray(_cells(shape))
    how = {"sums": (1, np.int64), "data": values, "numbers": sizes_of(shape)}
    return sweep(_euler_step, runs, given=links, **how)[0].ravel()
