"""The table of per-region measurements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, array_module, detach
from jitops._core.arrays.layout import dense
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec, reduced
from jitops._core.checks import one_of, require_integers
from jitops.regions.checks import check_labels, warn_of_mask
from jitops.regions.grid.frames import frame_of, spacing_of
from jitops.regions.measure import geometry, intensity
from jitops.regions.measure.median import medians
from jitops.regions.measure.runs import Runs, runs_of, runs_of_index, split_by_image
from jitops.regions.measure.shapes import NEEDS, check_shapes, shape_columns
from jitops.regions.measure.slots import exact_ids

_SHAPE_DEFAULTS = ("area", "bbox", "centroid")
_IMAGE_DEFAULTS = ("sum", "mean", "var", "std", "min", "max")
_OF_SHAPE = (*_SHAPE_DEFAULTS, "covariance")
_OF_IMAGE = (*_IMAGE_DEFAULTS, "median", "argmin", "argmax", "weighted_centroid")
_NEED_EXTREMES = frozenset({"min", "max", "median", "argmin", "argmax"})
_ON_REQUEST = frozenset(_OF_IMAGE) - frozenset(_IMAGE_DEFAULTS)
ALIASES = {f"intensity_{name}": name for name in ("mean", "std", "min", "max", "median")}
ALIASES |= {"centroid_weighted": "weighted_centroid"}
_PROPERTIES = dict.fromkeys(("label", *_OF_SHAPE, "num_pixels", *NEEDS, *_OF_IMAGE, *ALIASES))
_COORDINATES = {"bbox": (2,), "covariance": (1, 1)}  # how many times each axis of a block has them
_COORDINATES |= dict.fromkeys(("centroid", "weighted_centroid", "argmin", "argmax"), (1,))


def _measure_image(runs: Runs, image: Array, names: Set[str], dtype: Any) -> dict[str, Array]:
    found = {}
    spread, extremes = "var" in names or "std" in names, not _NEED_EXTREMES.isdisjoint(names)
    if spread or extremes or "sum" in names or "mean" in names:
        moments, bounds = intensity.summaries(
            image, runs=runs, dtype=dtype, spread=spread, extremes=extremes
        )
        n = len(moments) // (4 if spread else 2)
        found["sum"], found["mean"] = moments[:n], moments[n : 2 * n]
    if spread:
        moments = detach(moments)
        found["var"], found["std"] = moments[2 * n : 3 * n], moments[3 * n :]
    if extremes:
        bounds = detach(bounds)
        found["min"], found["max"] = bounds[:n], bounds[n:]
    if _ON_REQUEST.isdisjoint(names):
        return found
    pixels = intensity.pixels_of(detach(image), runs)
    with np.errstate(all="ignore"):
        if "weighted_centroid" in names:
            weighted, masses = intensity.first_moments(pixels, runs)
            found["weighted_centroid"] = _as_block(weighted / masses)
        if "median" in names:
            unordered = found["min"] != found["min"]
            found["median"] = cast(np.where(unordered, np.nan, medians(pixels, runs)), dtype)
    if "argmin" in names or "argmax" in names:
        found["argmin"], found["argmax"] = map(_as_block, intensity.locate(pixels, runs, bounds))
    return found


def _as_block(values: Array) -> Array:
    return dense(values).reshape(values.shape[0] * values.shape[1], values.shape[2])


def measure(runs: Runs, image: Array, names: Set[str], dtype: Any = np.float64) -> dict[str, Array]:
    """At least the named properties. Sums, means, spreads and medians of the image have `dtype`.

    Each is a dense *block* of shape (columns, slots). The columns count through any axes of
    coordinates, and then through the channels if the property is the image's.
    """
    found = {} if names.isdisjoint(_OF_IMAGE) else _measure_image(runs, image, names, dtype)
    if "bbox" in names or "centroid" in names or "covariance" in names:
        found["area"], found["bbox"], found["centroid"] = geometry.extents(runs)
    elif "area" in names:
        found["area"] = geometry.areas(runs)[None]
    if "covariance" in names:
        with np.errstate(invalid="ignore"):
            scatter = geometry.scatter_matrices(runs, found["centroid"])
            found["covariance"] = _as_block(scatter / found["area"])
    return found


def _names_of(properties: Any, image: Array) -> tuple[str, ...]:
    if properties is None:
        return _SHAPE_DEFAULTS if image is None else _SHAPE_DEFAULTS + _IMAGE_DEFAULTS
    if not isinstance(properties, Iterable):
        raise TypeError(f"properties must be a name or a list of names, got {properties!r}")
    names = []
    for name in [properties] if isinstance(properties, str) else properties:
        if one_of("properties", name, _PROPERTIES) != "label":
            names.append(name)
        if ALIASES.get(name, name) in _OF_IMAGE and image is None:
            raise ValueError(f"image must be given for the property {name!r}, got None")
    return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=256)
def _needed(names: tuple[str, ...]) -> tuple[Set[str], Set[str]]:
    """The named properties with those that they are computed from, and the shapes among them."""
    wanted = frozenset(ALIASES.get(name, name) for name in names)
    shaped, area = wanted.intersection(NEEDS), ["area"] * ("num_pixels" in wanted)
    return wanted.union(map(NEEDS.__getitem__, shaped), area), shaped


def _drop_first_axis(found: dict[str, Array], ndim: int) -> None:
    """Keep the coordinates along the last `ndim` axes, where one more counts the images."""
    for name in _COORDINATES.keys() & found.keys():
        (columns, slots), axes = found[name].shape, _COORDINATES[name]
        sizes = [n for times in axes for n in (times, ndim + 1)]
        block = found[name].reshape(*sizes, columns // math.prod(sizes), slots)
        block = block[(slice(None), slice(1, None)) * len(axes)]
        found[name] = block.reshape(math.prod(block.shape[:-1]), slots)


def _in_units(found: dict[str, Array], spacing: tuple[float, ...], channels: int) -> None:
    for name, factors in (
        ("area", [math.prod(spacing, start=1.0)]),
        ("centroid", spacing),
        ("weighted_centroid", [size for size in spacing for _ in range(channels)]),
        ("covariance", [a * b for a in spacing for b in spacing]),
    ):
        if name in found:
            found[name] = found[name] * array_module(found[name]).asarray(factors)[:, None]


@functools.lru_cache(maxsize=256)
def _headings(
    names: tuple[str, ...], ndim: int, channels: tuple[int, ...]
) -> list[tuple[str, str, int]]:
    """For each column: its heading, its property, and its place in that property's block."""
    headings = []
    for asked in names:
        name = ALIASES.get(asked, asked)
        sizes = [times * ndim for times in _COORDINATES.get(name, ())]
        for place, index in enumerate(np.ndindex(*sizes, *(channels if name in _OF_IMAGE else ()))):
            headings.append(("-".join([asked, *map(str, index)]), name, place))
    return headings


