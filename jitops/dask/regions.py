"""Measuring and cleaning the regions of a chunked label image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from jitops import regions as in_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import as_real, require_integers
from jitops.dask import tables
from jitops.dask.arguments import Shape, as_inputs, block_at, blocks, chunked, meta_like
from jitops.dask.graph import Graph
from jitops.dask.merges import finished
from jitops.dask.tables import Table
from jitops.regions.checks import check_labels
from jitops.regions.grid.frames import Frame, frame_of
from jitops.regions.measure.painting import paint
from jitops.regions.measure.properties import ALIASES
from jitops.regions.measure.runs import runs_of
from jitops.regions.measure.shapes import NEEDS
from jitops.regions.measure.slots import exact_ids, places_in

_OF_SHAPE = {"label", "area", "bbox", "centroid", "covariance"}
_SOURCES = ALIASES | {"num_pixels": "area"}


def _whole_table(
    graph: Graph, labels: da.Array, image: Array, names: set[str], with_zero: Any
) -> TaskRef:
    parts = []
    for place, origin, chunk in blocks(labels):
        pixels = None if image is None else block_at(image, (*place, 0)[: image.ndim])
        where = (origin, labels.shape)
        parts.append(graph.add("chunk", tables.of_chunk, chunk, pixels, names, *where, with_zero))
    return graph.merged(parts, tables.merge)


def _has_zero(index: Array) -> bool:
    return bool((index == 0).any())


def _places(table: Table, index: Array) -> Array:
    return places_in(table["label"], index.astype(index.dtype.newbyteorder("=")))


def _column(
    table: Table, places: Array, name: str, at: Shape, shape: Shape, scale: Any, absent: Any
) -> Array:
    """A column in the dtype of `absent`, which is the entry of a label that does not occur."""
    values = tables.column(table, name, at, shape)
    values = finished(values if scale is None else values * scale, absent.dtype)
    if places is None:
        return values
    return np.concatenate([values, array_module(values).full(1, absent)])[places]


def _scale(name: str, at: Shape, spacing: Any) -> float | None:
    if spacing is None:
        return None
    axes = {"area": range(len(spacing)), "covariance": at}
    axes |= {"centroid": at, "weighted_centroid": at[:1]}
    return math.prod((spacing[axis] for axis in axes[name]), start=1.0) if name in axes else None


def _images(frame: Frame, x: da.Array) -> list[da.Array]:
    stack = frame.view(x)
    return [stack[at] for at in np.ndindex(frame.batch)]


def _of_batch(labels: da.Array, image: Array, axes: Any, options: Any) -> dict[str, da.Array]:
    frame, xp = frame_of(labels, axes, as_given=True), array_module(meta_like(labels, np.int64))
    if not (frame.shape and frame.images):  # the op in memory refuses the one, and lists the other
        nothing = [
            None if x is None else xp.zeros((0,) * labels.ndim + x.shape[labels.ndim :], x.dtype)
            for x in (labels, image)
        ]
        table = in_memory.region_stats(*nothing, axes=axes, **options | {"index": None})
        return {name: chunked(column) for name, column in table.items()}
    images = [None] * frame.images if image is None else _images(frame, image)
    parts = []
    for at, *own in zip(np.ndindex(frame.batch), _images(frame, labels), images, strict=True):
        table = region_stats(*own, **options)
        zeros = table["label"].astype(np.int64) * 0
        parts.append({f"batch-{k}": zeros + place for k, place in enumerate(at)} | table)
    return {name: da.concatenate([part[name] for part in parts]) for name in parts[0]}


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
        Any of those of `jitops.region_stats` but ``median`` and the shapes, which cannot be merged
        from parts. ``num_pixels`` can.
    index, spacing, axes
        As for `jitops.region_stats`. Each image of a batch gets tasks of its own, so for many small
        images map the op in memory over the chunks instead.

    Returns
    -------
    dict of str to dask array
        1-D columns of one chunk for each image. Without `index` their length is unknown.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([[7, 7, 0], [0, 0, 2]]), chunks=1)
    >>> dask.compute(jitops.dask.region_stats(labels, properties=["area", "centroid"]))[0]
    {'label': array([2, 7]), 'area': array([1, 2]), 'centroid-0': array([1., 0.]),
     'centroid-1': array([2. , 0.5])}
    """
    labels, image, index = as_inputs(labels=labels, image=image, index=exact_ids(index))
    labels = chunked(check_labels(labels))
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
    if axes is not None:
        options = {"properties": properties, "index": index, "spacing": spacing}
        return _of_batch(labels, image, axes, options)
    # The row of a label that is absent checks the options, and shows the columns and their dtypes.
    nothing = np.zeros((0,) * labels.ndim, labels.dtype)
    pixels = (
        None if image is None else np.zeros(nothing.shape + image.shape[labels.ndim :], image.dtype)
    )
    one = np.ones(1, labels.dtype if index is None else index.dtype)
    absent = in_memory.region_stats(
        nothing, pixels, properties=properties, index=one, spacing=spacing
    )
    names = {_SOURCES.get(name, name) for name in (key.partition("-")[0] for key in absent)}
    if refused := sorted(names & {"median", *NEEDS}):
        raise ValueError(
            f"properties must not include {refused[0]!r}, which cannot be merged from the chunks' "
            "results: take it with jitops.region_stats on each region's bbox"
        )
    sizes = None if spacing is None else [float(size) for size in np.ravel(spacing)]
    sizes = sizes and np.broadcast_to(sizes, labels.ndim).tolist()

    image = None if names <= _OF_SHAPE else image
    graph = Graph("region_stats", labels, image, index, sorted(absent), sizes)
    wanted = block_at(index, [0])
    with_zero = False if index is None else graph.add("zero", _has_zero, wanted)
    table = _whole_table(graph, labels, image, names, with_zero)
    places = None if index is None else graph.add("places", _places, table, wanted)
    chunks, columns = [(math.nan,)] if index is None else index.chunks, {}
    for heading, (entry,) in absent.items():
        name, *numbers = heading.split("-")
        at = tuple(map(int, numbers))
        scale = _scale(ALIASES.get(name, name), at, sizes)
        call = (_column, table, places, _SOURCES.get(name, name), at, labels.shape, scale, entry)
        columns[heading] = graph.array(heading, chunks, meta_like(labels, entry.dtype), [call])
    return columns if index is None else columns | {"label": index}


