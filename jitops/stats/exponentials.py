"""`softmax`, `log_softmax` and `logsumexp`.

Groups that are rows go to the fused kernels; others take reductions and a map.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import seen_as
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
    ON_CUDA,
    floats,
    reduced,
)
from jitops._core.calls.widening import is_widened
from jitops._core.checks import as_axes, as_bool
from jitops._core.jit.compile import FUSE, rule
from jitops._core.loops.axes import in_memory_order, reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.exponential_sums import (
    EXP_COST,
    INVERSE,
    LOG_TOTAL,
    exponential_sum,
    scaled_softmax,
    top_and,
    top_and_total,
)
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops._core.loops.long_integers import as_logits
from jitops._core.loops.row_steps import row_map, row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.exponentials import decay, inverse, log_probability, log_total, probability
from jitops._core.rules.scalar import log
from jitops.autodiff.primitive import primitive
from jitops.stats.variance import Axes

f32 = np.float32
_LOGSUMEXP = exponential_sum(lambda sums, count, x, top: (top + log(sums[0]),), -math.inf)
_write_logs = row_map(rule(lambda j, x, top, logarithm: log_probability(x[j], top, logarithm)))


@Rows
def _logsumexp_row(row: int, team: Any, x: Any, n: int, extra: Any, out: Any) -> None:
    top, total = top_and_total(team, x[row * n : row * n + n])
    if team[0] == 0:
        out[row] = top + log(total)


@Rows
def _log_softmax_row(row: int, team: Any, x: Any, n: int, extra: Any, out: Any) -> None:
    line = x[row * n : row * n + n]
    top, total = top_and_total(team, line)
    _write_logs(team, out[row * n : row * n + n], (line, top, x.dtype.type(log_total(total))))


def _fused_gradient(term: Any, gradient: Any) -> Callable[[Array, Array, Shape], Array]:
    """A function ``(y, g, axes)`` that gives ``gradient(y, g, the group's sum of term(y, g))``."""
    total = Fold(rule(lambda y, g: (term(y, g),)), 1, (0.0,))
    add = row_sums(rule(lambda j, y, g: (term(y[j], g[j]), f32(0))), False, streams=2)
    write = row_map(rule(lambda j, y, g, total: gradient(y[j], g[j], total)), (1,))

    @Rows
    def of_row(row: int, team: Any, y: Any, n: int, g: Any, out: Any) -> None:
        args = y[row * n :], g[row * n :]
        write(team, out[row * n : row * n + n], (*args, y.dtype.type(add(team, n, args)[0])))

    def of_groups(y: Array, g: Array, axes: Shape) -> Array:
        if (out := of_row.over(axes, y.shape, y, g)) is not None:
            return out
        (sums,) = fold_over(total, axes, y.dtype, y, g)
        return map_rule(gradient, y.shape, y.dtype, y, g, sums, cost=EXP_COST)

    return of_groups


def _gradient_from_logits(
    term: Any, gradient: Any, result: Any, finish: Any, fold: Fold
) -> Callable[[Array, Array, Shape], Array]:
    """The same of ``(x, g, axes)``, with ``y = result(x, top, finish(sum of exponentials))``.

    Half precision then needs no float32 `y` kept, and a rounded one would cost accuracy.
    """
    of_term = rule(lambda x, g, top, end: (term(result(x, top, end), g), f32(0)))
    of_total = rule(lambda x, g, top, end, total: gradient(result(x, top, end), g, total))
    total = Fold(of_term, 1, (0.0,))
    add = row_sums(rule(lambda j, x, g, top, end: of_term(x[j], g[j], top, end)), False, streams=2)
    write = row_map(rule(lambda j, x, g, top, end, total: of_total(x[j], g[j], top, end, total)))

    @Rows
    def of_row(row: int, team: Any, x: Any, n: int, g: Any, out: Any) -> None:
        top, exponentials = top_and_total(team, x[row * n : row * n + n])
        args = x[row * n :], g[row * n :], top, f32(finish(exponentials))
        write(team, out[row * n : row * n + n], (*args, f32(add(team, n, args)[0])))

    def of_groups(x: Array, g: Array, axes: Shape) -> Array:
        if (out := of_row.over(axes, x.shape, x, g)) is not None:
            return out
        operands = x, g, *top_and(fold, x, axes)
        (sums,) = fold_over(total, axes, x.dtype, *operands)
        return map_rule(of_total, x.shape, x.dtype, *operands, sums, cost=EXP_COST)

    return of_groups


# The gradient that arrives for a probability of 0 is often infinite, as from a logarithm.
_SOFTMAX_RULES = (
    rule(fastmath=FUSE)(lambda y, g: f32(0) if y == 0 else g * y),
    rule(lambda y, g, total: f32(0) if y == 0 else y * (g - total)),
)
_LOG_RULES = rule(lambda y, g: g), rule(fastmath=FUSE)(lambda y, g, total: g - decay(y) * total)
_fused_softmax_gradient = _fused_gradient(*_SOFTMAX_RULES)
_fused_log_softmax_gradient = _fused_gradient(*_LOG_RULES)
_half_softmax_gradient = _gradient_from_logits(*_SOFTMAX_RULES, probability, inverse, INVERSE)
_half_log_softmax_gradient = _gradient_from_logits(
    *_LOG_RULES, log_probability, log_total, LOG_TOTAL
)


@primitive
def _softmax(x: Array, *, axes: Shape) -> Array:
    return scaled_softmax(x, None, axes)


def _softmax_gradient(g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    if is_widened(x) and not is_recorded(g):
        return _half_softmax_gradient(x, g, axes)
    if not is_recorded(g, y):
        return _fused_softmax_gradient(y, g, axes)
    weighted = np.where(y == 0, 0, g) * y
    return weighted - y * weighted.sum(axes, keepdims=True)


@primitive
def _log_softmax(x: Array, *, axes: Shape) -> Array:
    x = dense(x)
    if (out := _log_softmax_row.over(axes, x.shape, x)) is not None:
        return out
    return map_rule(log_probability, x.shape, x.dtype, x, *top_and(LOG_TOTAL, x, axes))


def _log_softmax_gradient(g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    if is_widened(x) and not is_recorded(g):
        return _half_log_softmax_gradient(x, g, axes)
    if not is_recorded(g, y):
        return _fused_log_softmax_gradient(y, g, axes)
    return g - np.exp(y) * g.sum(axes, keepdims=True)


@primitive
def _logsumexp(x: Array, *, axes: Shape) -> Array:
    x = dense(x)
    out = _logsumexp_row.over(axes, reduction(x.shape, axes).kept, x)
    return top_and(_LOGSUMEXP, x, axes)[1] if out is None else out


def _logsumexp_gradient(g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    # Not exp(x - y): rounding y would cost as many digits as it has before the point.
    return g * _softmax(x, axes=axes) if is_recorded(g, x) else scaled_softmax(x, g, axes)


_softmax.defvjp(_softmax_gradient)
_log_softmax.defvjp(_log_softmax_gradient)
_logsumexp.defvjp(_logsumexp_gradient)


@op("x", results=FLOATS, stacks=("x",), autocast=ON_CUDA)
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
    axes = as_axes(axis, x.ndim)
    return in_memory_order(_softmax, as_logits(x, axes), axes=axes)


@op("x", results=FLOATS, stacks=("x",), autocast=ON_CUDA)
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
    axes = as_axes(axis, x.ndim)
    return in_memory_order(_log_softmax, as_logits(x, axes), axes=axes)


@op(
    "x",
    results=lambda x, axis, keepdims: floats(x, reduced(x.shape, axis, keepdims)),
    stacks=("x",),
    autocast=ON_CUDA,
)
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
    out = in_memory_order(_logsumexp, seen_as(x), axes=axes)
    return out if keepdims else out.reshape(reduction(x.shape, axes).dropped)
