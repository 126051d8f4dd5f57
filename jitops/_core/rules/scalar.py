"""Scalar building blocks for rules, with one meaning on the CPU, on CUDA and in plain Python.

Floats keep their width: ``exp`` of a float32 is a float32. For a constant of the same width as
``x``, write ``type(x)(0.5)``; a bare ``0.5`` would make the expression float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.compile import FUSE, REORDER, rule, variant
from jitops._core.jit.cuda import cuda

f32, i32 = np.float32, np.int32


def _compiled_as(python: Callable[[Any], Any], compiled: Callable[[Any], Any]) -> Any:
    """A rule that is `compiled` in kernels, and NumPy's version, which never raises, in Python."""

    @rule
    def function(x: Any) -> Any:
        return python(x)

    for target in ("cpu", "cuda"):
        variant(function, target)(lambda _: lambda x: compiled(x))
    return function


exp = _compiled_as(np.exp, math.exp)
expm1 = _compiled_as(np.expm1, math.expm1)
log = _compiled_as(np.log, math.log)
log1p = _compiled_as(np.log1p, math.log1p)
sqrt = _compiled_as(np.sqrt, math.sqrt)
sin = _compiled_as(np.sin, math.sin)
cos = _compiled_as(np.cos, math.cos)
atan = _compiled_as(np.arctan, math.atan)
tanh = _compiled_as(np.tanh, math.tanh)


@rule
def like(x: Any, value: Any) -> Any:
    """`value` in the float type of `x`. With `select`, it lets a rule also run on whole arrays."""
    return type(x)(value) if isinstance(x, np.floating) else value


@rule
def select(condition: Any, a: Any, b: Any) -> Any:
    """``a if condition else b``, for numbers in a kernel and for arrays and Variables outside."""
    if isinstance(condition, bool | np.bool_) and np.isscalar(a) and np.isscalar(b):
        return a if condition else b
    return np.where(condition, a, b)


def _compiled_like(x: Any, value: Any) -> Any:
    return (
        (lambda x, value: f32(value)) if x == types.float32 else lambda x, value: np.float64(value)
    )


for _target in ("cpu", "cuda"):
    variant(like, _target)(_compiled_like)
    variant(select, _target)(lambda *_: lambda condition, a, b: a if condition else b)


@rule
def sigmoid(x: Any) -> Any:
    """``1 / (1 + exp(-x))``, which overflows nowhere. It also runs on arrays and Variables."""
    small, one = exp(select(x >= 0, -x, x)), like(x, 1)
    return select(x >= 0, one, small) / (one + small)


@intrinsic
def _float_to_bits(context: Any, x: Any) -> Any:
    return types.int32(types.float32), lambda c, b, s, a: b.bitcast(a[0], ir.IntType(32))


@intrinsic
def _bits_to_float(context: Any, x: Any) -> Any:
    return types.float32(types.int32), lambda c, b, s, a: b.bitcast(a[0], ir.FloatType())


# The C library's exp and log are calls, which stop a loop from vectorizing. For float32 these
# branch-free series take their place; both are within 2 units in the last place.
_LN2_HIGH = f32(0.693359375)  # few enough bits that its product with an exponent is exact
_LN2_LOW = f32(math.log(2) - 0.693359375)
_ROUNDER = f32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@rule(fastmath=FUSE)
def _exp32(x: Any) -> Any:
    x = f32(-104) if x < f32(-104) else x
    x = f32(89) if x > f32(89) else x
    shifted = x * f32(1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    # Scaled by 2**n in two halves, so that overflow and gradual underflow come out right.
    whole = i32(_float_to_bits(shifted) - _float_to_bits(_ROUNDER))
    half = i32(whole >> 1)
    return (
        series
        * _bits_to_float(i32((half + 127) << 23))
        * _bits_to_float(i32((whole - half + 127) << 23))
    )


@rule(fastmath=FUSE)
def _log32(x: Any) -> Any:
    tiny = x < f32(2.0**-126)
    bits = _float_to_bits(x * f32(2.0**23) if tiny else x)
    exponent = i32(i32(bits - _float_to_bits(f32(math.sqrt(0.5)))) >> 23)
    m = _bits_to_float(i32(bits - (exponent << 23)))  # in [sqrt(1/2), sqrt(2))
    n = f32(exponent) - (f32(23) if tiny else f32(0))
    s = (m - f32(1)) / (m + f32(1))  # log(m) = 2 atanh(s)
    z = s * s
    tail = z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9))))
    result = n * _LN2_HIGH + (f32(2) * s + (s * tail + n * _LN2_LOW))
    result = result if x < f32(np.inf) else x
    result = f32(-np.inf) if x == f32(0) else result
    return f32(np.nan) if x < f32(0) else result


