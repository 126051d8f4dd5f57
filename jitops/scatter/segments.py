"""Reductions over the items that share an id."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, detach
from jitops._core.arrays.unwidened import seen_as
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import F, op
from jitops._core.calls.results import (
    FLOATS,
    Spec,
    length,
)
from jitops._core.checks import as_axis, as_bool, as_finite
from jitops._core.loops.long_integers import deviations, may_round
from jitops.scatter.kernels.accumulate import compact, counts
from jitops.scatter.kernels.combine import ADD, MAX, MIN, MUL, Combine, identity
from jitops.scatter.kernels.summaries import ARGMAX, ARGMIN, LOGSUMEXP, MEAN, VARIANCE, Summary
from jitops.scatter.primitives import gather, segment, softmax, summarize
from jitops.scatter.slots import Slots, resolve, segment_count
from jitops.scatter.values import as_element

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_SPARSE = 16  # segments for each item, from which sorting the ids costs less than a table


def total_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else _UINT64 if dtype.kind == "u" else _INT64


def _segment_op(dtype_of: Callable[[np.dtype[Any]], Any], **options: Any) -> Callable[[F], F]:
    """The decorator of an op that gives a value of ``dtype_of(data.dtype)`` for each segment."""

    def results(data: Spec, segment_ids: Spec, num_segments: Any, axis: int) -> Spec:
        axis, count = as_axis(axis, data.ndim or 1), length("num_segments", num_segments)
        shape = (*data.shape[:axis], count, *data.shape[axis + segment_ids.ndim :])
        return Spec(shape, dtype_of(data.dtype))

    return op(data=Role.DIRECT, segment_ids=Role.CONSTANT, results=results, **options)


def _segments(
    data: Array, ids: Array, count: int | None, axis: int, mode: str, deterministic: bool
) -> Slots:
    shape = data.shape
    axis = as_axis(axis, len(shape) or 1)
    stop = axis + ids.ndim
    if shape[axis:stop] != ids.shape:
        raise ValueError(
            f"segment_ids must match the shape of data, {shape}, from axis {axis}, "
            f"got shape {ids.shape}"
        )
    table = (*shape[:axis], segment_count("segment_ids", ids, count), *shape[stop:])
    slots = resolve("segment_ids", ids, table, axis, mode, data)
    slots.deterministic = as_bool("deterministic", deterministic)
    return slots


def _reduced(data: Array, slots: Slots, combine: Combine, fill_value: Any) -> Array:
    dtype = total_dtype(data.dtype) if combine in (ADD, MUL) else data.dtype
    result = segment(data, slots=slots, combine=combine, dtype=dtype)
    if fill_value is None or (combine is ADD and type(fill_value) is int and not fill_value):
        return result
    fill = as_element("fill_value", fill_value, dtype)
    return result if fill == identity(combine, dtype) else np.where(counts(slots) > 0, result, fill)


def _summarized(
    data: Array, slots: Slots, summary: Summary, fill_value: Any, correction: float = 0.0
) -> Array:
    if summary.compares:
        data, dtype = detach(data), _INT64
    else:
        dtype = float_dtype(data.dtype)
    ending = correction, as_element("fill_value", fill_value, dtype)
    return summarize(data, slots=slots, summary=summary, ending=ending)


@_segment_op(total_dtype)
def segment_sum(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = 0,
) -> Array:
    """Sum the items of `data` that share an id.

    It waits for the GPU to find `num_segments` if that is not given, with ``mode="raise"``, and
    where CuPy's sort does.

    Parameters
    ----------
    data : array
        As in ``np.sum``, booleans and integers give 64-bit integers.
    segment_ids : integer array
        In any order, and fastest sorted. Its shape is that of `data` from `axis` on, for as many
        axes as it has.
    num_segments : int, optional
        By default one more than the largest id.
    axis : int
    mode : {"raise", "drop", "clip", "wrap"}
        What an id outside ``[0, num_segments)`` does, as for `scatter_update`.
    deterministic : bool
        Give the same bits on every run and thread count. On CUDA it sorts the ids, and adds
        float32 in float64, as the CPU always does.
    fill_value : number
        The result for a segment with no items.

    Returns
    -------
    array
        The shape of `data`, with the axes of `segment_ids` replaced by `num_segments`.

    Examples
    --------
    >>> jo.segment_sum(np.array([1.0, 2.0, 3.0]), [2, 0, 2])
    array([2., 0., 4.])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _reduced(data, slots, ADD, fill_value)


@_segment_op(total_dtype)
def segment_prod(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = 1,
) -> Array:
    """Multiply the items of `data` that share an id.

    The arguments are those of `segment_sum`. First and second derivatives are right at zeros.

    Examples
    --------
    >>> jo.segment_prod(np.array([2, 3, 4]), [2, 0, 2])
    array([3, 1, 8])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _reduced(data, slots, MUL, fill_value)


@_segment_op(np.dtype)
def segment_min(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float | None = None,
) -> Array:
    """Find the smallest of the items of `data` that share an id.

    The arguments are those of `segment_sum`. An empty segment holds the dtype's largest value by
    default, which is infinite for floats. NaN spreads, and ties share the gradient equally.

    Examples
    --------
    >>> jo.segment_min(np.array([-4.0, -2.0, 7.0]), [0, 0, 2])
    array([-4., inf,  7.])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _reduced(data, slots, MIN, fill_value)


