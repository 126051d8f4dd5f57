"""Mean and variance, directly and by way of sums that can be added up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, Traced, array_module, detach, is_recorded
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    broadcast,
    floats,
    reduced,
)
from jitops._core.checks import as_axes, as_bool, as_finite, common_shape, require_broadcast
from jitops._core.jit.compile import rule
from jitops._core.loops.axes import in_memory_order, reduction, with_ndim
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.fold import fold_over
from jitops._core.loops.long_integers import deviations, may_round
from jitops._core.rules.moments import variance_of_sums
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.stats.affine import rescale
from jitops.stats.deviations import SHIFTED_SUMS, plain_moments, weighted_moments

f64 = np.float64
Axes = int | Sequence[int] | None


@primitive
def _moments(x: Array, *, axes: Shape, correction: float, dtype: Any) -> tuple[Array, ...]:
    return plain_moments(x, axes, correction, dtype)


def _moments_gradient(
    g: Any, out: Any, x: Array, *, axes: Shape, correction: float, dtype: Any
) -> Array:
    n = reduction(x.shape, axes).length
    slope = 2 / (n - correction) if n > correction else 0.0
    return rescale(x, out[0], g[1] * slope, g[0] / max(n, 1))


_moments.defvjp(_moments_gradient)


@primitive
def _weighted_moments(
    x: Array, weights: Array, *, axes: Shape, skip_nan: bool, correction: float, dtype: Any
) -> tuple[Array, ...]:
    return weighted_moments(x, weights, axes, skip_nan, correction, dtype)


@_weighted_moments.defvjp_joint
def _weighted_gradients(needed: Any, g: Any, out: Any, x: Array, weights: Array, **how: Any) -> Any:
    (mean, var, total), skip_nan, correction = out, how["skip_nan"], how["correction"]
    # What was left out, a whole group included, gets a gradient of 0 and spreads no NaN.
    empty, spent = total == 0, total <= correction
    by_mean = np.where(empty, 0, g[0]) / np.where(empty, 1, total)
    by_var = np.where(spent, 0, g[1]) / np.where(spent, 1, total - correction)
    absent = np.isnan(x) & skip_nan
    if weights is not None:
        absent = absent | ((weights == 0) & ~np.isfinite(x))
    d = np.where(absent, 0, x - np.where(empty, 0, mean))
    gradients = [None, None]
    if needed[0]:
        each = by_mean + 2 * by_var * d
        gradients[0] = cast(
            np.where(absent, 0, each if weights is None else each * weights), x.dtype
        )
    if needed[1]:
        each = g[2] + by_mean * d + by_var * (d * d - np.where(spent, 0, var))
        gradients[1] = unbroadcast(np.where(absent, 0, each), weights)
    return gradients


def kept_moments(
    x: Array, weights: Array, axes: Shape, skip_nan: bool, correction: float, dtype: Any
) -> tuple[Array, ...]:
    """The mean and variance with `axes` kept, in `dtype` or wider; then any total weight."""
    if isinstance(x, Traced) or isinstance(weights, Traced):
        dtype = f64  # the gradient subtracts the mean, so it needs the digits that float32 drops
    if weights is None and not skip_nan:
        if detach(x).flags.c_contiguous:
            return _moments(x, axes=axes, correction=correction, dtype=dtype)
        return in_memory_order(_moments, x, axes=axes, correction=correction, dtype=dtype)
    if weights is not None:
        require_broadcast("weights", weights.shape, x.shape)
        weights = with_ndim(weights, x.ndim)
    options = {"skip_nan": skip_nan, "correction": correction, "dtype": dtype}
    if not may_round(x):
        return in_memory_order(_weighted_moments, x, weights, axes=axes, **options)
    pivot = np.nan_to_num(weighted_moments(detach(x), detach(weights), axes, False, 0.0, f64)[0])
    drift, *rest = _weighted_moments(deviations(x, pivot), weights, axes=axes, **options)
    return cast(pivot + drift, dtype), *rest


@op(
    "x",
    "weights",
    narrow=("x", None),
    results=lambda x, axis, keepdims: (floats(x, reduced(x.shape, axis, keepdims)),) * 2,
    stacks=("x", "weights"),
)
def moments(
    x: Array,
    axis: Axes = None,
    *,
    weights: Array = None,
    correction: float = 0,
    keepdims: bool = False,
    skip_nan: bool = False,
) -> tuple[Array, Array]:
    """Return the mean and the variance of `x` over some axes.

    The sums are taken in float64 around a point of the data, so a large common offset costs no
    accuracy, and the variance is never negative. It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int or sequence of int, optional
        By default, all axes.
    weights : array, optional
        How many times each element counts; broadcasts to `x`. An element of weight 0 is left out
        even if it is NaN. A negative weight makes both results NaN.
    correction : float
        The variance divides by ``n - correction``, where n is the number of elements or their total
        weight. It is NaN unless that is above 0.
    keepdims : bool
        Keep the reduced axes, with length 1.
    skip_nan : bool
        Leave out the elements that are NaN.

    Returns
    -------
    mean, var : array
        In the float dtype of `x`, or float64 for integers; the variance of half-precision data is
        float32. Both are NaN where there is no element.

    Examples
    --------
    >>> jo.moments(np.array([[1.0, 3.0], [2.0, 6.0]]), axis=-1)
    (array([2., 4.]), array([1., 4.]))
    >>> jo.moments([1.0, np.nan, 5.0], weights=[3, 1, 1], skip_nan=True)
    (array(2.), array(3.))
    """
    axes, dtype = as_axes(axis, x.ndim), float_dtype(x.dtype)
    default = type(correction) is int and not correction
    correction = 0.0 if default else as_finite("correction", correction, 0)
    results = kept_moments(x, weights, axes, as_bool("skip_nan", skip_nan), correction, dtype)
    mean, var = results[0], results[1]
    if mean.dtype != dtype:
        with np.errstate(over="ignore"):
            mean, var = mean.astype(dtype), var.astype(dtype)
    if as_bool("keepdims", keepdims):
        return mean, var
    shape = reduction(x.shape, axes).dropped
    return mean.reshape(shape), var.reshape(shape)


@primitive
def _shifted_sums(x: Array, shift: Array, *, axes: Shape) -> tuple[Array, ...]:
    return fold_over(SHIFTED_SUMS, axes, float_dtype(x.dtype), x, 0.0 if shift is None else shift)


@_shifted_sums.defvjp_joint
def _shifted_sums_gradients(
    needed: Any, g: Any, out: Any, x: Array, shift: Array, *, axes: Shape
) -> Any:
    gradients = [None, None]
    if needed[0]:
        centre = np.zeros_like(g[0]) if shift is None else np.broadcast_to(shift, g[0].shape)
        gradients[0] = rescale(x, cast(centre, f64), cast(2 * g[1], f64), cast(g[0], f64))
    if needed[1]:
        n = reduction(x.shape, axes).length
        gradients[1] = unbroadcast(-n * g[0] - 2 * g[1] * out[0], shift)
    return gradients


def _sums_results(x: Spec, axis: Axes, shift: Any, keepdims: bool) -> tuple[Any, ...]:
    sums = floats(x, reduced(x.shape, axis, keepdims))
    used = None if shift is None else floats(x, getattr(shift, "shape", ()))
    return Spec((), np.int64), sums, sums, used


@op(x=Role.DIRECT, shift=Role.NUMBER, narrow=None, results=_sums_results)
def sufficient_statistics(
    x: Array, axis: Axes, *, shift: Array = None, keepdims: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Return sums from which `normalize_moments` finds the mean and the variance.

    Those of several batches can be added, if they share a `shift`. It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int, sequence of int or None
        None means all axes.
    shift : array or float, optional
        Subtracted from `x` first; broadcasts to the shape of the sums. Without a shift near the
        mean, a variance that is small beside the squared mean is lost to rounding.
    keepdims : bool
        Keep the reduced axes, with length 1.

    Returns
    -------
    count : array of int64, shape ()
        The number of elements in each sum.
    mean_ss, variance_ss : array
        The sums of ``x - shift`` and of its square; float32 for half-precision data.
    shift : array or None
        A copy of `shift` in the dtype of the sums, which is the value that was subtracted.

    Examples
    --------
    >>> sums = jo.sufficient_statistics(np.array([101.0, 103.0]), 0, shift=100)
    >>> sums
    (array(2), array(4.), array(10.), array(100.))
    >>> jo.normalize_moments(*sums)
    (array(102.), array(1.))
    """
    axes, dtype, xp = as_axes(axis, x.ndim), float_dtype(x.dtype), array_module(x)
    kept, dropped, length, _ = reduction(x.shape, axes)
    shape = kept if as_bool("keepdims", keepdims) else dropped
    aligned = None
    if shift is not None:
        shift = xp.full((), shift, dtype) if isinstance(shift, int | float) else shift.astype(dtype)
        require_broadcast("shift", shift.shape, shape)
        aligned = (shift if shift.shape == shape else np.broadcast_to(shift, shape)).reshape(kept)
        if may_round(x) and not is_recorded(aligned):
            x, aligned = deviations(x, aligned), None
    linear, squares = in_memory_order(_shifted_sums, x, aligned, axes=axes)
    return xp.full((), length, np.int64), linear.reshape(shape), squares.reshape(shape), shift


