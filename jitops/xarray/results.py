"""Giving names, coordinates and attributes to what an op returns."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.unloaded import is_dask
from jitops._core.calls.dimensions import Dims, Values
from jitops._core.calls.transfer import to_host

SEGMENT = "segment"
_AXES_IN_HEADING = dict.fromkeys(("centroid", "weighted_centroid", "centroid_weighted"), 1)
_AXES_IN_HEADING |= {"argmin": 1, "argmax": 1, "bbox": 1, "covariance": 2}


class Call(NamedTuple):
    first: xr.DataArray
    dims: Dims  # the spatial ones, or those that are reduced
    values: Values

    @property
    def others(self) -> Dims:
        return tuple(dim for dim in self.first.dims if dim not in self.dims)


def _labelled(data: Array, dims: Dims, source: xr.DataArray, lost: Dims = ()) -> xr.DataArray:
    """The encoding stays behind: with it, labels would be stored scaled like their image."""
    coords = source.coords.to_dataset().drop_dims(lost, errors="ignore").coords
    result = xr.DataArray(data, coords, dims, attrs=source.attrs)
    result.name = source.name  # the constructor would take a Dask array's
    return result


def plain(result: Any, call: Call) -> Any:
    return result


def image(result: Array, call: Call) -> xr.DataArray:
    return _labelled(result, call.first.dims, call.first)


def image_and_list(result: tuple[Array, Array], call: Call) -> tuple[xr.DataArray, Array]:
    return image(result[0], call), result[1]


def labels_and_count(result: tuple[Array, Any], call: Call) -> tuple[xr.DataArray, xr.DataArray]:
    count = _labelled(result[1], call.others, call.first, call.dims)
    count.attrs, count.name = {}, "count"
    return image(result[0], call), count


def distances(result: Any, call: Call) -> Any:
    if not isinstance(result, tuple):
        return image(result, call)
    indices = _labelled(result[1], ("axis", *call.first.dims), call.first)
    return image(result[0], call), indices.assign_coords(axis=list(call.dims))


def reduced(result: tuple[Array, ...], call: Call) -> tuple[xr.DataArray, ...]:
    dims = call.first.dims if call.values["keepdims"] else call.others
    return tuple(_labelled(each, dims, call.first, call.dims) for each in result)


def segments(result: Array, call: Call) -> xr.DataArray:
    start = call.values["axis"]
    dims = (*call.others[:start], SEGMENT, *call.others[start:])
    return _labelled(result, dims, call.first, call.dims)


def _at(places: Array, coordinates: np.ndarray) -> np.ndarray:
    return coordinates[to_host("a column", places)]


def _coordinate_column(places: Array, x: xr.DataArray, dim: Hashable) -> Array:
    if dim not in x.coords:
        return places
    coordinates = x[dim].values
    if not is_dask(places):
        return _at(places, coordinates)
    return places.map_blocks(_at, coordinates=coordinates, meta=coordinates[:0])


def _channels(call: Call) -> list[Any] | None:
    pixels: Any = call.values.get("image")
    own = [dim for dim in getattr(pixels, "dims", ()) if dim not in call.first.dims]
    return list(pixels[own[0]].values) if own else None


def table(result: dict[str, Array], call: Call) -> dict[Hashable, Array]:
    """With dimensions and channels in the headings, and a batch's coordinates in its columns."""
    named: dict[Hashable, Array] = {}
    channels, axes = _channels(call), [str(dim) for dim in call.dims]
    edges = [f"{axis}-{end}" for end in ("start", "stop") for axis in axes]
    for old, column in result.items():
        name, *rest = old.split("-")
        numbers, count = list(map(int, rest)), _AXES_IN_HEADING.get(name, 0)
        if name == "batch":
            heading = call.others[numbers[0]]
            column = _coordinate_column(column, call.first, heading)
        else:
            parts = [(edges if name == "bbox" else axes)[k] for k in numbers[:count]]
            parts += [str(channels[k] if channels else k) for k in numbers[count:]]
            heading = "-".join([name, *parts])
        if heading in named:
            raise ValueError(
                f"the columns must have distinct headings, got {heading!r} twice: rename the "
                "dimension or the channel"
            )
        named[heading] = column
    return named
