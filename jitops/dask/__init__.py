"""The same answers for Dask arrays, whose chunks may be NumPy or CuPy arrays.

Every function here is lazy: it checks its arguments, builds a task graph and returns Dask arrays.
Each also takes Zarr, HDF5, nibabel and memory-mapped arrays, and DataArrays, unread.
"""

try:
    import dask.array as _  # noqa: F401
except ImportError as error:
    raise ImportError('jitops.dask needs Dask: install jitops with its "dask" extra') from error

from jitops._pickling import publish as _publish
from jitops.dask.labeling import label
from jitops.dask.regions import (
    clear_border,
    closing,
    contacts,
    dilate,
    erode,
    expand_labels,
    fill_holes,
    find_boundaries,
    find_objects,
    keep_labels,
    keep_largest_regions,
    label_overlap,
    local_maxima,
    match_labels,
    opening,
    region_stats,
    relabel,
    remap,
    remove_small_regions,
)
from jitops.dask.segments import (
    segment_argmax,
    segment_argmin,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sum,
    segment_var,
)
from jitops.dask.suppression import nms
from jitops.dask.variance import moments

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
]
_publish(__name__)

_IN_MEMORY_ONLY = {
    "distance_transform": "a distance has no bound on its reach. Within a radius, use erode, "
    "dilate or expand_labels",
    "watershed": "a flood has no bound on its reach",
}


def __getattr__(name: str) -> object:
    message = f"module 'jitops.dask' has no attribute {name!r}"
    if name in _IN_MEMORY_ONLY:
        message += (
            f", as chunks cannot give the exact answer: {_IN_MEMORY_ONLY[name]}. Map jitops.{name} "
            "over chunks that hold whole images, or call .compute() first"
        )
    raise AttributeError(message)
