"""Scatters that change their first argument, as they would a ``tf.Variable``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import scatter
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import refuse_where, require_shape
from jitops.scatter.values import as_values


def _magnitude(x: Array) -> Array:
    """As uint64, since ``abs`` of a signed dtype's lowest value is that value."""
    return np.where(x < 0, np.negative(cast(x, np.uint64)), cast(x, np.uint64))


def _divide(ref: Array, indices: Array, updates: Array, *, inplace: bool) -> Array:
    """Division that refuses 0, and truncates integers towards zero."""
    if ref.dtype.kind == "b":
        raise TypeError("ref must hold integers or floats to be divided, got dtype bool")
    divisors = as_values("updates", updates, ref, indices.shape + ref.shape[1:], ref.dtype)
    refuse_where("updates", divisors, divisors == 0, "not be 0")
    if ref.dtype.kind == "f":
        return scatter.scatter_div(ref, indices, updates, inplace=inplace)
    # Truncating after each divisor equals truncating once after their product. A product too large
    # for 64 bits wraps, but then its float twin is far above it, and the quotient is 0.
    xp = array_module(ref)
    rows = scatter.gather(ref, indices)
    distinct, slots = xp.unique(indices.ravel(), return_inverse=True)
    slots, shape = slots.reshape(indices.shape), distinct.shape + ref.shape[1:]
    exact, rough = (
        scatter.gather(scatter.scatter_mul(xp.ones(shape, dtype), slots, factor), slots)
        for dtype, factor in ((np.uint64, _magnitude(divisors)), (np.float64, divisors))
    )
    size = np.where(abs(rough) - exact < 2.0**63, _magnitude(rows) // np.maximum(exact, 1), 0)
    quotient = cast(size, ref.dtype)
    signed = np.where((rows < 0) != (rough < 0), np.negative(quotient), quotient)
    return scatter.scatter_update(ref, indices, signed, inplace=inplace)


def _in_place(rule: str) -> Callable[..., Array]:
    combine = _divide if rule == "div" else getattr(scatter, f"scatter_{rule}")

    def function(
        ref: Array, indices: Array, updates: Array, use_locking: bool = False, name: Any = None
    ) -> Array:
        if getattr(updates, "ndim", 0):
            require_shape("updates", updates, indices.shape + ref.shape[1:], "the indexed rows")
        return combine(ref, indices, updates, inplace=True)

    function.__name__ = function.__qualname__ = f"scatter_{rule}"
    function.__doc__ = f"`jitops.scatter_{rule}` on the rows of `ref`, in place. Returns `ref`."
    return op(
        ref=Role.OUT | Role.KEEP_HALF,
        indices=Role.CONSTANT,
        updates=Role.NUMBER | Role.STORED,
        results=lambda ref: ref,
    )(function)


scatter_update = _in_place("update")
scatter_add = _in_place("add")
scatter_sub = _in_place("sub")
scatter_mul = _in_place("mul")
scatter_div = _in_place("div")
scatter_min = _in_place("min")
scatter_max = _in_place("max")