def _large(table: Table, min_size: float) -> Array:
    return table["label"][table["area"] >= min_size]


@op(labels=Role.CONSTANT)
def _only(labels: Array, kept: Array) -> Array:
    runs = runs_of(labels)
    return paint(runs, runs.ids * (places_in(kept, runs.ids) >= 0))


def remove_small_regions(
    labels: Array, min_size: float, *, axes: int | Sequence[int] | None = None
) -> da.Array:
    """Set to 0 every label that has fewer than `min_size` elements in the whole array.

    The result is that of `jitops.remove_small_regions`. Like the image of `label`, `labels` is
    computed twice, so that it need not fit in memory.

    Parameters
    ----------
    labels : dask array of integers
    min_size : number
        A region of exactly this size stays.
    axes : int or sequence of int, optional
        The spatial axes. Each image of the batch along the others gets tasks of its own.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([4, 4, 0, 9, 2, 2, 2]), chunks=1)
    >>> jitops.dask.remove_small_regions(labels, 2).compute()
    array([4, 4, 0, 0, 2, 2, 2])
    """
    min_size = as_real("min_size", min_size, 0)
    labels = chunked(check_labels(*as_inputs(labels=labels)))
    frame = frame_of(labels, axes, as_given=True)
    if frame.batch and labels.size:
        cleaned = [remove_small_regions(each, min_size) for each in _images(frame, labels)]
        for size in frame.batch[::-1]:
            cleaned = [da.stack(cleaned[k : k + size]) for k in range(0, len(cleaned), size)]
        return cleaned[0].transpose(np.argsort(frame.order).tolist()).rechunk(labels.chunks)
    graph = Graph("remove_small_regions", labels, min_size)
    kept = graph.add("large", _large, _whole_table(graph, labels, None, set(), False), min_size)
    calls = [(_only, chunk.ref, kept) for chunk in blocks(labels)]
    meta = meta_like(labels, labels.dtype.newbyteorder("="))
    return graph.array("paint", labels.chunks, meta, calls, reread_after=[kept])