@rule
def _mean_of_sums(count: Any, linear: Any, shift: Any) -> Any:
    return f64(shift) + f64(linear) / f64(count) if count > 0 else f64(np.nan)


@primitive
def _from_sums(
    counts: Array, linear: Array, squares: Array, shift: Array, *, shape: Shape, dtype: Any
) -> tuple[Array, Array]:
    return (
        map_rule(_mean_of_sums, shape, dtype, counts, linear, shift, cost=2),
        map_rule(variance_of_sums, shape, dtype, linear, squares, counts, 0.0, cost=4),
    )


@_from_sums.defvjp_joint
def _from_sums_gradients(needed: Any, g: Any, out: Any, *args: Array, **_: Any) -> Any:
    counts, linear, squares, _shift = args
    present = ~np.isnan(out[0]) | (detach(counts) > 0)
    share = np.where(present, 1 / np.where(present, counts, np.ones_like(out[0])), 0)
    drift, by_var = linear * share, g[1] * share
    by_linear = g[0] * share - 2 * drift * by_var
    each = (
        -(by_linear * drift + by_var * squares * share),
        by_linear,
        by_var,
        np.where(present, g[0], 0),
    )
    return [need and unbroadcast(e, arg) for need, e, arg in zip(needed, each, args, strict=True)]


