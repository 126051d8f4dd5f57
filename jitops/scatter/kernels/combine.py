"""The combine rules: the parameter of every scatter kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.jit.compile import rule


@rule
def _nan_or_zero(x: Any) -> Any:
    """Subtracting it spreads NaN. Selecting NaN instead would compile to a slow masked store."""
    return x if x != x else type(x)(0)


@rule
def _smaller(a: Any, b: Any) -> Any:
    return (b if b < a else a) - _nan_or_zero(b)


@rule
def _larger(a: Any, b: Any) -> Any:
    return (b if b > a else a) - _nan_or_zero(b)


@rule
def _second(a: Any, b: Any) -> Any:
    return b


class Combine:
    """How updates meet a slot: ``apply(slot, update)``.

    Updates may first be joined by the associative rule `among`: subtracting two is subtracting
    their sum.
    """

    def __init__(self, apply: Callable[[Any, Any], Any], among: Combine | None = None) -> None:
        self.apply, self.among = apply, among or self


ASSIGN, ADD, MUL, MIN, MAX = map(Combine, (_second, operator.add, operator.mul, _smaller, _larger))
SUB, DIV = Combine(operator.sub, ADD), Combine(operator.truediv, MUL)

ON_BOOLEANS = {ASSIGN: ASSIGN, ADD: MAX, MUL: MIN, MIN: MIN, MAX: MAX}
"""The rule that does the same to booleans held as bytes: a sum is "or", a product is "and"."""


@functools.cache
def identity(combine: Combine, dtype: np.dtype[Any]) -> Any:
    """The update that changes nothing, as a scalar of `dtype`."""
    if combine not in (MIN, MAX):
        return dtype.type(combine.among is MUL)
    if dtype.kind == "f":
        return dtype.type(np.inf if combine is MIN else -np.inf)
    if dtype.kind == "b":
        return np.bool_(combine is MIN)
    return dtype.type(np.iinfo(dtype).max if combine is MIN else np.iinfo(dtype).min)


@functools.cache
def accumulator(combine: Combine, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which results of `dtype` are built up, so that they are rounded only once."""
    return np.dtype(np.float64) if dtype.kind == "f" and combine.among in (ADD, MUL) else dtype
