"""A `Summary` of each segment on CUDA, from sums and extrema, which atomics can build."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import map_rule
from jitops._core.rules.moments import variance_of_sums
from jitops._core.rules.scalar import log
from jitops.scatter.kernels import summaries
from jitops.scatter.kernels.accumulate import counts, reduce
from jitops.scatter.kernels.combine import ADD, MAX, MIN, Combine
from jitops.scatter.kernels.take import take
from jitops.scatter.slots import Slots

f64 = np.float64
_NOWHERE = 2**63 - 1


@rule
def _deviation(mean: Any, x: Any) -> Any:
    return x - mean


@rule
def _mean_of(total: Any, count: Any, fill: Any) -> Any:
    return total / count if count > 0 else f64(fill)


@rule
def _variance_of(linear: Any, squares: Any, count: Any, correction: Any, fill: Any) -> Any:
    return variance_of_sums(linear, squares, count, correction) if count > correction else f64(fill)


@rule
def _logarithm_of(top: Any, total: Any, count: Any, fill: Any) -> Any:
    return top + log(total) if count > 0 else fill


@rule
def _position_if_extreme(x: Any, extremum: Any, position: Any) -> Any:
    return position if (x == extremum) | (x != x) else _NOWHERE


@rule
def _position_or(position: Any, fill: Any) -> Any:
    return fill if position == _NOWHERE else position


def _per_slot(function: Any, slots: Slots, *operands: Any) -> Array:
    """The last of `operands` is what an empty segment holds, in the dtype of the result."""
    return map_rule(function, slots.table_shape, operands[-1].dtype, *operands)


def _mean(data: Array, slots: Slots, correction: float, fill: Any) -> Array:
    return _per_slot(_mean_of, slots, reduce(data, slots, ADD, f64), counts(slots), fill)


def _variance(data: Array, slots: Slots, correction: float, fill: Any) -> Array:
    data, sizes, zero = as_float(data), counts(slots), fill.dtype.type(0)
    mean = _per_slot(_mean_of, slots, reduce(data, slots, ADD, f64), sizes, zero)
    centred = take(mean, slots, zero, data, _deviation)
    linear = reduce(centred, slots, ADD, f64)  # what rounding the mean has left
    centred *= centred
    squares = reduce(centred, slots, ADD, f64)
    return _per_slot(_variance_of, slots, linear, squares, sizes, correction, fill)


def _logsumexp(data: Array, slots: Slots, correction: float, fill: Any) -> Array:
    data = as_float(data)
    top = reduce(data, slots, MAX, data.dtype)
    terms = take(top, slots, data.dtype.type(0), data, summaries.exponential_below)
    sizes = 1 if fill == -np.inf else counts(slots)  # an empty segment comes to -inf by itself
    return _per_slot(_logarithm_of, slots, top, reduce(terms, slots, ADD, data.dtype), sizes, fill)


def _position(combine: Combine, data: Array, slots: Slots, correction: float, fill: Any) -> Array:
    extrema = take(reduce(data, slots, combine, data.dtype), slots, data.dtype.type(0))
    positions = slots.per_item(array_module(data).arange(slots.ids.size))
    hits = map_rule(_position_if_extreme, data.shape, np.int64, data, extrema, positions)
    return _per_slot(_position_or, slots, reduce(hits, slots, MIN, np.int64), fill)


COMPOSED: dict[summaries.Summary, Any] = {
    summaries.MEAN: _mean,
    summaries.VARIANCE: _variance,
    summaries.LOGSUMEXP: _logsumexp,
    summaries.ARGMIN: functools.partial(_position, MIN),
    summaries.ARGMAX: functools.partial(_position, MAX),
}
