"""Measurements over labeled regions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.checks import as_finite, as_int
from jitops.compat.ndimage.selection import Selection, selecting
from jitops.regions.measure.intensity import exact_totals
from jitops.regions.measure.painting import grouped
from jitops.regions.measure.properties import measure


def _column(name: str, input: Array, labels: Array, index: Any) -> Array:
    with selecting(input, labels, index) as chosen:
        return chosen.shaped(measure(chosen.runs, chosen.image, {name})[name])


def sum_labels(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the sum over each region: float64 for an array `index`, else as ``np.sum`` would.

    Examples
    --------
    >>> from jitops.compat import ndimage
    >>> ndimage.sum_labels([1, 2, 4], labels=[1, 1, 2], index=[2, 1, 5])
    array([4., 3., 0.])
    """
    with selecting(input, labels, index) as chosen:
        image = chosen.image
        if chosen.shape:
            return chosen.shaped(measure(chosen.runs, image, {"sum"})["sum"])
        totals = exact_totals(image, chosen.runs)
        return chosen.shaped(totals.astype(image.dtype) if image.dtype.kind == "f" else totals)


def sum(input: Array, labels: Array = None, index: Any = None) -> Array:
    """The older name of `sum_labels`."""
    return sum_labels(input, labels, index)


def mean(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the mean of each region in float64; NaN for an absent label."""
    return _column("mean", input, labels, index)


def variance(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the variance of each region, divided by its size, in float64."""
    return _column("var", input, labels, index)


def standard_deviation(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the square root of the `variance`."""
    return _column("std", input, labels, index)


def median(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the median of each region; NaN for an absent label."""
    with selecting(input, labels, index) as chosen:
        found = measure(chosen.runs, chosen.image, {"median"})["median"]
        return chosen.shaped(found.astype(float_dtype(chosen.dtype)))


def _extremes(input: Array, labels: Array, index: Any, *names: str) -> tuple[Any, ...]:
    """An absent label has the value 0 at the origin, unless it is the only one asked for."""
    with selecting(input, labels, index) as chosen:
        if not chosen.shape and not chosen.runs.starts.size:
            raise ValueError("labels and index must select at least one element, got none")
        found = measure(chosen.runs, chosen.image, {"area", *names})
        xp, present = array_module(chosen.image), found["area"] > 0
        return tuple(
            chosen.tuples(xp.maximum(found[name], 0))
            if name.startswith("arg")
            else chosen.shaped(xp.where(present, found[name], False).astype(chosen.dtype))
            for name in names
        )


def minimum(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the minimum of each region; 0 for an absent label in an array `index`."""
    return _extremes(input, labels, index, "min")[0]


def maximum(input: Array, labels: Array = None, index: Any = None) -> Array:
    """Return the maximum of each region; 0 for an absent label in an array `index`."""
    return _extremes(input, labels, index, "max")[0]


def minimum_position(input: Array, labels: Array = None, index: Any = None) -> Any:
    """Return the first position of the `minimum` as a tuple, or a list of them."""
    return _extremes(input, labels, index, "argmin")[0]


def maximum_position(input: Array, labels: Array = None, index: Any = None) -> Any:
    """Return the first position of the `maximum` as a tuple, or a list of them."""
    return _extremes(input, labels, index, "argmax")[0]


def extrema(input: Array, labels: Array = None, index: Any = None) -> tuple[Any, ...]:
    """Return `minimum`, `maximum`, `minimum_position` and `maximum_position` together."""
    return _extremes(input, labels, index, "min", "max", "argmin", "argmax")


def center_of_mass(input: Array, labels: Array = None, index: Any = None) -> Any:
    """Return the mean position weighted by `input` as a tuple, or a list of them."""
    with selecting(input, labels, index) as chosen:
        found = measure(chosen.runs, chosen.image, {"weighted_centroid"})
        return chosen.tuples(found["weighted_centroid"])


def _members(chosen: Selection) -> tuple[Array, Array, Array]:
    """The values and flat positions of the regions, one after another, and their edges."""
    positions, edges = grouped(chosen.runs)
    return chosen.image.ravel()[positions].astype(chosen.dtype, copy=False), positions, edges


def _for_each(
    chosen: Selection, edges: Array, compute: Callable[[int, slice], Any], dtype: Any, default: Any
) -> Any:
    """``compute(slot, span)`` for each entry of the index that is present."""
    xp = array_module(edges) if np.dtype(dtype).kind in "biufc" else np
    results, bounds = xp.empty(chosen.rows.size, dtype), edges.tolist()
    results[...] = default
    for k, slot in enumerate(chosen.rows.tolist()):
        if bounds[slot] < bounds[slot + 1]:
            results[k] = compute(slot, slice(bounds[slot], bounds[slot + 1]))
    return results.reshape(chosen.shape) if chosen.shape else results[0]


def _require_labels(labels: Array, index: Any) -> None:
    if labels is None and index is not None:
        raise ValueError("labels must be given if index is, got None")


def histogram(
    input: Array, min: float, max: float, bins: int, labels: Array = None, index: Any = None
) -> Any:
    """Count each region's values in `bins` equal bins from `min` to `max`, both included.

    An array `index` gives a NumPy array of objects: the counts, or None for an absent label.
    """
    _require_labels(labels, index)
    low, bins = as_finite("min", min), as_int("bins", bins, minimum=1)
    high = as_finite("max", max, low)
    with selecting(input, labels, index, c_order=True) as chosen:
        xp, slots = array_module(chosen.image), chosen.runs.ids.size
        require_memory("the histograms", (slots + 1, bins + 2), np.int64, chosen.image)
        values, _, edges = _members(chosen)
        values, limits = values.astype(np.float64), xp.asarray(np.linspace(low, high, bins + 1))
        # Two more bins take what lies below and above; NaN sorts above.
        cells = xp.searchsorted(limits, values, side="right") - (values == high)
        cells += (xp.searchsorted(edges, xp.arange(values.size), side="right") - 1) * (bins + 2)
        size = slots * (bins + 2)
        counts = xp.bincount(cells, minlength=size) if cells.size else xp.zeros(size, np.int64)
        counts = counts.reshape(slots, bins + 2)[:, 1:-1]
        if index is None:
            return counts[0].copy()
        return _for_each(chosen, edges, lambda slot, _: counts[slot].copy(), object, None)


def labeled_comprehension(
    input: Array,
    labels: Array,
    index: Any,
    func: Callable[..., Any],
    out_dtype: DTypeLike,
    default: Any,
    pass_positions: bool = False,
) -> Any:
    """Return ``func(input[labels == i])`` for each `i` in `index`, or `default` if it is absent.

    The values come in C order. With `pass_positions`, `func` also gets their flat positions.

    Examples
    --------
    >>> from jitops.compat import ndimage
    >>> ndimage.labeled_comprehension([1, 5, 4], [1, 1, 2], [1, 2, 3], np.ptp, int, -1)
    array([ 4,  0, -1])
    """
    _require_labels(labels, index)
    if not callable(func):
        raise TypeError(f"func must be callable, got {func!r}")
    with selecting(input, labels, index, c_order=True) as chosen:
        values, positions, edges = _members(chosen)
        arguments = (values, positions) if pass_positions else (values,)
        if index is None:
            return func(*arguments)
        return _for_each(
            chosen, edges, lambda _, span: func(*(x[span] for x in arguments)), out_dtype, default
        )
