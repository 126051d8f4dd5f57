"""Gradient rules for NumPy's reductions and running sums."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, detach
from jitops._core.checks import as_axes, as_axis
from jitops.autodiff.operators import implements
from jitops.autodiff.primitive import Primitive, primitive


def _kept(reduced: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """`reduced` with the `axes` of `x` back in place, of length 1."""
    return reduced.reshape(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))


def _count(x: Array, axis: Any) -> int:
    return math.prod(x.shape[i] for i in as_axes(axis, x.ndim))


def _extremum_rule(
    g: Array, out: Array, x: Array, *, axis: tuple[int, ...], keepdims: bool
) -> Array:
    """Tied extrema share the gradient equally."""
    values = detach(x)
    hit = (values == _kept(detach(out), x, axis)) | np.isnan(values)
    return np.where(hit, _kept(g, x, axis) / hit.sum(axis, keepdims=True).astype(x.dtype), 0)


def _sum_rule(g: Array, out: Array, x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    return np.broadcast_to(_kept(g, x, axis), x.shape)


def _mean_rule(g: Array, out: Array, x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    share = cast(cast(g, np.float64) / (_count(x, axis) or 1), x.dtype)
    return _sum_rule(share, out, x, axis=axis, keepdims=keepdims)


def _method(name: str) -> Primitive:
    """An array method, which skips the microseconds that NumPy's function of that name adds."""

    def call(x: Array, **options: Any) -> Array:
        return getattr(x, name)(**options)

    call.__name__ = name
    return primitive(call)


_sum, _mean, _max, _min, _cumsum = map(_method, ("sum", "mean", "max", "min", "cumsum"))
_sum.defvjp(_sum_rule)
_mean.defvjp(_mean_rule)
_max.defvjp(_extremum_rule)
_min.defvjp(_extremum_rule)
_cumsum.defvjp(lambda g, out, x, axis: np.flip(_cumsum(np.flip(g, axis), axis=axis), axis))


def _in(a: Array, dtype: Any) -> Array:
    return a if dtype is None else cast(a, dtype)


@implements(np.sum)
def total(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _sum(_in(a, dtype), axis=as_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.mean)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _mean(_in(a, dtype), axis=as_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.max, np.amax)
def largest(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _max(a, axis=as_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.min, np.amin)
def smallest(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _min(a, axis=as_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    if axis is None:
        a, axis = a.ravel(), 0
    return _cumsum(_in(a, dtype), axis=as_axis(axis, a.ndim))


@implements(np.var)
def var(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    centred = a - mean(a, axis, keepdims=True)
    return total(centred * centred, axis, keepdims=keepdims) / (_count(a, axis) - ddof)


@implements(np.std)
def std(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def norm(x: Array, ord: None = None, axis: Any = None, keepdims: bool = False) -> Array:
    """The Euclidean norm, whose gradient at the origin is taken to be 0."""
    if ord is not None and (ord != 2 or len(as_axes(axis, x.ndim)) != 1):
        raise TypeError(f"numpy.linalg.norm has no gradient rule for ord={ord!r}")
    squares = total(x * x, axis, keepdims=keepdims)
    zero = squares == 0
    return np.where(zero, 0, np.sqrt(np.where(zero, 1, squares)))
