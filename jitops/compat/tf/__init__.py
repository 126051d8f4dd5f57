"""TensorFlow's names, signatures and conventions: ``from jitops.compat import tf``.

Arguments called `name`, `scope`, `use_locking` or `loss_collection` are accepted and ignored.
"""

from jitops._pickling import publish as _publish
from jitops.compat.tf import compat, image, keras, math, nn
from jitops.compat.tf._indexing import (
    gather_nd,
    scatter_nd,
    tensor_scatter_nd_add,
    tensor_scatter_nd_max,
    tensor_scatter_nd_min,
    tensor_scatter_nd_sub,
    tensor_scatter_nd_update,
)

__all__ = [
    "compat",
    "gather_nd",
    "image",
    "keras",
    "math",
    "nn",
    "scatter_nd",
    "tensor_scatter_nd_add",
    "tensor_scatter_nd_max",
    "tensor_scatter_nd_min",
    "tensor_scatter_nd_sub",
    "tensor_scatter_nd_update",
]
_publish(__name__)
