"""Tables of region measurements that can be merged.

A table has a row for each label of its chunks, rising, and holds sums rather than quotients.
Coordinates are those of the whole array.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.loops.long_integers import deviations
from jitops.dask.arguments import Shape
from jitops.dask.merges import (
    Extremum,
    merge_extrema,
    merge_moments,
    moments_from,
    position_of,
)
from jitops.regions.checks import check_labels
from jitops.regions.measure import geometry, intensity
from jitops.regions.measure.painting import paint
from jitops.regions.measure.properties import measure
from jitops.regions.measure.runs import Runs, runs_of

Table = dict[str, Any]

_MERGES: dict[str, Any] = {
    "label": np.minimum,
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
        places = found[name].reshape(len(area), len(shape), values.shape[1]).swapaxes(0, 1)
        table[name] = Extremum(values, position_of(places, origin, shape, values))
    if "weighted_centroid" in names:
        corner = array_module(image).asarray(origin, np.float64)[:, None]
        moments, _ = intensity.first_moments(intensity.pixels_of(image, runs), runs)
        table["weighted"] = moments.transpose(2, 0, 1) + corner * found["sum"][:, None]
    return table


@op("image", labels=Role.CONSTANT, narrow=None, nullable=("image",))
def of_chunk(
    labels: Array, image: Array, names: set[str], origin: Shape, shape: Shape, with_zero: bool
) -> Table:
    runs = runs_of(check_labels(labels), None if with_zero else 0)
    corner = array_module(labels).asarray(origin, np.int64)
    table = {"label": runs.ids, **_of_shapes(runs, names, corner)}
    if image is None:
        return table
    return table | _of_image(runs, image, table["area"], names, origin, shape)


def _merge_rows(a: Table, b: Table) -> Table:
    merged = {field: _MERGES[field](a[field], b[field]) for field in a}
    if "scatter" in merged:
        gap = a["totals"] / a["area"][:, None] - b["totals"] / b["area"][:, None]
        weight = a["area"] * (b["area"] / merged["area"])
        merged["scatter"] += gap[:, :, None] * gap[:, None, :] * weight[:, None, None]
    return merged


def _rows(table: Table, rows: Array) -> Table:
    return tree.map_leaves(lambda column: column.take(rows, 0), table)


def merge(a: Table, b: Table) -> Table:
    both = tree.unflatten(a, map(np.concatenate, zip(tree.leaves(a), tree.leaves(b), strict=True)))
    order = np.argsort(both["label"], kind="stable")
    labels = both["label"][order]
    is_first = np.ones_like(labels, dtype=np.bool_)
    is_first[1:] = labels[1:] != labels[:-1]
    seconds = np.flatnonzero(~is_first)
    shared = _merge_rows(_rows(both, order[seconds - 1]), _rows(both, order[seconds]))
    for column, values in zip(tree.leaves(both), tree.leaves(shared), strict=True):
        column[order[seconds - 1]] = values
    return _rows(both, order[is_first])


def column(table: Table, name: str, at: Shape, shape: Shape) -> Array:
    """One column of the property `name`. `at` has the numbers that follow that in its heading."""
    area, pick = table["area"], (slice(None), *at)
    if name == "bbox":
        return table["firsts" if at[0] < len(shape) else "ends"][:, at[0] % len(shape)]
    if name in ("centroid", "covariance"):
        return table["totals" if name == "centroid" else "scatter"][pick] / area
    if name in ("label", "area"):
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
