"""The labeling and measurements of ``scipy.ndimage``, for NumPy and CuPy arrays.

The measurements share their arguments. `labels` broadcasts against `input`; without it the whole
of `input` is one region. `index` picks the regions: None pools all labels above 0, a scalar gives
one result, and an array gives a result for each entry. Positions come back as Python numbers. Every
function waits for the GPU.
"""

from jitops._pickling import publish as _publish
from jitops.compat.ndimage.labeling import (
    find_objects,
    generate_binary_structure,
    label,
    value_indices,
)
from jitops.compat.ndimage.measurements import (
    center_of_mass,
    extrema,
    histogram,
    labeled_comprehension,
    maximum,
    maximum_position,
    mean,
    median,
    minimum,
    minimum_position,
    standard_deviation,
    sum,
    sum_labels,
    variance,
)

__all__ = [
    "center_of_mass",
    "extrema",
    "find_objects",
    "generate_binary_structure",
    "histogram",
    "label",
    "labeled_comprehension",
    "maximum",
    "maximum_position",
    "mean",
    "median",
    "minimum",
    "minimum_position",
    "standard_deviation",
    "sum",
    "sum_labels",
    "value_indices",
    "variance",
]
_publish(__name__)