@rule
def _log1p32(x: Any) -> Any:
    u = f32(1) + x
    lost = (x - (u - f32(1))) / u  # what rounding 1 + x took away; NaN at -1 and infinity
    return _log32(u) + (lost if abs(lost) < f32(1) else f32(0))


@variant(exp, "cpu")
def _exp_cpu(x: Any) -> Any:
    return (lambda x: _exp32(x)) if x == types.float32 else (lambda x: math.exp(x))


@variant(log, "cpu")
def _log_cpu(x: Any) -> Any:
    return (lambda x: _log32(x)) if x == types.float32 else (lambda x: math.log(x))


@variant(log1p, "cpu")
def _log1p_cpu(x: Any) -> Any:
    return (lambda x: _log1p32(x)) if x == types.float32 else (lambda x: math.log1p(x))


@rule
def rounded_product(a: Any, b: Any) -> Any:
    """``a * b``, rounded before any addition that follows.

    CUDA would fuse the two, and a comparison of the result could then differ from the CPU's.
    """
    return a * b


@variant(rounded_product, "cuda")
def _rounded_product_cuda(a: Any, b: Any) -> Any:
    if a == types.float32 and b == types.float32:
        return lambda a, b: cuda.libdevice.fmul_rn(a, b)
    return lambda a, b: cuda.libdevice.dmul_rn(np.float64(a), np.float64(b))


@rule(fastmath=REORDER)
def plus(total: Any, x: Any) -> Any:
    """An addition that a loop may reorder."""
    return total + x


@intrinsic
def _ordered_max(context: Any, a: Any, b: Any) -> Any:
    """The maximum of two floats that are not NaN; only with that promise is it a reduction."""
    wide = context.unify_types(a, b)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(">", *args, flags=flags), *args, flags=flags)

    return wide(wide, wide), build


@rule
def larger(top: Any, x: Any) -> Any:
    """The maximum of `top`, which is not NaN, and `x`, which is passed over if it is."""
    return x if x > top else top


@variant(larger, "cpu")
def _larger_cpu(top: Any, x: Any) -> Any:
    lowest = np.float32(-np.inf)
    return lambda top, x: _ordered_max(top, x if x > lowest else lowest)


@intrinsic
def _ctpop(context: Any, x: Any) -> Any:
    return types.int64(types.uint64), lambda c, b, s, a: b.ctpop(a[0])


@intrinsic
def _cttz(context: Any, x: Any) -> Any:
    return types.int64(types.uint64), lambda c, b, s, a: b.cttz(a[0], ir.IntType(1)(0))


@rule
def popcount(word: Any) -> int:
    """The number of set bits in an unsigned `word`."""
    return int(word).bit_count()


@rule
def lowest_bit(word: Any) -> int:
    """The position of the lowest set bit of an unsigned `word`, which must not be 0."""
    return (int(word) & -int(word)).bit_length() - 1


variant(popcount, "cpu")(lambda _: lambda word: _ctpop(np.uint64(word)))
variant(popcount, "cuda")(lambda _: lambda word: np.int64(cuda.popc(word)))
variant(lowest_bit, "cpu")(lambda _: lambda word: _cttz(np.uint64(word)))
variant(lowest_bit, "cuda")(lambda _: lambda word: np.int64(cuda.ffs(word)) - 1)


@rule
def masked(weight: float, value: float) -> float:
    """``weight * value``, where a weight of 0 also hides an infinite or NaN value."""
    return weight * select(
        (weight != 0) | (abs(value) < like(value, math.inf)), value, like(value, 0)
    )


@rule
def clamp(x: Any, low: Any, high: Any) -> Any:
    return select(x < low, low, select(x > high, high, x))  # NaN passes through


@rule
def itself(x: Any) -> Any:
    return x