@_segment_op(np.dtype)
def segment_max(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float | None = None,
) -> Array:
    """Find the largest of the items of `data` that share an id.

    The arguments are those of `segment_sum`. An empty segment holds the dtype's lowest value by
    default, which is infinite for floats. NaN spreads, and ties share the gradient equally.

    Examples
    --------
    >>> jo.segment_max(np.array([-4.0, -2.0, 7.0]), [0, 0, 2])
    array([ -2., -inf,   7.])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _reduced(data, slots, MAX, fill_value)


@_segment_op(lambda _: _INT64)
def segment_argmin(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: int = -1,
) -> Array:
    """Find the position of each segment's smallest item.

    The arguments are those of `segment_sum`. The result is int64 and counts along the flattened
    `segment_ids`. The first NaN wins, else the first of equal values.

    Examples
    --------
    >>> jo.segment_argmin(np.array([3, 8, 8, 5]), [0, 0, 0, 2])
    array([ 0, -1,  3])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _summarized(data, slots, ARGMIN, fill_value)


@_segment_op(lambda _: _INT64)
def segment_argmax(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: int = -1,
) -> Array:
    """Find the position of each segment's largest item.

    The arguments are those of `segment_sum`. The result is int64 and counts along the flattened
    `segment_ids`. The first NaN wins, else the first of equal values.

    Examples
    --------
    >>> jo.segment_argmax(np.array([3, 8, 8, 5]), [0, 0, 0, 2])
    array([ 1, -1,  3])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _summarized(data, slots, ARGMAX, fill_value)


@_segment_op(float_dtype)
def segment_mean(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = math.nan,
) -> Array:
    """Average the items of `data` that share an id.

    The arguments are those of `segment_sum`. Sums are kept in float64 on both devices. Booleans
    and integers give float64.

    Examples
    --------
    >>> jo.segment_mean(np.array([1, 2, 4]), [2, 0, 2])
    array([2. , nan, 2.5])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _summarized(data, slots, MEAN, fill_value)


@_segment_op(float_dtype, narrow=None)
def segment_var(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = math.nan,
    correction: float = 0,
) -> Array:
    """Find the variance of the items of `data` that share an id.

    It is never negative, and a large common offset costs it no accuracy. Half precision gives
    float32; booleans and integers give float64.

    Parameters
    ----------
    data, segment_ids, num_segments, axis, mode, deterministic
        As for `segment_sum`.
    fill_value : number
        The result for a segment with no more than `correction` items.
    correction : float
        The sum of squares is divided by the number of items less this.

    Examples
    --------
    >>> jo.segment_var(np.array([1.0, 2.0, 4.0]), [2, 0, 2])
    array([0.  ,  nan, 2.25])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    if may_round(data):
        data = deviations(data, gather(_summarized(data, slots, MEAN, 0), slots=slots))
    return _summarized(data, slots, VARIANCE, fill_value, as_finite("correction", correction, 0))


@_segment_op(float_dtype)
def segment_logsumexp(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = -math.inf,
) -> Array:
    """Find ``log(sum(exp(items)))`` for the items that share an id, without overflow.

    The arguments are those of `segment_sum`. An item of ``-inf`` is masked: it gets no gradient.

    Examples
    --------
    >>> jo.segment_logsumexp(np.array([1000.0, 1000.0, 3.0]), [0, 0, 2]).round(3)
    array([1000.693,     -inf,    3.   ])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    return _summarized(data, slots, LOGSUMEXP, fill_value)


@op(data=Role.DIRECT, segment_ids=Role.CONSTANT, results=FLOATS)
def segment_softmax(
    data: Array,
    segment_ids: Array,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = 0,
) -> Array:
    """Turn the items that share an id into probabilities. The result is shaped like `data`.

    The arguments are those of `segment_sum`. An item of ``-inf`` is masked: it gets 0, even if its
    whole segment is. Items of ``inf`` share the whole probability. `fill_value` is what an item
    gets when ``mode="drop"`` drops it.

    Examples
    --------
    >>> jo.segment_softmax(np.array([1.0, 7.0, 1.0]), [0, 1, 0])
    array([0.5, 1. , 0.5])
    """
    slots = _segments(data, segment_ids, num_segments, axis, mode, deterministic)
    used = slots
    if slots.n > _SPARSE * slots.ids.size + _SPARSE**4:  # its tables need only the ids that occur
        slots.check()
        used = slots.redirected(np.where(slots.valid(), compact(slots)[1], -1), slots.ids.shape)
    if may_round(data):
        data = deviations(data, gather(_reduced(seen_as(data), used, MAX, None), slots=used))
    result = softmax(seen_as(data), slots=used)
    fill = as_element("fill_value", fill_value, result.dtype)
    return np.where(slots.per_item(slots.valid()), result, fill) if fill else result
