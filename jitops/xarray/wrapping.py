"""From an op on arrays to the same op on DataArrays."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from jitops._core.arrays.unloaded import exceeds_memory, is_labelled, is_lazy
from jitops._core.calls.dimensions import Values, by_name, positions
from jitops._core.checks import as_axis
from jitops.xarray import results
from jitops.xarray.arguments import by_position, check_arrays, chosen_dims
from jitops.xarray.results import SEGMENT, Call

Finish = Callable[[Any, Call], Any]
_RETURNS: dict[Finish, str] = {
    results.image: "The result is a DataArray like `{first}`.",
    results.image_and_list: "The labels are a DataArray like `{first}`; ``old`` is a plain array.",
    results.labels_and_count: "Both results are DataArrays. The count has the batch's dimensions.",
    results.distances: "The result is a DataArray. Indices have a first dimension ``axis``.",
    results.reduced: "The results are DataArrays of the dimensions that remain.",
    results.segments: "The result has a dimension ``segment`` in place of those of `segment_ids`.",
    results.table: "The result is a dict of plain columns, headed by dimensions and channels.",
    results.plain: "The result is that of the op, as its length depends on the data.",
}


def _run(function: Any, values: Values, arrays: tuple[str, ...]) -> Any:
    """Call `function`, or its lazy version if an array calls for that."""
    name = function.__name__
    if waiting := [key for key in arrays if is_lazy(values[key]) or exceeds_memory(values[key])]:
        lazy = importlib.import_module("jitops.dask")
        if name not in lazy.__all__:
            raise TypeError(
                f"{waiting[0]} must be in memory, as {name} has no exact version for chunks, got "
                "a lazy array: call .compute() first, on one image at a time if need be"
            )
        return getattr(lazy, name)(**values)
    values = by_name(values, arrays, name)
    return function(**{key: x.data if is_labelled(x) else x for key, x in values.items()})


def _along_segments(values: Values, first: xr.DataArray) -> Call:
    """The call with the dimensions of the ids side by side in the data, from its ``axis`` on."""
    ids, axis = values["segment_ids"], positions("axis", values["axis"], first.dims, "data")
    if axis is None and isinstance(ids, xr.DataArray) and ids.ndim:
        dims = tuple(dim for dim in first.dims if dim in ids.dims)
        axis = first.dims.index(dims[0])
        first = first.transpose(*first.dims[:axis], *dims, ...)
    else:
        axis = as_axis(axis or 0, first.ndim or 1)
        dims = first.dims[axis : axis + np.ndim(ids)]
    return Call(first, dims, values | {"data": first, "axis": axis})


def labelled(function: Any, finish: Finish, *arrays: str) -> Callable[..., Any]:
    """The op `function` for DataArrays, which are its arguments called `arrays`."""
    signature, segmented = inspect.signature(function), "segment_ids" in arrays
    parameters = [
        p.replace(annotation=p.empty, default=None if segmented and name == "axis" else p.default)
        for name, p in signature.parameters.items()
        if name != "out"
    ]
    signature = inspect.Signature(parameters)

    def public(*args: Any, **options: Any) -> Any:
        (bound := signature.bind(*args, **options)).apply_defaults()
        values, first = bound.arguments, check_arrays(bound.arguments, arrays)
        if not segmented:
            dims = chosen_dims(values, first, arrays[0])
            call = Call(first, dims, by_position(values, first, dims))
            return finish(_run(function, call.values, arrays), call)
        call = _along_segments(values, first)
        if finish is results.image:
            return finish(_run(function, call.values, arrays), call).transpose(*first.dims)
        if SEGMENT in call.others:
            raise ValueError(
                f"data must leave the dimension name {SEGMENT!r} to the result, got {first.dims}: "
                "use .rename"
            )
        return finish(_run(function, call.values, arrays), call)

    public.__name__ = public.__qualname__ = function.__name__
    public.__signature__ = signature  # type: ignore[attr-defined]
    public.__doc__ = f"Call `jitops.{function.__name__}` on DataArrays.\n\n" + _RETURNS[
        finish
    ].format(first=arrays[0])
    return public
