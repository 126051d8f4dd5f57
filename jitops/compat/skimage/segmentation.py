"""The watershed of ``skimage.segmentation``, and its tools for label images."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops import regions
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.calls.transfer import to_host
from jitops._core.checks import as_int, refuse_where, require_shape
from jitops.compat._lacking import lacking_names, refuse_options
from jitops.compat._masks import fill_ends, written
from jitops.compat.ndimage import generate_binary_structure
from jitops.regions.bits.source import as_numbers
from jitops.regions.checks import check_labels
from jitops.regions.grid.frames import as_mask
from jitops.regions.grid.neighbours import steps_inside
from jitops.regions.measure.runs import runs_of

__all__ = ["clear_border", "expand_labels", "find_boundaries", "relabel_sequential", "watershed"]
__getattr__ = lacking_names(__name__, "skimage.segmentation")

_WITH_NEIGHBOUR = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}


def _rank_of(connectivity: Any, ndim: int) -> int:
    if connectivity is None or not np.ndim(connectivity):
        return min(max(as_int("connectivity", connectivity or 1), 1), max(ndim, 1))
    structure = to_host("connectivity", connectivity) != 0
    for rank in range(1, ndim + 1):
        if np.array_equal(structure, generate_binary_structure(ndim, rank)):
            return rank
    raise NotImplementedError(
        "connectivity must be a rank, or the structure that generate_binary_structure gives for "
        f"one, got another of shape {structure.shape}"
    )


def _regional_minima(image: Array, rank: int) -> Array:
    """The plateaus from which every way leads up. A constant image has none."""
    plateaus, count = regions.label(image, connectivity=rank, by_value=True, background=None)
    drains = array_module(image).full(image.shape, count == 1, np.bool_)
    for step in steps_inside(image.shape, rank):
        here, there = (tuple(_WITH_NEIGHBOUR[sign * move] for move in step) for sign in (1, -1))
        drains[here] |= image[there] < image[here]
    return regions.keep_labels(plateaus, plateaus[drains], invert=True) != 0


@op(
    image=Role.CONSTANT,
    markers=Role.CONSTANT,
    mask=Role.CONSTANT,
    nullable=("markers", "mask"),
    narrow=None,
    results=lambda image, markers: markers or Spec(image.shape, np.int32),
)
def _watershed(image: Array, markers: Array, mask: Array, connectivity: Any) -> Array:
    rank = _rank_of(connectivity, image.ndim)
    if markers is None:
        minima = _regional_minima(as_numbers(image), rank)
        if mask is not None:
            require_shape("mask", mask, image.shape, "the image")
            minima &= mask != 0
        markers, _ = regions.label(minima, connectivity=rank)
    labels = regions.watershed(image, as_numbers(markers), mask=mask, connectivity=rank)
    return labels.astype(markers.dtype, copy=False)


def watershed(
    image: Array,
    markers: Array = None,
    connectivity: Any = 1,
    offset: Any = None,
    mask: Array = None,
    compactness: float = 0,
    watershed_line: bool = False,
) -> Array:
    """Flood `image` from the `markers`, or else from its regional minima.

    Ties resolve as `jitops.watershed` says. `offset`, `compactness`, `watershed_line` and a number
    of markers raise `NotImplementedError`.

    Examples
    --------
    >>> from jitops.compat.skimage import segmentation
    >>> segmentation.watershed(np.array([0, 1, 5, 2, 1]))
    array([1, 1, 1, 2, 2], dtype=int32)
    """
    given = {"offset": offset is not None, "compactness": compactness != 0}
    given |= {
        "watershed_line": watershed_line,
        "markers=<int>": isinstance(markers, numbers.Number),
    }
    refuse_options("skimage.segmentation.watershed", **given)
    return _watershed(image, markers, mask, connectivity)


@op(label_image=Role.CONSTANT, results=lambda label_image: label_image)
def expand_labels(
    label_image: Array, distance: float = 1, spacing: float | Sequence[float] = 1
) -> Array:
    """Grow the labels into the background by `distance`, without overlapping."""
    grown = regions.expand_labels(as_numbers(label_image), distance, spacing=spacing)
    return grown.astype(label_image.dtype, copy=False)


@op(label_img=Role.CONSTANT, results=as_mask)
def find_boundaries(
    label_img: Array, connectivity: int = 1, mode: str = "thick", background: int = 0
) -> Array:
    """Mark the boundaries between labels. The mode ``"subpixel"`` raises `NotImplementedError`."""
    refuse_options(
        "skimage.segmentation.find_boundaries", **{"mode='subpixel'": mode == "subpixel"}
    )
    labels, rank = check_labels(as_numbers(label_img)), _rank_of(connectivity, label_img.ndim)
    if background := as_int("background", background, maximum=2**64 - 1):
        limits = np.iinfo(labels.dtype)
        if limits.min <= background <= limits.max:
            labels = labels ^ labels.dtype.type(background)
        elif mode != "thick":  # nothing is background, and every boundary is then of each kind
            mode = "thick" if mode in ("inner", "outer") else mode
    return regions.find_boundaries(labels, connectivity=rank, mode=mode)


@op(
    labels=Role.CONSTANT,
    mask=Role.CONSTANT,
    out=Role.OUT,
    results=lambda labels, out: out or labels,
)
def clear_border(
    labels: Array, buffer_size: int = 0, bgval: float = 0, mask: Array = None, *, out: Array = None
) -> Array:
    """Set to `bgval` the connected regions that reach the border, or the outside of `mask`.

    Unlike in `jitops.clear_border`, the pieces of one label count separately.
    """
    xp, layers = array_module(labels), as_int("buffer_size", buffer_size, minimum=0) + 1
    if mask is not None:
        require_shape("mask", mask, labels.shape, "the labels")
        if mask.dtype.kind != "b":
            raise TypeError(f"mask must hold booleans, got dtype {mask.dtype}")
        border = xp.logical_not(mask)
    elif layers > min(labels.shape, default=1):
        raise ValueError(
            f"buffer_size must be below each size of {labels.shape}, got {buffer_size}"
        )
    else:
        border = xp.zeros(labels.shape, np.bool_)
        for axis in range(labels.ndim):
            fill_ends(border, axis, layers, layers, True)
    parts, _ = regions.label(labels, connectivity=max(labels.ndim, 1), by_value=True)
    gone = regions.keep_labels(parts + 1, parts[border] + 1) != 0  # the background may be one
    return written(xp.where(gone, labels.dtype.type(bgval), labels), "out", out)


class ArrayMap:
    """A map from `in_values` to `out_values` that is indexed like an array; others give 0."""

    def __init__(self, in_values: Array, out_values: Array) -> None:
        self.in_values, self.out_values, self.dtype = in_values, out_values, out_values.dtype

    def __len__(self) -> int:
        return int(self.in_values[-1]) + 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = list(range(len(self))[index])
        return _look_up(index, self.in_values, self.out_values)[()]

    __call__ = __getitem__

    def __iter__(self) -> Any:
        return iter(self[:])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        table = np.zeros(len(self), dtype or to_host("out_values", self.out_values).dtype)
        table[to_host("in_values", self.in_values)] = to_host("out_values", self.out_values)
        return table


@op(index=Role.CONSTANT, keys=Role.CONSTANT, values=Role.CONSTANT)
def _look_up(index: Array, keys: Array, values: Array) -> Array:
    index = index.nonzero()[0] if index.dtype.kind == "b" else check_labels(index, "index")
    return regions.remap(index.astype(np.uint64), keys, values, default=0).astype(values.dtype)


@op(label_field=Role.CONSTANT)
def _sequential(label_field: Array, offset: int) -> tuple[Array, Array, Array]:
    labels, xp = check_labels(label_field, "label_field"), array_module(label_field)
    refuse_where("label_field", labels, labels < 0, "not hold negative labels")
    old = runs_of(labels, None).ids
    zeros = int(xp.count_nonzero(old == 0))
    highest = offset + len(old) - zeros - 1
    dtype = labels.dtype
    if highest >= np.iinfo(dtype).max:
        dtype = np.min_scalar_type(highest)
    new = xp.arange(offset - zeros, highest + 1, dtype=dtype)
    new[:zeros] = 0
    return regions.remap(labels.astype(dtype, copy=False), old, new), old, new


def relabel_sequential(label_field: Array, offset: int = 1) -> tuple[Array, ArrayMap, ArrayMap]:
    """Renumber the labels from `offset` on; also return the maps there and back.

    A map is indexed or called with labels, and has `in_values` and `out_values`. It is read-only.

    Examples
    --------
    >>> from jitops.compat.skimage import segmentation
    >>> labels, forward, back = segmentation.relabel_sequential(np.array([90, 0, 5]))
    >>> labels, back[labels]
    (array([2, 0, 1]), array([90,  0,  5]))
    """
    labels, old, new = _sequential(label_field, as_int("offset", offset, minimum=1))
    return labels, ArrayMap(old, new), ArrayMap(new, old)
