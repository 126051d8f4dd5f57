"""Checks on the values that are written into an array."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from jitops._core.arrays.adoption import WrittenOut
from jitops._core.arrays.allocation import filled
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array
from jitops._core.checks import item_of, require_broadcast

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}
_NEEDED = {"b": "booleans", "i": "integers", "u": "integers"}
_LARGEST_HALF = 65504


def as_element(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    """The number `value` as a scalar of `dtype`. Only a float dtype may round it."""
    if type(value) not in (int, float):
        value = item_of(value)
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        if dtype.kind == "f" and abs(value) > _LARGEST_HALF:
            with np.errstate(over="ignore"):
                return dtype.type(value)
        element = dtype.type(value)
        if dtype.kind == "f" or element.item() == value:
            return element
    except (OverflowError, ValueError):
        pass
    raise ValueError(f"{name} must be a value that {dtype} can hold, got {value!r}")


def as_values(
    name: str, values: Any, like: Array, shape: tuple[int, ...], dtype: Any, modular: bool = False
) -> Array:
    """`values`, a number or an array that broadcasts to `shape`, as an array of `dtype`.

    Integers in a list must fit it. For `modular` arithmetic their size must, whatever their sign.
    """
    if type(values) is WrittenOut:
        for end in values.ends if dtype.kind in "iu" else ():
            if not (modular and abs(end) < 256**dtype.itemsize):
                as_element(name, end, dtype)
        values = values.array
    if type(values) in (bool, int, float):
        return filled(like, (), as_element(name, values, dtype), dtype)
    require_broadcast(name, values.shape, shape)
    if values.dtype == dtype:
        return values
    if _RANK[values.dtype.kind] > _RANK[dtype.kind] and values.size:
        raise TypeError(
            f"{name} must hold {_NEEDED[dtype.kind]} to go into an array of {dtype}, "
            f"got dtype {values.dtype}"
        )
    return rounded(values, dtype)


def rounded(x: Array, dtype: Any) -> Array:
    """`x` in `dtype`. As in a kernel, a float that does not fit becomes infinite quietly."""
    if x.dtype == dtype:
        return x
    with np.errstate(over="ignore"):
        return cast(x, dtype)
