"""What an image holds under each region. Results have a row for each slot and end in channels."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.compile import rule
from jitops._core.kinds import Array, array_module
from jitops._core.layout import cast, dense
from jitops.autodiff.primitive import primitive
from jitops.regions.geometry import coordinate, in_callers_order, paint, split
from jitops.regions.runs import Runs
from jitops.regions.sweep import StepMaker, sweep
from jitops.regions.words import U

_SHAPE = 3  # where the shape begins in a step's numbers, after `Pixels.layout`


class Pixels(NamedTuple):
    """An image in the order of some runs."""

    values: Array  # flat
    layout: tuple[int, int, int]  # channels, and the strides of a position and of a channel


def pixels_of(image: Array, runs: Runs) -> Pixels:
    """`image`, of the labels' shape with or without a last axis of channels."""
    ndim = len(runs.shape)
    axes = tuple(range(ndim)[:: -1 if runs.backwards else 1])
    if image.ndim == ndim:
        image, layout = image.transpose(axes), (1, 1, 0)
    elif (planar := image.transpose(ndim, *axes)).flags.c_contiguous:
        image, layout = planar, (len(planar), 1, math.prod(runs.shape))
    else:
        image, layout = image.transpose(*axes, ndim), (image.shape[-1], image.shape[-1], 1)
    flat = dense(image).ravel()
    return Pixels(flat.view(np.uint8) if flat.dtype.kind == "b" else flat, layout)


def wide_dtype(dtype: np.dtype[Any]) -> Any:
    """The 64-bit dtype that holds every value of `dtype`."""
    return {"f": np.float64, "u": np.uint64}.get(dtype.kind, np.int64)


@rule
def _read(values: Any, layout: Any, position: int, channel: int) -> Any:
    return values[U(position * layout[1] + channel * layout[2])]


# Maxima are kept as the minima of values in reverse order.
@rule
def _negated(x: Any) -> Any:
    return -x


@rule
def _inverted(x: Any) -> Any:
    return ~x


@functools.cache
def _total_step(flip: Any) -> StepMaker:
    """Sums and, given a `flip`, three minima: of values, flipped values, and 0 for each NaN."""

    def make(add: Any, lower: Any) -> Any:
        @rule
        def total(
            tables: Any, row: int, slot: int, start: int, end: int, values: Any, _: Any, layout: Any
        ) -> None:
            for channel in range(layout[0]):
                result = type(tables[0][0, 0])(0)
                for at in range(start, end):
                    result += type(result)(_read(values, layout, at, channel))
                add(tables, row, channel, result)

        @rule
        def total_and_extremes(
            tables: Any, row: int, slot: int, start: int, end: int, values: Any, _: Any, layout: Any
        ) -> None:
            channels, like = layout[0], tables[1][0, 0]
            for channel in range(channels):
                low = high = _read(values, layout, start, channel)
                result, unordered = 0.0, False
                for at in range(start, end):
                    x = _read(values, layout, at, channel)
                    result += np.float64(x)
                    low, high = x if x < low else low, x if x > high else high
                    unordered |= x != x
                add(tables, row, channel, result)
                lower(tables, row, channel, type(like)(low))
                lower(tables, row, channels + channel, flip(type(like)(high)))
                if unordered:
                    lower(tables, row, 2 * channels + channel, type(like)(0))

        return total_and_extremes if flip else total

    return make


def exact_totals(image: Array, runs: Runs) -> Array:
    """Sums in `wide_dtype`, so that integers stay integers."""
    values, layout = pixels_of(image, runs)
    sums = (layout[0], wide_dtype(image.dtype))
    return sweep(_total_step(None), runs, sums=sums, data=values, numbers=layout)[0]


@primitive
def totals(image: Array, *, runs: Runs, extremes: bool = False) -> tuple[Array, Array]:
    """The float64 sums and, if `extremes`, the minima and maxima along a second axis.

    Both extremes are NaN where a region holds one, and arbitrary where it has no element.
    """
    (values, layout), is_float = pixels_of(image, runs), image.dtype.kind == "f"
    channels, flip = layout[0], _negated if is_float else _inverted
    sums, lows = sweep(
        _total_step(flip if extremes else None),
        runs,
        sums=(channels, np.float64),
        lows=(3 * channels, wide_dtype(values.dtype)) if extremes else None,
        data=values,
        numbers=layout,
    )
    if not extremes:
        return sums, None
    lows = lows.reshape(runs.ids.size, 3, channels)
    lows[:, 1] = flip(lows[:, 1])
    if is_float:
        return sums, array_module(lows).where(lows[:, 2:] == 0, np.nan, lows[:, :2])
    return sums, lows[:, :2]


