"""Each segment reduction as a partial result for a chunk, a merge, and a last step."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops import scatter
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.loops.long_integers import deviations
from jitops.dask.arguments import Shape
from jitops.dask.merges import (
    Extremum,
    Moments,
    finished,
    merge_extrema,
    merge_moments,
    moments_from,
    position_of,
)
from jitops.regions.measure.geometry import coordinates_of


class Segments(NamedTuple):
    """Where a chunk's items go."""

    number: int
    axis: int
    mode: str
    deterministic: bool
    shape: Shape  # of all the ids
    origin: Shape  # of the chunk's ids

    def reduce(self, function: Callable[..., Array], data: Array, ids: Array) -> Array:
        options = {"axis": self.axis, "mode": self.mode, "deterministic": self.deterministic}
        return function(data, ids, self.number, **options)

    def spread(self, table: Array, ids: Array) -> Array:
        """Each item's entry of `table`."""
        return scatter.gather(table, ids, axis=self.axis, mode=self.mode)

    def sizes(self, data: Array, ids: Array) -> Array:
        """The number of items in each segment, shaped to broadcast against a result."""
        ones = array_module(ids).ones(ids.shape, np.bool_)
        sizes = scatter.segment_sum(ones, ids, self.number, mode=self.mode)
        return sizes.reshape(self.number, *(1,) * (data.ndim - self.axis - ids.ndim))

    def check(self, ids: Array) -> None:
        """Refuse an id out of range, naming its place in the whole array."""
        bad = np.argwhere(((ids < 0) | (ids >= self.number)).reshape(ids.shape or 1))[:1].tolist()
        if bad:
            place = ", ".join(
                str(at + start) for at, start in zip(bad[0], self.origin, strict=False)
            )
            value = int(ids[tuple(bad[0][: ids.ndim])])
            raise IndexError(f"segment_ids[{place}] must be in [0, {self.number}), got {value}")


class Reduction(NamedTuple):
    """A partial result is the segments' sizes, if they are `counted`, and a state."""

    state: Callable[[Array, Array, Segments, Array], Any]  # (data, ids, segments, sizes)
    merge: Callable[[Any, Any], Any]
    finish: Callable[[Any, Array], Array] | None = None  # (state, sizes)
    counted: bool = True  # False if the state of an empty segment is already the fill value


def _wide(data: Array) -> Array:
    """Float partial results are kept in float64, so that the result is rounded only once."""
    return cast(data, np.float64) if data.dtype.kind == "f" else data


def _sums(data: Array, ids: Array, segments: Segments, _: Array) -> Array:
    return segments.reduce(scatter.segment_sum, _wide(data), ids)


def _products(data: Array, ids: Array, segments: Segments, _: Array) -> Array:
    return segments.reduce(scatter.segment_prod, _wide(data), ids)


def _float_sums(data: Array, ids: Array, segments: Segments, _: Array) -> Array:
    return segments.reduce(scatter.segment_sum, cast(data, np.float64), ids)


def _extremes(function: Any, data: Array, ids: Array, segments: Segments, _: Array) -> Array:
    return segments.reduce(function, data, ids)


def _extrema(
    find_value: Any, find_position: Any, data: Array, ids: Array, segments: Segments, _: Array
) -> Extremum:
    local = segments.reduce(find_position, data, ids)
    coordinates = coordinates_of(local, ids.shape)
    positions = position_of(coordinates, segments.origin, segments.shape, local)
    return Extremum(segments.reduce(find_value, data, ids), np.where(local < 0, -1, positions))


def _position(state: Extremum, _: Array) -> Array:
    return state.position


def _moments(data: Array, ids: Array, segments: Segments, sizes: Array) -> Moments:
    def measure(values: Array) -> tuple[Array, Array]:
        mean = segments.reduce(scatter.segment_mean, values, ids)
        return mean, segments.reduce(scatter.segment_var, values, ids)

    def around(pivots: Array) -> tuple[Array, Array]:
        return measure(deviations(data, segments.spread(pivots, ids)))

    return moments_from(data, sizes.astype(np.float64), *measure(cast(data, np.float64)), around)


