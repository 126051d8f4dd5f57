"""Checks of the arguments that the box ops share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import in_full
from jitops._core.calls.results import (
    Count,
    Spec,
    broadcast,
)
from jitops._core.calls.transfer import is_set
from jitops._core.checks import as_int
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import sum_rule
from jitops._core.rules.scalar import like

_FLOAT32, _FLOAT64, _INT64 = map(np.dtype, (np.float32, np.float64, np.int64))
_FLOAT32_LIMIT = float(np.finfo(np.float32).max)
NO_LIMIT = 2**63 - 1


def as_boxes(name: str, boxes: Array, *, ndim: int = 1, width: int = 4) -> Array:
    """`boxes` with at least `ndim` dimensions and `width` columns; ``[]`` is no boxes."""
    shape = boxes.shape
    if len(shape) >= ndim and shape[-1] == width:
        return boxes
    if shape == (0,):
        return boxes.reshape(0, width)
    raise ValueError(
        f"{name} must have shape (N, {width}), with or without batch axes in front, "
        f"got shape {shape}"
    )


def dense_floats(x: Array) -> Array:
    """`x` as a kernel input: float32 if it is that, else float64."""
    return dense(x) if x.dtype == _FLOAT32 else dense(x, _FLOAT64)


def as_box_list(name: str, boxes: Array, width: int = 4) -> Array:
    """One list of boxes, as a kernel input."""
    shape = boxes.shape
    if len(shape) != 2 or shape[1] != width:
        if shape != (0,):
            raise ValueError(f"{name} must have shape (N, {width}), got shape {shape}")
        boxes = boxes.reshape(0, width)
    return dense_floats(boxes)


def one_per_box(name: str, values: Array, boxes: Array, item: str = "box") -> Array:
    if values.shape != (len(boxes),):
        raise ValueError(
            f"{name} must have one value for each {item}, shape ({len(boxes)},), "
            f"got shape {values.shape}"
        )
    return values


def as_groups(name: str, groups: Array, boxes: Array, item: str = "box") -> Array:
    """An id for each box as int64, equal exactly where `groups` is."""
    one_per_box(name, groups, boxes, item)
    if groups.dtype.kind == "f":  # detectors often return classes as a column of floats
        return (dense(groups, _FLOAT64) + 0.0).view(_INT64)  # the sum makes -0.0 into 0.0
    return dense(groups, _INT64)


def as_offset(offset: Any) -> int:
    if type(offset) is int and 0 <= offset <= 1:
        return offset
    return as_int("offset", offset, minimum=0, maximum=1)


def as_ndim(ndim: Any, metric: str = "iou") -> int:
    if type(ndim) is not int or not 1 <= ndim <= 3:
        ndim = as_int("ndim", ndim, minimum=1, maximum=3)
    if ndim != 2 and metric == "ciou":
        raise ValueError(f"ndim must be 2 for the metric 'ciou', got {ndim}")
    return ndim


def as_limit(max_output: Any, name: str = "max_output") -> int:
    if max_output is None:
        return NO_LIMIT
    return as_int(name, max_output, minimum=0)


def rounded(number: float, dtype: np.dtype[Any]) -> Any:
    """`number` as a scalar of `dtype`; infinite, with no warning, if it is too large."""
    if abs(number) > _FLOAT32_LIMIT and dtype == _FLOAT32:
        number *= np.inf
    return dtype.type(number)


def nan_error(place: str) -> ValueError:
    return ValueError(
        f"boxes and scores must not hold NaN where they take part, got one in {place}"
    )


def refuse_rows(name: str, boxes: Array, bad: Array, expected: str) -> None:
    """Raise for the first of `boxes` where `bad` is set. This waits for the GPU."""
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"{name} must {expected}, got {in_full(boxes[row]).tolist()} in row {row}")


@rule
def _is_not_finite(x: Any) -> Any:
    return like(x, not abs(x) < like(x, np.inf))


def require_finite(**lists: Array) -> None:
    """Refuse a NaN or an infinity in dense lists of boxes, by name. Waits for the GPU once."""
    counts = [
        sum_rule(_is_not_finite, x.shape, x.dtype, x, result=np.int64) for x in lists.values()
    ]
    if is_set(sum(counts[1:], counts[0].reshape(1))):
        for name, boxes in lists.items():
            refuse_rows(name, boxes, ~np.isfinite(boxes).all(1), "be finite")


def candidates(boxes: Array, chosen: Array, place: Callable[[int], str] = "row {}".format) -> Array:
    """The `chosen` rows, whose boxes must be free of NaN. Waits for the GPU."""
    rows = chosen.nonzero()[0]
    (bad,) = np.isnan(boxes.take(rows, 0)).ravel().nonzero()
    if len(bad):
        raise nan_error(place(int(rows[int(bad[0]) // boxes.shape[1]])))
    return rows


def rows_of(boxes: Spec) -> tuple[Any, ...]:
    """The shape of `boxes` without the coordinates, for a declaration. See `as_boxes`."""
    return (0,) if boxes.ndim == 1 and boxes.shape[0] == 0 else boxes.shape[:-1]


def paired(a: Spec, b: Spec, aligned: bool = False) -> Spec:
    """The declaration of a float for each pair of boxes."""
    first, second = rows_of(a), rows_of(b)
    pairs = (*broadcast(first[:-1], second[:-1]), *first[-1:], *second[-1:])
    return Spec(broadcast(first, second) if aligned else pairs, float_dtype(a.dtype, b.dtype))


def new_boxes(a: Spec, b: Spec | None = None, /) -> Spec:
    """The declaration of a box for each row, or each aligned pair."""
    each = paired(a, b or a, True)
    return Spec((*each.shape, 4), each.dtype)


def kept_indices() -> Spec:
    """The declaration of the boxes that suppression keeps."""
    return Spec([Count("use multiclass_nms, whose results are padded")], np.int64)
