"""``tf.math``: segment reductions and ``cumulative_logsumexp``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import scatter, stats
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    floats,
    length,
)
from jitops._core.checks import as_int, refuse_where, require_integers
from jitops.scatter.values import rounded

__all__ = [
    "cumulative_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_sum",
]


def _counts(data: Array, ids: Array, n: int) -> Array:
    """The size of each segment, at least 1, shaped to divide the sums."""
    ones = array_module(ids).ones(ids.shape, np.int64)
    counts = scatter.segment_sum(ones, ids, n, mode="drop")
    return np.maximum(counts, 1).reshape((n,) + (1,) * (data.ndim - ids.ndim))


def _reduce(rule: str, data: Array, ids: Array, n: int, *, is_sorted: bool) -> Array:
    """The reduction with TensorFlow's dtypes and its values for empty segments."""
    if rule in ("sum", "prod"):
        return cast(getattr(scatter, f"segment_{rule}")(data, ids, n, mode="drop"), data.dtype)
    if rule == "sqrt_n":
        dtype = float_dtype(data.dtype)
        wide = cast(data, np.promote_types(dtype, np.float32))  # a sum may exceed float16
        sums = scatter.segment_sum(wide, ids, n, mode="drop")
        return rounded(sums / cast(np.sqrt(_counts(data, ids, n)), sums.dtype), dtype)
    if rule == "mean" and is_sorted and data.dtype.kind != "f":  # truncated towards zero
        sums = scatter.segment_sum(data, ids, n, mode="drop")
        return cast(
            np.sign(sums) * (abs(sums) // cast(_counts(data, ids, n), sums.dtype)), data.dtype
        )
    reduce = getattr(scatter, f"segment_{rule}")
    if rule == "mean" or is_sorted:
        return reduce(data, ids, n, mode="drop", fill_value=0)
    result = reduce(data, ids, n, mode="drop")
    if data.dtype.kind != "f":
        return result
    # TensorFlow starts from the largest finite value, not from infinity.
    limit = float(np.finfo(data.dtype).max) * (1 if rule == "min" else -1)
    return np.where(result == limit * np.inf, limit, result)


def _public(function: Callable[..., Array], name: str, doc: str) -> Callable[..., Array]:
    def results(data: Spec, segment_ids: Spec, num_segments: Any = None) -> Spec:
        shape = (length("num_segments", num_segments), *data.shape[segment_ids.ndim :])
        divides = name in ("unsorted_segment_mean", "unsorted_segment_sqrt_n")
        return floats(data, shape) if divides else Spec(shape, data.dtype)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return op(data=Role.KEEP_HALF, segment_ids=Role.CONSTANT, results=results)(function)


def _unsorted(rule: str) -> Callable[..., Array]:
    def function(data: Array, segment_ids: Array, num_segments: int, name: Any = None) -> Array:
        n = as_int("num_segments", num_segments, minimum=0)
        require_integers("segment_ids", segment_ids)
        refuse_where("segment_ids", segment_ids, segment_ids >= n, f"be below {n}", IndexError)
        return _reduce(rule, data, segment_ids, n, is_sorted=False)

    return _public(
        function,
        f"unsorted_segment_{rule}",
        f"The {rule} of each segment. Negative ids are dropped.",
    )


def _sorted(rule: str) -> Callable[..., Array]:
    def function(data: Array, segment_ids: Array, name: Any = None) -> Array:
        ids = segment_ids
        require_integers("segment_ids", ids)
        if ids.ndim != 1:
            raise ValueError(f"segment_ids must have one dimension, got shape {ids.shape}")
        refuse_where("segment_ids", ids, ids < 0, "not be negative", IndexError)
        refuse_where("segment_ids", ids, ids[:-1] > ids[1:], "be sorted, but a lower id follows")
        return _reduce(rule, data, ids, int(ids[-1]) + 1 if ids.size else 0, is_sorted=True)

    return _public(function, f"segment_{rule}", f"The {rule} of each segment, for sorted ids.")


segment_sum, unsorted_segment_sum = _sorted("sum"), _unsorted("sum")
segment_prod, unsorted_segment_prod = _sorted("prod"), _unsorted("prod")
segment_mean, unsorted_segment_mean = _sorted("mean"), _unsorted("mean")
segment_min, unsorted_segment_min = _sorted("min"), _unsorted("min")
segment_max, unsorted_segment_max = _sorted("max"), _unsorted("max")
unsorted_segment_sqrt_n = _unsorted("sqrt_n")


def cumulative_logsumexp(
    x: Array, axis: int = 0, exclusive: bool = False, reverse: bool = False, name: Any = None
) -> Array:
    """`jitops.logcumsumexp`, along the first axis by default."""
    return stats.logcumsumexp(x, axis, reverse=reverse, exclusive=exclusive)
