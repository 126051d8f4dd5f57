"""Tables of region measurements that can be merged.

A table has a row for each region of its chunks, and holds sums rather than quotients. Coordinates
are those of the whole image.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.loops.long_integers import deviations
from jitops.dask.arguments import Shape, block_at
from jitops.dask.graph import Graph
from jitops.dask.merges import (
    Extremum,
    merge_extrema,
    merge_moments,
    moments_from,
    position_of,
)
from jitops.dask.regions import keyed
from jitops.dask.regions.keyed import KEYS, Table
from jitops.dask.regions.places import Place, Space, places
from jitops.regions.measure import geometry, intensity
from jitops.regions.measure.painting import paint
from jitops.regions.measure.properties import measure
from jitops.regions.measure.runs import Runs
from jitops.regions.measure.shapes import NEEDS

_COORDINATE_AXES = {"firsts": 1, "ends": 1, "totals": 1, "weighted": 1, "scatter": 2}
_MERGES: dict[str, Any] = {
    **dict.fromkeys(KEYS, np.minimum),
    "area": operator.add,
    "firsts": np.minimum,
    "ends": np.maximum,
    "totals": operator.add,  # of the coordinates
    "scatter": operator.add,  # of the coordinates around the centroid; see `_merge_rows`
    "sum": operator.add,
    "weighted": operator.add,  # of the coordinates times the image
    "moments": merge_moments,
    "min": np.minimum,
    "max": np.maximum,
    "argmin": functools.partial(merge_extrema, np.less),
    "argmax": functools.partial(merge_extrema, np.greater),
}


def _of_shapes(runs: Runs, names: Collection[str], corner: Array) -> Table:
    if not ("bbox" in names or "centroid" in names or "covariance" in names):
        return {"area": geometry.areas(runs)}
    area, bounds, totals = geometry.extents(runs, averaged=False)
    table = {"area": area[0], "totals": totals.T + corner * area.T.astype(np.float64)}
    if "bbox" in names:
        ndim = len(totals)
        table |= {"firsts": bounds[:ndim].T + corner, "ends": bounds[ndim:].T + corner}
    if "covariance" in names:
        table["scatter"] = geometry.scatter_matrices(runs, totals / area).transpose(2, 0, 1)
    return table


def _of_image(
    runs: Runs, image: Array, area: Array, names: set[str], origin: Shape, shape: Shape
) -> Table:
    wanted = names & {"var", "std", "min", "max", "argmin", "argmax"} | {"sum"}
    found = {name: block.T for name, block in measure(runs, image, wanted).items()}
    table: Table = {name: found[name] for name in ("sum", "min", "max") if name in found}

    def around(pivots: Array) -> tuple[Array, Array]:
        centres = paint(runs, pivots).reshape(image.shape)
        again = measure(runs, array_module(image).asarray(deviations(image, centres)), {"var"})
        return again["mean"].T, again["var"].T

    if "var" in found:
        weight = area[:, None].astype(np.float64)
        table["moments"] = moments_from(image, weight, found["mean"], found["var"], around)
    for name in sorted(names & {"argmin", "argmax"}):
        values = found[name.removeprefix("arg")]
        at = found[name].reshape(len(area), len(shape), values.shape[1]).swapaxes(0, 1)
        table[name] = Extremum(
            values, position_of(at, origin, shape, values) % (math.prod(shape) or 1)
        )
    if "weighted_centroid" in names:
        corner = array_module(image).asarray(origin, np.float64)[:, None]
        moments, _ = intensity.first_moments(intensity.pixels_of(image, runs), runs)
        table["weighted"] = moments.transpose(2, 0, 1) + corner * found["sum"][:, None]
    return table


@op("image", labels=Role.CONSTANT, narrow=None, nullable=("image",))
def _of_chunk(labels: Array, image: Array, names: set[str], place: Place, with_zero: bool) -> Table:
    runs, table = place.runs(labels, with_zero)
    # The axis that counts the images of a batch is measured too, and then dropped.
    extra = len(runs.shape) - len(place.space.spatial_axes)
    origin = (0,) * extra + place.space.spatial(place.origin)
    table |= _of_shapes(runs, names, array_module(labels).asarray(origin, np.int64))
    if image is not None:
        shape = (1,) * extra + place.space.spatial(place.space.shape)
        table |= _of_image(runs, place.stack(image), table["area"], names, origin, shape)
    for name in table.keys() & _COORDINATE_AXES.keys() if extra else ():
        table[name] = table[name][(slice(None), *[slice(extra, None)] * _COORDINATE_AXES[name])]
    return table


def _merge_rows(a: Table, b: Table) -> Table:
    merged = {field: _MERGES[field](a[field], b[field]) for field in a}
    if "scatter" in merged:
        # The totals are whole numbers, so no digit is lost in moving them near to 0.
        near = np.floor(a["totals"] / a["area"][:, None])
        ours, theirs = (
            (x["totals"] - near * x["area"][:, None]) / x["area"][:, None] for x in (a, b)
        )
        gap, weight = ours - theirs, a["area"] * (b["area"] / merged["area"])
        merged["scatter"] += gap[:, :, None] * gap[:, None, :] * weight[:, None, None]
    return merged


def merge(a: Table, b: Table) -> Table:
    return keyed.merge(a, b, _merge_rows)


def whole_table(
    graph: Graph,
    labels: da.Array,
    space: Space,
    names: set[str],
    image: Array = None,
    with_zero: Any = False,
) -> TaskRef:
    """Add the tasks that make the table for the properties `names`."""
    parts = []
    for block, place in places(labels, space):
        pixels = None if image is None else block_at(image, (*block.place, 0)[: image.ndim])
        parts.append(graph.add("chunk", _of_chunk, block.ref, pixels, names, place, with_zero))
    return graph.merged(parts, merge)


def _in_elements(table: Table, name: str, at: Shape, shape: Shape) -> Array:
    area, pick = table["area"], (slice(None), *at)
    if name == "bbox":
        return table["firsts" if at[0] < len(shape) else "ends"][:, at[0] % len(shape)]
    if name in ("centroid", "covariance"):
        return table["totals" if name == "centroid" else "scatter"][pick] / area
    if name in ("area", *NEEDS):
        return table[name]
    # What follows has an axis of channels, even for an image with none.
    if name in ("argmin", "argmax", "weighted_centroid"):
        axis, channel = (*at, 0)[:2]
        if name == "weighted_centroid":
            return table["weighted"][:, axis, channel] / table["sum"][:, channel]
        return geometry.coordinates_of(table[name].position[:, channel], shape)[axis]
    channel = at[0] if at else 0
    if name in ("var", "std"):
        var = table["moments"].var[:, channel]
        return var if name == "var" else np.sqrt(var)
    return table["sum"][:, channel] / area if name == "mean" else table[name][:, channel]


def column(table: Table, name: str, at: Shape, shape: Shape, spacing: Any) -> Array:
    """One column of the property `name`. `at` has the numbers that follow that in its heading."""
    values = _in_elements(table, "area" if name == "num_pixels" else name, at, shape)
    scaled = {"area": range(len(shape)), "covariance": at, "centroid": at}
    scaled["weighted_centroid"] = at[:1]
    if spacing is None or name not in scaled:
        return values
    return values * math.prod((spacing[axis] for axis in scaled[name]), start=1.0)
