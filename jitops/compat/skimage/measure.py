"""``label`` and ``regionprops_table`` of ``skimage.measure``."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops import regions
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec
from jitops._core.checks import as_int
from jitops.compat._lacking import lacking_names, refuse_options
from jitops.regions.checks import check_labels
from jitops.regions.grid.frames import spacing_of
from jitops.regions.measure.properties import ALIASES
from jitops.regions.measure.shapes import NEEDS, principal_variances

__all__ = ["label", "regionprops_table"]
__getattr__ = lacking_names(__name__, "skimage.measure")

_NATIVE = {"label", "area", "bbox", "centroid", "num_pixels", *NEEDS, *ALIASES} - {"surface_area"}
_DERIVED = {
    "area_bbox": ("bbox",),
    "centroid_local": ("bbox", "centroid"),
    "centroid_weighted_local": ("bbox", "centroid_weighted"),
    "inertia_tensor": ("covariance",),
    "inertia_tensor_eigvals": ("covariance",),
}
_INTEGERS = ("label", "bbox", "num_pixels", "euler_number")
_OLD_NAMES = {
    "bbox_area": "area_bbox",
    "convex_area": "area_convex",
    "equivalent_diameter": "equivalent_diameter_area",
    "local_centroid": "centroid_local",
    "weighted_centroid": "centroid_weighted",
    "weighted_local_centroid": "centroid_weighted_local",
    **{f"{name}_axis_length": f"axis_{name}_length" for name in ("major", "minor")},
    **{f"{name}_intensity": f"intensity_{name}" for name in ("mean", "std", "min", "max")},
}


def _label_dtype(image: Any) -> Any:
    return np.int32 if image.dtype.kind == "b" else np.int64


@op(
    label_image=Role.CONSTANT,
    narrow=None,
    results=lambda label_image: (
        Spec(label_image.shape, _label_dtype(label_image)),
        Spec((), np.int64),
    ),
)
def _label(label_image: Array, background: Any, connectivity: Any) -> tuple[Array, int]:
    ndim = max(label_image.ndim, 1)
    rank = as_int("connectivity", connectivity or ndim, minimum=1, maximum=ndim)
    dtype, background = _label_dtype(label_image), background or 0
    if label_image.dtype.kind == "b":
        background = int(background == 1)
    elif label_image.dtype.kind == "f":
        label_image = label_image.astype(np.int64)
    options = {"connectivity": rank, "background": background, "dtype": dtype}
    return regions.label(label_image, by_value=True, **options)


def label(
    label_image: Array,
    background: int | None = None,
    return_num: bool = False,
    connectivity: int | None = None,
) -> Any:
    """Label the connected regions of equal value. By default corners connect too.

    Floats are truncated to integers first, as in scikit-image.

    Examples
    --------
    >>> from jitops.compat.skimage import measure
    >>> measure.label(np.array([3, 3, 5, 0, 3]), return_num=True)
    (array([1, 1, 2, 0, 3]), 3)
    """
    found = _label(label_image, background, connectivity)
    return found if return_num else found[0]


def _columns_of(name: str, table: dict[str, Array], steps: tuple[float, ...]) -> dict[str, Array]:
    """A property's columns, by what follows its name in their headings."""
    axes, xp = range(len(steps)), array_module(table["label"])
    if name == "area_bbox":
        sides = [(table[f"bbox-{len(axes) + k}"] - table[f"bbox-{k}"]) * steps[k] for k in axes]
        return {"": xp.stack(sides).prod(0)}
    if name.endswith("_local"):
        whole = _columns_of(name.removesuffix("_local"), table, steps)
        along = {end: int(end.split("-")[1]) for end in whole}
        return {end: whole[end] - table[f"bbox-{k}"] * steps[k] for end, k in along.items()}
    if name.startswith("inertia"):
        pairs = {f"-{a}-{b}": a == b for a, b in itertools.product(axes, axes)}
        trace = sum(table[f"covariance-{k}-{k}"] for k in axes)
        tensor = {end: trace * same - table[f"covariance{end}"] for end, same in pairs.items()}
        if name == "inertia_tensor":
            return tensor
        rising = xp.sort(principal_variances(xp.stack(list(tensor.values())), len(axes)), axis=0)
        return {f"-{k}": xp.maximum(rising[len(axes) - 1 - k], 0) for k in axes}
    return {key[len(name) :]: x for key, x in table.items() if key.partition("-")[0] == name}


def _table_results(label_image: Spec, intensity_image: Any, names: Any, separator: str) -> Any:
    """The columns are those of an image of one element."""
    one, image, rows = np.ones((1,) * label_image.ndim, np.int32), intensity_image, [Count()]
    image = image and np.ones(one.shape + tuple(map(int, image.shape[one.ndim :])))
    table = _table(one, image, names, separator, None)
    return {name: Spec(rows, column.dtype, constant=True) for name, column in table.items()}


@op(
    label_image=Role.CONSTANT,
    intensity_image=Role.CONSTANT,
    nullable=("intensity_image",),
    narrow=None,
    results=_table_results,
)
def _table(
    label_image: Array, intensity_image: Array, names: tuple[str, ...], separator: str, spacing: Any
) -> dict[str, Array]:
    labels, current = (
        check_labels(label_image, "label_image"),
        [_OLD_NAMES.get(n, n) for n in names],
    )
    for name in current:
        if name not in _NATIVE and name not in _DERIVED:
            raise AttributeError(
                f"this adapter lacks the property {name!r}: if skimage.measure.regionprops_table "
                f"has it, call that. It has only {', '.join(sorted({*_NATIVE, *_DERIVED}))}"
            )
    needed = [each for name in current for each in _DERIVED.get(name, [name])]
    table = regions.region_stats(labels, intensity_image, properties=needed, spacing=spacing)
    steps, (rows,) = spacing_of(spacing, labels.ndim), (table["label"] > 0).nonzero()
    return {
        asked + end.replace("-", separator): column[rows].astype(
            np.int64 if name in _INTEGERS else np.float64
        )
        for asked, name in zip(names, current, strict=True)
        for end, column in _columns_of(name, table, steps).items()
    }


def regionprops_table(
    label_image: Array,
    intensity_image: Array = None,
    properties: Sequence[str] = ("label", "bbox"),
    *,
    cache: bool = True,
    separator: str = "-",
    extra_properties: Any = None,
    spacing: Sequence[float] | None = None,
) -> dict[str, Array]:
    """Return a dict of columns with a row for each label above 0.

    It has the properties that `jitops.region_stats` shares with scikit-image, and ``area_bbox``,
    ``centroid_local``, ``centroid_weighted_local``, ``inertia_tensor`` and
    ``inertia_tensor_eigvals``. Any other raises `AttributeError`.

    Examples
    --------
    >>> from jitops.compat.skimage import measure
    >>> measure.regionprops_table(np.array([[1, 1], [1, 0]]), properties=["label", "extent"])
    {'label': array([1]), 'extent': array([0.75])}
    """
    refuse_options("skimage.measure.regionprops_table", extra_properties=bool(extra_properties))
    return _table(label_image, intensity_image, tuple(properties), separator, spacing)
