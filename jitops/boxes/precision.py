"""What depends on an argument's half precision, which an op's body sees only widened to float32.

These steps come before `op` has widened anything. They read nothing but dtypes, so any tracer
can follow them.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jitops._core.calls.declarations import Values

F = TypeVar("F", bound=Callable[..., Any])

# The bits of a significand, the exponent of the smallest step, and the largest value.
_HALVES = {"float16": (11, -24, 65504.0), "bfloat16": (8, -133, 255 * 2.0**120)}
_REAL: Any = numbers.Real
_NUMERIC = ("float", "bfloat", "int", "uint")


def _dtype_name(x: Any) -> str:
    dtype = getattr(x, "dtype", None)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _half_of(x: Any) -> str | None:
    if getattr(getattr(x, "dtype", None), "itemsize", 0) != 2:
        return None
    return name if (name := _dtype_name(x)) in _HALVES else None


def _widened(x: Any) -> Any:
    return x.float() if hasattr(x, "float") else x.astype("float32")


def _narrowed(x: Any, half: str) -> Any:
    if hasattr(x, "to"):
        return x.half() if half == "float16" else x.bfloat16()
    return x.astype(half)


def _rounded(number: Any, half: str) -> Any:
    """To the nearest value of that dtype. What is no finite number is left for the op to judge."""
    if not isinstance(number, _REAL):
        if getattr(number, "shape", None) != () or not _dtype_name(number).startswith(_NUMERIC):
            return number
        if hasattr(number, "to") or hasattr(number, "aval"):  # torch's or JAX's, so maybe traced
            return _widened(_narrowed(number, half))
        number = number.item()
    if isinstance(number, bool) or not abs(number) < 1e300:
        return number
    bits, smallest, largest = _HALVES[half]
    step = 2.0 ** max(math.frexp(number)[1] - bits, smallest)
    nearest = round(float(number) / step) * step
    return nearest if abs(nearest) <= largest else nearest * math.inf


def rounds(threshold: str, like: str) -> Callable[[Values], Values]:
    """An op's `prepare`: round `threshold` to the half precision of `like`, if it has it."""

    def rounding(values: Values) -> Values:
        if values[threshold] is not None and (half := _half_of(values[like])):
            values[threshold] = _rounded(values[threshold], half)
        return values

    return rounding


def promotes(function: F) -> F:
    """Give the result the wider dtype of the op's first two arrays, whichever of them comes first.

    Integers do not widen it, and the two kinds of half precision together give float32.
    """
    first, second = list(inspect.signature(function).parameters)[:2]

    @functools.wraps(function)
    def promoting(*args: Any, **options: Any) -> Any:
        a = args[0] if args else options.get(first)
        b = args[1] if len(args) > 1 else options.get(second)
        if (own := _half_of(a)) == (other := _half_of(b)):
            return function(*args, **options)
        if own and "float" in _dtype_name(b):
            if args:
                return function(_widened(a), *args[1:], **options)
            return function(**options | {first: _widened(a)})
        result = function(*args, **options)
        if other is None or own or "float" in _dtype_name(a):
            return result
        return _narrowed(result, other)

    return cast(F, promoting)


def _in_one_precision(arrays: Any) -> tuple[Any, str | None]:
    """The arrays with all or none in one half precision, and that. ``[]`` does not count."""
    if not isinstance(arrays, list | tuple):
        return arrays, _half_of(arrays)
    halves = {_half_of(x) for x in arrays if not (isinstance(x, list | tuple) and len(x) == 0)}
    if len(halves) <= 1:
        return arrays, halves.pop() if halves else None
    return [_widened(x) if _half_of(x) else x for x in arrays], None


def across_models(values: Values) -> Values:
    """The `prepare` that does the work of `promotes` and `rounds` for lists of boxes and scores."""
    values["boxes_list"] = _in_one_precision(values["boxes_list"])[0]
    values["scores_list"], half = _in_one_precision(values["scores_list"])
    if half:
        values["score_threshold"] = _rounded(values["score_threshold"], half)
    return values
