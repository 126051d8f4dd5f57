"""Gradient rules for NumPy's reductions and running sums, which add in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float, cast, float_dtype
from jitops._core.arrays.kinds import Array, detach, is_recorded
from jitops._core.checks import as_axes, as_axis
from jitops._core.jit.compile import rule
from jitops._core.loops.axes import reduction
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.sums import wide_sum, wide_sum_of_squares
from jitops.autodiff.operators import implements
from jitops.autodiff.primitive import Primitive, primitive

f64 = np.float64
_product = rule(lambda a, b: a * b)


def _kept(reduced: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """`reduced` with the `axes` of `x` back in place, of length 1."""
    return reduced.reshape(reduction(x.shape, axes).kept)


def _extremum_rule(
    g: Array, out: Array, x: Array, *, axis: tuple[int, ...], keepdims: bool
) -> Array:
    """Tied extrema share the gradient equally."""
    values = detach(x)
    hit = (values == _kept(detach(out), x, axis)) | np.isnan(values)
    return np.where(hit, cast(_kept(g, x, axis) / hit.sum(axis, keepdims=True), x.dtype), 0)


def _method(name: str) -> Primitive:
    """An array method, which skips the microseconds that NumPy's function of that name adds."""

    def call(x: Array, **options: Any) -> Array:
        return getattr(x, name)(**options)

    call.__name__ = name
    return primitive(call)


_max, _min = _method("max"), _method("min")
_max.defvjp(_extremum_rule)
_min.defvjp(_extremum_rule)


@primitive
def sum_over(x: Array, *, axis: tuple[int, ...], keepdims: bool, divisor: int = 1) -> Array:
    """The sum over sorted axes, of an array or a Variable."""
    out = wide_sum(x, axis, divisor)
    return out if keepdims else out.reshape(reduction(x.shape, axis).dropped)


@sum_over.defvjp
def _sum_rule(
    g: Array, out: Array, x: Array, *, axis: tuple[int, ...], keepdims: bool, divisor: int = 1
) -> Array:
    share = cast(cast(g, f64) / divisor, x.dtype) if divisor > 1 else g
    share = _kept(share, x, axis)
    return share if share.shape == x.shape else np.broadcast_to(share, x.shape)


@primitive
def _cumsum(x: Array, *, axis: int) -> Array:
    return cast(x.cumsum(axis, f64), x.dtype) if x.dtype.kind == "f" else x.cumsum(axis)


_cumsum.defvjp(lambda g, out, x, axis: np.flip(_cumsum(np.flip(g, axis), axis=axis), axis))


def _in(a: Array, dtype: Any) -> Array:
    return a if dtype is None else cast(a, dtype)


@implements(np.sum)
def total(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return sum_over(_in(a, dtype), axis=as_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.mean)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    a, axes = as_float(_in(a, dtype)), as_axes(axis, a.ndim)
    return sum_over(a, axis=axes, keepdims=keepdims, divisor=reduction(a.shape, axes).length)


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


def _widened(a: Array) -> Array:
    return cast(a, np.float32) if a.dtype == np.float16 else as_float(a)


@primitive
def _squares(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    """Their sum in float64, where no narrower float's square overflows."""
    out = wide_sum_of_squares(x, axis)
    return out if keepdims else out.reshape(reduction(x.shape, axis).dropped)


@_squares.defvjp
def _squares_rule(
    g: Array, out: Array, x: Array, *, axis: tuple[int, ...], keepdims: bool
) -> Array:
    factor = _kept(2 * g, x, axis)
    if is_recorded(g, x):
        return cast(factor * x, x.dtype)
    return map_rule(_product, x.shape, x.dtype, factor, x)


def _root(squares: Array) -> Array:
    """The square root, whose gradient at 0 is taken to be 0."""
    zero = squares == 0
    return np.where(zero, 0, np.sqrt(np.where(zero, 1, squares)))


def _variance(a: Array, axis: Any, ddof: float, keepdims: bool) -> Array:
    a = _widened(a)
    shifted = a - mean(detach(a), axis, keepdims=True)
    centred = shifted - mean(shifted, axis, keepdims=True)  # what rounding the mean has left
    axes = as_axes(axis, a.ndim)
    return _squares(centred, axis=axes, keepdims=keepdims) / max(
        reduction(a.shape, axes).length - ddof, 0
    )


@implements(np.var)
def var(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return cast(_variance(a, axis, ddof, keepdims), float_dtype(a.dtype))


@implements(np.std)
def std(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return cast(_root(_variance(a, axis, ddof, keepdims)), float_dtype(a.dtype))


@implements(np.linalg.norm)
def norm(x: Array, ord: None = None, axis: Any = None, keepdims: bool = False) -> Array:
    """The Euclidean norm."""
    if ord is not None and (ord != 2 or len(as_axes(axis, x.ndim)) != 1):
        raise TypeError(f"numpy.linalg.norm has no gradient rule for ord={ord!r}")
    squares = _squares(_widened(x), axis=as_axes(axis, x.ndim), keepdims=keepdims)
    return cast(_root(squares), float_dtype(x.dtype))