class _HalfColumns(dict[str, str]):
    """The columns that keep a half-precision image's dtype. Sums and variances would overflow."""

    def get(self, key: str, default: Any = None) -> Any:
        return None if key.partition("-")[0] in ("sum", "var") else "image"


def _table_results(
    labels: Spec, image: Any, index: Any, properties: Any, spacing: Any, axes: Any
) -> Any:
    """The columns are those of an image of one element."""
    rows: list[Any] = [Count("give index, the labels to measure")]
    if index is not None:
        rows = [math.prod(index.shape + reduced(labels.shape, axes))]
    one = np.ones((1,) * labels.ndim, labels.dtype)
    sample = image and np.ones(one.shape + tuple(map(int, image.shape[one.ndim :])), image.dtype)
    chosen, steps = index and np.ones(1, index.dtype), None if spacing is None else 1.0
    table = _region_stats(one, sample, chosen, properties=properties, spacing=steps, axes=axes)
    varying = ("sum", "mean", "intensity_mean")
    return {
        name: Spec(rows, column.dtype, constant=name.partition("-")[0] not in varying)
        for name, column in table.items()
    }


def _rows_of(labels: Array, index: Array, batch: Any) -> tuple[Runs, Array, dict[str, Array]]:
    """The runs, each row's slot (None if they are in order), and the columns that name the rows.

    With a `batch` that is not None, the first axis of `labels` counts its images.
    """
    xp, stacked = array_module(labels), batch is not None
    if index is None:
        runs = runs_of(labels, c_order=stacked)
        warn_of_mask(runs.ids)
        if not stacked:
            return runs, None, {"label": runs.ids}
        runs, images = split_by_image(runs)
        return runs, None, geometry.batch_columns(images, batch) | {"label": runs.ids}
    require_integers("index", index)
    if index.ndim > 1:
        raise ValueError(f"index must be one label or a list of them, got shape {index.shape}")
    index = index.ravel().astype(index.dtype if index.size else labels.dtype)
    runs, rows = runs_of_index(labels, index, c_order=stacked)
    if not stacked:
        return runs, rows, {"label": index}
    require_memory("the table", (len(labels), len(index)), np.int64, labels)
    rows = (xp.arange(len(labels))[:, None] * len(runs.ids) + rows).ravel()
    runs, images = split_by_image(runs, present=False)
    return runs, rows, geometry.batch_columns(images[rows], batch) | {"label": runs.ids[rows]}


