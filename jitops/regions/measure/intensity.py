"""What an image holds under each region. The last two axes of a result are channels and slots."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.jit.compile import rule
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.loops.long_integers import LONG
from jitops._core.rules.moments import long_difference, variance_of_sums
from jitops._core.rules.scalar import sqrt
from jitops.autodiff.primitive import primitive
from jitops.regions.bits.planes import U
from jitops.regions.bits.source import as_numbers
from jitops.regions.measure.geometry import areas, coordinate, coordinates_of
from jitops.regions.measure.painting import paint
from jitops.regions.measure.runs import Runs
from jitops.regions.measure.sweep import HIGHEST, StepMaker, sweep

_SHAPE = 3  # where the shape begins in a step's numbers, after `Pixels.layout`


class Pixels(NamedTuple):
    """An image in the order of some runs."""

    values: Array  # flat
    layout: tuple[int, int, int]  # channels, and the strides of a position and of a channel


def pixels_of(image: Array, runs: Runs) -> Pixels:
    """`image`, of the labels' shape with or without a last axis of channels."""
    image, ndim = as_numbers(image), len(runs.shape)
    if image.ndim == ndim:
        return Pixels(dense(image.T if runs.backwards else image).ravel(), (1, 1, 0))
    axes, channels = range(ndim)[:: -1 if runs.backwards else 1], image.shape[-1]
    if (planar := image.transpose(ndim, *axes)).flags.c_contiguous:
        return Pixels(dense(planar).ravel(), (channels, 1, math.prod(runs.shape)))
    return Pixels(dense(image.transpose(*axes, ndim)).ravel(), (channels, channels, 1))


def wide_dtype(dtype: np.dtype[Any]) -> Any:
    """The 64-bit dtype that holds every value of `dtype`."""
    return np.float64 if dtype.kind == "f" else np.uint64 if dtype.kind == "u" else np.int64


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
    """Sums, then the area. With `flip`, minima: of values, flipped values, and 0 for each NaN."""

    def make(add: Any, lower: Any) -> Any:
        @rule
        def total(
            tables: Any, row: int, slot: int, start: int, end: int, values: Any, _: Any, layout: Any
        ) -> None:
            add(tables, row, layout[0], type(tables[0][0, 0])(end - start))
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
            add(tables, row, channels, np.float64(end - start))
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
    sums = (layout[0] + 1, wide_dtype(image.dtype))
    return sweep(_total_step(None), runs, sums=sums, data=values, numbers=layout)[0].T[:-1]


@rule
def _difference(x: Any, mean: float) -> float:
    return np.float64(x) - mean


@functools.cache
def _deviation_step(difference: Any) -> StepMaker:
    """The sums of the deviations from the means, and then of their squares."""

    def make(add: Any, lower: Any) -> Any:
        @rule
        def step(
            tables: Any, row: int, slot: int, start: int, end: int, values: Any, sums: Any, how: Any
        ) -> None:
            channels = how[0]
            for channel in range(channels):
                mean = sums[U(slot), U(channel)] / sums[U(slot), U(channels)]
                first = second = 0.0
                for at in range(start, end):
                    deviation = difference(_read(values, how, at, channel), mean)
                    first += deviation
                    second += deviation * deviation
                add(tables, row, channel, first)
                add(tables, row, channels + channel, second)

        return step

    return make


@Each
def _finish_moments(slot: Any, sums: Any, deviations: Any, out: Any) -> None:
    channels = sums.shape[1] - 1
    area = sums[slot, channels]
    for c in range(channels):
        out[c, slot], out[channels + c, slot] = sums[slot, c], sums[slot, c] / area
        if len(out) > 2 * channels:
            var = variance_of_sums(deviations[slot, c], deviations[slot, channels + c], area, 0)
            out[2 * channels + c, slot], out[3 * channels + c, slot] = var, sqrt(var)


@functools.cache
def _finish_extremes(flip: Any) -> Each:
    @Each
    def finish(slot: Any, lows: Any, out: Any, missing: Any) -> None:
        channels = len(out) // 2
        for c in range(channels):
            low, high = lows[slot, c], flip(lows[slot, channels + c])
            if low > high or not lows[slot, 2 * channels + c]:
                low = high = type(low)(missing)
            out[c, slot], out[channels + c, slot] = low, high

    return finish


