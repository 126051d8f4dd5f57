"""Exponentials and their sums, safe from overflow, in forms that the CPU vectorizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.compile import FUSE, rule, variant
from jitops._core.rules.scalar import exp, log

f32, f64 = np.float32, np.float64


@intrinsic
def _power_of_two(context: Any, x: Any) -> Any:
    """The float whose exponent field is the low bits of `x`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(x.bitwidth)
        fraction_bits = word(23 if x.bitwidth == 32 else 52)
        return builder.bitcast(
            builder.shl(builder.bitcast(args[0], word), fraction_bits), args[0].type
        )

    return x(x), build


def _decay_series(real: Any, degree: int, ln2_high: float, ln2_low: float) -> Any:
    info = np.finfo(real)
    floor = real((info.minexp - 1) * math.log(2))  # rounds to an exponent field of 0, the float 0
    rounder = real(1.5 * 2**info.nmant + info.maxexp - 1)  # leaves that field in the low bits
    log2_e, high, low = real(1 / math.log(2)), real(ln2_high), real(ln2_low)
    factors = np.array([1 / math.factorial(k) for k in range(degree, -1, -1)], real)

    @rule(fastmath=FUSE)
    def series(x: Any) -> Any:
        x = floor if x < floor else x
        shifted = x * log2_e + rounder
        n = shifted - rounder
        r = x - n * high - n * low
        square, odd, even = r * r, factors[0], factors[1]
        for k in range(2, degree - 1, 2):  # two short chains of dependent steps, not one long one
            odd, even = odd * square + factors[k], even * square + factors[k + 1]
        return ((odd * r + even) * square + r + factors[degree]) * _power_of_two(shifted)

    return series


_decay32 = _decay_series(np.float32, 7, 0.693359375, math.log(2) - 0.693359375)
_decay64 = _decay_series(np.float64, 13, 0.6931471803691238, 1.9082149292705877e-10)


@rule
def decay(x: Any) -> Any:
    """``exp(x)`` for ``x <= 0``. On the CPU a result below the normal floats may be 0."""
    return exp(x)


@variant(decay, "cpu")
def _decay_cpu(x: Any) -> Any:
    return (lambda x: _decay32(x)) if x == types.float32 else (lambda x: _decay64(x))


@rule
def below(x: Any, top: Any) -> Any:
    """``x - top``, where `top` is the group's maximum: 0 at inf, and -inf for a masked entry."""
    top = top if top > f32(-np.inf) else f32(0)
    return f32(0) if x == top else x - top


@rule
def inverse(total: Any) -> Any:
    """What turns exponentials into probabilities; 0 for a group that is masked throughout."""
    return f64(0) if total == 0 else 1 / f64(total)


@rule
def log_total(total: Any) -> Any:
    """What turns differences into log-probabilities; those of a masked group stay -inf."""
    return f64(0) if total == 0 else log(f64(total))


@rule
def probability(x: Any, top: Any, factor: Any) -> Any:
    return decay(below(x, top)) * factor


@rule
def log_probability(x: Any, top: Any, logarithm: Any) -> Any:
    return below(x, top) - logarithm


@rule
def joined_exponentials(a: Any, b: Any) -> Any:
    """The sum of two pairs (top, total), each of which stands for ``total * exp(top)``."""
    factor = decay(f32(0) if a[0] == b[0] else -abs(a[0] - b[0]))
    return (a[0], a[1] + b[1] * factor) if a[0] >= b[0] else (b[0], a[1] * factor + b[1])
