"""Message passing: gathering rows, weighting them and reducing them in one pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, array_module, detach, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import result_like, seen_as
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    length,
)
from jitops._core.checks import as_bool, one_of, require_shape
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import map_rule
from jitops.autodiff.primitive import primitive
from jitops.scatter.kernels import messages_cpu, messages_cuda
from jitops.scatter.kernels.combine import ADD, MAX, MIN, Combine, identity
from jitops.scatter.kernels.messages import PASSES, Edges, Gate, products
from jitops.scatter.slots import resolve, segment_count

_COMBINES = {"sum": ADD, "mean": ADD, "min": MIN, "max": MAX}
_pass_messages = Variants(messages_cpu.pass_messages)
_pass_messages.defcuda(messages_cuda.pass_messages)


def _or_empty(weights: Array, like: Array) -> Array:
    return array_module(like).empty(0, like.dtype) if weights is None else dense(weights)


@primitive
def _propagate(
    x: Array, weights: Array, *, edges: Edges, combine: Combine = ADD, new: Any = empty
) -> Array:
    out = new(x, edges.targets.table_shape, x.dtype)
    if out.size and x.size and edges.targets.ids.size:
        _pass_messages(out.ravel(), dense(x).ravel(), _or_empty(weights, x), edges, combine)
    else:
        edges.check()
        out.fill(identity(combine, out.dtype))
    return out


@primitive
def _products(a: Array, b: Array, *, edges: Edges) -> Array:
    """For each edge, the dot product of its source's row of `a` and its target's row of `b`."""
    (graph, gate), out = edges.for_kernels(), array_module(a).empty(edges.sources.shape, a.dtype)
    flat = dense(a).ravel(), dense(b).ravel()
    products(PASSES[gate is not None]).run(out.size, graph[4] + 4, out, graph, gate, *flat)
    return out


@_propagate.defvjp_joint
def _propagate_rule(
    needed: Any,
    g: Array,
    out: Array,
    x: Array,
    weights: Array,
    *,
    edges: Edges,
    combine: Any = ADD,
    **_: Any,
) -> Any:
    if combine is not ADD:  # tied messages share the gradient equally
        gate = Gate(detach(x), _or_empty(detach(weights), x), detach(out), False)
        edges = Edges(edges.sources, edges.targets, gate)
        g = g / np.maximum(_propagate(np.ones_like(x), None, edges=edges), 1)
    return (
        needed[0] and _propagate(g, weights, edges=edges.reversed()),
        needed[1] and _products(x, g, edges=edges),
    )


_products.defvjp(
    lambda g, out, a, b, edges: _propagate(b, g, edges=edges.reversed()),
    lambda g, out, a, b, edges: _propagate(a, g, edges=edges),
)


@rule
def _share(total: Any, count: Any, fill: Any) -> Any:
    return total / type(total)(count) if count else fill


@primitive
def _averaged(totals: Array, counts: Array, *, fill: float) -> Array:
    return map_rule(_share, totals.shape, totals.dtype, totals, counts, totals.dtype.type(fill))


_averaged.defvjp(lambda g, out, totals, counts, fill: _averaged(g, counts, fill=0), None)


def _degrees(edges: Edges, like: Array) -> Array:
    """How many edges that exist end at each target, shaped to broadcast against the result."""
    ones = array_module(like).full(edges.sources.n, 1, np.int64)
    counts = _propagate(ones, None, edges=Edges(edges.sources.alone(), edges.targets.alone()))
    return counts.reshape(-1, *[1] * (like.ndim - 1))


def _dtypes(x: Array, weights: Array, reduce: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """That of the result, and that in which it is computed."""
    if x.dtype.kind == "f":
        return x.dtype, x.dtype
    both = x.dtype if weights is None else np.result_type(x.dtype, weights.dtype)
    if reduce == "mean" or both.kind == "f":
        return (real := float_dtype(*([] if weights is None else [weights.dtype]))), real
    working = np.dtype(np.uint64 if both.kind == "u" else np.int64)  # for products and sums
    return (x.dtype if weights is None and reduce != "sum" else working), working


def _results(x: Spec, num_segments: Any, reduce: str, weights: Spec | None) -> Spec:
    return Spec(
        (length("num_segments", num_segments), *x.shape[1:]), _dtypes(x, weights, reduce)[0]
    )


@op(
    x=Role.DIRECT,
    weights=Role.DIRECT,
    sources=Role.CONSTANT,
    targets=Role.CONSTANT,
    results=_results,
)
def propagate(
    x: Array,
    sources: Array,
    targets: Array,
    num_segments: int | None = None,
    *,
    reduce: str = "sum",
    weights: Array = None,
    mode: str = "raise",
    deterministic: bool = False,
) -> Array:
    """Send rows of `x` along the edges of a graph, and reduce those that arrive at each node.

    This is ``segment_sum(weights[:, None] * x[sources], targets)``, or another segment reduction,
    with no array of messages. Edges may be in any order, and are fastest sorted by target. It
    differentiates in `x` and `weights`, and waits for the GPU where `segment_sum` does.

    Parameters
    ----------
    x : array, shape (N, ...)
    sources, targets : integer array, shape (E,)
        The row that each edge reads, and the segment that it goes to.
    num_segments : int, optional
        By default the largest target plus 1.
    reduce : {"sum", "mean", "min", "max"}
        The mean divides by the number of edges. A segment with none holds 0, NaN, or the dtype's
        largest or lowest value.
    weights : array, shape (E,), optional
        Rounded to the dtype of `x`, if that is a float.
    mode : {"raise", "drop", "clip", "wrap"}
        For an index out of range at either end. "drop" leaves the edge out.
    deterministic : bool
        Give the same bits on every run on CUDA, as the CPU always does.

    Returns
    -------
    array, shape (num_segments, ...)

    Examples
    --------
    >>> x = np.array([[1.0, 0.0], [0.0, 1.0], [4.0, 4.0]])
    >>> jo.propagate(x, [0, 1, 2], [1, 1, 0], weights=[2.0, 3.0, 0.5])
    array([[2., 2.],
           [2., 3.]])
    """
    combine = _COMBINES[one_of("reduce", reduce, _COMBINES)]
    if not x.ndim:
        raise ValueError("x must have an axis of rows, got shape ()")
    if sources.ndim != 1:
        raise ValueError(f"sources must have one dimension, got shape {sources.shape}")
    require_shape("targets", targets, sources.shape, "sources")
    table = (segment_count("targets", targets, num_segments), *x.shape[1:])
    ends = (
        resolve("sources", sources, x.shape, 0, mode, x),
        resolve("targets", targets, table, 0, mode, x),
    )
    ends[0].deterministic = ends[1].deterministic = as_bool("deterministic", deterministic)
    if weights is not None:
        require_shape("weights", weights, sources.shape, "sources")
    dtype, working = _dtypes(x, weights, reduce)
    edges, weights = Edges(*ends), None if weights is None else cast(weights, working)
    is_read = reduce == "mean" or (combine is not ADD and is_recorded(x, weights))
    new = empty if is_read else result_like
    out = _propagate(seen_as(x, working), weights, edges=edges, combine=combine, new=new)
    if reduce == "mean":
        return _averaged(out, _degrees(edges, x), fill=np.nan)
    if combine is ADD or dtype == working:
        return out
    limits = [working.type(identity(each, dtype)) for each in (MAX, MIN)]
    return out.clip(*limits).astype(dtype)
