"""The ops of `jitops.dask`, and the other region ops, for DataArrays.

They keep dimensions, coordinates and attributes. Each is lazy if an argument holds a Dask array or
is in a file too large for memory. ``axis`` and ``axes`` take names. ``spacing``, ``min_distance``
and ``wrap`` take a dict by dimension, and ``spacing="coords"`` reads the steps from evenly spaced
coordinates. DataArrays whose dimensions or coordinates do not match raise `ValueError`.
"""

try:
    import xarray as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        'jitops.xarray needs xarray: install jitops with its "xarray" extra'
    ) from error

from jitops import boxes, regions, scatter, stats
from jitops._pickling import publish as _publish
from jitops.xarray import results
from jitops.xarray.wrapping import labelled

label = labelled(regions.label, results.labels_and_count, "image")
relabel = labelled(regions.relabel, results.image_and_list, "labels")
remove_small_regions = labelled(regions.remove_small_regions, results.image, "labels")
keep_largest_regions = labelled(regions.keep_largest_regions, results.image, "labels")
clear_border = labelled(regions.clear_border, results.image, "labels")
expand_labels = labelled(regions.expand_labels, results.image, "labels")
find_boundaries = labelled(regions.find_boundaries, results.image, "labels")
fill_holes = labelled(regions.fill_holes, results.image, "mask")
erode = labelled(regions.erode, results.image, "mask")
dilate = labelled(regions.dilate, results.image, "mask")
opening = labelled(regions.opening, results.image, "mask")
closing = labelled(regions.closing, results.image, "mask")
local_maxima = labelled(regions.local_maxima, results.image, "image", "mask")
watershed = labelled(regions.watershed, results.image, "image", "markers", "mask")
distance_transform = labelled(regions.distance_transform, results.distances, "mask")
remap = labelled(regions.remap, results.image, "labels", "old", "new")
keep_labels = labelled(regions.keep_labels, results.image, "labels", "ids")
find_objects = labelled(regions.find_objects, results.plain, "labels")
region_stats = labelled(regions.region_stats, results.table, "labels", "image", "index")
contacts = labelled(regions.contacts, results.table, "labels")
label_overlap = labelled(regions.label_overlap, results.table, "a", "b")
match_labels = labelled(regions.match_labels, results.table, "a", "b")
moments = labelled(stats.moments, results.reduced, "x", "weights")
nms = labelled(boxes.nms, results.plain, "boxes", "scores")

_SEGMENTED = ("data", "segment_ids")
segment_sum = labelled(scatter.segment_sum, results.segments, *_SEGMENTED)
segment_prod = labelled(scatter.segment_prod, results.segments, *_SEGMENTED)
segment_min = labelled(scatter.segment_min, results.segments, *_SEGMENTED)
segment_max = labelled(scatter.segment_max, results.segments, *_SEGMENTED)
segment_argmin = labelled(scatter.segment_argmin, results.segments, *_SEGMENTED)
segment_argmax = labelled(scatter.segment_argmax, results.segments, *_SEGMENTED)
segment_mean = labelled(scatter.segment_mean, results.segments, *_SEGMENTED)
segment_var = labelled(scatter.segment_var, results.segments, *_SEGMENTED)
segment_logsumexp = labelled(scatter.segment_logsumexp, results.segments, *_SEGMENTED)
segment_softmax = labelled(scatter.segment_softmax, results.image, *_SEGMENTED)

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
    "moments",
    "nms",
    "opening",
    "region_stats",
    "relabel",
    "remap",
    "remove_small_regions",
    "segment_argmax",
    "segment_argmin",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_sum",
    "segment_var",
    "watershed",
]
_publish(__name__)
