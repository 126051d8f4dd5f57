"""The tables of overlaps and of contacts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec, reduced
from jitops._core.checks import require_shape
from jitops.regions.bits.source import UNSIGNED
from jitops.regions.checks import check_labels, warn_of_mask
from jitops.regions.grid.frames import frame_of, spacing_of
from jitops.regions.grid.neighbours import links_along, sizes_of, steps_inside
from jitops.regions.labeling.links import rank_of
from jitops.regions.measure.geometry import areas, batch_columns
from jitops.regions.measure.runs import Runs, runs_of
from jitops.regions.measure.slots import slots_of
from jitops.regions.pairs.tally import tally

_IN_PLACE = np.zeros((1, 4), np.int64)  # a link that leads nowhere else


def _as_labels(bits: Array, dtype: np.dtype[Any]) -> Array:
    return bits.astype(UNSIGNED[dtype.itemsize]).view(dtype)


def _totals(slots: Array, count: int, lengths: Array) -> Array:
    """The sum of the `lengths` in each of `count` slots."""
    xp = array_module(slots)
    zeros, ids = xp.zeros(len(slots), np.int64), xp.empty(count, np.bool_)
    return areas(Runs(zeros, lengths, slots, ids, (), False))


def _distinct(major: Array, minor: Array, count: int) -> tuple[Array, Array, Array]:
    """The distinct pairs, rising, of a slot and one of `count` others; and each pair's place."""
    keys, places = slots_of(major * count + minor)
    return keys // max(count, 1), keys % max(count, 1), places


def overlaps(a: Array, b: Array) -> tuple[dict[str, Array], tuple[Array, Array]]:
    """The table, and its labels as slots."""
    a, b = check_labels(a, "a"), check_labels(b, "b")
    require_shape("b", b, a.shape, "a")
    frame = frame_of(a, None)
    x, y, _, lengths = tally(frame.bits(a), frame.bits(b), _IN_PLACE, sizes_of((a.size,)), 1, False)
    (a_ids, x), (b_ids, y) = slots_of(_as_labels(x, a.dtype)), slots_of(_as_labels(y, b.dtype))
    for name, ids in (("a", a_ids), ("b", b_ids)):
        if len(ids) <= 2:
            warn_of_mask(ids[ids != 0], name)
    a_areas, b_areas = _totals(x, len(a_ids), lengths), _totals(y, len(b_ids), lengths)
    x, y, places = _distinct(x, y, len(b_ids))
    (both,) = ((a_ids[x] != 0) & (b_ids[y] != 0)).nonzero()
    x, y, area = x[both], y[both], _totals(places, len(x), lengths)[both]
    iou = area / (a_areas[x] + b_areas[y] - area)
    table = {"a": a_ids[x], "b": b_ids[y], "area": area, "iou": iou}
    return table, (x, y)


def overlap_results(a: Spec, b: Spec) -> dict[str, Spec]:
    rows, dtypes = [Count()], {"a": a.dtype, "b": b.dtype, "area": np.int64, "iou": np.float64}
    return {name: Spec(rows, dtype, True) for name, dtype in dtypes.items()}


@op(a=Role.CONSTANT, b=Role.CONSTANT, narrow=None, cpu_plans=False, results=overlap_results)
def label_overlap(a: Array, b: Array) -> dict[str, Array]:
    """Tabulate the pairs of regions that overlap in two label images.

    Time and memory follow the elements and the pairs present, never the size of the labels or the
    product of their counts. It waits for the GPU.

    Parameters
    ----------
    a, b : array of integers
        Of one shape. 0 is background.

    Returns
    -------
    dict of str to array
        A row for each pair, sorted by ``a`` and then ``b``: the two labels, the ``area`` that they
        share in elements, and their ``iou`` in float64.

    Examples
    --------
    >>> jo.label_overlap(np.array([1, 1, 1, 2, 0]), np.array([5, 5, 7, 7, 7]))
    {'a': array([1, 1, 2]), 'b': array([5, 7, 7]), 'area': array([2, 1, 1]),
     'iou': array([0.66666667, 0.2       , 0.33333333])}
    """
    return overlaps(a, b)[0]


def _contact_results(labels: Spec, spacing: Any, axes: Any) -> dict[str, Spec]:
    dtypes: dict[str, Any] = {
        f"batch-{k}": np.int64 for k in range(len(reduced(labels.shape, axes)))
    }
    dtypes |= {"a": labels.dtype, "b": labels.dtype}
    dtypes["area"], rows = np.int64 if spacing is None else np.float64, [Count()]
    return {name: Spec(rows, dtype, True) for name, dtype in dtypes.items()}


@op(labels=Role.CONSTANT, narrow=None, cpu_plans=False, results=_contact_results)
def contacts(
    labels: Array,
    *,
    connectivity: int | None = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> dict[str, Array]:
    """Tabulate the pairs of regions that touch, which are the edges of their adjacency graph.

    Time and memory follow the elements and the pairs present, never the size of the labels or the
    square of their count. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
        0 is background, and touches nothing.
    connectivity : int, optional
        As in `label`. The default, 1, counts faces.
    spacing : float or sequence of float, optional
        The step along each spatial axis. It needs face connectivity.
    axes : int or sequence of int, optional
        The spatial axes, in the order that `spacing` follows. The others are a batch.

    Returns
    -------
    dict of str to array
        A row for each image and pair, sorted: ``batch-0``... for the axes of a batch, the labels
        ``a`` and ``b`` with ``a < b``, and ``area``. That is the number of pairs of neighbouring
        elements, or with `spacing` the area of the shared faces in float64.

    Examples
    --------
    >>> jo.contacts(np.array([[1, 2, 0], [1, 2, 3]]))
    {'a': array([1, 2]), 'b': array([2, 3]), 'area': array([2, 1])}
    """
    labels = check_labels(labels)
    frame, xp = frame_of(labels, axes), array_module(labels)
    ndim = len(frame.shape)
    rank, steps = rank_of(connectivity, ndim), spacing_of(spacing, ndim)
    if spacing is not None and rank > 1:
        raise ValueError(
            f"connectivity must be 1 with a spacing, as only faces have an area, got {connectivity}"
        )
    # With a spacing, each axis is counted on its own, so that no sum depends on the order of work.
    tags, values = 1 if spacing is None else max(ndim, 1), frame.bits(labels)
    onward = [step for step in steps_inside(frame.shape, rank) if step > (0,) * ndim]
    tagged = [(s, frame.places.index(s.index(1)) if tags > 1 else 0) for s in onward]
    links = links_along(tagged, frame.shape)
    x, y, tag, lengths = tally(values, values, links, sizes_of(frame.shape), tags, True)
    if not len(x) and labels.dtype == np.uint8:
        warn_of_mask(runs_of(labels).ids)
    x, y = _as_labels(x, labels.dtype), _as_labels(y, labels.dtype)
    ids, slots = slots_of(xp.concatenate([xp.minimum(x, y), xp.maximum(x, y)]))
    x, y, places = _distinct(slots[: len(x)], slots[len(x) :], len(ids))
    table = {}
    if frame.batch:
        images, pairs, places = _distinct(tag // tags, places, len(x))
        table, x, y = batch_columns(images, frame.batch), x[pairs], y[pairs]
    area = _totals(places * tags + tag % tags, len(x) * tags, lengths)
    if spacing is not None:
        faces = [math.prod(steps[:k] + steps[k + 1 :], start=1.0) for k in range(tags)]
        area = sum(area[k::tags] * face for k, face in enumerate(faces))
    return table | {"a": ids[x], "b": ids[y], "area": area}
