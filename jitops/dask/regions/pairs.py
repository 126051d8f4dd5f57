"""The tables of overlaps and of contacts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from jitops import regions as in_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.checks import as_real, require_shape
from jitops.dask.arguments import as_inputs, block_at, blocks, chunked, lazy_op, meta_like
from jitops.dask.graph import Graph
from jitops.dask.regions.keyed import Table, merge, rows_of
from jitops.dask.regions.places import (
    Place,
    Space,
    chunked_labels,
    nothing_like,
    renumbered,
    space_of,
)
from jitops.dask.regions.windows import counted
from jitops.regions.grid.frames import spacing_of
from jitops.regions.measure.geometry import batch_columns
from jitops.regions.measure.slots import slots_of
from jitops.regions.pairs.matching import matches
from jitops.scatter import segment_sum


def _columns(graph: Graph, table: TaskRef, empty: Table, like: da.Array) -> dict[str, da.Array]:
    """Those of a finished `table`, which has the names and dtypes of the `empty` one."""
    return {
        name: graph.array(
            name, [(math.nan,)], meta_like(like, x.dtype), [(operator.getitem, table, name)]
        )
        for name, x in empty.items()
    }


def _overlaps(a: Array, b: Array) -> Table:
    """Those with the background too, so that they add up to each region's area."""
    (a, a_labels), (b, b_labels) = renumbered(a, True), renumbered(b, True)
    found = in_memory.label_overlap(a, b)
    return {"label": a_labels[found["a"]], "other": b_labels[found["b"]], "area": found["area"]}


def _with_iou(table: Table) -> Table:
    a, b, area = table["label"], table["other"], table["area"]
    union = -area
    for labels, slots in map(slots_of, (a, b)):
        union = union + segment_sum(area, slots, len(labels))[slots]
    whole = {"a": a, "b": b, "area": area, "iou": area / union}
    return rows_of(whole, np.flatnonzero((a != 0) & (b != 0)))


def _matched(table: Table, least: float) -> Table:
    return matches(table, [slots_of(table[name])[1] for name in "ab"], least)


def _pairs(a: Array, b: Array, least: float | None) -> dict[str, da.Array]:
    """The overlaps; with the `least` IoU of a match, those that are matched."""
    a, b = as_inputs(a=a, b=b)
    if b is None:
        raise TypeError("b must be an array, got None")
    require_shape("b", b, a.shape, "a")
    a = chunked_labels(a, "a")
    b = chunked_labels(chunked(b, a.chunks), "b")
    graph = Graph("label_overlap" if least is None else "match_labels", a, b, least)
    parts = [graph.add("chunk", _overlaps, ref, block_at(b, at)) for at, _, ref in blocks(a)]
    table = graph.add("finish", _with_iou, graph.merged(parts, merge))
    if least is not None:
        table = graph.add("match", _matched, table, least)
    dtypes = {"a": a.dtype.name, "b": b.dtype.name, "area": "int64", "iou": "float64"}
    return _columns(graph, table, {name: np.empty(0, x) for name, x in dtypes.items()}, a)


@lazy_op("a", "b")
def label_overlap(a: Array, b: Array) -> dict[str, da.Array]:
    """Tabulate the pairs of regions that overlap, as `jitops.label_overlap` does.

    `b` is rechunked to match `a`. The columns' length is unknown until they are computed.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> a = da.from_array(np.array([1, 1, 1, 2, 0]), chunks=2)
    >>> dask.compute(jitops.dask.label_overlap(a, [5, 5, 7, 7, 7]))[0]
    {'a': array([1, 1, 2]), 'b': array([5, 7, 7]), 'area': array([2, 1, 1]),
     'iou': array([0.66666667, 0.2       , 0.33333333])}
    """
    return _pairs(a, b, None)


@lazy_op("a", "b")
def match_labels(a: Array, b: Array, iou_threshold: float = 0.5) -> dict[str, da.Array]:
    """Pair the regions of two label images, one to one, as `jitops.match_labels` does.

    One task matches them, from the table of `label_overlap`.
    """
    return _pairs(a, b, as_real("iou_threshold", iou_threshold, 0, 1))


def _touching(labels: Array, place: Place, **options: Any) -> Table:
    labels, old = renumbered(labels, False)
    found = in_memory.contacts(labels, **options)
    keys = place.images_of(found, found["a"]) | {"label": old[found["a"]], "other": old[found["b"]]}
    return keys | {"area": found["area"][:, None]}


def _contacts(connectivity: Any, labels: Array, place: Place) -> Table:
    return _touching(labels, place, connectivity=connectivity, axes=place.space.axes)


def _faces(labels: Array, place: Place) -> Table:
    """A count for each spatial axis, from its lines laid end to end with a zero between."""
    xp, space, tables = array_module(labels), place.space, []
    batch, spatial = space.batch(range(labels.ndim)), space.spatial_axes
    for k, axis in enumerate(spatial):
        turned = labels.transpose(*batch, *spatial[:k], *spatial[k + 1 :], axis)
        lines = xp.zeros((*turned.shape[:-1], turned.shape[-1] + 1), labels.dtype.name)
        lines[..., :-1] = turned
        shape = (*lines.shape[: len(batch)], math.prod(lines.shape[len(batch) :]))
        table = _touching(lines.reshape(shape), place, axes=-1)
        tables.append(table | {"area": table["area"] * (xp.arange(len(spatial)) == k)})
    return functools.reduce(merge, tables)


def _with_area(table: Table, space: Space, faces: Sequence[float] | None) -> Table:
    batch = batch_columns(table["image"], space.batch(space.shape)) if "image" in table else {}
    area = sum(table["area"][:, k] * face for k, face in enumerate(faces or [1]))
    return batch | {"a": table["label"], "b": table["other"], "area": area}


@lazy_op("labels")
def contacts(
    labels: Array,
    *,
    connectivity: int | None = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> dict[str, da.Array]:
    """Tabulate the pairs of regions that touch, as `jitops.contacts` does.

    `labels` is computed twice, as in `expand_labels`. The columns' length is unknown until they are
    computed.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([[1, 2, 0], [1, 2, 3]]), chunks=1)
    >>> dask.compute(jitops.dask.contacts(labels))[0]
    {'a': array([1, 2]), 'b': array([2, 3]), 'area': array([2, 1])}
    """
    labels = chunked_labels(*as_inputs(labels=labels))
    space, faces = space_of(labels, axes), None
    options: dict[str, Any] = {"connectivity": connectivity, "spacing": spacing, "axes": axes}
    empty = in_memory.contacts(nothing_like(labels, space), **options)
    count: Any = functools.partial(_contacts, connectivity)
    if spacing is not None:
        steps = spacing_of(spacing, len(space.spatial_axes))
        faces = [math.prod(steps[:k] + steps[k + 1 :], start=1.0) for k in range(len(steps) or 1)]
        count = _faces if steps else count
    parts = counted("contacts", count, labels, space, 1)
    graph = Graph("contacts", parts, faces)
    whole = graph.merged([block.ref for block in blocks(parts)], merge)
    return _columns(graph, graph.add("finish", _with_area, whole, space, faces), empty, labels)
