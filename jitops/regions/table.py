"""The table of per-region measurements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from jitops._core.boundary import Role
from jitops._core.checks import as_positive, one_of, require_integers
from jitops._core.dispatch import op
from jitops._core.kinds import Array, array_module, detach
from jitops._core.layout import cast, dense, float_dtype, require_memory
from jitops.regions import geometry, intensity
from jitops.regions.median import medians
from jitops.regions.runs import Runs, runs_of, runs_of_index
from jitops.regions.slots import exact_ids

_SHAPE_DEFAULTS = ("area", "bbox", "centroid")
_IMAGE_DEFAULTS = ("sum", "mean", "var", "std", "min", "max")
_OF_SHAPE = (*_SHAPE_DEFAULTS, "covariance")
_OF_IMAGE = (*_IMAGE_DEFAULTS, "median", "argmin", "argmax", "weighted_centroid")
_NEED_EXTREMES = frozenset({"min", "max", "median", "argmin", "argmax"})
_IN_IMAGE_DTYPE = frozenset({"sum", "mean", "var", "std", "median"})


def check_labels(labels: Array) -> Array:
    """`labels`, if they are integers."""
    if labels.dtype.kind == "b":
        raise TypeError("labels must hold integers, got dtype bool: label a mask with jitops.label")
    require_integers("labels", labels)
    return labels if labels.dtype.kind != "f" else labels.astype(np.int32)  # an empty list


def _measure_image(
    runs: Runs, image: Array, names: Collection[str], counts: Array, present: Array
) -> dict[str, Array]:
    sums, extremes = intensity.totals(
        image, runs=runs, extremes=not _NEED_EXTREMES.isdisjoint(names)
    )
    xp, pixels = array_module(counts), None
    found = {"sum": sums, "mean": sums / counts}
    if any(name not in ("sum", "mean", "min", "max") for name in names):
        pixels = intensity.pixels_of(detach(image), runs)
    if pixels and ("var" in names or "std" in names):
        found["var"] = intensity.variances(pixels, runs, detach(found["mean"]), counts)
        found["std"] = xp.sqrt(found["var"])
    if pixels and "weighted_centroid" in names:
        moments = intensity.first_moments(pixels, runs)
        found["weighted_centroid"] = moments / detach(sums)[:, None]
    if extremes is None:
        return found
    extremes, missing = detach(extremes), np.nan if image.dtype.kind == "f" else 0
    filled = xp.where(present[:, None], extremes, missing).astype(image.dtype)
    found["min"], found["max"] = filled[:, 0], filled[:, 1]
    if pixels and "median" in names:
        ordered = present & (extremes[:, 0] == extremes[:, 0])
        found["median"] = xp.where(ordered, medians(pixels, runs), np.nan)
    if pixels and ("argmin" in names or "argmax" in names):
        places = xp.where(present[:, None, None], intensity.locate(pixels, runs, extremes), -1)
        found["argmin"], found["argmax"] = places[:, 0], places[:, 1]
    return found


def measure(runs: Runs, image: Array, names: Collection[str]) -> dict[str, Array]:
    """At least the named properties and the area, in 64 bits (extremes in the image's dtype).

    Each has a row for each slot, then any axes of coordinates, then channels if it is the image's.
    """
    xp = array_module(runs.starts)
    if "bbox" in names or "centroid" in names or "covariance" in names:
        area, totals, firsts, ends = geometry.extents(runs)
    else:
        area = geometry.areas(runs)
    present = (area > 0)[:, None]
    counts = xp.where(present, area[:, None], np.nan)
    found = {"area": area}
    if "bbox" in names:
        found["bbox"] = xp.concatenate([firsts, ends], axis=1) * present
    if "centroid" in names or "covariance" in names:
        found["centroid"] = totals / counts
    if "covariance" in names:
        found["covariance"] = geometry.scatter_matrices(runs, found["centroid"]) / counts[:, None]
    if of_image := [name for name in names if name in _OF_IMAGE]:
        with np.errstate(all="ignore"):
            found |= _measure_image(runs, image, of_image, counts, present)
    return found


def _names_of(properties: Any, image: Array) -> tuple[str, ...]:
    if properties is None:
        return _SHAPE_DEFAULTS if image is None else _SHAPE_DEFAULTS + _IMAGE_DEFAULTS
    if not isinstance(properties, Iterable):
        raise TypeError(f"properties must be a name or a list of names, got {properties!r}")
    names = []
    for name in [properties] if isinstance(properties, str) else properties:
        if one_of("properties", name, ("label", *_OF_SHAPE, *_OF_IMAGE)) != "label":
            names.append(name)
        if name in _OF_IMAGE and image is None:
            raise ValueError(f"image must be given for the property {name!r}, got None")
    return tuple(dict.fromkeys(names))


def _spacing_of(spacing: Any, ndim: int) -> list[float]:
    if not isinstance(spacing, tuple | list) and getattr(spacing, "ndim", 0) != 1:
        return [as_positive("spacing", spacing)] * ndim
    if len(spacing) != ndim:
        raise ValueError(f"spacing must be one number or {ndim}, one for each axis, got {spacing}")
    return [as_positive("spacing", each) for each in spacing]


def _in_units(found: dict[str, Array], spacing: list[float]) -> None:
    scale = array_module(found["area"]).asarray(spacing, np.float64)
    for name, factor in (
        ("area", math.prod(spacing, start=1.0)),
        ("centroid", scale),
        ("weighted_centroid", scale[:, None]),
        ("covariance", scale[:, None] * scale),
    ):
        if name in found:
            found[name] = found[name] * factor


def _columns(name: str, values: Array) -> Iterable[tuple[str, Array]]:
    """Name each column of `values` by its indices, and make it contiguous."""
    suffixes = list(itertools.product(*(map(str, range(n)) for n in values.shape[1:])))
    stack = values.reshape(len(values), len(suffixes)).T
    if detach(stack) is stack:
        stack = dense(stack)
    return [("-".join((name, *suffix)), stack[k]) for k, suffix in enumerate(suffixes)]


class _HalfColumns(dict[str, str]):
    """The columns that keep a half-precision image's dtype. Sums and variances would overflow."""

    def get(self, key: str, default: Any = None) -> Any:
        return None if key.partition("-")[0] in ("sum", "var") else "image"


@op("image", labels=Role.CONSTANT, index=Role.CONSTANT, narrow=_HalfColumns())
def _region_stats(
    labels: Array, image: Array = None, index: Array = None, *, properties: Any, spacing: Any
) -> dict[str, Array]:
    labels, names = check_labels(labels), _names_of(properties, image)
    if image is not None and labels.shape not in (image.shape, image.shape[:-1]):
        raise ValueError(
            f"image must have the labels' shape {labels.shape}, with or without a last axis of "
            f"channels, got shape {image.shape}"
        )
    if image is not None and image.shape[labels.ndim :] == (0,):
        raise ValueError(f"image must have at least one channel, got shape {image.shape}")
    if spacing is not None:
        spacing = _spacing_of(spacing, labels.ndim)
    if index is None:
        runs, rows = runs_of(labels), None
        table = {"label": runs.ids}
    else:
        require_integers("index", index)
        if index.ndim > 1:
            raise ValueError(f"index must be one label or a list of them, got shape {index.shape}")
        table = {"label": index.ravel().astype(index.dtype if index.size else labels.dtype)}
        runs, rows = runs_of_index(labels, table["label"])
    found = measure(runs, image, names)
    if spacing is not None:
        _in_units(found, spacing)
    for name in names:
        values = found[name] if rows is None else found[name][rows]
        if name in _OF_IMAGE and image.ndim == labels.ndim:
            values = values[..., 0]
        if name in _IN_IMAGE_DTYPE:
            with np.errstate(over="ignore"):
                values = cast(values, float_dtype(image.dtype))
        table.update(_columns(name, values))
    return table


def region_stats(
    labels: Array,
    image: Array = None,
    *,
    properties: str | Sequence[str] | None = None,
    index: Array = None,
    spacing: float | Sequence[float] | None = None,
) -> dict[str, Array]:
    """Measure every region of a label image.

    A region is all the elements with one label other than 0; they need not touch. Time and memory
    follow the elements and the labels present, never the size of the labels. ``sum`` and ``mean``
    are differentiable in `image`; the other columns are constants. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
        Any number of dimensions.
    image : array, optional
        Of the labels' shape, or with a last axis of channels as well. Each of its columns then
        comes once for each channel: ``mean-0``, ``mean-1``, and ``argmin-<axis>-<channel>``.
    properties : str or sequence of str, optional
        The default is ``area``, ``bbox`` (the least coordinates, then the exclusive greatest) and
        ``centroid``, and with an image ``sum``, ``mean``, ``var`` (divided by the area), ``std``,
        ``min`` and ``max``. On request: ``covariance`` of the coordinates, ``median``,
        ``weighted_centroid``, and ``argmin`` and ``argmax`` (the first in C order).
    index : array of integers, optional
        The labels to measure, in the order of the rows. They may repeat, and include 0. An absent
        label has ``area``, ``bbox``, ``sum`` and integer extremes 0, positions -1, and NaN in the
        other columns.
    spacing : float or sequence of float, optional
        The size of an element along each axis. It scales ``area`` (then float64), ``centroid``,
        ``weighted_centroid`` and ``covariance``. ``bbox`` and positions remain indices.

    Returns
    -------
    dict of str to array
        1-D columns, ready for ``pandas.DataFrame``: ``label`` (rising, unless `index` is given),
        then the properties in the order asked. A NaN in a region makes all its image's columns
        NaN, and its position is the ``argmin`` and the ``argmax``.

    Examples
    --------
    >>> labels = np.array([[7, 7, 0], [0, 0, 2]])
    >>> image = np.array([[1.0, 3.0, 9.0], [9.0, 9.0, 5.0]])
    >>> jo.region_stats(labels, image, properties=["area", "centroid", "mean"])
    {'label': array([2, 7]), 'area': array([1, 2]), 'centroid-0': array([1., 0.]),
     'centroid-1': array([2. , 0.5]), 'mean': array([5., 2.])}
    """
    return _region_stats(labels, image, exact_ids(index), properties=properties, spacing=spacing)


def slices_of(labels: Array, highest: int | None = None) -> list[tuple[slice, ...] | None]:
    """The boxes of labels 1 to `highest`, which defaults to the highest present."""
    runs = runs_of(labels)
    ids = runs.ids.tolist()
    if highest is None:
        highest = max(ids[-1], 0) if ids else 0
    require_memory(
        "a list with an entry for each id (see jitops.relabel)", (highest,), object, None
    )
    boxes: list[tuple[slice, ...] | None] = [None] * highest
    _, _, firsts, ends = geometry.extents(runs)
    for each, first, end in zip(ids, firsts.tolist(), ends.tolist(), strict=True):
        if 0 < each <= highest:
            boxes[each - 1] = tuple(map(slice, first, end))
    return boxes


@op(labels=Role.CONSTANT)
def find_objects(labels: Array) -> list[tuple[slice, ...] | None]:
    """Return the bounding box of each label as slices, as ``scipy.ndimage.find_objects`` does.

    The list is as long as the highest label. For sparse labels, call `relabel` first or use the
    ``bbox`` of `region_stats`. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
        Those below 1 are ignored.

    Returns
    -------
    list
        Entry ``k - 1`` is a tuple of slices around label ``k``, or None if it is absent.

    Examples
    --------
    >>> jo.find_objects(np.array([1, 1, 0, 3]))
    [(slice(0, 2, None),), None, (slice(3, 4, None),)]
    """
    return slices_of(check_labels(labels))
