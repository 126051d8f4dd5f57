"""Argument checks. Each error names the argument, what was expected and what came."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from jitops._core.tracers import has_tangent, is_jax_tracer, is_tensor

T = TypeVar("T")


def as_int(name: str, value: Any, *, minimum: int | None = None, maximum: int = 2**63 - 1) -> int:
    """`value` as a Python int that fits a kernel's 64 bits."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    minimum = -(2**63) if minimum is None else minimum
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return value


def item_of(value: Any) -> Any:
    """The number in an array without axes, unless torch or JAX follows it; else `value` itself."""
    if getattr(value, "shape", None) != () or getattr(value, "requires_grad", False):
        return value
    if is_jax_tracer(value) or (is_tensor(value) and has_tangent(value)):
        return value
    # An option gets no gradient, which a Variable's `float` objects to, and its `item` does not.
    return float(value) if getattr(value, "_source", None) else value.item()


def as_real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a Python float in ``[low, high]``, which NaN never is."""
    if type(value) is int:
        value = float(value)
    elif type(value) is not float:
        number = item_of(value)
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a real number, got {value!r}")
        value = float(number)
    if not low <= value <= high:
        expected = "a number" if (low, high) == (-math.inf, math.inf) else f"in [{low:g}, {high:g}]"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return value


def as_finite(name: str, value: Any, low: float = -math.inf) -> float:
    """`value` as a finite Python float of at least `low`."""
    number = as_real(name, value, low)
    if math.isinf(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def as_positive(name: str, value: Any) -> float:
    """`value` as a finite Python float above zero."""
    number = as_finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, got {number}")
    return number


def as_bool(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    if (type(value) is str or isinstance(value, str | numbers.Number | None)) and value in choices:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def as_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    """One axis of an array with `ndim` dimensions, counted from 0."""
    if type(axis) is not int:
        axis = as_int(name, axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(
            f"{name} must be in [{-ndim}, {ndim}) for an array of {ndim} dimensions, got {axis}"
        )
    return axis % ndim


def as_axes(axis: Any, ndim: int, name: str = "axis") -> tuple[int, ...]:
    """None (all axes), an axis or a sequence of axes, as a sorted tuple counted from 0."""
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    if axis is None:
        return tuple(range(ndim))
    if not isinstance(axis, tuple | list | range) and getattr(axis, "ndim", 0) != 1:
        return (as_axis(axis, ndim, name),)
    axes = sorted([as_axis(each, ndim, name) for each in axis])
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name} must not repeat an axis, got {axis}")
    return tuple(axes)


def require_integers(name: str, x: Any) -> None:
    """Refuse an array that does not hold integers. An empty one passes: ``[]`` is float64."""
    if x.dtype.kind not in "iu" and x.size:
        raise TypeError(f"{name} must hold integers, got dtype {x.dtype}")


def require_last_axis(name: str, x: Any, minimum: int = 0) -> None:
    """Refuse an array with no last axis, or one shorter than `minimum`."""
    if x.ndim == 0 or x.shape[-1] < minimum:
        length = f" of length at least {minimum}" if minimum else ""
        raise ValueError(f"{name} must have a last axis{length}, got shape {x.shape}")


def require_shape(name: str, x: Any, shape: tuple[int, ...], source: str) -> None:
    """Refuse an array that lacks the `shape` of `source`."""
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape of {source}, {shape}, got {x.shape}")


def refuse_where(
    name: str, values: Any, bad: Any, expected: str, error: type[Exception] = ValueError
) -> None:
    """Raise for the first of `values` where `bad` is set. This waits for the GPU."""
    if bad.any():
        position = tuple(map(int, np.unravel_index(int(bad.argmax()), bad.shape)))
        where = f" at {position}" if position else ""
        raise error(f"{name} must {expected}, got {values[position].item()}{where}")


def require_broadcast(name: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    """Refuse a `shape` that does not broadcast to `target`."""
    if shape != target[len(target) - len(shape) :] and (
        len(shape) > len(target)
        or any(n not in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))
    ):
        raise ValueError(f"{name} must broadcast to shape {target}, got shape {shape}")


def common_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the named shapes broadcast to."""
    distinct = set(shapes.values()) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*distinct)
    except ValueError:
        got = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"the arguments must broadcast together, got {got}") from None
