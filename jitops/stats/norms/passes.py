"""The forward and backward passes of every norm, on plain arrays.

Groups that lie in long stretches of memory, and are many or small, go to the fused kernels of
`fused_rows`. The rest, such as channels-last images, take a reduction and then a map.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import rule
from jitops._core.loops.axes import SHORT, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.fold import fold_over, fold_stacked
from jitops._core.loops.fold_templates import Fold
from jitops._core.loops.index import Each
from jitops._core.loops.rows import rows_suffice
from jitops._core.rules.moments import mean_and_scatter, usable
from jitops.stats.affine_cpu import linear_map, suits_linear_map
from jitops.stats.deviations import (
    ONE_PASS,
    SHIFTED_SUMS,
    deviation_fold,
    plain_moments,
    short_tail,
    spread,
)
from jitops.stats.norms import fused_rows

f64 = np.float64
TINY = 1 << 10  # up to this many elements, one call matters more than the order of their reads
CHUNK = 128  # rows whose parameter gradients are added in the dtype of x
_GRADIENT_SUMS = Fold(fused_rows.gradient_terms, 2, (0.0, 0.0))
_TWO_SUMS = Fold(rule(lambda a, b: (a, b)), 2, (0.0, 0.0))
_SCALED_SUMS = Fold(rule(lambda a, b, w, p, q: (a * w * p, b * w * q)), 2, (0.0, 0.0))


class Style(NamedTuple):
    """Which norm: ``(x - mean) / sqrt(sum((x - mean)**2) / divisor + eps)``."""

    eps: float
    divisor: float
    centred: bool  # if not, the mean is taken to be 0


class Norm(NamedTuple):
    axes: Shape  # of a group
    style: Style
    aligned: Shape  # the shape in which the parameters broadcast


class _Rows(NamedTuple):
    """A call of the fused kernels."""

    rows: int
    is_dense: bool  # whether the parameters vary along a run
    repeats: int  # how often each is repeated to make them so
    geometry: Shape  # slabs, rows, segments, run, period
    style: tuple[float, ...]  # eps, divisor, centred, passes
    stats: Shape
    sizes: Shape  # the first arguments of `Rows.run`


@functools.lru_cache(maxsize=1024)
def _as_rows(shape: Shape, norm: Norm, size: int) -> _Rows | None:
    """How the fused kernels take an array with elements of `size` bytes, if they suit it."""
    axes, style, parameters = norm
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
    repeats = 1
    if is_dense := run < SHORT and slabs == 1 and segments > 1:
        repeats, run, segments = run, segments * run, 1
    if merged or (run < SHORT and slabs > 1 and math.prod(shape) > TINY):
        return None
    again = style.centred and slabs * segments * run > ONE_PASS[size]
    return _Rows(
        outer * period,
        is_dense,
        repeats,
        (slabs, outer * period, segments, run, period),
        (style.eps, style.divisor, float(style.centred), 1.0 + again),
        (3, *reduction(shape, axes).kept),
        (outer * period, segments * run, run),
    )


def _fused(x: Array, norm: Norm) -> _Rows | None:
    call = _as_rows(x.shape, norm, x.itemsize)
    return call if call and rows_suffice(x, call.rows) else None


@Each
def _set_statistics(i: Any, stats: Any, mean: Any, var: Any, divisor: float, eps: float) -> None:
    """`stats` has three rows. `mean` is empty if it is 0."""
    centre = mean[i] if len(mean) else f64(0)
    stats[0, i], stats[1, i] = fused_rows.split_mean(stats.dtype.type(0), centre, f64(0), centre)
    stats[2, i] = fused_rows.inverse_deviation(var[i] / divisor, eps)


@rule
def _statistics_of_sums(sums: Any, count: int, x: Any, first: Any, eps: Any) -> Any:
    mean, scatter = mean_and_scatter(usable(first), sums[0], sums[1], f64(count))
    high, low = fused_rows.split_mean(x, mean, sums[0] / count, usable(first))
    return f64(high), f64(low), fused_rows.inverse_deviation(scatter / count, eps)


_STATISTICS = deviation_fold(_statistics_of_sums, (0.0, 0.0, 0.0), pinned=1)


def _statistics(x: Array, axes: Shape, style: Style) -> Array:
    if style.centred and style.divisor <= ONE_PASS[x.itemsize] and not short_tail(x.shape, axes):
        return fold_stacked(_STATISTICS, axes, x, x, style.eps)
    if style.centred:
        (mean, var), divisor = plain_moments(x, axes, 0.0, f64), 1.0
    else:
        var, divisor = fold_over(SHIFTED_SUMS, axes, f64, x, 0.0)[1], style.divisor
        mean = var.ravel()[:0]
    stats = array_module(x).empty((3, var.size), x.dtype)
    _set_statistics.run(var.size, 4, stats, mean.ravel(), var.ravel(), divisor, style.eps)
    return stats.reshape(3, *var.shape)


def _for_map(x: Array, axes: Shape, *statistics: Array) -> Any:
    tail = short_tail(x.shape, axes)
    return [spread(each, x.shape, tail) for each in statistics] if tail else statistics


def normalize(x: Array, weight: Array, bias: Array, *, norm: Norm) -> tuple[Array, Array]:
    """The result, and the three statistics of each group that `backward` needs.

    Each parameter is None, or has the dtype of `x` and as many elements as ``norm.aligned``.
    """
    xp, x, (axes, style, aligned) = array_module(x), dense(x), norm
    weight = filled(x, aligned, 1, x.dtype) if weight is None else dense(weight)
    bias = xp.zeros(aligned, x.dtype) if bias is None else dense(bias)
    if not x.size:
        return xp.empty(x.shape, x.dtype), xp.zeros((3, *reduction(x.shape, axes).kept), x.dtype)
    if call := _fused(x, norm):
        y, stats = xp.empty(x.shape, x.dtype), xp.empty(call.stats, x.dtype)
        if call.repeats > 1:
            weight, bias = weight.repeat(call.repeats), bias.repeat(call.repeats)
        arrays = weight.ravel(), bias.ravel(), y.ravel(), stats.ravel()
        loop = fused_rows.FORWARD[call.is_dense]
        loop.run(*call.sizes, 2, x.ravel(), call.geometry, call.style, arrays)
        return y, stats
    stats, weight, bias = (
        _statistics(x, axes, style),
        weight.reshape(aligned),
        bias.reshape(aligned),
    )
    high, low, scale = _for_map(x, axes, *stats)
    if suits_linear_map(x, scale, weight):
        with np.errstate(invalid="ignore", over="ignore"):
            return linear_map(x, None, high, scale * weight, bias - low * scale * weight), stats
    operands = x, high, low, scale, weight, bias
    return map_rule(fused_rows.normalized, x.shape, x.dtype, *operands), stats


def _parameter_sums(x: Array, g: Array, stats: Any, parameters: Shape) -> tuple[Array, ...]:
    others = tuple(axis for axis, n in enumerate(parameters) if n == 1)
    return fold_over(_GRADIENT_SUMS, others, x.dtype, x, g, *stats, x.dtype.type(1))


def _add_shares(sums: Array, weight: Array, repeats: int) -> tuple[Array, Array]:
    """The two parameter gradients, from `sums` of shape (2, shares, parameters, repeats)."""
    shares = sums.reshape(2, -1, weight.size, repeats)
    first, second = fold_over(_TWO_SUMS, (0, 2), weight.dtype, shares[0], shares[1])
    return first.reshape(weight.shape), second.reshape(weight.shape)


@Variants
def _backward_rows(x: Array, call: _Rows, arrays: Any, weight: Array, wanted: bool) -> Any:
    """Fill the last of `arrays`, (g, repeated weight, stats, dx); return the other gradients."""
    _, rows, segments, run, period = call.geometry
    flat, args = [a.ravel() for a in arrays], (3, x.ravel(), call.geometry, call.style)
    if call.is_dense:
        # Short chunks would make the shares as large as x; long ones would leave threads idle.
        chunk = period * min(CHUNK, max(SHORT, rows // (period * 32)))
        chunks = -(-rows // chunk)
        sums = array_module(x).zeros(2 * chunks * arrays[1].size, x.dtype)
        fused_rows.backward_in_chunks.run(chunks, run, run, *args, (*flat, sums), chunk)
    else:
        sums = array_module(x).empty(2 * rows * segments, x.dtype)
        fused_rows.BACKWARD[False].run(*call.sizes, *args, (*flat, sums))
    return _add_shares(sums, weight, call.repeats) if wanted else (None, None)


@_backward_rows.defcuda
def _backward_teams(x: Array, call: _Rows, arrays: Any, weight: Array, wanted: bool) -> Any:
    g, _, stats, _ = arrays
    sums = array_module(x).empty(0 if call.is_dense else 2 * call.rows * call.geometry[2], x.dtype)
    args = x.ravel(), call.geometry, call.style, (*(a.ravel() for a in arrays), sums)
    fused_rows.BACKWARD[call.is_dense].run(*call.sizes, 3, *args)
    if not wanted:
        return None, None
    if call.is_dense:
        return _parameter_sums(x, g, stats, weight.shape)
    return _add_shares(sums, weight, 1)


def backward(
    x: Array, g: Array, weight: Array, stats: Array, norm: Norm, wanted: bool
) -> tuple[Array, Array, Array]:
    """The gradient of `x`, and if they are `wanted`, those of the bias and the weight."""
    xp, x, g, weight = array_module(x), dense(x), dense(g), dense(weight)
    if not x.size:
        return xp.empty(x.shape, x.dtype), np.zeros_like(weight), np.zeros_like(weight)
    if call := _fused(x, norm):
        dx = xp.empty(x.shape, x.dtype)
        repeated = weight.repeat(call.repeats) if call.repeats > 1 else weight
        return dx, *_backward_rows(x, call, (g, repeated, stats, dx), weight, wanted)

    axes, style, _ = norm
    stats = _for_map(x, axes, *stats)
    tail = short_tail(x.shape, axes)
    shared = tuple(axis for axis in axes if weight.shape[axis] == 1 and axis not in tail)
    parameters: Any
    if reduction(x.shape, shared).length >= SHORT:  # then one pass serves every sum
        sums, factor = fold_over(_GRADIENT_SUMS, shared, f64, x, g, *stats, x.dtype.type(1)), weight
        others = tuple(axis for axis, n in enumerate(weight.shape) if n == 1)
        parameters = fold_over(_TWO_SUMS, others, x.dtype, *sums) if wanted else (None, None)
    else:
        sums, factor = fold_over(_GRADIENT_SUMS, axes, f64, x, g, *stats, weight), 1.0
        parameters = _parameter_sums(x, g, stats, weight.shape) if wanted else (None, None)
    shares = style.centred / style.divisor, 1 / style.divisor
    level, slope = fold_over(_SCALED_SUMS, axes, x.dtype, *sums, factor, *shares)
    high, low, scale = stats
    if suits_linear_map(x, scale, weight):
        with np.errstate(invalid="ignore", over="ignore"):
            tilt = slope * scale * scale
            coefficients = high, -tilt, low * tilt - level * scale, weight * scale
            return linear_map(x, g, *coefficients), *parameters
    operands = x, g, *stats, weight, *_for_map(x, axes, level, slope)
    return map_rule(fused_rows.input_gradient, x.shape, x.dtype, *operands), *parameters