def moments_of_sums(counts: Any, mean_ss: Spec, variance_ss: Spec, shift: Any) -> tuple[Spec, ...]:
    shape = broadcast(*[getattr(x, "shape", ()) for x in (counts, mean_ss, variance_ss, shift)])
    return (Spec(shape, float_dtype(mean_ss.dtype, variance_ss.dtype)),) * 2


@op(
    "mean_ss",
    "variance_ss",
    counts=Role.NUMBER,
    shift=Role.NUMBER,
    narrow=("mean_ss", None),
    results=moments_of_sums,
)
def normalize_moments(
    counts: Array, mean_ss: Array, variance_ss: Array, shift: Array = None
) -> tuple[Array, Array]:
    """Return the mean and the variance, given the sums of `sufficient_statistics`.

    The variance is never negative, but digits that the sums have lost stay lost: choose a `shift`
    near the mean, or use `moments`. It does not wait for the GPU.

    Parameters
    ----------
    counts : array or number
        How many elements were summed. Where it is not above 0, both results are NaN.
    mean_ss, variance_ss : array
        The sums of ``x - shift`` and of its square.
    shift : array or float, optional
        All four arguments broadcast together.

    Returns
    -------
    mean, var : array

    Examples
    --------
    >>> jo.normalize_moments(4, np.array([8.0, 0.0]), np.array([20.0, 36.0]), shift=10.0)
    (array([12., 10.]), array([1., 9.]))
    """
    counts = float(counts) if isinstance(counts, int) else counts
    shift = float(shift or 0) if shift is None or isinstance(shift, int) else shift
    shape = common_shape(
        counts=getattr(counts, "shape", ()),
        mean_ss=mean_ss.shape,
        variance_ss=variance_ss.shape,
        shift=getattr(shift, "shape", ()),
    )
    dtype = float_dtype(mean_ss.dtype, variance_ss.dtype)
    return _from_sums(counts, mean_ss, variance_ss, shift, shape=shape, dtype=dtype)