@op(
    image=Role.DIRECT,
    labels=Role.CONSTANT,
    index=Role.CONSTANT,
    narrow=_HalfColumns(),
    cpu_plans=False,
    results=_table_results,
)
def _region_stats(
    labels: Array,
    image: Array = None,
    index: Array = None,
    *,
    properties: Any,
    spacing: Any,
    axes: Any,
) -> dict[str, Array]:
    labels, names = check_labels(labels), _names_of(properties, image)
    if image is not None and labels.shape not in (image.shape, image.shape[:-1]):
        raise ValueError(
            f"image must have the labels' shape {labels.shape}, with or without a last axis of "
            f"channels, got shape {image.shape}"
        )
    if image is not None and image.shape[labels.ndim :] == (0,):
        raise ValueError(f"image must have at least one channel, got shape {image.shape}")
    channels, ndim, batch = () if image is None else image.shape[labels.ndim :], labels.ndim, None
    if axes is not None:
        frame = frame_of(labels, axes, as_given=True)
        if not (ndim := len(frame.shape)):
            raise ValueError(f"axes must name at least one axis, got {axes}")
        batch, shape = frame.batch, (frame.images, *frame.shape)
        labels = frame.view(labels).reshape(shape)
        image = None if image is None else frame.view(image).reshape(shape + channels)
    steps, (wanted, shaped) = spacing_of(spacing, ndim), _needed(names)
    if shaped:
        check_shapes(shaped, steps)
    runs, rows, table = _rows_of(labels, index, batch)
    found = measure(runs, image, wanted, None if image is None else float_dtype(image.dtype))
    if batch is not None:
        _drop_first_axis(found, ndim)
    if shaped or "num_pixels" in wanted:
        found["num_pixels"] = found["area"].copy()
    if spacing is not None:
        _in_units(found, steps, math.prod(channels))
    if shaped:
        with np.errstate(all="ignore"):
            found |= shape_columns(shaped, runs, labels, found, steps)
    for heading, name, place in _headings(names, ndim, channels):
        table[heading] = found[name][place] if rows is None else found[name][place][rows]
    return table


def region_stats(
    labels: Array,
    image: Array = None,
    *,
    properties: str | Sequence[str] | None = None,
    index: Array = None,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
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
        Of the shape, as scikit-image defines them: ``num_pixels``, ``equivalent_diameter_area``,
        ``extent``, ``axis_major_length``, ``axis_minor_length`` and ``euler_number``; in 2-D also
        ``eccentricity``, ``orientation``, ``perimeter``, ``perimeter_crofton``, ``area_convex``,
        ``solidity`` and ``feret_diameter_max``. In 3-D, ``surface_area`` is by Crofton's formula
        over 13 directions. scikit-image's ``intensity_mean``, ``intensity_std``, ``intensity_min``,
        ``intensity_max``, ``intensity_median`` and ``centroid_weighted`` are accepted too, and name
        their columns.
    index : array of integers, optional
        The labels to measure, in the order of the rows. They may repeat, and include 0. An absent
        label has areas, ``bbox``, ``euler_number``, ``sum`` and integer extremes 0, positions -1,
        and NaN in the other columns.
    spacing : float or sequence of float, optional
        The size of an element along each spatial axis. It scales ``area`` (then float64), the
        centroids, ``covariance`` and the shapes. ``bbox``, positions and ``num_pixels`` remain
        indices. The two perimeters need equal steps.
    axes : int or sequence of int, optional
        The spatial axes, in the order that `spacing` and the coordinates follow. The others are a
        batch: there is a row for each image and label, after columns ``batch-0``...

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
    index = exact_ids(index)
    return _region_stats(labels, image, index, properties=properties, spacing=spacing, axes=axes)


def slices_of(labels: Array, highest: int | None = None) -> list[tuple[slice, ...] | None]:
    """The boxes of labels 1 to `highest`, which defaults to the highest present."""
    runs = runs_of(labels)
    warn_of_mask(runs.ids)
    ids = runs.ids.tolist()
    if highest is None:
        highest = max(ids[-1], 0) if ids else 0
    require_memory(
        "a list with an entry for each id (see jitops.relabel)", (highest,), object, None
    )
    boxes: list[tuple[slice, ...] | None] = [None] * highest
    for each, box in zip(ids, geometry.extents(runs)[1].T.tolist(), strict=True):
        if 0 < each <= highest:
            boxes[each - 1] = tuple(map(slice, box, box[labels.ndim :]))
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
