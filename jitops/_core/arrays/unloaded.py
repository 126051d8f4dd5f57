"""Arrays that are not in memory, and what an op in memory does about them.

No library is imported here until one of its arrays has arrived.
"""

from __future__ import annotations

import importlib
import itertools
import math
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import NOT_ARRAYS, kind_of
from jitops._core.devices import CPU, total_memory

_PLAIN = NOT_ARRAYS | {list, tuple, np.ndarray}
OPEN_NETCDF = "open the file with xarray.open_dataset, and pass its variable to jitops.dask"
_OURS = ("jitops.", "torch._dynamo.")


def is_dask(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_labelled(x: object) -> bool:
    """Whether `x` is one of xarray's arrays."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(x, (xarray.DataArray, xarray.Variable))


def is_lazy(x: Any) -> bool:
    """Whether `x` is a Dask array, or a DataArray of one."""
    return is_dask(x) or (is_labelled(x) and x.chunks is not None)


def is_stored(x: Any) -> bool:
    """Whether `x` reads a file when it is indexed, as Zarr's, h5py's and nibabel's arrays do."""
    if is_labelled(x):  # xarray has no public test for an array that it has yet to read
        return x.chunks is None and not getattr(getattr(x, "variable", x), "_in_memory", False)
    return not is_dask(x) and (
        (hasattr(type(x), "chunks") and hasattr(x, "shape") and hasattr(x, "dtype"))
        or getattr(type(x), "is_proxy", None) is not None
    )


def is_netcdf(x: object) -> bool:
    """Whether `x` is a bare netCDF4 variable. It may have a mask, and is not thread-safe."""
    return isinstance(x, getattr(sys.modules.get("netCDF4"), "Variable", ()))


def mapping_of(x: Any) -> Any:
    """The whole memory map that a NumPy array without a mask is a view of, or None."""
    if type(x) not in (np.ndarray, np.memmap):
        return None
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x if isinstance(x, np.memmap) and x.base is not None else None


def _size(x: Any) -> int:
    """In bytes. A length that Dask does not know counts as 0."""
    return math.prod(n if n == n else 0 for n in x.shape) * getattr(x.dtype, "itemsize", 1)


def exceeds_memory(x: Any) -> bool:
    """Whether `x` is still to be read or computed, and could not be held."""
    return (is_lazy(x) or is_stored(x)) and _size(x) > total_memory(CPU)


def held_in(rows: Sequence[Any]) -> list[Any]:
    """The arrays in nested lists that are not in memory."""
    found = []
    while rows:
        if not (types := set(map(type, rows))) <= _PLAIN:
            found += [x for x in rows if is_lazy(x) or is_stored(x) or is_netcdf(x)]
        if types.isdisjoint((list, tuple)):
            break
        lists = [x for x in rows if isinstance(x, list | tuple) and x]
        if lists and type(lists[0][0]) in NOT_ARRAYS and "dask.array" not in sys.modules:
            break  # beside numbers there can only be the results of Dask's reductions
        rows = list(itertools.chain.from_iterable(lists))
    return found


def _advice(op: str, otherwise: str = "call .compute() first") -> str:
    """Name the lazy version of an `op`, if there is one."""
    try:
        names = importlib.import_module("jitops.dask").__all__
    except ImportError:
        names = ()
    return f"use jitops.dask.{op}, or {otherwise}" if op in names else otherwise


def dask_refusal(op: str) -> TypeError:
    return TypeError(f"must be in memory, got a Dask array: {_advice(op)}")


def depth_of_caller() -> int:
    """The ``stacklevel`` of the first frame outside this package, and torch's wrappers of it."""
    frames = traceback.walk_stack(sys._getframe(1))
    modules = (frame.f_globals.get("__name__", "jitops") for frame, _ in frames)
    ours = itertools.takewhile(lambda name: f"{name}.".startswith(_OURS), modules)
    return 1 + len(list(ours))


def require_room(value: Any, op: str) -> list[Any]:
    """Refuse a `value` that would not fit once loaded; return the arrays in it that need loading.

    Like those of `Kind`'s methods, the error reads on from the argument's name.
    """
    found = held_in(value if isinstance(value, list | tuple) else [value])
    if found and (size := sum(map(_size, found))) > total_memory(CPU):
        library = type(found[0]).__module__.partition(".")[0]
        raise TypeError(
            f"must fit in memory, which has {total_memory(CPU) / 2**30:,.1f} GiB, got "
            f"{size / 2**30:,.1f} GiB in {library}'s {type(found[0]).__name__}: "
            + (OPEN_NETCDF if is_netcdf(found[0]) else _advice(op, "pass a part of it"))
        )
    return found


def before_loading(value: Any, name: str, op: str) -> None:
    """Refuse a `value` that would not fit once loaded, and warn if Dask is to compute it."""
    if lazy := [x for x in require_room(value, op) if is_lazy(x)]:
        for x in filter(is_dask, lazy):
            kind_of(sys.modules["dask.array"].utils.meta_from_array(x))  # refuses masked chunks
        warnings.warn(
            f"{name} is a {type(value).__name__} that holds a Dask array, which is now computed "
            f"whole: {_advice(op)}",
            stacklevel=depth_of_caller(),
        )
