"""Regions of images and volumes: finding, splitting, cleaning, measuring and comparing them."""

from jitops.regions.cleanup import (
    clear_border,
    fill_holes,
    keep_largest_regions,
    relabel,
    remove_small_regions,
)
from jitops.regions.distance.transform import distance_transform, expand_labels
from jitops.regions.filters.boundaries import find_boundaries
from jitops.regions.filters.maxima import local_maxima
from jitops.regions.filters.morphology import closing, dilate, erode, opening
from jitops.regions.flooding.basins import watershed
from jitops.regions.labeling.components import label
from jitops.regions.mapping import keep_labels, remap
from jitops.regions.measure.properties import find_objects, region_stats
from jitops.regions.pairs.matching import match_labels
from jitops.regions.pairs.tables import contacts, label_overlap

__all__ = [
    "clear_border",
    "closing",
    "contacts",
    "dilate",
    "distance_transform",
    "erode",
    "expand_labels",
    "fill_holes",
    "find_boundaries",
    "find_objects",
    "keep_labels",
    "keep_largest_regions",
    "label",
    "label_overlap",
    "local_maxima",
    "match_labels",
    "opening",
    "region_stats",
    "relabel",
    "remap",
    "remove_small_regions",
    "watershed",
]
