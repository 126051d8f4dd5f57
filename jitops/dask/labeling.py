"""Connected-component labeling of a chunked image."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef
from numpy.typing import DTypeLike

from jitops import regions
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.checks import as_axes, as_bool
from jitops.dask.arguments import (
    Block,
    Shape,
    as_inputs,
    blocks,
    chunked,
    lazy_op,
    meta_like,
    on_host,
)
from jitops.dask.graph import Call, Graph
from jitops.dask.numbering import Numbers, join, paint, rank_slab
from jitops.dask.seams import Job, crossings, stitch, survey
from jitops.regions.bits.source import as_background
from jitops.regions.labeling.components import spatial_axes
from jitops.regions.labeling.links import Step, rank_of, steps_of, steps_within
from jitops.regions.labeling.numbering import dtype_for


def _counts(numbers: Numbers, shape: Shape, meta: Array) -> Array:
    return array_module(meta).asarray(numbers.counts.reshape(shape))


def _neighbour(place: Shape, way: Step, grid: Shape, wrap: Sequence[bool]) -> Shape:
    moved = zip(map(operator.add, place, way), grid, wrap, strict=True)
    return tuple(at % size if wraps else at for at, size, wraps in moved)


def _label_images(
    graph: Graph,
    chunks: list[Block],
    images: int,
    job: Job,
    wrap: Sequence[bool],
    largest: int,
    dtype: np.dtype[Any],
) -> tuple[TaskRef, list[Call]]:
    """Add the tasks for `chunks`, which make up whole images, each of up to `largest` elements.

    Return the task that numbers the regions, and the call that paints each chunk.
    """
    spatial = slice(-len(job.shape), None)
    grid = tuple(at + 1 for at in chunks[-1].place[spatial])
    surveys = {
        place[spatial]: graph.add("survey", survey, ref, job, origin[spatial], n * (largest + 1))
        for n, (place, origin, ref) in enumerate(chunks)
    }
    ways, ledgers = crossings(job.steps, job.seamed), []
    for place, own in surveys.items():
        neighbours = [surveys.get(_neighbour(place, way, grid, wrap)) for way in ways]
        ledgers.append(graph.add("stitch", stitch, job, own, *neighbours))
    width, rows, borders = math.prod(grid[1:]), [], []
    for at in range(0, len(chunks), width):
        slab = graph.add("rank", rank_slab, job, images, *ledgers[at : at + width])
        rows.append(graph.add("rows", operator.getitem, slab, 0))
        borders.append(graph.add("border", operator.getitem, slab, 1))
    numbers = graph.add("join", join, dtype, *borders)
    return numbers, [
        (paint, chunk.ref, job, dtype, numbers, n // width, rows[n // width], n % width)
        for n, chunk in enumerate(chunks)
    ]


def _label_stack(
    stack: da.Array,
    steps: frozenset[Step],
    wrap: Sequence[bool],
    by_value: bool,
    background: Any,
    dtype: np.dtype[Any],
    count_meta: Array,
) -> tuple[da.Array, da.Array]:
    """Label an array that is not empty, and whose last ``len(wrap)`` axes are the spatial ones."""
    batch = stack.ndim - len(wrap)
    cut = [axis for axis, n in enumerate(stack.numblocks[batch:]) if n > 1]
    seamed = tuple(axis for axis, wraps in enumerate(wrap) if wraps or axis in cut)
    job = Job(stack.shape[batch:], steps, by_value, background, seamed, max(cut, default=0))
    options = (sorted(steps), wrap, by_value, background, dtype, str(type(count_meta)))
    graph, largest = Graph("label", stack, *options), math.prod(stack.chunksize)
    chunks, paints, counts = blocks(stack), [], []
    for shape in itertools.product(*stack.chunks[:batch]):
        own = list(itertools.islice(chunks, math.prod(stack.numblocks[batch:])))
        numbers, calls = _label_images(graph, own, math.prod(shape), job, wrap, largest, dtype)
        counts.append(graph.add("counts", _counts, numbers, shape, count_meta))
        paints += calls
    return (
        graph.array("paint", stack.chunks, meta_like(stack, dtype), paints, reread_after=counts),
        graph.array("count", stack.chunks[:batch], count_meta, [(np.copy, c) for c in counts]),
    )


def _regions_before(counts: Array, dtype: np.dtype[Any]) -> Array:
    dtype_for(int(counts.sum()), dtype)
    return (counts.cumsum().reshape(counts.shape) - counts).astype(dtype)


def _numbered_on(labels: da.Array, counts: da.Array, spatial: Shape) -> da.Array:
    """Add to the labels of each image the number of regions in the images before it."""
    if not (counts.ndim and labels.size):
        return labels
    meta = meta_like(counts, labels.dtype)
    before = counts.rechunk(-1).map_blocks(_regions_before, labels.dtype, meta=meta)
    return labels + da.expand_dims(before.rechunk(counts.chunks), spatial) * (labels != 0)


@lazy_op("image")
def label(
    image: Array,
    structure: Array = None,
    *,
    connectivity: int | None = None,
    by_value: bool = False,
    background: float | None = 0,
    wrap: bool | Sequence[bool] = False,
    axes: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    unique: bool = False,
) -> tuple[da.Array, da.Array]:
    """Give each connected region its own number, exactly as `jitops.label` does.

    `image` is computed twice, once to find the regions and once to write their numbers, so that
    neither it nor the labels need fit in memory. Only the chunks' faces, and what is learnt from
    them, pass between tasks.

    Parameters
    ----------
    image : dask array
        In any chunks. Call its ``persist`` first if it is costly or random.
    structure, connectivity, by_value, background, wrap, axes, unique
        As for `jitops.label`. `structure` must be in memory.
    dtype : dtype, optional
        Of the labels. The default is int32, or int64 if an image has more elements than int32 can
        count. One that proves too narrow raises `ValueError` before any chunk of labels is made.
    out : None
        A lazy result has nowhere to go: write it with ``to_zarr`` or ``store``.

    Returns
    -------
    labels : dask array
        With the shape and the chunks of `image`, less any empty chunks.
    count : dask array of int64
        Of shape ``()``, or with `axes` of the batch's shape. Compute it together with the labels,
        or the first pass runs again.

    Examples
    --------
    >>> import dask, dask.array as da, jitops.dask
    >>> labels, count = jitops.dask.label(da.eye(4, chunks=2), connectivity=8)
    >>> labels, count = dask.compute(labels, count)
    >>> labels.diagonal(), int(count)
    (array([1, 1, 1, 1], dtype=int32), 1)
    """
    if out is not None:
        raise TypeError(
            f"out must be None for a lazy result, got {type(out).__name__}: write the labels with "
            "labels.to_zarr(out) or labels.store(out)"
        )
    image = chunked(*as_inputs(image=image))
    if as_bool("unique", unique) and axes is not None:
        dtype = dtype_for(image.size, None) if dtype is None else dtype
        shared: dict[str, Any] = {"by_value": by_value, "background": background, "wrap": wrap}
        found = label(image, structure, connectivity=connectivity, axes=axes, dtype=dtype, **shared)
        return _numbered_on(*found, as_axes(axes, image.ndim, "axes")), found[1]
    # An empty image meets every check of the options, and no kernel.
    options: dict[str, Any] = {"by_value": by_value, "background": background, "dtype": dtype}
    spatial = range(image.ndim) if axes is None else spatial_axes(axes, image.ndim)
    ndim = len(spatial)
    empty = np.zeros((0,) * (ndim + 1), image.dtype)
    options |= {"connectivity": connectivity, "wrap": wrap, "axes": range(1, ndim + 1)}
    checked = regions.label(empty, structure, **options)[0].dtype
    size = math.prod(image.shape[axis] for axis in spatial)
    labels_dtype = dtype_for(size, None) if dtype is None else checked

    batch = [axis for axis in range(image.ndim) if axis not in spatial]
    count_meta = np.zeros((), np.int64) if axes is None else meta_like(image, np.int64)
    if not image.size:
        labels = array_module(meta_like(image, np.bool_)).zeros(image.shape, labels_dtype)
        counts = array_module(count_meta).zeros([image.shape[axis] for axis in batch], np.int64)
        return chunked(labels, image.chunks), chunked(counts)
    if structure is None:
        steps = steps_within(rank_of(connectivity, ndim), tuple(range(ndim)), ndim)
    else:
        steps = steps_of(on_host(as_inputs(structure=structure)[0]), ndim)
    rising = sorted(range(ndim), key=spatial.__getitem__)
    steps = frozenset(tuple(step[k] for k in rising) for step in steps if any(step))
    wraps = [bool(each) for each in np.broadcast_to(wrap, ndim)[rising]]
    background = as_background("background", background)
    rest = (bool(by_value), background, labels_dtype, count_meta)
    if not spatial:  # each element is an image
        labels, counts = _label_stack(image[..., None], steps, [False], *rest)
        return labels[..., 0], counts
    order = batch + sorted(spatial)
    if order == sorted(order):
        return _label_stack(image, steps, wraps, *rest)
    labels, counts = _label_stack(image.transpose(order), steps, wraps, *rest)
    return labels.transpose(np.argsort(order).tolist()), counts
