"""Measuring the regions of a chunked label image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from jitops import regions as in_memory
from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.checks import require_integers
from jitops.dask.arguments import Shape, as_inputs, block_at, blocks, chunked, lazy_op, meta_like
from jitops.dask.graph import Graph
from jitops.dask.merges import finished
from jitops.dask.regions import keyed, shapes, tables
from jitops.dask.regions.keyed import Table, keys_of, lookup_of
from jitops.dask.regions.places import Space, chunked_labels, nothing_like, space_of
from jitops.regions.grid.frames import spacing_of
from jitops.regions.measure.geometry import coordinates_of
from jitops.regions.measure.properties import ALIASES
from jitops.regions.measure.shapes import NEEDS
from jitops.regions.measure.slots import exact_ids

_OF_SHAPE = {"batch", "label", "area", "num_pixels", "bbox", "centroid", "covariance", *NEEDS}


def _has_zero(index: Array) -> bool:
    return bool((index == 0).any())


def _rows(table: Table, index: Array, space: Space) -> tuple[Table, Array]:
    """The keys of the result's rows, and where they are in `table`; None if they are its own."""
    if index is None:
        return keys_of(table), None
    keys = {"label": index}
    if "image" in table:
        xp, count = array_module(index), math.prod(space.batch(space.shape))
        keys = {"image": xp.arange(count).repeat(len(index)), "label": xp.tile(index, count)}
    return keys, lookup_of(table).rows(keys)


def _column(
    table: Table, rows: Any, name: str, at: Shape, space: Space, spacing: Any, absent: Any
) -> Array:
    """A column in the dtype of `absent`, which is the entry of a label that does not occur."""
    keys, found = rows
    if name == "label":
        return keys["label"].copy()
    if name == "batch":
        return coordinates_of(keys["image"], space.batch(space.shape))[at[0]]
    values = tables.column(table, name, at, space.spatial(space.shape), spacing)
    values = finished(values, absent.dtype)
    if found is None:
        return values
    return np.concatenate([values, array_module(values).full(1, absent)])[found]


def _measured(
    labels: da.Array, image: Array, index: Array, space: Space, names: set[str], spacing: Any
) -> tuple[Graph, Any]:
    """A graph, and its task that makes the table for the properties `names`."""
    shaped, outline, ends = names & NEEDS.keys(), None, None
    if shaped & shapes.SPANS.keys():
        outline = shapes.outlines(labels, space, shaped, spacing, index is not None)
    graph = Graph("region_stats", labels, image, index, outline, space, sorted(names), spacing)
    with_zero = False if index is None else graph.add("zero", _has_zero, block_at(index, [0]))
    needed = names | {NEEDS[name] for name in shaped}
    table = tables.whole_table(graph, labels, space, needed, image, with_zero)
    if not shaped:
        return graph, table
    whole = None if outline is None else graph.merged([x.ref for x in blocks(outline)], keyed.merge)
    if shaped & shapes.OF_HULL:
        ends = shapes.row_ends(graph, labels, space, with_zero)
    given = (table, whole, ends, shaped, space.spatial(space.shape), spacing)
    return graph, graph.add("shapes", shapes.with_shapes, *given)


