"""Means and variances of plain arrays, from float64 sums of deviations from a pivot.

With a pivot p, the variance is ``mean((x - p)**2) - mean(x - p)**2``. The subtraction cancels as
far as p lies from the mean, in standard deviations; for a pivot that is one of n elements, that is
under sqrt(n). So one pass around each group's first element is enough unless n is large for the
result's precision, and then a second pass around the mean repairs it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import types

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import as_stored
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import FUSE, rule, variant
from jitops._core.loops.axes import SHORT, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops._core.rules.moments import mean_and_scatter, usable, variance_of_sums
from jitops.stats.pixels import NARROW, pixel_moments

f32, f64 = np.float32, np.float64
ONE_PASS = {4: 1 << 27, 8: 1 << 10}  # the longest group, by the bytes in an element of the data
_NANS = (math.nan, math.nan)


@rule(fastmath=FUSE)
def shifted(x: Any, shift: Any) -> Any:
    d = f64(x) - f64(shift)
    return d, d * d


@rule
def _is_single(x: Any) -> bool:
    return isinstance(x, f32)


@variant(_is_single, "cuda")
def _is_single_compiled(x: Any) -> Any:
    answer = x == types.float32
    return lambda x: answer


@rule
def shifted_batch(xs: Any, shift: Any) -> Any:
    """The float64 sums of ``x - shift`` and its square over a tuple, mostly in float32 arithmetic.

    Most GPUs run float64 at 1/64 of the rate. Around the batch's own mean nothing cancels, so
    float32 will do for that part unless the squares leave its range.
    """
    n, linear, squares = len(xs), f64(0), f64(0)
    if n > 1 and _is_single(xs[0]):
        centre = near = scatter = f32(0)
        for k in range(n):
            centre += f32(xs[k])
        centre *= f32(1 / n)
        for k in range(n // 4):  # in fours, so that one large square absorbs few roundings
            a, b = f32(xs[4 * k]) - centre, f32(xs[4 * k + 1]) - centre
            c, d = f32(xs[4 * k + 2]) - centre, f32(xs[4 * k + 3]) - centre
            near += (a + b) + (c + d)
            scatter += (a * a + b * b) + (c * c + d * d)
        if f32(1e-30) < scatter < f32(1e37):
            gap = f64(centre) - shift
            linear = f64(near) + n * gap
            return linear, f64(scatter) + gap * (f64(near) + linear)
    for k in range(n):
        wide = f64(xs[k]) - shift
        linear, squares = linear + wide, squares + wide * wide
    return linear, squares


_deviation = rule(lambda x, pivot, _: shifted(x, usable(pivot)))
_deviation_batch = rule(lambda xs, pivot, _: shifted_batch(xs, usable(pivot)))


def deviation_fold(finish: Any, empty: tuple[float, ...], pinned: int | None = None) -> Fold:
    """A fold of ``(x, pivot, a number)`` whose totals are the deviations and their squares."""
    return Fold(_deviation, 2, empty, finish, pinned=pinned, of_batch=_deviation_batch)


@rule(fastmath=FUSE)
def _integer_deviation(x: Any, pivot: Any, correction: Any) -> Any:
    # Subtracted before rounding, since float64 cannot hold every 64-bit integer.
    distance = f64(np.uint64(max(x, pivot)) - np.uint64(min(x, pivot)))
    return -distance if x < pivot else distance, distance * distance


@rule
def _finish(sums: Any, count: int, x: Any, pivot: Any, correction: Any) -> Any:
    return usable(pivot) + sums[0] / count, variance_of_sums(sums[0], sums[1], count, correction)


@rule(fastmath=FUSE)
def _weighted_deviation(x: Any, pivot: Any, weight: Any, skip_nan: bool, correction: Any) -> Any:
    w = f64(np.nan) if weight < 0 else f64(weight)
    w = f64(0) if skip_nan & (x != x) else w
    d = f64(0) if w == 0 else f64(x) - usable(pivot)
    return w * d, w * d * d, w


@rule
def _weighted_value(x: Any, weight: Any, skip_nan: bool) -> Any:
    linear, _, w = _weighted_deviation(x, f64(0), weight, skip_nan, 0.0)
    return linear, w


@rule
def _weighted_finish(
    sums: Any, count: int, x: Any, pivot: Any, weight: Any, skip_nan: bool, correction: Any
) -> Any:
    var = variance_of_sums(sums[0], sums[1], sums[2], correction)
    return usable(pivot) + sums[0] / sums[2], var, sums[2]


@rule
def _pooled_part(mean: Any, pivot: Any, var: Any, factor: Any) -> Any:
    return *shifted(mean, usable(pivot)), var


@rule
def _pooled_finish(sums: Any, count: int, first: Any, pivot: Any, var: Any, factor: Any) -> Any:
    mean, scatter = mean_and_scatter(usable(pivot), sums[0], sums[1], f64(count))
    return mean, (scatter + sums[2]) / count * factor


_AROUND_FIRST = deviation_fold(_finish, _NANS, pinned=1)
_AROUND_FIRST_INTEGER = Fold(_integer_deviation, 2, _NANS, _finish, pinned=1)
_AROUND = deviation_fold(_finish, _NANS)
_WEIGHTED_MEAN = Fold(
    _weighted_value, 2, (math.nan,), rule(lambda sums, count, x, w, skip: (sums[0] / sums[1],))
)
_WEIGHTED = Fold(_weighted_deviation, 3, (*_NANS, 0.0), _weighted_finish)
SHIFTED_SUMS = Fold(shifted, 2, (0.0, 0.0), of_batch=shifted_batch)
_POOLED = Fold(_pooled_part, 3, _NANS, _pooled_finish, pinned=1)


@Variants
def _cancels(first: Array, mean: Array, var: Array) -> bool:
    """Whether any pivot was so far from its mean that a second pass would gain digits."""
    with np.errstate(all="ignore"):
        return bool((np.square(first - mean) > 64 * var).any())


_cancels.defcuda(lambda first, mean, var: True)  # cheaper than waiting to find out


@functools.lru_cache(maxsize=1024)
def short_tail(shape: Shape, axes: Shape) -> Shape:
    """The last axes, if they are reduced but short, and a kept axis parts them from long ones.

    Such are the channels of a group in a channels-last image. Loops run far better if they first
    treat these axes as kept.
    """
    kept = [axis for axis, n in enumerate(shape) if axis not in axes and n != 1]
    tail = tuple(axis for axis in axes if kept and axis > kept[-1])
    inner = math.prod(shape[axis] for axis in tail)
    return tail if 1 < inner < 4 * SHORT and reduction(shape, axes).length >= SHORT * inner else ()


def plain_moments(x: Array, axes: Shape, correction: float, dtype: Any) -> tuple[Array, ...]:
    """The mean and the variance over `axes`, which are kept with length 1."""
    x = dense(as_stored(x))  # it is passed twice
    if x.dtype in NARROW and (found := pixel_moments(x, axes, correction, dtype)):
        return found
    if x.itemsize == 8 and x.dtype.kind != "f":
        return fold_over(_AROUND_FIRST_INTEGER, axes, dtype, x, x, correction)
    if x.size <= ONE_PASS[8]:
        return fold_over(_AROUND_FIRST, axes, dtype, x, x, correction)
    length = reduction(x.shape, axes).length
    if length > correction and (tail := short_tail(x.shape, axes)):
        return _moments_by_tail(x, axes, tail, length / (length - correction), dtype)
    mean, var = fold_over(_AROUND_FIRST, axes, dtype, x, x, correction)
    if length > ONE_PASS[4 if x.dtype == np.float32 else 8]:
        first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
        if _cancels(first, mean, var):
            return fold_over(_AROUND, axes, dtype, x, mean, correction)
    return mean, var


def _moments_by_tail(
    x: Array, axes: Shape, tail: Shape, factor: float, dtype: Any
) -> tuple[Array, ...]:
    """The variance is the mean of the parts' variances plus the variance of their means."""
    outer = axes[: -len(tail)]
    means, within = plain_moments(x, outer, 0.0, f64)
    if x.dtype == np.float32:
        return fold_over(_POOLED, tail, dtype, means, means, within, factor)
    # float64 means would round away a part of their differences.
    pivot = plain_moments(means, tail, 0.0, f64)[0]
    sums = fold_over(SHIFTED_SUMS, outer, f64, x, spread(pivot, x.shape, tail))
    length = reduction(x.shape, axes).length
    drift, square = (each.sum(tail, keepdims=True) / length for each in sums)
    with np.errstate(invalid="ignore", over="ignore"):
        return pivot.astype(dtype), (np.maximum(square - drift * drift, 0) * factor).astype(dtype)


@Variants
def spread(statistic: Array, shape: Shape, tail: Shape) -> Array:
    """A copy of `statistic` repeated along the `tail` axes of `shape`, for the CPU's vectors."""
    full = tuple(shape[axis] if axis in tail else n for axis, n in enumerate(statistic.shape))
    return dense(np.broadcast_to(statistic, full))


spread.defcuda(lambda statistic, shape, tail: statistic)


def weighted_moments(
    x: Array, weights: Array, axes: Shape, skip_nan: bool, correction: float, dtype: Any
) -> tuple[Array, ...]:
    """The mean, the variance and the total weight. `weights` may be None."""
    # No element is a safe pivot here, as any may be left out: the first pass only finds the mean.
    x, weights = dense(x), 1.0 if weights is None else weights
    (mean,) = fold_over(_WEIGHTED_MEAN, axes, f64, x, weights, skip_nan)
    return fold_over(_WEIGHTED, axes, dtype, x, mean, weights, skip_nan, correction)
