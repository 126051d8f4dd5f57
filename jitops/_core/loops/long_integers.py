"""Centring 64-bit integers, such as timestamps, before float64 rounds their differences away."""

from __future__ import annotations

import numpy as np

from jitops._core.arrays.kinds import ON_HOST, Array, detach
from jitops._core.arrays.unwidened import seen_as
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.rules.moments import long_difference

LONG = frozenset(map(np.dtype, (np.int64, np.uint64)))
_EXACT = 2**53


def may_round(x: Array) -> bool:
    """Whether `x` may hold integers that float64 cannot. A GPU is not waited for to find out."""
    if x.dtype not in LONG or not x.size:
        return False
    return type(x := detach(x)) not in ON_HOST or not -_EXACT <= int(x.min()) <= x.max() <= _EXACT


def deviations(x: Array, pivots: Array) -> Array:
    """``x - pivots``, for float64 `pivots` that broadcast to `x`, with no integer rounded first."""
    if x.dtype not in LONG:
        return x - pivots
    return map_rule(long_difference, x.shape, np.float64, detach(x), pivots)


def near_zero(x: Array, axes: Shape) -> Array:
    """`x` less about each group's mean, if its integers need that; else `x` itself."""
    return deviations(x, detach(x).mean(axes, keepdims=True)) if may_round(x) else x


def as_logits(x: Array, axes: Shape) -> Array:
    """`x` as floats, less about each group's largest if its integers need that."""
    if not may_round(x):
        return seen_as(x)
    return deviations(x, detach(x).max(axes, keepdims=True).astype(np.float64))


def moved_alike(x: Array, y: Array) -> tuple[Array, Array]:
    """Both less about `y`, if they hold integers that need that. `y` broadcasts to `x`."""
    if x.dtype.kind == "f" or y.dtype.kind == "f" or not (may_round(x) or may_round(y)):
        return x, y
    pivots = detach(y).astype(np.float64)
    return deviations(x, pivots), deviations(y, pivots)
