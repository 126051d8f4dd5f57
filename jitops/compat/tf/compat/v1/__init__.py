"""``tf.compat.v1``: the in-place scatters, and ``losses``."""

from jitops._pickling import publish as _publish
from jitops.compat.tf.compat.v1 import losses
from jitops.compat.tf.compat.v1._scatter import (
    scatter_add,
    scatter_div,
    scatter_max,
    scatter_min,
    scatter_mul,
    scatter_sub,
    scatter_update,
)

__all__ = [
    "losses",
    "scatter_add",
    "scatter_div",
    "scatter_max",
    "scatter_min",
    "scatter_mul",
    "scatter_sub",
    "scatter_update",
]
_publish(__name__)
