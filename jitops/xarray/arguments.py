"""Checking DataArrays against each other, and options that are given by dimension."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jitops._core.calls.dimensions import AXIS_OPTIONS, Dims, Values, positions
from jitops._core.checks import as_axes, as_axis

_EVEN = 1e-4  # of a step: what may be left of coordinates that were rounded for a file
_PARTS = ("weights", "scores", "segment_ids")  # these need only some of the first's dimensions
_LISTS = ("index", "ids", "old")  # and these none


def _require_paired(name: str, x: xr.DataArray, leader_name: str, leader: xr.DataArray) -> None:
    own, theirs = set(x.dims), set(leader.dims)
    if name in _PARTS or name == "new":
        fits, expected = own <= theirs, "only dimensions"
    elif name == "image":
        fits, expected = theirs <= own and len(own - theirs) <= 1, "channels at most beside those"
    else:
        fits, expected = own == theirs, "the dimensions"
    if not fits:
        raise ValueError(
            f"{name} must have {expected} of {leader_name}, {leader.dims}, got {x.dims}: make them "
            "agree with .rename, .isel or .broadcast_like"
        )
    for dim in (dim for dim in leader.dims if dim in own):
        if x.sizes[dim] != leader.sizes[dim]:
            raise ValueError(
                f"{name} must have the size of {leader_name} along {dim!r}, {leader.sizes[dim]}, "
                f"got {x.sizes[dim]}: select the same part of both, as xarray.align does"
            )
        if (
            dim in x.coords
            and dim in leader.coords
            and not x[dim].variable.equals(leader[dim].variable)
        ):
            raise ValueError(
                f"{name} must have the coordinates of {leader_name} along {dim!r}, got others: "
                "use xarray.align, or .assign_coords if they mean the same places"
            )


def check_arrays(values: Values, arrays: Sequence[str]) -> xr.DataArray:
    """The first array, which the others must match if they are DataArrays too."""
    leader = arrays[0]
    if not isinstance(first := values[leader], xr.DataArray):
        raise TypeError(
            f"{leader} must be a DataArray, got {type(first).__name__}: pick a Dataset's variable, "
            "or give a plain array to jitops or jitops.dask"
        )
    for name in arrays[1:]:
        if name in _LISTS:
            leader = name
        elif isinstance(values[name], xr.DataArray) and isinstance(values[leader], xr.DataArray):
            _require_paired(name, values[name], leader, values[leader])
    return first


def chosen_dims(values: Values, first: xr.DataArray, name: str) -> Dims:
    """The dimensions that ``axis`` or ``axes`` picks, in the caller's order; by default all."""
    option = next((option for option in AXIS_OPTIONS if option in values), "axes")
    axes = positions(option, values.get(option), first.dims, name)
    if len(rising := as_axes(axes, first.ndim, option)) < 2 or axes is None:
        return tuple(first.dims[axis] for axis in rising)
    return tuple(first.dims[as_axis(axis, first.ndim, option)] for axis in axes)


def _step(x: xr.DataArray, dim: Hashable) -> float:
    problem = None
    if dim not in x.coords:
        problem = "none"
    elif (given := x[dim].values).dtype.kind not in "iuf":
        problem = f"dtype {given.dtype}"
    elif given.size < 2:
        problem = "fewer than two"
    else:
        places = given.astype(np.float64)
        step, gaps = (places[-1] - places[0]) / (places.size - 1), np.diff(places)
        rounding = 2 * np.spacing(abs(given).max()) if given.dtype.kind == "f" else 0
        if (gaps * step > 0).all() and (abs(gaps - step) <= _EVEN * abs(step) + rounding).all():
            return abs(float(step))
        problem = f"steps from {gaps.min():g} to {gaps.max():g}"
    raise ValueError(
        f'spacing="coords" needs evenly spaced numbers as the coordinates of {dim!r}, got '
        f"{problem}: pass the spacing as numbers, or leave {dim!r} out of axes"
    )


def _listed(option: str, given: Mapping[Any, Any], dims: Dims, default: Any) -> list[Any]:
    if not given.keys() <= set(dims) or (default is None and len(given) < len(dims)):
        raise ValueError(
            f"{option} must have the spatial dimensions {dims} as its keys, got {tuple(given)}"
        )
    return [given.get(dim, default) for dim in dims]


def by_position(values: Values, first: xr.DataArray, dims: Dims) -> Values:
    """`values`, with the options that follow the spatial `dims` in their order."""
    values = dict(values)
    if isinstance(spacing := values.get("spacing"), str):
        if spacing != "coords":
            raise ValueError(f'spacing must be numbers, a dict or "coords", got {spacing!r}')
        values["spacing"] = [_step(first, dim) for dim in dims]
    for option, default in (("spacing", None), ("min_distance", None), ("wrap", False)):
        if isinstance(values.get(option), Mapping):
            values[option] = _listed(option, values[option], dims, default)
    if isinstance(structure := values.get("structure"), xr.DataArray):
        if set(structure.dims) != set(dims):
            raise ValueError(
                f"structure must have the spatial dimensions {dims}, got {structure.dims}"
            )
        values["structure"] = structure.transpose(*dims).data
    return values
