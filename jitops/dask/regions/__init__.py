"""Measuring, cleaning, filtering and comparing the regions of chunked images."""

from jitops.dask.regions.cleanup import (
    clear_border,
    fill_holes,
    keep_largest_regions,
    relabel,
    remove_small_regions,
)
from jitops.dask.regions.filters import (
    closing,
    dilate,
    erode,
    expand_labels,
    find_boundaries,
    local_maxima,
    opening,
)
from jitops.dask.regions.mapping import keep_labels, remap
from jitops.dask.regions.measure import find_objects, region_stats
from jitops.dask.regions.pairs import contacts, label_overlap, match_labels

__all__ = [
    "clear_border",
    "closing",
    "contacts",
    "dilate",
    "erode",
    "expand_labels",
    "fill_holes",
    "find_boundaries",
    "find_objects",
    "keep_labels",
    "keep_largest_regions",
    "label_overlap",
    "local_maxima",
    "match_labels",
    "opening",
    "region_stats",
    "relabel",
    "remap",
    "remove_small_regions",
]
