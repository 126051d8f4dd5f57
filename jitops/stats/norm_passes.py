"""The forward and backward passes of every norm, on plain arrays.

Groups that lie in long stretches of memory, and are many or small, go to the fused kernels of
`norm_rows`. The rest, such as channels-last images, take a reduction and then a map.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.compile import rule
from jitops._core.cuda import WARP
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, array_module
from jitops._core.layout import dense
from jitops._core.loops import map_rule
from jitops._core.threads import run_ranges
from jitops.stats import norm_rows
from jitops.stats.arrange import Shape, reduction
from jitops.stats.columns import map_columns, suits_columns
from jitops.stats.deviations import ONE_PASS, SHIFTED_SUMS, SHORT, plain_moments, short_tail, spread
from jitops.stats.fold_loops import Fold
from jitops.stats.folds import fold_over
from jitops.stats.memory import lookahead
from jitops.stats.teams import lanes_for, launch_teams, power_of_two, rows_suffice

f64 = np.float64
TINY = 1 << 10  # up to this many elements, one call matters more than the order of their reads
CHUNK = 128  # rows whose parameter gradients are added in the dtype of x
_GRADIENT_SUMS = Fold(norm_rows.gradient_terms, 2, (0.0, 0.0))


class Style(NamedTuple):
    """Which norm: ``(x - mean) / sqrt(sum((x - mean)**2) / divisor + eps)``."""

    eps: float
    divisor: float
    centred: bool  # if not, the mean is taken to be 0


class _Rows(NamedTuple):
    """The `geometry` of the fused kernels."""

    slabs: int
    rows: int
    segments: int
    run: int
    period: int


@functools.lru_cache(maxsize=1024)
def _as_rows(shape: Shape, axes: Shape, parameters: Shape) -> tuple[_Rows, bool] | None:
    """The geometry and whether the parameters are dense, if the fused kernels suit the shapes."""
    roles = [(a in axes, parameters[a] != 1, n) for a, n in enumerate(shape) if n != 1]
    merged = [
        (role, math.prod(n for *_, n in same))
        for role, same in itertools.groupby(roles, lambda each: each[:2])
    ]
    sizes = []
    # From the last axis back, as (reduced, parameters vary): run, segments, period, rows, slabs.
    for role in ((True, False), (True, True), (False, True), (False, False), (True, False)):
        sizes.append(merged.pop()[1] if merged and merged[-1][0] == role else 1)
    run, segments, period, outer, slabs = sizes
    if merged:
        return None
    if run == 1 and slabs == 1 and segments > 1:
        return _Rows(1, outer * period, 1, segments, period), True
    if run < SHORT and slabs * segments > 1 and math.prod(shape) > TINY:
        return None
    return _Rows(slabs, outer * period, segments, run, period), False


def _fused(x: Array, weight: Array, axes: Shape) -> tuple[_Rows, bool] | None:
    found = _as_rows(x.shape, axes, weight.shape)
    return found if found and rows_suffice(x, found[0].rows) else None


def _row_style(x: Array, rows: _Rows, style: Style) -> tuple[float, ...]:
    again = style.centred and x.size > ONE_PASS[x.itemsize] * rows.rows
    return style.eps, style.divisor, float(style.centred), 1.0 + again


def _ahead(x: Array, rows: _Rows) -> int:
    return lookahead(x, rows.segments * rows.run)


def _lanes(rows: _Rows) -> int:
    length = rows.slabs * rows.segments * rows.run
    return min(lanes_for(length), max(lanes_for(rows.run), min(WARP, power_of_two(rows.run))))


@Variants
def _forward_rows(x: Array, rows: _Rows, is_dense: bool, style: Any, *arrays: Array) -> None:
    loop = norm_rows.FORWARD[is_dense][0]
    run_ranges(loop, rows.rows, 2 * x.size, _ahead(x, rows), tuple(rows), style, x, *arrays)


@_forward_rows.defcuda
def _forward_teams(x: Array, rows: _Rows, is_dense: bool, style: Any, *arrays: Array) -> None:
    loop = norm_rows.FORWARD[is_dense][1]
    launch_teams(loop, rows.rows, _lanes(rows), tuple(rows), style, x, *arrays)


@rule
def _statistic(which: int, like: Any, mean: Any, var: Any, eps: Any) -> Any:
    high, low = norm_rows.split_mean(like, mean, f64(0), mean)
    return f64(high if which == 0 else low) if which < 2 else norm_rows.inverse_deviation(var, eps)


def _statistics(x: Array, axes: Shape, style: Style) -> Array:
    if style.centred:
        mean, var = plain_moments(x, axes, 0.0, f64)
    else:
        var = fold_over(SHIFTED_SUMS, axes, f64, x, 0.0)[1] / style.divisor
        mean = np.zeros_like(var)
    which = array_module(x).arange(3).reshape(3, *(1,) * x.ndim)
    shape = (3, *var.shape)
    return map_rule(_statistic, shape, x.dtype, which, x.dtype.type(0), mean, var, style.eps)


def _for_map(x: Array, axes: Shape, *statistics: Array) -> Any:
    tail = short_tail(x.shape, axes)
    return [spread(each, x.shape, tail) for each in statistics] if tail else statistics


def forward(x: Array, weight: Array, bias: Array, axes: Shape, style: Style) -> tuple[Array, Array]:
    """The result, and the three statistics of each group that `backward` needs.

    The parameters share a shape, with as many dimensions as `x`.
    """
    xp, x = array_module(x), dense(x)
    kept = (3, *reduction(x.shape, axes).kept)
    if not x.size:
        return xp.empty(x.shape, x.dtype), xp.zeros(kept, x.dtype)
    if found := _fused(x, weight, axes):
        y, stats = xp.empty(x.shape, x.dtype), xp.empty(kept, x.dtype)
        arrays = dense(weight).ravel(), dense(bias).ravel(), y.ravel(), stats.ravel()
        _forward_rows(x.ravel(), *found, _row_style(x, found[0], style), *arrays)
        return y, stats
    stats = _statistics(x, axes, style)
    high, low, scale = _for_map(x, axes, *stats)
    if suits_columns(x, scale, weight):
        with np.errstate(invalid="ignore", over="ignore"):
            return map_columns(x, None, high, scale * weight, bias - low * scale * weight), stats
    operands = x, high, low, scale, dense(weight), dense(bias)
    return map_rule(norm_rows.normalized, x.shape, x.dtype, *operands), stats


def _parameter_sums(x: Array, g: Array, stats: Any, parameters: Shape) -> tuple[Array, ...]:
    others = tuple(axis for axis, n in enumerate(parameters) if n == 1)
    return fold_over(_GRADIENT_SUMS, others, x.dtype, x, g, *stats, x.dtype.type(1))


def _add_shares(sums: Array, weight: Array) -> tuple[Array, Array]:
    """The two parameter gradients, from `sums` of shape (2, shares, parameters)."""
    shares = sums.reshape(2, -1, weight.size)
    if shares.shape[1] > 1:
        with np.errstate(invalid="ignore", over="ignore"):
            shares = shares.sum(1, dtype=f64).astype(weight.dtype)
    return shares[0].reshape(weight.shape), shares[1].reshape(weight.shape)


@Variants
def _backward_rows(
    x: Array, arrays: Any, rows: _Rows, is_dense: bool, style: Any, wanted: bool
) -> Any:
    """Fill the last of `arrays`, (g, weight, stats, dx); return the parameters' gradients."""
    args = (_ahead(x, rows), tuple(rows), style, x.ravel(), *(each.ravel() for each in arrays))
    if is_dense:
        # Short chunks would make the shares as large as x; long ones would leave threads idle.
        chunk = rows.period * min(CHUNK, max(SHORT, rows.rows // (rows.period * 32)))
        chunks = -(-rows.rows // chunk)
        sums = np.zeros(2 * chunks * arrays[1].size * wanted, x.dtype)
        run_ranges(norm_rows.dense_gradient_rows, chunks, 3 * x.size, chunk, *args, sums)
    else:
        sums = np.empty(2 * rows.rows * rows.segments, x.dtype)
        run_ranges(norm_rows.held_gradient_rows, rows.rows, 3 * x.size, *args, sums)
    return _add_shares(sums, arrays[1]) if wanted else (None, None)


@_backward_rows.defcuda
def _backward_teams(
    x: Array, arrays: Any, rows: _Rows, is_dense: bool, style: Any, wanted: bool
) -> Any:
    g, weight, stats, _ = arrays
    sums = array_module(x).empty(1 if is_dense else 2 * rows.rows * rows.segments, x.dtype)
    args = (tuple(rows), style, x.ravel(), *(each.ravel() for each in arrays), sums)
    launch_teams(norm_rows.BACKWARD_TEAMS[is_dense], rows.rows, _lanes(rows), *args)
    if not wanted:
        return None, None
    return _parameter_sums(x, g, stats, weight.shape) if is_dense else _add_shares(sums, weight)


def backward(
    x: Array, g: Array, weight: Array, stats: Array, axes: Shape, style: Style, wanted: bool
) -> tuple[Array, Array, Array]:
    """The gradient of `x`, and if they are `wanted`, those of the bias and the weight."""
    xp, x, g, weight = array_module(x), dense(x), dense(g), dense(weight)
    if not x.size:
        return xp.empty(x.shape, x.dtype), np.zeros_like(weight), np.zeros_like(weight)
    if found := _fused(x, weight, axes):
        dx = xp.empty(x.shape, x.dtype)
        row_style = _row_style(x, found[0], style)
        return dx, *_backward_rows(x, (g, weight, stats, dx), *found, row_style, wanted)

    stats = _for_map(x, axes, *stats)
    tail = short_tail(x.shape, axes)
    shared = tuple(axis for axis in axes if weight.shape[axis] == 1 and axis not in tail)
    with np.errstate(invalid="ignore", over="ignore"):
        if reduction(x.shape, shared).length >= SHORT:  # then one pass serves every sum
            sums = fold_over(_GRADIENT_SUMS, shared, f64, x, g, *stats, x.dtype.type(1))
            totals = [(each * weight).sum(axes, keepdims=True) for each in sums]
            others = tuple(axis for axis, n in enumerate(weight.shape) if n == 1)
            parameters: Any = [each.sum(others, keepdims=True).astype(x.dtype) for each in sums]
        else:
            totals = list(fold_over(_GRADIENT_SUMS, axes, f64, x, g, *stats, weight))
            parameters = _parameter_sums(x, g, stats, weight.shape) if wanted else (None, None)
        level = (totals[0] * (style.centred / style.divisor)).astype(x.dtype)
        slope = (totals[1] / style.divisor).astype(x.dtype)
        high, low, scale = stats
        if suits_columns(x, scale, weight):
            tilt = slope * scale * scale
            coefficients = high, -tilt, low * tilt - level * scale, weight * scale
            return map_columns(x, g, *coefficients), *parameters
    operands = x, g, *stats, weight, *_for_map(x, axes, level, slope)
    return map_rule(norm_rows.input_gradient, x.shape, x.dtype, *operands), *parameters
