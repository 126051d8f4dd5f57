"""NumPy arrays from lists, tables and other wrappers, with no mask or digit lost on the way.

Like those of `Kind`'s methods, the errors read on from the argument's name.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import NOT_ARRAYS, TORCH, Array, kind_of, require_unmasked
from jitops._core.arrays.unloaded import before_loading, is_lazy, is_stored

_UNWRAPPED = NOT_ARRAYS | {list, tuple, np.ndarray}
_NUMBERS = frozenset({bool, int, float, np.int64, np.uint64, np.float32, np.float64})
_EXACT = 2**53  # float64 holds every integer up to here


class WrittenOut:
    """Integers given as a Python list, which have no dtype to wrap in."""

    def __init__(self, host: np.ndarray, array: Array) -> None:
        self.array, self.shape, self.ndim = array, host.shape, host.ndim
        self.ends = int(host.min()), int(host.max())


def to_numpy(value: Any, name: str = "an argument", op: str = "") -> np.ndarray:
    """`name` and `op` are for what is said about a `value` that is not in memory."""
    if type(value) in _NUMBERS or (type(value) is list and _NUMBERS.issuperset(map(type, value))):
        return np.asarray(value)
    if type(value) not in NOT_ARRAYS:
        before_loading(value, name, op)
    try:
        array = np.asanyarray(value)  # `asarray` would drop the mask of a netCDF variable
    except (TypeError, RuntimeError, np.ma.MaskError) as error:
        raise TypeError(f"must be an array or a list of numbers: {error}") from None
    except ValueError as error:
        raise ValueError(f"must be rectangular: {error}") from None
    if type(value) is list or isinstance(value, Sequence):
        _check_items(value, array)
    elif type(value) not in NOT_ARRAYS:
        require_unmasked(array)
        array = _of_table(value, array)
    return np.asarray(array)


def _check_items(rows: Sequence[Any], array: np.ndarray) -> None:
    """NumPy has taken the bare data from the arrays in `rows`, and made `array` of them."""
    for depth in range(array.ndim):
        if depth:
            # Among plain numbers there is at most `np.ma.masked`, which has become NaN.
            if depth == array.ndim - 1 and _starts_plainly(rows) and not (array != array).any():
                return
            rows = list(itertools.chain.from_iterable(rows))
        if not (types := set(map(type, rows))) <= _UNWRAPPED:
            for item in rows:
                _check_item(item)
        if not types <= {list, tuple}:
            rows = [] if types <= NOT_ARRAYS else [x for x in rows if isinstance(x, list | tuple)]


def _starts_plainly(rows: Sequence[Any]) -> bool:
    return {type(row[0]) for row in rows if row} <= {bool, int, float}


def _check_item(item: Any) -> None:
    if isinstance(item, np.ndarray):
        require_unmasked(item)
    elif is_lazy(item) or is_stored(item):  # it has no mask, and is not worth loading again
        return
    elif (kind := kind_of(item)) is TORCH and TORCH.needs_grad(item):
        raise TypeError("must not be a list of tensors with tangents: join them with torch.stack")
    elif kind is None and hasattr(item, "shape") and type(item) not in NOT_ARRAYS:
        to_numpy(item)


def _of_table(table: Any, array: np.ndarray) -> np.ndarray:
    """Mend or refuse what pandas, Polars or Arrow have made of columns that can lack values."""
    pandas = sys.modules.get("pandas")
    is_frame = pandas and isinstance(table, pandas.DataFrame)
    if is_frame and not all(isinstance(dtype, np.dtype) for dtype in table.dtypes):
        columns = [to_numpy(column) for _, column in table.items()]
        if all(column.dtype.kind in "biuf" for column in columns):
            return np.stack(columns, axis=1)
    declared = str(getattr(table, "dtype", None) or getattr(table, "type", "")).lower()
    if array.dtype == object and declared.startswith("bool"):
        raise TypeError("must have no missing values among its booleans: fill or drop them")
    if array.dtype.kind == "f" and declared.startswith(("int", "uint")):
        if (abs(array) >= _EXACT).any():
            raise TypeError(
                "must have no missing values among integers that float64 would round: fill or "
                "drop them, or convert the column to floats"
            )
    return array
