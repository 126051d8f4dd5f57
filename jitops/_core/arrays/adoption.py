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

_EXACT = 2**53  # float64 holds every integer up to here


class WrittenOut:
    """Integers given as a Python list, which have no dtype to wrap in."""

    def __init__(self, host: np.ndarray, array: Array) -> None:
        self.array, self.shape, self.ndim = array, host.shape, host.ndim
        self.ends = int(host.min()), int(host.max())


def to_numpy(value: Any) -> np.ndarray:
    try:
        array = np.asanyarray(value)  # `asarray` would drop the mask of a netCDF variable
    except (TypeError, RuntimeError, np.ma.MaskError) as error:
        raise TypeError(f"must be an array or a list of numbers: {error}") from None
    except ValueError as error:
        raise ValueError(f"must be rectangular: {error}") from None
    if isinstance(value, Sequence):
        _check_items(value, array.ndim)
    elif type(value) not in NOT_ARRAYS:
        require_unmasked(array)
        array = _of_table(value, array)
    return np.asarray(array)


def _check_items(rows: Sequence[Any], depth: int) -> None:
    """NumPy takes the bare data from the arrays in a list. `depth` is how far lists may nest."""
    for _ in range(depth):
        if (types := set(map(type, rows))) <= NOT_ARRAYS:
            return
        if not types <= {list, tuple}:
            if types != {np.ndarray}:
                for item in rows:
                    _check_item(item)
            rows = [row for row in rows if isinstance(row, list | tuple)]
        rows = list(itertools.chain.from_iterable(rows))


def _check_item(item: Any) -> None:
    if isinstance(item, np.ndarray):
        require_unmasked(item)
    elif kind_of(item) is TORCH and TORCH.needs_grad(item):
        raise TypeError("must not be a list of tensors with tangents: join them with torch.stack")
    elif kind_of(item) is None and hasattr(item, "shape") and type(item) not in NOT_ARRAYS:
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
