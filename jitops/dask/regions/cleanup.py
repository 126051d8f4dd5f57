"""Renumbering, removing and filling regions: a table of them all, and then a second pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from jitops import regions as in_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import as_axes, as_int, as_real
from jitops.dask.arguments import Shape, as_inputs, chunked, lazy_op, meta_like
from jitops.dask.graph import Graph
from jitops.dask.labeling import label
from jitops.dask.regions.keyed import Lookup, Table, keys_of, lookup_of, rows_of
from jitops.dask.regions.places import Place, Space, chunked_labels, nothing_like, places, space_of
from jitops.dask.regions.tables import whole_table
from jitops.regions.labeling.numbering import dtype_for
from jitops.regions.measure.painting import paint

_INT32 = np.dtype(np.int32)


def _chosen(table: Table, choose: Callable[[Table], Array]) -> Lookup:
    return lookup_of(rows_of(keys_of(table), np.flatnonzero(choose(table))))


@op(labels=Role.CONSTANT)
def _only(labels: Array, place: Place, kept: Lookup) -> Array:
    runs, keys = place.runs(labels)
    return place.unstack(paint(runs, runs.ids * (kept.rows(keys) >= 0)), labels)


def _keep(
    name: str, labels: da.Array, space: Space, column: str, choose: Any, *options: Any
) -> da.Array:
    """Keep the regions for which ``choose(*options, table)`` is true; it needs a `column`."""
    graph = Graph(name, labels, space, options)
    table = whole_table(graph, labels, space, {column})
    kept = graph.add("choose", _chosen, table, functools.partial(choose, *options))
    calls = [(_only, block.ref, place, kept) for block, place in places(labels, space)]
    meta = meta_like(labels, labels.dtype.newbyteorder("="))
    return graph.array("paint", labels.chunks, meta, calls, reread_after=[kept])


def _large(min_size: float, table: Table) -> Array:
    return table["area"] >= min_size


@lazy_op("labels")
def remove_small_regions(
    labels: Array, min_size: float, *, axes: int | Sequence[int] | None = None
) -> da.Array:
    """Set to 0 every label that has fewer than `min_size` elements in the whole image.

    The result is that of `jitops.remove_small_regions`. Like the image of `label`, `labels` is
    computed twice, so that it need not fit in memory.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([4, 4, 0, 9, 2, 2, 2]), chunks=1)
    >>> jitops.dask.remove_small_regions(labels, 2).compute()
    array([4, 4, 0, 0, 2, 2, 2])
    """
    min_size, labels = as_real("min_size", min_size, 0), chunked_labels(*as_inputs(labels=labels))
    return _keep("remove_small_regions", labels, space_of(labels, axes), "area", _large, min_size)


def _largest(k: int, table: Table) -> Array:
    xp, order = array_module(table["area"]), np.argsort(-table["area"], kind="stable")
    images = table.get("image", xp.zeros(len(order), np.int64))
    ranks = xp.empty(len(order), np.int64)
    ranks[order[np.argsort(images[order], kind="stable")]] = xp.arange(len(order))
    return ranks - xp.searchsorted(images, images) < k


@lazy_op("labels")
def keep_largest_regions(
    labels: Array, k: int = 1, *, axes: int | Sequence[int] | None = None
) -> da.Array:
    """Set to 0 all but the `k` largest regions, as `jitops.keep_largest_regions` does.

    `labels` is computed twice.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([4, 4, 0, 9, 2, 2, 2]), chunks=2)
    >>> jitops.dask.keep_largest_regions(labels).compute()
    array([0, 0, 0, 0, 2, 2, 2])
    """
    k, labels = as_int("k", k, minimum=0), chunked_labels(*as_inputs(labels=labels))
    return _keep("keep_largest_regions", labels, space_of(labels, axes), "area", _largest, k)


def _inside(shape: Shape, axes: Shape, margin: int, table: Table) -> Array:
    inside = np.ones_like(table["area"], dtype=np.bool_)
    for axis in axes:
        before, after = table["firsts"][:, axis], shape[axis] - table["ends"][:, axis]
        inside &= np.minimum(before, after) > margin
    return inside


@lazy_op("labels")
def clear_border(
    labels: Array, *, axes: int | Sequence[int] | None = None, margin: int = 0
) -> da.Array:
    """Set to 0 every label that occurs on the border, as `jitops.clear_border` does.

    `labels` is computed twice.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> jitops.dask.clear_border(da.from_array(np.array([1, 1, 0, 2, 0, 3]), chunks=2)).compute()
    array([0, 0, 0, 2, 0, 0])
    """
    labels = chunked_labels(*as_inputs(labels=labels))
    border = labels.shape, as_axes(axes, labels.ndim, "axes"), as_int("margin", margin, minimum=0)
    return _keep("clear_border", labels, space_of(labels, None), "bbox", _inside, *border)


def _no_hole(shape: Shape, max_size: float, table: Table) -> Array:
    return ~_inside(shape, tuple(range(len(shape))), 0, table) | (table["area"] > max_size)


@lazy_op("mask")
def fill_holes(
    mask: Array,
    *,
    connectivity: int | None = None,
    axes: int | Sequence[int] | None = None,
    max_size: float | None = None,
) -> da.Array:
    """Fill the background that is not connected to the border, as `jitops.fill_holes` does.

    It labels the background, so a hole may span any chunks, and `mask` is computed three times.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> jitops.dask.fill_holes(da.from_array(np.array([0, 1, 0, 0, 1, 0]), chunks=3)).compute()
    array([False,  True,  True,  True,  True, False])
    """
    mask = chunked(*as_inputs(mask=mask))
    space = space_of(mask, axes)
    options: dict[str, Any] = {"connectivity": connectivity, "axes": axes}
    in_memory.fill_holes(nothing_like(mask, space), max_size=max_size, **options)
    if not (mask.size and space.spatial_axes):
        return mask != 0
    gaps, _ = label(mask == 0, dtype=_INT32, **options)
    limits = space.spatial(mask.shape), math.inf if max_size is None else float(max_size)
    return _keep("fill_holes", gaps, space, "bbox", _no_hole, *limits) == 0


def _distinct(table: Table) -> Lookup:
    dtype_for(len(table["label"]), _INT32)
    return lookup_of(table)


@op(labels=Role.CONSTANT)
def _numbered(labels: Array, place: Place, old: Lookup) -> Array:
    runs, keys = place.runs(labels)
    return paint(runs, (old.rows(keys) + 1).astype(_INT32))


def _old(old: Lookup) -> Array:
    return old.labels.copy()


@lazy_op("labels")
def relabel(labels: Array) -> tuple[da.Array, da.Array]:
    """Renumber the labels other than 0 as 1, 2, 3..., as `jitops.relabel` does.

    `labels` is computed twice.

    Returns
    -------
    labels : dask array of int32
    old : dask array
        Of unknown length: ``old[k - 1]`` is the label that became ``k``.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> dask.compute(*jitops.dask.relabel(da.from_array(np.array([90, 0, 5, 90]), chunks=2)))
    (array([2, 0, 1, 2], dtype=int32), array([ 5, 90]))
    """
    labels = chunked_labels(*as_inputs(labels=labels))
    graph, space = Graph("relabel", labels), space_of(labels, None)
    old = graph.add("distinct", _distinct, whole_table(graph, labels, space, set()))
    calls = [(_numbered, block.ref, place, old) for block, place in places(labels, space)]
    meta = meta_like(labels, labels.dtype.newbyteorder("="))
    return (
        graph.array("paint", labels.chunks, meta_like(labels, _INT32), calls, reread_after=[old]),
        graph.array("old", [(math.nan,)], meta, [(_old, old)]),
    )
