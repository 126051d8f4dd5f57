"""What the adapters of SciPy and scikit-image share."""

from __future__ import annotations

from jitops._core.arrays.kinds import Array
from jitops._core.checks import require_shape


def written(result: Array, name: str, out: Array) -> Array:
    """`result`, in the array `out` if there is one."""
    if out is None:
        return result
    require_shape(name, out, result.shape, "the result")
    out[...] = result
    return out


def fill_ends(mask: Array, axis: int, first: int, last: int, value: bool) -> None:
    """Set so many layers at the two ends of an axis."""
    before, n = (slice(None),) * axis, mask.shape[axis]
    mask[(*before, slice(max(first, 0)))] = value
    mask[(*before, slice(n - min(max(last, 0), n), n))] = value
