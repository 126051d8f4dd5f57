"""The columns that describe a region's shape, from what can be merged.

Outlines are sums of local terms. A convex hull needs only the two ends of each row of its region.
The rest follow from the area, the box and the covariance.
"""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from jitops import regions as in_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops.dask.arguments import Shape
from jitops.dask.graph import Graph
from jitops.dask.regions import tables
from jitops.dask.regions.keyed import Table, firsts_of, keys_of, lookup_of, rows_of
from jitops.dask.regions.places import Place, Space, places, renumbered
from jitops.dask.regions.windows import counted
from jitops.regions.measure.runs import Runs
from jitops.regions.measure.shapes import shape_columns

SPANS = {"euler_number": 1, "perimeter_crofton": 1, "surface_area": 1, "perimeter": 4}
"""The columns of the outline, and how far apart the elements are that one term depends on."""
OF_HULL = frozenset({"area_convex", "solidity", "feret_diameter_max"})


def _outlines(
    names: list[str], spacing: Any, with_zero: bool, labels: Array, place: Place
) -> Table:
    labels, old = renumbered(labels, with_zero)
    found = in_memory.region_stats(labels, properties=names, spacing=spacing, axes=place.space.axes)
    keys = place.images_of(found, found["label"]) | {"label": old[found["label"]]}
    return keys | {name: found[name] for name in names}


def outlines(
    labels: da.Array, space: Space, names: Set[str], spacing: Any, with_zero: bool
) -> da.Array:
    """Tables, one in place of each chunk, that add up to the outlines among `names`."""
    chosen = sorted(names & SPANS.keys())
    function = functools.partial(_outlines, chosen, spacing, with_zero)
    return counted("region_stats", function, labels, space, max(SPANS[name] for name in chosen))


@op(labels=Role.CONSTANT)
def _row_ends(labels: Array, place: Place, with_zero: bool) -> Table:
    runs, keys = place.runs(labels, with_zero, c_order=True)
    (top, left), (height, width) = place.space.spatial(place.origin), runs.shape[-2:]
    order = np.argsort(runs.slots, kind="stable")
    slots, starts, ends = runs.slots[order], runs.starts[order], runs.ends[order]
    lines = starts // max(width, 1)
    is_first = firsts_of(slots, lines)
    firsts, lasts = np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))
    lines = lines[firsts]
    return rows_of(keys, slots[firsts]) | {
        "other": lines % max(height, 1) + top,
        "firsts": starts[firsts] - lines * width + left,
        "ends": ends[lasts] - lines * width + left,
    }


def row_ends(graph: Graph, labels: da.Array, space: Space, with_zero: Any) -> TaskRef:
    """The table of where each region begins and ends in each row, which is the ``other`` key."""
    parts = [
        graph.add("rows", _row_ends, block.ref, place, with_zero)
        for block, place in places(labels, space)
    ]
    return graph.merged(parts, tables.merge)


def _as_runs(ends: Table | None, labels: Array, shape: Shape) -> Runs:
    if ends is None:
        nothing = array_module(labels).empty(0, np.int64)
        return Runs(nothing, nothing, nothing, labels, shape, False)
    *regions, rows = keys_of(ends).values()
    slots, starts = firsts_of(*regions).cumsum() - 1, rows * shape[1]
    return Runs(starts + ends["firsts"], starts + ends["ends"], slots, labels, shape, False)


def with_shapes(
    table: Table,
    outline: Table | None,
    ends: Table | None,
    names: Set[str],
    shape: Shape,
    spacing: Any,
) -> Table:
    """`table`, with a finished column for each of the `names`."""
    axes = range(len(shape))

    def block(name: str, entries: Any) -> Array:
        return np.stack([tables.column(table, name, at, shape, spacing) for at in entries])

    known = {"num_pixels": table["area"][None], "area": block("area", [()])}
    if "firsts" in table:
        known["bbox"] = block("bbox", np.ndindex(2 * len(axes)))
    if "scatter" in table:
        known["covariance"] = block("covariance", np.ndindex(len(axes), len(axes)))
    runs, steps = _as_runs(ends, table["label"], shape), spacing or (1.0,) * len(axes)
    found = shape_columns(names - SPANS.keys(), runs, table["label"], known, steps)
    found = {name: column[0] for name, column in found.items()}
    if outline is not None:  # it may also have the background
        rows = lookup_of(outline).rows(table)
        found |= {name: outline[name][rows] for name in names & SPANS.keys()}
    return table | found
