"""Fused kernels that normalize a group, or find its gradient, while it is still in the cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.jit.compile import FUSE, rule
from jitops._core.jit.cuda import BLOCK
from jitops._core.loops.row_steps import row_map, row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.moments import mean_and_scatter, usable
from jitops._core.rules.scalar import sqrt
from jitops.stats.deviations import shifted, shifted_batch

f64 = np.float64

# The kernels see x as (slabs, rows, segments, run): a group is one row of every slab. The
# parameters repeat every `period` rows. They have a value for each segment, or with `dense` set,
# when a row is a single segment, for each element. `stats` holds three values for each row: the
# mean as the sum of two floats, and the reciprocal of the standard deviation.


@rule
def split_mean(like: Any, mean: Any, drift: Any, pivot: Any) -> Any:
    """The mean, which is ``pivot + drift``, as a float of the type of `like` and what it lacks."""
    high = type(like)(mean)
    return high, type(like)(pivot - f64(high) + drift)


@rule
def inverse_deviation(var: Any, eps: Any) -> Any:
    """A group with no spread at all is normalized to zeros."""
    return f64(0) if var + eps == 0 else 1 / sqrt(var + eps)


@rule(fastmath=FUSE)
def standardized(x: Any, high: Any, low: Any, scale: Any) -> Any:
    return (x - high - low) * scale


@rule(fastmath=FUSE)
def normalized(x: Any, high: Any, low: Any, scale: Any, weight: Any, bias: Any) -> Any:
    return standardized(x, high, low, scale) * weight + bias


@rule(fastmath=FUSE)
def gradient_terms(x: Any, g: Any, high: Any, low: Any, scale: Any, weight: Any) -> Any:
    return g * weight, g * weight * standardized(x, high, low, scale)


@rule(fastmath=FUSE)
def input_gradient(
    x: Any, g: Any, high: Any, low: Any, scale: Any, weight: Any, level: Any, slope: Any
) -> Any:
    """`level` and `slope` are the means of the two `gradient_terms` over the group."""
    return (g * weight - level - standardized(x, high, low, scale) * slope) * scale


@rule
def _dense_output(j: Any, x: Any, stat: Any, weight: Any, bias: Any) -> Any:
    return normalized(x[j], stat[0], stat[1], stat[2], weight[j], bias[j])


@rule
def _held_output(j: Any, x: Any, stat: Any, weight: Any, bias: Any) -> Any:
    return normalized(x[j], stat[0], stat[1], stat[2], weight, bias)


@rule
def _dense_terms(j: Any, x: Any, g: Any, stat: Any, weight: Any) -> Any:
    return gradient_terms(x[j], g[j], stat[0], stat[1], stat[2], weight[j])


@rule
def _held_terms(j: Any, x: Any, g: Any, stat: Any) -> Any:
    return gradient_terms(x[j], g[j], stat[0], stat[1], stat[2], np.float32(1))


@rule(fastmath=FUSE)
def _sharing_terms(j: Any, x: Any, g: Any, stat: Any, weight: Any, shares: Any) -> Any:
    """`_dense_terms`, adding on the way to the gradients of the bias and the weight."""
    by_bias, by_weight = _held_terms(j, x, g, stat)
    own = weight[j]
    shares[0][j] += by_bias
    shares[1][j] += by_weight
    return by_bias * own, by_weight * own


@rule
def _dense_gradient(j: Any, x: Any, g: Any, stat: Any, weight: Any, level: Any, slope: Any) -> Any:
    return input_gradient(x[j], g[j], stat[0], stat[1], stat[2], weight[j], level, slope)


@rule
def _held_gradient(j: Any, x: Any, g: Any, stat: Any, weight: Any, level: Any, slope: Any) -> Any:
    return input_gradient(x[j], g[j], stat[0], stat[1], stat[2], weight, level, slope)


_deviation_sums = row_sums(rule(lambda j, x, pivot: shifted(x[j], pivot)), of_batch=shifted_batch)
_dense_sums, _held_sums = row_sums(_dense_terms, streams=3), row_sums(_held_terms, streams=2)
_sharing_sums = row_sums(_sharing_terms)
_write_dense, _write_held = row_map(_dense_output), row_map(_held_output)
_write_dense_gradient = row_map(_dense_gradient, (1,))
_write_held_gradient = row_map(_held_gradient, (1,))


@rule
def _statistics(row: int, team: Any, geometry: Any, style: Any, x: Any, stats: Any) -> Any:
    slabs, rows, segments, run, _ = geometry
    eps, divisor, centred, passes = style
    n = segments * run
    mean = usable(x[row * n]) if centred else f64(0)
    pivot = linear = squares = scatter = f64(0)
    for _ in range(int(passes)):
        pivot, linear, squares = usable(mean), f64(0), f64(0)
        for slab in range(slabs):
            at = (slab * rows + row) * n
            first, second = _deviation_sums(team, n, (x[at : at + n], pivot))
            linear, squares = linear + (first if centred else 0.0), squares + second
        mean, scatter = mean_and_scatter(pivot, linear, squares, f64(slabs * n))
    high, low = split_mean(x[0], mean, linear / f64(slabs * n), pivot)
    scale = x.dtype.type(inverse_deviation(scatter / divisor, eps))
    if team[0] == 0:
        stats[row], stats[rows + row], stats[2 * rows + row] = high, low, scale
    return high, low, scale


def _forward_dense(row: int, team: Any, x: Any, geometry: Any, style: Any, arrays: Any) -> None:
    weight, bias, y, stats = arrays
    n, period = geometry[3:]
    stat = _statistics(row, team, geometry, style, x, stats)
    at, own = row * n, row % period * n
    _write_dense(team, y[at : at + n], (x[at:], stat, weight[own:], bias[own:]))


def _forward_held(row: int, team: Any, x: Any, geometry: Any, style: Any, arrays: Any) -> None:
    weight, bias, y, stats = arrays
    slabs, rows, segments, run, period = geometry
    stat, own = _statistics(row, team, geometry, style, x, stats), row % period * segments
    for slab in range(slabs):
        for k in range(segments):
            at = ((slab * rows + row) * segments + k) * run
            _write_held(team, y[at : at + run], (x[at:], stat, weight[own + k], bias[own + k]))


@rule
def _dense_row(row: int, x: Any, geometry: Any, arrays: Any) -> Any:
    g, weight, stats, _, _ = arrays
    _, rows, _, n, period = geometry
    stat = stats[row], stats[rows + row], stats[2 * rows + row]
    return x[row * n :], g[row * n :], stat, weight[row % period * n :]


@rule
def _means(like: Any, sums: Any, style: Any) -> Any:
    """The level and the slope of `input_gradient`."""
    _, divisor, centred, _ = style
    return like.dtype.type(sums[0] * centred / divisor), like.dtype.type(sums[1] / divisor)


def _backward_dense(row: int, team: Any, x: Any, geometry: Any, style: Any, arrays: Any) -> None:
    args, n, dx = _dense_row(row, x, geometry, arrays), geometry[3], arrays[3]
    means = _means(dx, _dense_sums(team, n, args), style)
    _write_dense_gradient(team, dx[row * n : row * n + n], args + means)


def _backward_held(row: int, team: Any, x: Any, geometry: Any, style: Any, arrays: Any) -> None:
    """Also leaves each segment's share of the gradients of the bias and the weight in `sums`."""
    g, weight, stats, dx, sums = arrays
    slabs, rows, segments, run, period = geometry
    stat, own = (stats[row], stats[rows + row], stats[2 * rows + row]), row % period * segments
    first = second = f64(0)
    for k in range(segments):
        by_bias = by_weight = f64(0)
        for slab in range(slabs):
            at = ((slab * rows + row) * segments + k) * run
            a, b = _held_sums(team, run, (x[at:], g[at:], stat))
            by_bias, by_weight = by_bias + a, by_weight + b
        if team[0] == 0:
            sums[row * segments + k], sums[(rows + row) * segments + k] = by_bias, by_weight
        first, second = first + by_bias * weight[own + k], second + by_weight * weight[own + k]
    level, slope = _means(x, (first, second), style)
    for slab in range(slabs):
        for k in range(segments):
            at = ((slab * rows + row) * segments + k) * run
            args = x[at:], g[at:], stat, weight[own + k], level, slope
            _write_held_gradient(team, dx[at : at + run], args)


@Rows
def backward_in_chunks(
    part: int, team: Any, x: Any, geometry: Any, style: Any, arrays: Any, chunk: int
) -> None:
    """For the CPU: a `chunk` of dense rows, with its shares of the parameters' gradients."""
    dx, sums = arrays[3:]
    _, rows, _, n, period = geometry
    chunks = (rows + chunk - 1) // chunk
    for row in range(part * chunk, min(part * chunk + chunk, rows)):
        args, own = _dense_row(row, x, geometry, arrays), part * period + row % period
        shares = sums[own * n :], sums[(chunks * period + own) * n :]
        means = _means(dx, _sharing_sums(team, n, (*args, shares)), style)
        _write_dense_gradient(team, dx[row * n : row * n + n], args + means)


# By whether the parameters are dense.
FORWARD = Rows(_forward_held), Rows(_forward_dense)
BACKWARD = Rows(_backward_held, (BLOCK, 3)), Rows(_backward_dense, (BLOCK, 3))
