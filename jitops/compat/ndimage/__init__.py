"""The labeling, measurements and binary morphology of ``scipy.ndimage``, on either device.

The measurements share their arguments. `labels` broadcasts against `input`; without it the whole
of `input` is one region. `index` picks the regions: None pools all labels above 0, a scalar gives
one result, and an array gives a result for each entry. Positions come back as Python numbers. Every
function waits for the GPU.
"""

from jitops._pickling import publish as _publish
from jitops.compat._lacking import lacking_names as _lacking_names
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
from jitops.compat.ndimage.morphology import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_fill_holes,
    binary_opening,
    binary_propagation,
    distance_transform_edt,
)

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_opening",
    "binary_propagation",
    "center_of_mass",
    "distance_transform_edt",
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
__getattr__ = _lacking_names(__name__, "scipy.ndimage")
_publish(__name__)
