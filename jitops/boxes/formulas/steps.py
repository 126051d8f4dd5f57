"""The steps that box formulas are written in.

Compiled, each is an instruction or two on scalars. Called from Python it takes whole arrays and
Variables too, so one formula gives both the kernel and, through the tape, its gradients. All of
them round alike on the CPU and on CUDA.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from jitops._core.jit.compile import rule, variant
from jitops._core.rules.scalar import like, rounded_product, select, sqrt

# To a type checker, what kernels cast with these stays a plain integer.
i64: Any = np.int64
u64: Any = np.uint64


def compile_as(of: Any, body: Callable[..., Any], *targets: str) -> None:
    """Make `body` what kernels run for the rule `of`."""
    for target in targets or ("cpu", "cuda"):
        variant(of, target)(lambda *_: body)


@rule
def real(x: Any) -> Any:
    """A float as it is, an integer as float64."""
    return x if isinstance(x, np.floating) else float(x)


@rule
def widened(x: Any) -> Any:
    return x.astype(np.float64)


@rule
def lesser(a: Any, b: Any) -> Any:
    return np.minimum(a, b)


@rule
def greater(a: Any, b: Any) -> Any:
    return np.maximum(a, b)


@rule
def ratio(a: Any, b: Any) -> Any:
    """``a / b``, or 0 with no gradient where `b` is 0."""
    return select(b == 0, like(a, 0), a / select(b == 0, like(b, 1), b))


@rule
def angle(y: Any, x: Any) -> Any:
    """``arctan2(y, x)`` for arguments that are not negative; 0 if both are 0."""
    return np.arctan2(y, select((x == 0) & (y == 0), like(x, 1), x))


def _angle_by_series(y: Any, x: Any) -> Any:
    # The devices' own arctangents differ in the last bit, and are calls that do not vectorize.
    one = like(x, 1)
    t = ratio(lesser(y, x), greater(y, x))
    t = t / (one + sqrt(one + rounded_product(t, t)))
    t = t / (one + sqrt(one + rounded_product(t, t)))  # the tangent of a quarter of the angle
    series = like(x, 0)
    for odd in range(21, 0, -2):
        series = one / like(x, odd) - rounded_product(t * t, series)
    small = rounded_product(like(x, 4) * t, series)
    return like(x, math.pi / 2) - small if y > x else small


def _real_compiled(x: Any) -> Any:
    return (lambda x: x) if isinstance(x, types.Float) else (lambda x: np.float64(x))


compile_as(widened, lambda x: np.float64(x))
compile_as(lesser, lambda a, b: a if a < b else b)
compile_as(greater, lambda a, b: a if a > b else b)
compile_as(angle, _angle_by_series)
compile_as(ratio, lambda a, b: type(a)(0) if b == 0 else a / b, "cpu")
# Most pairs of boxes do not meet, and a GPU's exact division is a subroutine worth skipping.
compile_as(ratio, lambda a, b: type(a)(0) if b == 0 or (a == 0 and b > 0) else a / b, "cuda")
variant(real, "cpu")(_real_compiled)
variant(real, "cuda")(_real_compiled)


@rule
def positive(x: Any) -> Any:
    """`x`, or 0 where it is negative."""
    zero = like(x, 0)
    return select(x < zero, zero, x)