def _variance(correction: float, fill: Any, state: Moments, _: Array) -> Array:
    return state.variance(correction, fill)


def variance(correction: float, fill: Any) -> Reduction:
    return Reduction(_moments, merge_moments, functools.partial(_variance, correction, fill))


class Exponentials(NamedTuple):
    top: Array
    total: Array  # of ``_exp_below(item, top)``


def _exp_below(x: Array, top: Array) -> Array:
    """``exp(x - top)``: 1 for an item as infinite as the maximum, and 0 for a masked one."""
    top = np.where(top == -np.inf, 0, top)
    return np.exp(np.where(x == top, 0, x - top))


def _terms(data: Array, ids: Array, segments: Segments, top: Array) -> Array:
    return _exp_below(cast(data, np.float64), segments.spread(top, ids))


def _exponentials(data: Array, ids: Array, segments: Segments, _: Array) -> Exponentials:
    top = segments.reduce(scatter.segment_max, cast(data, np.float64), ids)
    terms = _terms(data, ids, segments, top)
    return Exponentials(top, segments.reduce(scatter.segment_sum, terms, ids))


def _merge_exponentials(a: Exponentials, b: Exponentials) -> Exponentials:
    top = np.maximum(a.top, b.top)
    return Exponentials(top, a.total * _exp_below(a.top, top) + b.total * _exp_below(b.top, top))


def _logarithm(state: Exponentials, _: Array) -> Array:
    return np.log(state.total) + state.top


SUM, PROD = Reduction(_sums, operator.add), Reduction(_products, operator.mul)
MEAN = Reduction(_float_sums, operator.add, operator.truediv)
MIN = Reduction(functools.partial(_extremes, scatter.segment_min), np.minimum)
MAX = Reduction(functools.partial(_extremes, scatter.segment_max), np.maximum)
ARGMIN = Reduction(
    functools.partial(_extrema, scatter.segment_min, scatter.segment_argmin),
    functools.partial(merge_extrema, np.less),
    _position,
)
ARGMAX = Reduction(
    functools.partial(_extrema, scatter.segment_max, scatter.segment_argmax),
    functools.partial(merge_extrema, np.greater),
    _position,
)
LOGSUMEXP = Reduction(_exponentials, _merge_exponentials, _logarithm)

_chunk_op = op("data", ids=Role.CONSTANT, narrow=None)


@_chunk_op
def of_chunk(
    data: Array, ids: Array, segments: Segments, reduction: Reduction
) -> tuple[Array, Any]:
    try:
        sizes = segments.sizes(data, ids) if reduction.counted else 0
        return sizes, reduction.state(data, ids, segments, sizes)
    except IndexError:
        segments.check(ids)
        raise


def merge(reduction: Reduction, a: tuple[Array, Any], b: tuple[Array, Any]) -> tuple[Array, Any]:
    return a[0] + b[0], reduction.merge(a[1], b[1])


def finish(reduction: Reduction, total: tuple[Array, Any], fill: Any, dtype: Any) -> Array:
    sizes, state = total
    result = finished(reduction.finish(state, sizes) if reduction.finish else state, dtype)
    return np.where(sizes > 0, result, fill) if reduction.counted else result


@_chunk_op
def shares(
    data: Array, ids: Array, segments: Segments, total: tuple[Array, Any], fill: Any, dtype: Any
) -> Array:
    """The softmax of a chunk, given the `total` of `LOGSUMEXP`."""
    top, sums = total[1]
    wholes = segments.spread(sums, ids)
    result = finished(np.where(wholes == 0, 0, _terms(data, ids, segments, top) / wholes), dtype)
    if segments.mode != "drop":
        return result
    valid = (ids >= 0) & (ids < segments.number)
    valid = valid.reshape(ids.shape + (1,) * (data.ndim - segments.axis - ids.ndim))
    return np.where(valid, result, fill)
