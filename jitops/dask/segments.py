"""Segment reductions of chunked data."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from jitops import scatter
from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import Array
from jitops._core.checks import as_axis, as_finite, as_int, require_integers
from jitops.dask import segment_parts as parts
from jitops.dask.arguments import as_inputs, block_at, blocks, chunked, lined_up, meta_like
from jitops.dask.graph import Graph
from jitops.dask.segment_parts import Reduction, Segments
from jitops.scatter.values import as_element


def _reduce(
    function: Callable[..., Array],
    reduction: Reduction | Callable[[Any], Reduction],
    data: Array,
    ids: Array,
    count: int,
    axis: int,
    mode: str,
    deterministic: bool,
    fill_value: Any,
    **options: Any,
) -> da.Array:
    """The lazy result of `function`. `reduction` may be made from the checked fill value."""
    if ids is None:
        raise TypeError("segment_ids must be an array, got None")
    if count is None:
        raise TypeError(
            "num_segments must be an integer, as it is the size of a lazy result, got None: "
            "pass int(segment_ids.max().compute()) + 1"
        )
    given = {"data": data, "segment_ids": ids, "axis": axis}
    data, ids, axis = lined_up(given, "data", "segment_ids").values()
    data, ids = as_inputs(data=data, segment_ids=ids)
    require_integers("segment_ids", ids)
    count, axis = as_int("num_segments", count, minimum=0), as_axis(axis, data.ndim or 1)
    stop = axis + ids.ndim
    if data.shape[axis:stop] != ids.shape:
        raise ValueError(
            f"segment_ids must match the shape of data, {data.shape}, from axis {axis}, "
            f"got shape {ids.shape}"
        )
    # With no items the op in memory checks its options, and shows its dtype.
    nothing = (np.zeros(0, data.dtype), np.zeros(0, np.int64), 1)
    options |= {"mode": mode, "deterministic": deterministic}
    empty = function(*nothing, fill_value=fill_value, **options)
    softmax, dtype = function is scatter.segment_softmax, empty.dtype
    fill = as_element("fill_value", fill_value, dtype) if softmax else empty[0]
    if not isinstance(reduction, Reduction):
        reduction = reduction(fill)
    elif softmax or (reduction.finish is None and fill == function(*nothing)[0]):
        reduction = reduction._replace(counted=False)

    data = chunked(data)
    ids = chunked(ids, data.chunks[axis:stop])
    largest = (*data.chunksize[:axis], count, *data.chunksize[stop:])
    require_memory("each partial result", largest, dtype, None)
    graph = Graph(function.__name__, data, ids, count, axis, fill, options)
    items, partials = [], defaultdict(list)
    for place, origin, chunk in blocks(data):
        segments = Segments(count, axis, mode, bool(deterministic), ids.shape, origin[axis:stop])
        item, group = (
            (chunk, block_at(ids, place[axis:stop]), segments),
            place[:axis] + place[stop:],
        )
        partials[group].append(graph.add("chunk", parts.of_chunk, *item, reduction))
        items.append((item, group))
    merge = functools.partial(parts.merge, reduction)
    totals = {group: graph.merged(each, merge) for group, each in partials.items()}
    meta = meta_like(data, dtype)
    if softmax:
        shares = [(parts.shares, *item, totals[group], fill, dtype) for item, group in items]
        return graph.array("shares", data.chunks, meta, shares, list(totals.values()))
    calls = [(parts.finish, reduction, total, fill, dtype) for total in totals.values()]
    return graph.array("finish", (*data.chunks[:axis], (count,), *data.chunks[stop:]), meta, calls)


def segment_sum(
    data: Array,
    segment_ids: Array,
    num_segments: int,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = 0,
) -> da.Array:
    """Sum the items of `data` that share an id, as `jitops.segment_sum` does.

    Each chunk gives a partial result for all the segments, and those are merged in a tree. Floats
    are merged in float64.

    Parameters
    ----------
    data : dask array
    segment_ids : array or dask array of integers
        It is rechunked to match `data`. An id out of range raises when the result is computed.
    num_segments : int
        Required, as it is the size of the result.
    axis, mode, fill_value
        As for `jitops.segment_sum`.
    deterministic : bool
        Give the same bits for the same chunks, on any scheduler.

    Returns
    -------
    dask array
        One chunk along the segments, and the chunks of `data` along the other axes.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> jitops.dask.segment_sum(da.from_array([1.0, 2.0, 3.0], 2), [2, 0, 2], 3).compute()
    array([2., 0., 4.])
    """
    given = (data, segment_ids, num_segments, axis, mode, deterministic, fill_value)
    return _reduce(scatter.segment_sum, parts.SUM, *given)


def segment_var(
    data: Array,
    segment_ids: Array,
    num_segments: int,
    *,
    axis: int = 0,
    mode: str = "raise",
    deterministic: bool = False,
    fill_value: float = math.nan,
    correction: float = 0,
) -> da.Array:
    """Find the variance of each segment, as `jitops.segment_var` does.

    The arguments are those of `segment_sum`, and `correction`. A large common offset costs no
    accuracy.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> jitops.dask.segment_var(da.from_array([1.0, 2.0, 4.0], 2), [2, 0, 2], 3).compute()
    array([0.  ,  nan, 2.25])
    """
    given = (data, segment_ids, num_segments, axis, mode, deterministic, fill_value)
    correction = as_finite("correction", correction, 0)
    reduction = functools.partial(parts.variance, correction)
    return _reduce(scatter.segment_var, reduction, *given, correction=correction)


def _lazy(function: Any, reduction: Reduction, default: Any, doc: str) -> Callable[..., da.Array]:
    """The op for a `function` with the arguments of `segment_sum`, whose fill has a `default`."""

    def lazy(
        data: Array,
        segment_ids: Array,
        num_segments: int,
        *,
        axis: int = 0,
        mode: str = "raise",
        deterministic: bool = False,
        fill_value: Any = default,
    ) -> da.Array:
        given = (data, segment_ids, num_segments, axis, mode, deterministic, fill_value)
        return _reduce(function, reduction, *given)

    lazy.__name__ = lazy.__qualname__ = name = function.__name__
    lazy.__doc__ = f"{doc}\n\nIt is `jitops.{name}` on chunks, with the arguments of `segment_sum`."
    return lazy


segment_prod = _lazy(scatter.segment_prod, parts.PROD, 1, "Multiply the items that share an id.")
segment_min = _lazy(scatter.segment_min, parts.MIN, None, "Find each segment's smallest item.")
segment_max = _lazy(scatter.segment_max, parts.MAX, None, "Find each segment's largest item.")
segment_argmin = _lazy(
    scatter.segment_argmin, parts.ARGMIN, -1, "Find each smallest item's place among all the ids."
)
segment_argmax = _lazy(
    scatter.segment_argmax, parts.ARGMAX, -1, "Find each largest item's place among all the ids."
)
segment_mean = _lazy(scatter.segment_mean, parts.MEAN, math.nan, "Average each segment.")
segment_logsumexp = _lazy(
    scatter.segment_logsumexp,
    parts.LOGSUMEXP,
    -math.inf,
    "Find each segment's ``log(sum(exp(items)))``.",
)
segment_softmax = _lazy(
    scatter.segment_softmax,
    parts.LOGSUMEXP,
    0,
    "Turn each segment's items into probabilities. `data` is computed twice, as in `label`.",
)
