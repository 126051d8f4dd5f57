"""``remove_small_objects`` and ``remove_small_holes`` of ``skimage.morphology``."""

from __future__ import annotations

import math
import warnings

import numpy as np

from jitops import regions
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_int, as_real, refuse_where
from jitops.compat._lacking import lacking_names
from jitops.compat._masks import written
from jitops.regions.checks import check_labels

__all__ = ["remove_small_holes", "remove_small_objects"]
__getattr__ = lacking_names(__name__, "skimage.morphology")


def _limit(max_size: float, name: str, older: float | None) -> float:
    if older is not None:
        warnings.warn(
            f"{name} is taken as max_size, as in scikit-image 0.26: a region of exactly that size "
            "goes too",
            FutureWarning,
            stacklevel=3,
        )
    return as_real("max_size", max_size if older is None else older)


@op(
    ar=Role.CONSTANT,
    out=Role.OUT,
    nullable=("out",),
    results=lambda ar, out, holes: out or Spec(ar.shape, np.bool_ if holes else ar.dtype),
)
def _remove(ar: Array, out: Array, limit: float, connectivity: int, holes: bool) -> Array:
    least, xp = math.nextafter(max(limit, 0), math.inf), array_module(ar)
    if ar.dtype.kind != "b":
        ar = check_labels(ar, "ar")
    if ar.dtype.kind != "b" and not holes:
        refuse_where("ar", ar, ar < 0, "not hold negative labels")
        return written(regions.remove_small_regions(ar, least), "out", out)
    rank = min(max(as_int("connectivity", connectivity), 1), max(ar.ndim, 1))
    parts, _ = regions.label(xp.asarray(ar == 0) if holes else ar, connectivity=rank)
    kept = regions.remove_small_regions(parts, least)
    return written(kept == 0 if holes else kept != 0, "out", out)


def remove_small_objects(
    ar: Array,
    min_size: float | None = None,
    connectivity: int = 1,
    *,
    max_size: float = 64,
    out: Array = None,
) -> Array:
    """Remove the labels, or a boolean mask's connected regions, of at most `max_size` elements.

    Examples
    --------
    >>> from jitops.compat.skimage import morphology
    >>> morphology.remove_small_objects(np.array([True, False, True, True]), max_size=1)
    array([False, False,  True,  True])
    """
    return _remove(ar, out, _limit(max_size, "min_size", min_size), connectivity, False)


def remove_small_holes(
    ar: Array,
    area_threshold: float | None = None,
    connectivity: int = 1,
    *,
    max_size: float = 64,
    out: Array = None,
) -> Array:
    """Fill the parts of the background of at most `max_size` elements, at the border too."""
    return _remove(ar, out, _limit(max_size, "area_threshold", area_threshold), connectivity, True)
