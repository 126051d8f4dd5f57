"""From a structure or a connectivity to the links that the labeling kernels follow.

A *link* joins each element to the one a fixed distance earlier in memory, wherever that step stays
inside the image. Wrapping only adds longer steps. A *wide* link stands for three steps that differ
along the last axis alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.checks import as_int
from jitops.regions.bits.planes import BANDS, comb_of

Step = tuple[int, ...]
Neighbours = int | frozenset[Step]
"""A rank, or the steps to each neighbour."""

_RANK_OF_COUNT = {2: {4: 1, 8: 2}, 3: {6: 1, 18: 2, 26: 3}}


class Plan(NamedTuple):
    """How to label a C-contiguous stack of images."""

    images: int
    row: int  # elements in a row
    comb: int  # `comb_of(row)`
    joins_rows: bool  # whether neighbours along a row are connected
    bridges: bool  # whether a run may span a gap of one element; see `pack.pack`
    links: np.ndarray  # wide ones first, then by distance; the columns are named in `planes`


def rank_of(connectivity: Any, ndim: int) -> int:
    """The most axes along which neighbours may differ."""
    if connectivity is None:
        return 1
    number, counts = as_int("connectivity", connectivity), _RANK_OF_COUNT.get(ndim, {})
    if 1 <= number <= max(ndim, 1):
        return number
    if number in counts:
        return counts[number]
    others = f" or a neighbour count ({', '.join(map(str, counts))})" if counts else ""
    raise ValueError(
        f"connectivity must be a rank from 1 to {max(ndim, 1)}{others} for {ndim} spatial "
        f"dimensions, got {number}"
    )


def steps_of(structure: np.ndarray, ndim: int) -> frozenset[Step]:
    """The steps that a structuring element allows."""
    if structure.dtype.kind not in "biuf":
        raise TypeError(f"structure must hold booleans or numbers, got dtype {structure.dtype}")
    if structure.shape != (3,) * ndim:
        raise ValueError(
            f"structure must have shape {(3,) * ndim}, a 3 for each spatial axis, "
            f"got shape {structure.shape}"
        )
    return _steps_of((structure != 0).tobytes(), ndim)


@functools.lru_cache(maxsize=64)
def _steps_of(flags: bytes, ndim: int) -> frozenset[Step]:
    steps = frozenset(itertools.compress(itertools.product((-1, 0, 1), repeat=ndim), flags))
    for step in sorted(steps):
        if (opposite := tuple(-s for s in step)) not in steps:
            raise ValueError(
                f"structure must be symmetric about its centre, got one with the step {step} "
                f"but not {opposite}"
            )
    return steps


def steps_within(rank: int, axes: tuple[int, ...], ndim: int) -> frozenset[Step]:
    """The steps that move along at most `rank` of `axes`."""
    return frozenset(
        tuple(dict(zip(moving, signs, strict=True)).get(axis, 0) for axis in range(ndim))
        for count in range(1, rank + 1)
        for moving in itertools.combinations(axes, count)
        for signs in itertools.product((-1, 1), repeat=count)
    )


def _moves(step: int, size: int, wraps: bool) -> set[int]:
    """The changes of a coordinate that `step` can cause."""
    moves = {step, step * (1 - size)} if wraps else {step}
    return {move for move in moves if abs(move) < size}


def _link(step: Step, wide: bool, shape: tuple[int, ...], images: int) -> list[int]:
    distance, bands = 0, []
    for axis, (move, size) in enumerate(zip(step, shape, strict=True)):
        stride = math.prod(shape[axis + 1 :])
        distance -= move * stride
        # A step off the first axis of a single image lands on the zeros before it.
        if move and (axis or images > 1):
            period, lowest = size * stride, max(0, -move)
            bands += [period - lowest * stride, period, (size - abs(move)) * stride]
            bands += [comb_of(period)]
    return [distance, wide, BANDS + len(bands), *bands]


@functools.lru_cache(maxsize=256)
def plan_for(
    shape: tuple[int, ...], batch: int, neighbours: Neighbours, wrap: tuple[bool, ...]
) -> Plan:
    """The plan for a stack of `shape`, not empty, whose first `batch` axes count images."""
    images, shape = math.prod(shape[:batch]), shape[batch:]
    axes = tuple(axis for axis, size in enumerate(shape) if size > 1)
    if isinstance(neighbours, int):
        neighbours = steps_within(neighbours, axes, len(shape))
    steps = {
        tuple(moves[axis] for axis in axes)
        for step in neighbours
        for moves in itertools.product(*map(_moves, step, shape, wrap))
    }
    shape = tuple(shape[axis] for axis in axes) or (1,)
    still = (0,) * (len(shape) - 1)
    joins_rows = (*still, -1) in steps
    # Of each pair of opposite steps, keep the one that goes back. Runs take care of rows.
    steps = {step for step in steps if step and step < (*still, 0)} - {(*still, -1)}
    wide = {
        step
        for step in steps
        if joins_rows and step[-1] == 0 and {(*step[:-1], -1), (*step[:-1], 1)} <= steps
    }
    narrow = {step for step in steps if abs(step[-1]) > 1 or (*step[:-1], 0) not in wide}
    rows = [_link(step, step in wide, shape, images) for step in wide | narrow]
    rows.sort(key=lambda row: (not row[1], row[0]))
    links = np.zeros((len(rows), BANDS + 4 * len(shape)), np.int64)
    for link, row in zip(links, rows, strict=True):
        link[: len(row)] = row
    bridges = bool(wide) and all(abs(step[-1]) > 1 for step in narrow)
    return Plan(images, shape[-1], comb_of(shape[-1]), joins_rows, bridges, links)
