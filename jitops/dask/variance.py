"""The mean and the variance of a chunked array."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, array_module, as_array
from jitops._core.calls.op import op
from jitops._core.checks import as_axes, as_bool, as_finite, require_broadcast
from jitops._core.loops.axes import reduction
from jitops._core.loops.long_integers import deviations
from jitops.dask.arguments import Shape, as_inputs, block_at, blocks, chunked, lazy_op, meta_like
from jitops.dask.graph import Graph
from jitops.dask.merges import Moments, finished, merge_moments, moments_from
from jitops.stats.variance import kept_moments


@op("x", "weights", narrow=None, nullable=("weights",))
def _of_chunk(x: Array, weights: Array, axes: Shape, skip_nan: bool) -> Moments:
    def measure(values: Array) -> tuple[Array, ...]:
        return kept_moments(as_array(values), weights, axes, skip_nan, 0.0, np.float64)

    mean, var, *total = measure(x)
    weight = total[0] if total else array_module(x).full((), float(reduction(x.shape, axes).length))
    return moments_from(x, weight, mean, var, lambda pivots: measure(deviations(x, pivots))[:2])


def _result(seen: Moments, correction: float | None, dropped: Shape, dtype: Any) -> Array:
    """The variance, or without a `correction` the mean."""
    values = seen.mean() if correction is None else seen.variance(correction)
    return finished(values, dtype).squeeze(dropped)


@lazy_op("x", "weights")
def moments(
    x: Array,
    axis: int | Sequence[int] | None = None,
    *,
    weights: Array = None,
    correction: float = 0,
    keepdims: bool = False,
    skip_nan: bool = False,
) -> tuple[da.Array, da.Array]:
    """Return the mean and the variance over some axes, as `jitops.moments` does.

    The chunks' moments are merged in a tree, in float64, so a large common offset costs no
    accuracy. Compute the two results together, and `x` is read once.

    Parameters
    ----------
    x : dask array
    axis, correction, keepdims, skip_nan
        As for `jitops.moments`.
    weights : array or dask array, optional
        Broadcasts to `x`, and is rechunked to match it.

    Returns
    -------
    mean, var : dask array
        With the chunks of `x` along the axes that remain.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> x = da.from_array(np.array([[1.0, 3.0], [2.0, 6.0]]), chunks=1)
    >>> dask.compute(*jitops.dask.moments(x, axis=-1))
    (array([2., 4.]), array([1., 4.]))
    """
    x, weights = as_inputs(x=x, weights=weights)
    x, axes = chunked(x), as_axes(axis, x.ndim)
    correction, skip_nan = as_finite("correction", correction, 0), as_bool("skip_nan", skip_nan)
    dropped = () if as_bool("keepdims", keepdims) else axes
    if weights is not None:
        require_broadcast("weights", weights.shape, x.shape)
        weights = as_array(weights[(None,) * (x.ndim - weights.ndim) + (...,)])
        sizes = zip(weights.shape, x.chunks, strict=True)
        weights = chunked(weights, tuple((1,) if n == 1 else cuts for n, cuts in sizes))

    graph = Graph("moments", x, weights, axes, correction, dropped, skip_nan)
    parts = defaultdict(list)
    for place, _, chunk in blocks(x):
        own = (
            None
            if weights is None
            else block_at(weights, np.mod(place, weights.numblocks).tolist())
        )
        kept = tuple(at for k, at in enumerate(place) if k not in axes)
        parts[kept].append(graph.add("chunk", _of_chunk, chunk, own, axes, skip_nan))
    totals = [graph.merged(each, merge_moments) for each in parts.values()]
    chunks = [(1,) if k in axes else cuts for k, cuts in enumerate(x.chunks) if k not in dropped]

    def result(stage: str, correction: float | None, dtype: Any) -> da.Array:
        calls = [(_result, total, correction, dropped, dtype) for total in totals]
        return graph.array(stage, chunks, meta_like(x, dtype), calls)

    own_dtype = x.dtype.newbyteorder("=")
    if own_dtype.name in ("float16", "bfloat16"):
        return result("mean", None, own_dtype), result("var", correction, np.float32)
    dtype = float_dtype(own_dtype)
    return result("mean", None, dtype), result("var", correction, dtype)
