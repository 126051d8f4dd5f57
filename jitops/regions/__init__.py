"""Connected regions of images and volumes: labeling, measuring and cleaning."""

from jitops.regions.cleanup import (
    clear_border,
    fill_holes,
    keep_largest_regions,
    relabel,
    remove_small_regions,
)
from jitops.regions.labeling.components import label
from jitops.regions.measure.properties import find_objects, region_stats

__all__ = [
    "clear_border",
    "fill_holes",
    "find_objects",
    "keep_largest_regions",
    "label",
    "region_stats",
    "relabel",
    "remove_small_regions",
]
