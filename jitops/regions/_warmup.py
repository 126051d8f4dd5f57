"""Tiny calls that compile the region kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import regions
from jitops._core.arrays.kinds import Array

_ON_REQUEST = ("mean", "covariance", "median", "argmin", "weighted_centroid")
_SHAPES = ("eccentricity", "euler_number", "perimeter", "perimeter_crofton", "solidity")


def warm_up(put: Callable[[np.ndarray], Array], dtype: Any) -> None:
    """Reach the kernels for masks, int32 labels and images of `dtype`, in 2-D and 3-D."""
    for ndim in (2, 3):
        mask = put(np.indices((3,) * ndim).sum(0) % 2 == 0)
        image = mask.astype(dtype)
        labels, _ = regions.label(mask)
        regions.label(mask.T)
        regions.label(mask, axes=-1)
        for wanted in None, np.int32:  # with a dtype, it takes the steps of a large image
            regions.label(mask, connectivity=ndim, dtype=wanted)
            regions.label(labels, by_value=True, dtype=wanted)
        regions.region_stats(labels, image)
        regions.region_stats(labels, image, properties="var")
        regions.region_stats(labels << 20, image, properties=_ON_REQUEST)
        regions.remove_small_regions(labels, 2)
        regions.clear_border(labels)
        regions.fill_holes(mask)
        regions.region_stats(labels, properties=_SHAPES if ndim == 2 else "surface_area")
    wide = put(np.eye(2, 16, dtype=np.int32))  # narrower rows are not swept
    regions.distance_transform(wide != 0)
    regions.expand_labels(wide, 1)
    regions.dilate(mask)
    regions.local_maxima(image, mask=mask)
    regions.watershed(image, labels)
    regions.find_boundaries(labels)
    regions.keep_labels(labels, labels[0])
    regions.match_labels(labels, labels.clip(0, 2), 0)
    regions.contacts(labels)