@primitive
def summaries(
    image: Array, *, runs: Runs, dtype: Any, spread: bool, extremes: bool
) -> tuple[Array, Array]:
    """Two tables, with a row for each property and channel.

    The first, in `dtype`, has the sums and means and, if `spread`, the variances and deviations.
    If `extremes`, the second has the minima and maxima: NaN where a region holds one, and NaN or 0
    where it has no element. Only the sums and means have a gradient.
    """
    values, layout = pixels_of(image, runs)
    xp, own, channels, rows = array_module(values), values.dtype, layout[0], len(runs.ids)
    flip, missing = (_negated, math.nan) if own.kind == "f" else (_inverted, 0)
    sums, lows = sweep(
        _total_step(flip if extremes else None),
        runs,
        sums=(channels + 1, np.float64),
        lows=(3 * channels, wide_dtype(own)) if extremes else None,
        data=values,
        numbers=layout,
    )
    deviations, bounds = sums, None
    if spread:
        step = _deviation_step(long_difference if own in LONG else _difference)
        deviations, _ = sweep(
            step, runs, sums=(2 * channels, np.float64), data=values, given=sums, numbers=layout
        )
    moments = xp.empty(((4 if spread else 2) * channels, rows), dtype)
    _finish_moments.run(rows, 4 * len(moments), sums, deviations, moments)
    if extremes:
        bounds = xp.empty((2 * channels, rows), image.dtype)
        _finish_extremes(flip).run(rows, 2 * len(bounds), lows, bounds, missing)
    return moments, bounds


@primitive
def _painted(table: Array, *, runs: Runs) -> Array:
    return paint(runs, table.T)


def _summaries_rule(g: Any, out: Any, image: Array, *, runs: Runs, spread: bool, **_: Any) -> Array:
    channels = len(g[0]) // (4 if spread else 2)
    each = g[0][:channels] + g[0][channels : 2 * channels] / np.maximum(areas(runs), 1)
    return _painted(cast(each, image.dtype), runs=runs).reshape(image.shape)


def _painted_rule(g: Array, out: Array, table: Array, *, runs: Runs) -> Array:
    moments, _ = summaries(g, runs=runs, dtype=table.dtype, spread=False, extremes=False)
    return moments[: len(table)]


summaries.defvjp(_summaries_rule)
_painted.defvjp(_painted_rule)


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
                goal, channel = goals[column, slot], column % how[0]
                for at in range(start, end):
                    x = _read(values, how, at, channel)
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
    """Where the first of each of the `extremes` is, or -1: (2, axes, channels, slots)."""
    (values, layout), (columns, rows) = pixels, extremes.shape
    _, positions = sweep(
        _locating_step(runs.backwards),
        runs,
        lows=(columns, np.int64),
        data=values,
        given=as_numbers(extremes),
        numbers=layout + (runs.shape if runs.backwards else ()),
    )
    xp, shape = array_module(values), runs.shape[::-1] if runs.backwards else runs.shape
    positions = positions.T.reshape(2, layout[0], rows)
    found = xp.empty((2, len(shape), layout[0], rows), np.int64)
    for axis, coordinates in enumerate(coordinates_of(positions, shape)):
        found[:, axis] = xp.where(positions == HIGHEST[np.int64], -1, coordinates)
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
            add(tables, row, ndim * channels + channel, mass)
            for axis in range(ndim):
                first = mass * np.float64(coordinate(start, how, _SHAPE, axis))
                add(
                    tables,
                    row,
                    axis * channels + channel,
                    first + moment if axis == ndim - 1 else first,
                )

    return step


def first_moments(pixels: Pixels, runs: Runs) -> tuple[Array, Array]:
    """The sums of values times coordinates, (axes, channels, slots), and those of the values."""
    values, layout = pixels
    shape = runs.shape or (1,)
    columns = (len(shape) + 1) * layout[0]
    sums, _ = sweep(
        _moment_step, runs, sums=(columns, np.float64), data=values, numbers=layout + shape
    )
    sums = sums.T.reshape(len(shape) + 1, layout[0], len(sums))
    moments = sums[: len(runs.shape)]
    return moments[::-1] if runs.backwards else moments, sums[-1]