@primitive
def _spread(table: Array, *, runs: Runs) -> Array:
    return paint(runs, table)


totals.defvjp(
    lambda g, out, image, *, runs, extremes=False: _spread(
        cast(g[0], image.dtype), runs=runs
    ).reshape(image.shape)
)
_spread.defvjp(lambda g, out, table, *, runs: cast(totals(g, runs=runs)[0], table.dtype))


def _deviation_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, values: Any, means: Any, layout: Any
    ) -> None:
        for channel in range(layout[0]):
            mean, first, second = means[U(slot), U(channel)], 0.0, 0.0
            for at in range(start, end):
                deviation = np.float64(_read(values, layout, at, channel)) - mean
                first += deviation
                second += deviation * deviation
            add(tables, row, channel, first)
            add(tables, row, layout[0] + channel, second)

    return step


def variances(pixels: Pixels, runs: Runs, means: Array, counts: Array) -> Array:
    """A second pass about the `means`. The mean deviation corrects for their rounding."""
    values, layout = pixels
    n = layout[0]
    sums, _ = sweep(
        _deviation_step, runs, sums=(2 * n, np.float64), data=values, given=means, numbers=layout
    )
    sums /= counts
    return np.maximum(sums[:, n:] - sums[:, :n] ** 2, 0.0)


@functools.cache
def _locating_step(backwards: bool) -> StepMaker:
    def make(add: Any, lower: Any) -> Any:
        @rule
        def step(
            tables: Any,
            row: int,
            slot: int,
            start: int,
            end: int,
            values: Any,
            goals: Any,
            how: Any,
        ) -> None:
            for column in range(2 * how[0]):
                goal, channel = goals[slot, column], column % how[0]
                for at in range(start, end):
                    x = type(goal)(_read(values, how, at, channel))
                    if x == goal or x != x:
                        position = at
                        if backwards:  # the position in the caller's C order decides ties
                            rest, position = at, 0
                            for axis in range(len(how) - 1, _SHAPE - 1, -1):
                                rest, within = split(rest, how[axis])
                                position = position * how[axis] + within
                        lower(tables, row, column, position)
                        break

        return step

    return make


def locate(pixels: Pixels, runs: Runs, extremes: Array) -> Array:
    """The coordinates of the first of each of the `extremes`: (slots, 2, axes, channels)."""
    values, layout = pixels
    rows, columns = runs.ids.size, 2 * layout[0]
    _, positions = sweep(
        _locating_step(runs.backwards),
        runs,
        lows=(columns, np.int64),
        data=values,
        given=dense(extremes).reshape(rows, columns),
        numbers=layout + (runs.shape if runs.backwards else ()),
    )
    shape = runs.shape[::-1] if runs.backwards else runs.shape
    positions = positions.reshape(rows, 2, layout[0])
    found = array_module(values).empty((rows, 2, len(shape), layout[0]), np.int64)
    for axis, size in reversed(list(enumerate(shape))):
        found[:, :, axis], positions = positions % max(size, 1), positions // max(size, 1)
    return found


def _moment_step(add: Any, lower: Any) -> Any:
    @rule
    def step(
        tables: Any, row: int, slot: int, start: int, end: int, values: Any, _: Any, how: Any
    ) -> None:
        channels, ndim = how[0], len(how) - _SHAPE
        for channel in range(channels):
            mass = moment = 0.0
            for at in range(start, end):
                x = np.float64(_read(values, how, at, channel))
                mass += x
                moment += x * np.float64(at - start)
            for axis in range(ndim):
                first = mass * np.float64(coordinate(start, how, _SHAPE, axis))
                add(
                    tables,
                    row,
                    axis * channels + channel,
                    first + moment if axis == ndim - 1 else first,
                )

    return step


def first_moments(pixels: Pixels, runs: Runs) -> Array:
    """The sums of values times coordinates: (slots, axes, channels)."""
    values, layout = pixels
    shape = runs.shape or (1,)
    columns = len(shape) * layout[0]
    sums, _ = sweep(
        _moment_step, runs, sums=(columns, np.float64), data=values, numbers=layout + shape
    )
    sums = sums.reshape(runs.ids.size, len(shape), layout[0])
    return in_callers_order(runs, sums[:, : len(runs.shape)])
