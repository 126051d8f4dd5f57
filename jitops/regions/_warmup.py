"""Tiny calls that compile the region kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.kinds import Array
from jitops.regions import cleanup, labeling, table

_ON_REQUEST = ("mean", "covariance", "median", "argmin", "weighted_centroid")


def warm_up(put: Callable[[np.ndarray], Array], dtype: Any) -> None:
    """Reach the kernels for masks, int32 labels and images of `dtype`, in 2-D and 3-D."""
    for ndim in (2, 3):
        mask = put(np.indices((3,) * ndim).sum(0) % 2 == 0)
        image = mask.astype(dtype)
        labels, _ = labeling.label(mask)
        labeling.label(mask, connectivity=ndim)
        labeling.label(mask.T)
        labeling.label(mask, axes=-1)
        labeling.label(labels, by_value=True)
        table.region_stats(labels, image)
        table.region_stats(labels, image, properties="var")
        table.region_stats(labels << 20, image, properties=_ON_REQUEST)
        cleanup.remove_small_regions(labels, 2)
        cleanup.clear_border(labels)
        cleanup.fill_holes(mask)
