"""The checks of a label image."""

from __future__ import annotations

import warnings

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.unloaded import depth_of_caller
from jitops._core.checks import require_integers

_WHITE = 255


def check_labels(labels: Array, name: str = "labels") -> Array:
    """`labels`, if they are integers."""
    if labels.dtype.kind in "iu":
        return labels
    if labels.dtype.kind == "b":
        raise TypeError(
            f"{name} must hold integers, got dtype bool: label a mask with jitops.label"
        )
    try:
        require_integers(name, labels)
    except TypeError as error:
        raise TypeError(f"{error}: if they are whole numbers, convert them with astype") from None
    return labels.astype(np.int32)  # an empty list


def warn_of_mask(ids: Array, name: str = "labels") -> None:
    """Warn if the distinct nonzero `ids` are those of a mask read from an image file. It waits."""
    if len(ids) == 1 and int(ids[0]) == _WHITE:
        warnings.warn(
            f"the only nonzero value of {name} is {_WHITE}, so all of it is one region: if it is a "
            "mask, give it to jitops.label first",
            stacklevel=depth_of_caller(),
        )
