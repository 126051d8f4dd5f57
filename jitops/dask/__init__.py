"""The same answers for Dask arrays, whose chunks may be NumPy or CuPy arrays.

Every function here is lazy: it checks its arguments, builds a task graph and returns Dask arrays.
"""

try:
    import dask.array as _  # noqa: F401
except ImportError as error:
    raise ImportError('jitops.dask needs Dask: install jitops with its "dask" extra') from error

from jitops._pickling import publish as _publish
from jitops.dask.labeling import label
from jitops.dask.regions import region_stats, remove_small_regions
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
    "label",
    "moments",
    "nms",
    "region_stats",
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
