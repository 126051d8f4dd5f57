"""`softmax`, `log_softmax` and `logsumexp`.

Groups that are rows go to the fused kernels of `softmax_rows`; others take reductions and a map.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float
from jitops._core.arrays.kinds import Array, array_module, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.calls.op import op
from jitops._core.checks import as_axes, as_bool
from jitops._core.jit.compile import rule
from jitops._core.loops import exponential_sums as rows
from jitops._core.loops.axes import in_memory_order, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops._core.loops.rows import rows_suffice
from jitops._core.rules.exponentials import decay
from jitops._core.rules.scalar import log
from jitops.autodiff.primitive import primitive
from jitops.stats.variance import Axes

_EXP_COST = 3


@rule
def _itself(x: Any) -> Any:
    return (x,)


@rule
def _exponential(x: Any, top: Any) -> Any:
    return (decay(rows.below(x, top)),)


def _exponential_sum(finish: Any, empty: float) -> Fold:
    return Fold(_exponential, 1, (empty,), rule(finish))


_TOP = Fold(_itself, 1, (-math.inf,), largest=True)
_LOGSUMEXP = _exponential_sum(lambda sums, count, x, top: (top + log(sums[0]),), -math.inf)
_INVERSE = _exponential_sum(lambda sums, count, x, top: (rows.inverse(sums[0]),), 0.0)
LOG_TOTAL = _exponential_sum(lambda sums, count, x, top: (rows.log_total(sums[0]),), 0.0)
_SOFTMAX_TOTAL = Fold(rows.softmax_term, 1, (0.0,))
_LOG_SOFTMAX_TOTAL = Fold(rows.log_softmax_term, 1, (0.0,))


def by_rows(body: Any, x: Array, extra: Array, axes: Shape, shape: Shape) -> Array:
    """The result of a row's algorithm, or None if the groups of dense `x` are not suitable rows.

    `extra` is an array, None for an empty one, or a tuple that the kernel takes as it is.
    """
    _, _, n, trailing = reduction(x.shape, axes)
    if not (x.size and trailing and rows_suffice(x, x.size // n)):
        return None
    out, flat = array_module(x).empty(shape, x.dtype), x.ravel()
    if type(extra) is not tuple:
        extra = flat[:0] if extra is None else dense(extra).ravel()
    rows.each_row(flat, extra, out.ravel(), n, body)
    return out


def top_and(fold: Fold, x: Array, axes: Shape) -> tuple[Array, Array]:
    (top,) = fold_over(_TOP, axes, x.dtype, x)
    return top, fold_over(fold, axes, x.dtype, x, top)[0]


def scaled_softmax(x: Array, scale: Array, axes: Shape) -> Array:
    """The softmax times `scale`, which has a factor for each group or is None."""
    x = dense(x)
    if (out := by_rows(rows.softmax_row, x, scale, axes, x.shape)) is not None:
        return out
    top, factor = top_and(_INVERSE, x, axes)
    factor = factor if scale is None else factor * scale
    return map_rule(rows.probability, x.shape, x.dtype, x, top, factor, cost=_EXP_COST)


def _fused_gradient(total: Fold, gradient: Any, y: Array, g: Array, axes: Shape) -> Array:
    if (out := by_rows(rows.gradient_row(total.term, gradient), y, g, axes, y.shape)) is not None:
        return out
    (sums,) = fold_over(total, axes, y.dtype, y, g)
    return map_rule(gradient, y.shape, y.dtype, y, g, sums, cost=_EXP_COST)


@primitive
def _softmax(x: Array, *, axes: Shape) -> Array:
    return scaled_softmax(x, None, axes)


def _softmax_gradient(g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    if not is_recorded(g, y):
        return _fused_gradient(_SOFTMAX_TOTAL, rows.softmax_gradient, y, g, axes)
    weighted = np.where(y == 0, 0, g) * y
    return weighted - y * weighted.sum(axes, keepdims=True)


@primitive
def _log_softmax(x: Array, *, axes: Shape) -> Array:
    x = dense(x)
    if (out := by_rows(rows.log_softmax_row, x, None, axes, x.shape)) is not None:
        return out
    return map_rule(rows.log_probability, x.shape, x.dtype, x, *top_and(LOG_TOTAL, x, axes))


def _log_softmax_gradient(g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    if not is_recorded(g, y):
        return _fused_gradient(_LOG_SOFTMAX_TOTAL, rows.log_softmax_gradient, y, g, axes)
    return g - np.exp(y) * g.sum(axes, keepdims=True)


@primitive
def _logsumexp(x: Array, *, axes: Shape) -> Array:
    x = dense(x)
    out = by_rows(rows.logsumexp_row, x, None, axes, reduction(x.shape, axes).kept)
    return top_and(_LOGSUMEXP, x, axes)[1] if out is None else out


def _logsumexp_gradient(g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    # Not exp(x - y): rounding y would cost as many digits as it has before the point.
    return g * _softmax(x, axes=axes) if is_recorded(g, x) else scaled_softmax(x, g, axes)


_softmax.defvjp(_softmax_gradient)
_log_softmax.defvjp(_log_softmax_gradient)
_logsumexp.defvjp(_logsumexp_gradient)


@op("x")
def softmax(x: Array, axis: Axes = -1) -> Array:
    """Return ``exp(x) / sum(exp(x))`` over some axes, without overflow.

    An entry of -inf is masked: its result and its gradient are 0, even if all entries are masked.
    Entries of +inf share the whole probability. It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int, sequence of int or None
        None means all axes.

    Examples
    --------
    >>> jo.softmax(np.array([1000.0, 1000.0, -np.inf]))
    array([0.5, 0.5, 0. ])
    """
    return in_memory_order(_softmax, as_float(x), axes=as_axes(axis, x.ndim))


@op("x")
def log_softmax(x: Array, axis: Axes = -1) -> Array:
    """Return the logarithm of `softmax`, which stays finite where that underflows.

    An entry of -inf is masked: its result is -inf, even if all entries are masked, and gradients
    stay finite. It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int, sequence of int or None
        None means all axes.

    Examples
    --------
    >>> jo.log_softmax(np.array([0.0, 900.0]))
    array([-900.,    0.])
    """
    return in_memory_order(_log_softmax, as_float(x), axes=as_axes(axis, x.ndim))


@op("x")
def logsumexp(x: Array, axis: Axes = -1, *, keepdims: bool = False) -> Array:
    """Return ``log(sum(exp(x)))`` over some axes, without overflow.

    An entry of -inf is masked, and gets a gradient of 0. With no other entries the result is -inf.
    It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int, sequence of int or None
        None means all axes.
    keepdims : bool
        Keep the reduced axes, with length 1.

    Examples
    --------
    >>> jo.logsumexp(np.array([[1000.0, 1000.0], [3.0, -np.inf]])).round(3)
    array([1000.693,    3.   ])
    """
    axes, keepdims = as_axes(axis, x.ndim), as_bool("keepdims", keepdims)
    out = in_memory_order(_logsumexp, as_float(x), axes=axes)
    return out if keepdims else out.reshape(reduction(x.shape, axes).dropped)
