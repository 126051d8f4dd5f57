"""Tiny calls that compile the region kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops.regions import cleanup
from jitops.regions.labeling import components
from jitops.regions.measure import properties

_ON_REQUEST = ("mean", "covariance", "median", "argmin", "weighted_centroid")


def warm_up(put: Callable[[np.ndarray], Array], dtype: Any) -> None:
    """Reach the kernels for masks, int32 labels and images of `dtype`, in 2-D and 3-D."""
    for ndim in (2, 3):
        mask = put(np.indices((3,) * ndim).sum(0) % 2 == 0)
        image = mask.astype(dtype)
        labels, _ = components.label(mask)
        components.label(mask, connectivity=ndim)
        components.label(mask.T)
        components.label(mask, axes=-1)
        components.label(labels, by_value=True)
        properties.region_stats(labels, image)
        properties.region_stats(labels, image, properties="var")
        properties.region_stats(labels << 20, image, properties=_ON_REQUEST)
        cleanup.remove_small_regions(labels, 2)
        cleanup.clear_border(labels)
        cleanup.fill_holes(mask)
