"""Gradient rules for NumPy's elementwise functions and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, detach, is_recorded
from jitops._core.rules.scalar import sigmoid
from jitops.autodiff.operators import implements
from jitops.autodiff.primitive import Primitive, primitive
from jitops.autodiff.shapes import unbroadcast


def _fitted(rule: Callable[..., Array], position: int, g: Array, out: Array, *args: Any) -> Array:
    like = args[position]
    if out.dtype == np.float16:  # whose squares and products overflow early
        g, out, args = _widened(g), _widened(out), tuple(map(_widened, args))
    return unbroadcast(rule(g, out, *args), like)


def _widened(x: Any) -> Any:
    return x.astype(np.float32) if getattr(x, "dtype", None) == np.float16 else x


def _define(function: Any, *rules: Callable[..., Array] | None) -> Primitive:
    """A primitive whose `rules` give gradients of the result's shape and any float dtype."""
    defined = primitive(function)
    defined.defvjp(*(rule and functools.partial(_fitted, rule, i) for i, rule in enumerate(rules)))
    return defined


def _share(x: Array, other: Array, g: Array) -> Array:
    """The part of `g` that goes to `x` if the larger of the two is taken; a tie splits it."""
    x, other = detach(x), detach(other)
    return np.where(x == other, g * 0.5, np.where(x < other, 0, g))


def _power_base(g: Array, out: Array, x: Array, p: Array) -> Array:
    if isinstance(p, int | float):
        return g * p * x ** (p - 1 if p else 0)
    flat = (p == 0) & ((x == 0) | (x != x))
    return g * p * x ** np.where(flat, 0, p - 1.0)  # 0 * 0**-1 would be NaN


def _power_exponent(g: Array, out: Array, x: Array, p: Array) -> Array:
    if isinstance(x, int | float) and x:
        return g * out * float(np.log(x))
    base = x if isinstance(x, int | float) else cast(x, out.dtype)
    return g * out * np.log(np.where((x == 0) & (p >= 0), np.ones_like(out), base))


def _over_square(x: Array, y: Array) -> Array:
    """``x / (x * x + y * y)``, and 0 at the origin."""
    square = x * x + y * y
    return np.where(square == 0, 0, x / np.where(square == 0, 1, square))


def _logistic_share(g: Array, gap: Array) -> Array:
    """Not ``exp(a - out)``: beside a large offset, rounding `out` has lost the logarithm."""
    if is_recorded(gap):
        return g * sigmoid(gap)
    with np.errstate(over="ignore"):
        return g / (1 + np.exp(-gap))


def _absolute(g: Array, out: Array, x: Array) -> Array:
    return g * np.sign(x)


UFUNC_RULES: dict[np.ufunc, tuple[Callable[..., Array], ...]] = {
    np.add: (lambda g, out, a, b: g, lambda g, out, a, b: g),
    np.subtract: (lambda g, out, a, b: g, lambda g, out, a, b: -g),
    np.multiply: (lambda g, out, a, b: g * b, lambda g, out, a, b: g * a),
    np.divide: (lambda g, out, a, b: g / b, lambda g, out, a, b: -g * out / b),
    np.remainder: (lambda g, out, a, b: g, lambda g, out, a, b: -g * (a // b)),
    np.power: (_power_base, _power_exponent),
    np.maximum: (lambda g, out, a, b: _share(a, b, g), lambda g, out, a, b: _share(b, a, g)),
    np.minimum: (lambda g, out, a, b: _share(b, a, g), lambda g, out, a, b: _share(a, b, g)),
    np.logaddexp: (
        lambda g, out, a, b: _logistic_share(g, a - b),
        lambda g, out, a, b: _logistic_share(g, b - a),
    ),
    np.hypot: (lambda g, out, a, b: g * a / out, lambda g, out, a, b: g * b / out),
    np.arctan2: (
        lambda g, out, y, x: g * _over_square(x, y),
        lambda g, out, y, x: -g * _over_square(y, x),
    ),
    np.positive: (lambda g, out, x: g,),
    np.negative: (lambda g, out, x: -g,),
    np.absolute: (_absolute,),
    np.fabs: (_absolute,),
    np.reciprocal: (lambda g, out, x: -g * out * out,),
    np.square: (lambda g, out, x: 2 * g * x,),
    np.sqrt: (lambda g, out, x: g / (2 * out),),
    np.exp: (lambda g, out, x: g * out,),
    np.exp2: (lambda g, out, x: g * out * math.log(2),),
    np.expm1: (lambda g, out, x: g * np.exp(x),),
    np.log: (lambda g, out, x: g / x,),
    np.log2: (lambda g, out, x: g / (x * math.log(2)),),
    np.log10: (lambda g, out, x: g / (x * math.log(10)),),
    np.log1p: (lambda g, out, x: g / (1 + x),),
    np.sin: (lambda g, out, x: g * np.cos(x),),
    np.cos: (lambda g, out, x: -g * np.sin(x),),
    np.tan: (lambda g, out, x: g * (1 + out * out),),
    np.arctan: (lambda g, out, x: g / (1 + x * x),),
    np.sinh: (lambda g, out, x: g * np.cosh(x),),
    np.cosh: (lambda g, out, x: g * np.sinh(x),),
    np.tanh: (lambda g, out, x: g * (1 - out * out),),
}
for _ufunc, _rules in UFUNC_RULES.items():
    implements(_ufunc)(_define(_ufunc, *_rules))

WHERE_RULES = (
    None,
    lambda g, out, c, a, b: np.where(c, g, 0),
    lambda g, out, c, a, b: np.where(c, 0, g),
)
_where = _define(np.where, *WHERE_RULES)


@implements(np.where)
def where(condition: Array, *choices: Array) -> Array:
    return _where(detach(condition), *choices)


def _or_nan(beyond: Array, bound: Any) -> Array:
    return (
        beyond if isinstance(bound, int | float) and bound == bound else beyond | (bound != bound)
    )


@implements(np.clip)
def clip(
    a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None
) -> Array:
    """A value on a bound keeps its gradient, as in torch."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None:
        a = where(_or_nan(a < low, low), low, a)
    return a if high is None else where(_or_nan(a > high, high), high, a)


def _as_matrices(g: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    if b.ndim == 1:
        g, b = g[..., None], b[:, None]
    if a.ndim == 1:
        g, a = g[..., None, :], a[None]
    return g, a, b


def _matmul_left(g: Array, out: Array, a: Array, b: Array) -> Array:
    g, left, right = _as_matrices(g, a, b)
    return unbroadcast(g @ right.swapaxes(-1, -2), left).reshape(a.shape)


def _matmul_right(g: Array, out: Array, a: Array, b: Array) -> Array:
    g, left, right = _as_matrices(g, a, b)
    if right.ndim == 2:  # one product over the whole batch, with no temporary for each item
        rows = math.prod(left.shape[:-1])
        left, g = left.reshape(rows, left.shape[-1]), g.reshape(rows, g.shape[-1])
    return unbroadcast(left.swapaxes(-1, -2) @ g, right).reshape(b.shape)


matmul = implements(np.matmul)(primitive(np.matmul))
matmul.defvjp(_matmul_left, _matmul_right)


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.multiply(a, b)
    if np.ndim(b) > 2:
        raise TypeError(f"numpy.dot has no gradient rule for b of {b.ndim} dimensions: use matmul")
    return matmul(a, b)


@implements(np.outer)
def outer(a: Array, b: Array) -> Array:
    return np.ravel(a)[:, None] * np.ravel(b)