@lazy_op("labels", "image", "index")
def region_stats(
    labels: Array,
    image: Array = None,
    *,
    properties: str | Sequence[str] | None = None,
    index: Array = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> dict[str, da.Array]:
    """Measure every region of a label image, as `jitops.region_stats` does.

    Each chunk gives a table of the labels in it, and the tables are merged in a tree, in float64.
    Compute the columns together, with ``dask.compute(table)``, and the inputs are read once.

    Parameters
    ----------
    labels : dask array of integers
    image : array or dask array, optional
        It is rechunked to match `labels`, with all its channels in each chunk.
    properties : str or sequence of str, optional
        Any of those of `jitops.region_stats` but ``median``, which cannot be merged from parts.
        For ``euler_number``, the perimeters and ``surface_area``, `labels` is computed twice.
    index, spacing, axes
        As for `jitops.region_stats`.

    Returns
    -------
    dict of str to dask array
        1-D columns of one chunk. Without `index` their length is unknown.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([[7, 7, 0], [0, 0, 2]]), chunks=1)
    >>> dask.compute(jitops.dask.region_stats(labels, properties=["area", "centroid"]))[0]
    {'label': array([2, 7]), 'area': array([1, 2]), 'centroid-0': array([1., 0.]),
     'centroid-1': array([2. , 0.5])}
    """
    labels, image, index = as_inputs(labels=labels, image=image, index=exact_ids(index))
    labels = chunked_labels(labels)
    if image is not None:
        if labels.shape not in (image.shape, image.shape[:-1]):
            raise ValueError(
                f"image must have the labels' shape {labels.shape}, with or without a last axis "
                f"of channels, got shape {image.shape}"
            )
        image = chunked(image, (*labels.chunks, image.shape[-1:])[: image.ndim])
    if index is not None:
        require_integers("index", index)
        if index.ndim > 1:
            raise ValueError(f"index must be one label or a list of them, got shape {index.shape}")
        index = index.ravel().astype(index.dtype.newbyteorder("=") if index.size else labels.dtype)
        index = chunked(index, (index.shape,))
    # The row of a label that is absent checks the options, and shows the columns and their dtypes.
    space, one = space_of(labels, axes), np.ones(1, labels.dtype if index is None else index.dtype)
    nothing = nothing_like(labels, space), nothing_like(image, space)
    absent = in_memory.region_stats(
        *nothing, properties=properties, index=one, spacing=spacing, axes=space.axes
    )
    names = {ALIASES.get(name, name) for name in (key.partition("-")[0] for key in absent)}
    if "median" in names:
        raise ValueError(
            "properties must not include 'median', which cannot be merged from the chunks' "
            "results: take it with jitops.region_stats on each region's bbox"
        )
    steps = None if spacing is None else spacing_of(spacing, len(space.spatial_axes))
    image = None if names <= _OF_SHAPE else image
    graph, table = _measured(labels, image, index, space, names, steps)
    rows = graph.add("keys", _rows, table, block_at(index, [0]), space)
    length = math.nan if index is None else index.size * math.prod(space.batch(space.shape))
    columns = {}
    for heading, (entry,) in absent.items():
        name, *numbers = heading.split("-")
        which = ALIASES.get(name, name), tuple(map(int, numbers))
        call = (_column, table, rows, *which, space, steps, entry)
        columns[heading] = graph.array(heading, [(length,)], meta_like(labels, entry.dtype), [call])
    return columns


def _slices(table: Table) -> list[tuple[slice, ...] | None]:
    rows = zip(*(table[name].tolist() for name in ("label", "firsts", "ends")), strict=True)
    boxes = {label: tuple(map(slice, firsts, ends)) for label, firsts, ends in rows}
    count = max(boxes, default=0)
    require_memory("a list with an entry for each id (see relabel)", (count,), object, None)
    return [boxes.get(label) for label in range(1, count + 1)]


@lazy_op("labels")
def find_objects(labels: Array) -> Delayed:
    """Return the bounding box of each label as slices, as `jitops.find_objects` does.

    Returns
    -------
    dask.delayed.Delayed
        Of the list.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> jitops.dask.find_objects(da.from_array(np.array([1, 1, 0, 3]), chunks=1)).compute()
    [(slice(0, 2, None),), None, (slice(3, 4, None),)]
    """
    labels = chunked_labels(*as_inputs(labels=labels))
    graph = Graph("find_objects", labels)
    table = tables.whole_table(graph, labels, space_of(labels, None), {"bbox"})
    held = graph.array("slices", (), np.empty((), object), [(_slices, table)])
    return held.to_delayed(optimize_graph=False).item()
