"""Scatters, gathers and segment reductions."""

from jitops.scatter import indexing  # noqa: F401 (registers the gradient of Variable indexing)
from jitops.scatter.propagation import propagate
from jitops.scatter.scatters import (
    gather,
    scatter_add,
    scatter_div,
    scatter_max,
    scatter_min,
    scatter_mul,
    scatter_sub,
    scatter_update,
)
from jitops.scatter.segments import (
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

__all__ = [
    "gather",
    "propagate",
    "scatter_add",
    "scatter_div",
    "scatter_max",
    "scatter_min",
    "scatter_mul",
    "scatter_sub",
    "scatter_update",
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
