"""Renumbering, removing and filling regions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.sorting import best_first
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec
from jitops._core.checks import as_axes, as_int, as_real
from jitops.regions.bits.source import MASK, runs_backwards, zeros_in
from jitops.regions.checks import check_labels, warn_of_mask
from jitops.regions.grid.frames import as_mask, frame_of
from jitops.regions.labeling.components import label_images
from jitops.regions.labeling.links import rank_of, steps_within
from jitops.regions.labeling.numbering import dtype_for, look_up
from jitops.regions.measure.geometry import areas, border_contacts
from jitops.regions.measure.painting import paint
from jitops.regions.measure.runs import Runs, runs_of, split_by_image


def _regions(labels: Array) -> Runs:
    runs = runs_of(check_labels(labels))
    warn_of_mask(runs.ids)
    return runs


def _keep(labels: Array, axes: Any, choose: Callable[[Array, Array], Array]) -> Array:
    """Keep the regions for which ``choose(areas, images)`` is true. One image has None."""
    if axes is None:
        runs = _regions(labels)
        return paint(runs, runs.ids * choose(areas(runs), None))
    frame = frame_of(labels := check_labels(labels), axes)
    runs = _regions(frame.flat(labels).reshape(frame.images, math.prod(frame.shape)))
    runs, images = split_by_image(runs)
    return frame.restore(paint(runs, runs.ids * choose(areas(runs), images)))


@op(
    labels=Role.CONSTANT,
    cpu_plans=False,
    results=lambda labels: (Spec(labels.shape, np.int32), Spec([Count()], labels.dtype)),
)
def relabel(labels: Array) -> tuple[Array, Array]:
    """Renumber the labels other than 0 as 1, 2, 3..., keeping their order.

    It waits for the GPU.

    Parameters
    ----------
    labels : array of integers

    Returns
    -------
    labels : array
        int32, or int64 if the count needs it.
    old : array
        ``old[k - 1]`` is the label that became ``k``.

    Examples
    --------
    >>> jo.relabel(np.array([90, 0, 5, 90]))
    (array([2, 0, 1, 2], dtype=int32), array([ 5, 90]))
    """
    runs = _regions(labels)
    count = runs.ids.size
    numbers = array_module(labels).arange(1, count + 1, dtype=dtype_for(count, None))
    return paint(runs, numbers), runs.ids


@op(labels=Role.CONSTANT, cpu_plans=False, results=lambda labels: labels)
def remove_small_regions(
    labels: Array, min_size: float, *, axes: int | Sequence[int] | None = None
) -> Array:
    """Set to 0 every label that has fewer than `min_size` elements.

    The others keep their values. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
    min_size : number
        A region of exactly this size stays.
    axes : int or sequence of int, optional
        The spatial axes. The others are a batch, whose images are cleaned each on its own.

    Examples
    --------
    >>> jo.remove_small_regions(np.array([4, 4, 0, 9, 2, 2, 2]), 2)
    array([4, 4, 0, 0, 2, 2, 2])
    """
    min_size = as_real("min_size", min_size, 0)
    return _keep(labels, axes, lambda sizes, _: sizes >= min_size)


@op(labels=Role.CONSTANT, cpu_plans=False, results=lambda labels: labels)
def keep_largest_regions(
    labels: Array, k: int = 1, *, axes: int | Sequence[int] | None = None
) -> Array:
    """Set to 0 all but the `k` labels with the most elements.

    Those keep their values. Among equal sizes the lower label stays. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
    k : int
    axes : int or sequence of int, optional
        The spatial axes. The others are a batch, and `k` labels stay in each image.

    Examples
    --------
    >>> jo.keep_largest_regions(np.array([4, 4, 0, 9, 2, 2, 2]))
    array([0, 0, 0, 0, 2, 2, 2])
    """
    k, xp = as_int("k", k, minimum=0), array_module(labels)

    def largest(sizes: Array, images: Array) -> Array:
        order, chosen = best_first(sizes), xp.zeros(len(sizes), np.bool_)
        if images is None:
            chosen[order[:k]] = True
        else:  # slots are sorted by image, so each image's ranking takes the place of its slots
            order = order[xp.argsort(images[order], kind="stable")]
            chosen[order] = xp.arange(len(order)) - xp.searchsorted(images, images) < k
        return chosen

    return _keep(labels, axes, largest)


@op(labels=Role.CONSTANT, cpu_plans=False, results=lambda labels: labels)
def clear_border(
    labels: Array, *, axes: int | Sequence[int] | None = None, margin: int = 0
) -> Array:
    """Set to 0 every label that occurs on the border of the image.

    The others keep their values. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
    axes : int or sequence of int, optional
        The axes whose two ends count as border; by default all. ``(1, 2)`` spares the regions
        that only touch the top or bottom slice of a stack. A label is one region throughout,
        so number a batch with ``label(unique=True)``.
    margin : int
        The border is the outer ``margin + 1`` layers.

    Examples
    --------
    >>> jo.clear_border(np.array([1, 1, 0, 2, 0, 3]))
    array([0, 0, 0, 2, 0, 0])
    """
    chosen, margin = as_axes(axes, labels.ndim, "axes"), as_int("margin", margin, minimum=0)
    runs = _regions(labels)
    return paint(runs, runs.ids * np.logical_not(border_contacts(runs, chosen, margin)))


def _without_holes(gaps: Array, rank: int, axes: tuple[int, ...], max_size: float) -> Array:
    ndim = gaps.ndim
    neighbours = rank if len(axes) == ndim else steps_within(rank, axes, ndim)
    parts, count = label_images(gaps, 0, neighbours, (False,) * ndim, False, 0, None, None, False)
    enclosed = filled(gaps, (count.item() + 1,), True, np.bool_)
    for axis in axes:
        ends = slice(None, None, max(gaps.shape[axis] - 1, 1))
        enclosed[parts[(slice(None),) * axis + (ends,)]] = False
    if max_size < gaps.size:
        enclosed[1:] &= areas(runs_of(parts)) <= max_size
    enclosed[0] = True
    return look_up(enclosed, parts, array_module(gaps).empty(gaps.shape, np.bool_))


@op(mask=MASK, narrow=None, cpu_plans=False, results=as_mask)
def fill_holes(
    mask: Array,
    *,
    connectivity: int | None = None,
    axes: int | Sequence[int] | None = None,
    max_size: float | None = None,
) -> Array:
    """Fill the parts of the background that are not connected to the border.

    It waits for the GPU.

    Parameters
    ----------
    mask : array
        Zeros are background.
    connectivity : int, optional
        Of the background, as in `label`. The default, 1, lets nothing escape through a corner.
    axes : int or sequence of int, optional
        The spatial axes; by default all. ``(1, 2)`` fills each slice of a stack on its own.
    max_size : number, optional
        Fill only the holes of at most so many elements.

    Returns
    -------
    array of bool

    Examples
    --------
    >>> jo.fill_holes(np.array([0, 1, 0, 0, 1, 0]))
    array([False,  True,  True,  True,  True, False])
    """
    chosen = as_axes(axes, mask.ndim, "axes")
    rank = rank_of(connectivity, len(chosen))
    most = math.inf if max_size is None else as_real("max_size", max_size, 0)
    if not mask.size or not chosen:
        return mask.astype(np.bool_)
    if runs_backwards(
        gaps := zeros_in(mask)
    ):  # any numbering will do, so work in the memory's order
        return _without_holes(gaps.T, rank, tuple(mask.ndim - 1 - axis for axis in chosen), most).T
    return _without_holes(gaps, rank, chosen, most)
