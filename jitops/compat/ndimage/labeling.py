"""Making and indexing label images."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops import regions
from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import Array, array_module, kind_of
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.calls.transfer import to_device
from jitops._core.checks import as_int
from jitops.regions.bits.source import as_background
from jitops.regions.checks import check_labels
from jitops.regions.labeling.numbering import capacity
from jitops.regions.measure.painting import grouped
from jitops.regions.measure.properties import slices_of
from jitops.regions.measure.runs import runs_of


class UsageError(RuntimeError, ValueError):
    """Raised where SciPy raises the first and CuPy, or the rest of jitops, the second."""


def generate_binary_structure(rank: int, connectivity: int) -> np.ndarray:
    """Return the structure whose neighbours differ along at most `connectivity` of `rank` axes.

    It is a NumPy array, which `label` takes for images on either device.

    Examples
    --------
    >>> from jitops.compat import ndimage
    >>> ndimage.generate_binary_structure(2, 1).astype(int).tolist()
    [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    """
    rank = max(as_int("rank", rank, maximum=32), 0)
    connectivity = max(as_int("connectivity", connectivity), 1)
    require_memory("the structure", (2,) + (3,) * rank, np.int8, None)
    distance = np.zeros((), np.int8)
    for _ in range(rank):
        distance = distance[..., None] + np.array([1, 0, 1], np.int8)
    return np.asarray(distance <= connectivity)


@op(
    input=Role.CONSTANT,
    output=Role.OUT | Role.KEEP_HALF,
    narrow=None,
    results=lambda input, dtype, output: (
        output or Spec(input.shape, dtype or np.int32),
        Spec((), np.int64),
    ),
)
def _label(input: Array, structure: Array, dtype: Any, output: Array = None) -> tuple[Array, int]:
    if structure is not None and np.ndim(structure) != input.ndim:
        raise UsageError(
            f"structure and input must have equal rank, got {np.ndim(structure)} and {input.ndim}"
        )
    if output is not None and output.shape != input.shape:
        raise ValueError(f"output must have the input's shape {input.shape}, got {output.shape}")
    if dtype is None and output is None:
        return regions.label(input, structure, dtype=np.int64 if input.size >= 2**31 - 2 else None)
    dtype = np.dtype(dtype) if output is None else output.dtype
    if dtype.kind not in "biuf":
        raise TypeError(f"output must be of a real dtype, got {dtype}")
    most = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else capacity(dtype)
    if dtype.kind != "f" and dtype.isnative and most >= input.size:
        return regions.label(input, structure, dtype=dtype, out=output)
    labels, count = regions.label(input, structure)
    if count > most:
        raise UsageError(
            f"insufficient bit-depth in requested output type: {dtype} for {count:,} regions"
        )
    if output is None:
        return labels.astype(dtype), count
    output[...] = labels
    return output, count


def label(input: Array, structure: Array = None, output: Any = None) -> Any:
    """Label the connected nonzero elements; return ``(labels, count)``.

    `output` is a dtype, or an array to fill, in which case only the count is returned.

    Examples
    --------
    >>> from jitops.compat import ndimage
    >>> ndimage.label([1, 1, 0, 1])
    (array([1, 1, 0, 2], dtype=int32), 2)
    """
    if kind_of(output) is None:
        return _label(input, structure, output)
    return _label(input, structure, None, output)[1]


@op(input=Role.CONSTANT)
def find_objects(input: Array, max_label: int = 0) -> list[tuple[slice, ...] | None]:
    """Return slices around each of the labels 1 to `max_label` (the highest, if that is 0)."""
    if (max_label := as_int("max_label", max_label)) < 1:
        return slices_of(check_labels(input))
    return slices_of(input if input.dtype.kind == "b" else check_labels(input), max_label)


@op(arr=Role.CONSTANT)
def value_indices(arr: Array, *, ignore_value: int | None = None) -> dict[Any, tuple[Array, ...]]:
    """Return a dict from each value, rising, to ``np.nonzero(arr == value)``."""
    if arr.dtype.kind not in "iu":
        raise ValueError(f"Parameter 'arr' must be an integer array, got dtype {arr.dtype}")
    runs = runs_of(arr, as_background("ignore_value", ignore_value), c_order=True)
    positions, edges = grouped(runs)
    shape, bounds = arr.shape if positions.size else (), edges.tolist()
    axes = array_module(arr).unravel_index(positions, shape) if shape else ()
    return {
        value: tuple(axis[start:end] for axis in axes)
        for value, start, end in zip(to_device(runs.ids, "cpu"), bounds, bounds[1:], strict=False)
    }
