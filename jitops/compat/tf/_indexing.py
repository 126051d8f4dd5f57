"""Gathers and scatters whose indices hold their coordinates on the last axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitops import scatter
from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    length,
)
from jitops._core.checks import as_int, require_integers, require_last_axis, require_shape


def _coordinates(indices: Array, x: Array, batch_dims: int = 0) -> tuple[Array, tuple[Array, ...]]:
    """`x` and a tuple that indexes it. A new leading axis lets the indices have depth 0."""
    require_last_axis("indices", indices)
    require_integers("indices", indices)
    depth, xp = indices.shape[-1], array_module(x)
    if batch_dims + depth > x.ndim:
        raise ValueError(
            f"indices must have a last axis of at most {x.ndim - batch_dims}, got {depth}"
        )
    batch = [
        xp.arange(n).reshape((n,) + (1,) * (indices.ndim - 2 - axis))
        for axis, n in enumerate(x.shape[:batch_dims])
    ]
    if depth:
        return x, (*batch, *(indices[..., k] for k in range(depth)))
    return x[None], (xp.zeros(indices.shape[:-1], np.int64), *batch)


def _gathered(params: Spec, indices: Spec, batch_dims: int) -> Spec:
    rest = params.shape[batch_dims + int(indices.shape[-1]) :]
    return Spec(indices.shape[:-1] + rest, params.dtype)


@op(params=Role.KEEP_HALF, indices=Role.CONSTANT, results=_gathered)
def gather_nd(params: Array, indices: Array, batch_dims: int = 0, name: Any = None) -> Array:
    """``params[tuple(index)]`` for each index on the last axis of `indices`."""
    batch_dims = as_int("batch_dims", batch_dims, minimum=0, maximum=max(indices.ndim - 1, 0))
    if indices.shape[:batch_dims] != params.shape[:batch_dims]:
        raise ValueError(
            f"indices must start with shape {params.shape[:batch_dims]}, got {indices.shape}"
        )
    return scatter.gather(*_coordinates(indices, params, batch_dims))


def _scattered(
    combine: Callable[..., Array], tensor: Array, indices: Array, updates: Array
) -> Array:
    target, key = _coordinates(indices, tensor)
    shape = indices.shape[:-1] + tensor.shape[indices.shape[-1] :]
    require_shape("updates", updates, shape, "the indexed elements")
    return combine(target, key, updates).reshape(tensor.shape)


def _tensor_scatter(rule: str) -> Callable[..., Array]:
    def function(tensor: Array, indices: Array, updates: Array, name: Any = None) -> Array:
        return _scattered(getattr(scatter, f"scatter_{rule}"), tensor, indices, updates)

    function.__name__ = function.__qualname__ = f"tensor_scatter_nd_{rule}"
    function.__doc__ = f"`jitops.scatter_{rule}` at the indices on the last axis of `indices`."
    return op("tensor", "updates", indices=Role.CONSTANT, results=lambda tensor: tensor)(function)


tensor_scatter_nd_update = _tensor_scatter("update")
tensor_scatter_nd_add = _tensor_scatter("add")
tensor_scatter_nd_sub = _tensor_scatter("sub")
tensor_scatter_nd_min = _tensor_scatter("min")
tensor_scatter_nd_max = _tensor_scatter("max")


def _new_table(updates: Spec, shape: Any) -> Spec:
    sizes = [shape] * int(shape.shape[0]) if isinstance(shape, Spec) else shape
    return Spec([length("each size", n) for n in sizes], updates.dtype)


@op("updates", indices=Role.CONSTANT, narrow="updates", results=_new_table)
def scatter_nd(indices: Array, updates: Array, shape: Any, name: Any = None) -> Array:
    """Zeros of `shape`, with `updates` added at `indices`."""
    lengths = shape.tolist() if hasattr(shape, "tolist") else shape
    if not isinstance(lengths, Sequence):
        raise TypeError(f"shape must be a sequence of integers, got {shape!r}")
    zeros = empty(updates, tuple(as_int("shape", n, minimum=0) for n in lengths), updates.dtype)
    zeros.fill(0)
    return _scattered(scatter.scatter_add, zeros, indices, updates)
