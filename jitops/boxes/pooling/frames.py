"""Turns boxes into *frames*: where on which feature map each one's grid of samples lies.

A frame is eight floats, ``(top, left, bin height, bin width, y, x, cos, sin)``: a grid in
coordinates that are turned about the point (y, x). Its *place* is four integers: the level, the
image, and the samples down and across one bin. The arithmetic is torchvision's, step for step, so
that a sample on the very edge of the map falls on the same side of it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.calls.indices import require_in_range
from jitops._core.calls.transfer import is_set
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import cos, like, rounded_product, sin
from jitops.boxes.arguments import refuse_rows
from jitops.boxes.formulas.steps import i64
from jitops.boxes.formulas.upright import corners

ORDERED, AS_GIVEN, ROTATED = range(3)  # how a row is read
_LONGEST = 2.0**24  # cells along a side whose samples are counted; float32 tells no more apart
_FARTHEST = 1e30  # below which no sum of coordinates overflows
_SLOTS = 4


class Sampling(NamedTuple):
    """The options of a pooling op, checked."""

    bins: tuple[int, int]
    scales: tuple[float, ...]  # of each level
    least_areas: tuple[float, ...]  # of the boxes that go to each level
    ratio: int  # 0 for the adaptive count
    aligned: bool
    form: int


def padded(per_level: Any) -> tuple[Any, ...]:
    """With the last entry repeated, so that one to four levels share a compiled signature."""
    return (*per_level, *[per_level[-1]] * (-len(per_level) % _SLOTS))


@Each
def _frame(
    k: Any, boxes: Any, images: Any, options: Any, frames: Any, places: Any, bad: Any
) -> None:
    bins, scales, least_areas, ratio, aligned, form, levels, batch = options
    box = boxes[k, 0], boxes[k, 1], boxes[k, 2], boxes[k, 3]
    a, b, c, d = corners(box) if form == ORDERED else box
    zero, one = like(a, 0), like(a, 1)
    area, level = (np.float64(c) - np.float64(a)) * (np.float64(d) - np.float64(b)), 0
    while level + 1 < levels and area >= least_areas[level + 1]:
        level += 1
    scale, shift = like(a, scales[level]), like(a, 0.5 if aligned else 0.0)
    left, top = rounded_product(a, scale) - shift, rounded_product(b, scale) - shift
    width, height = rounded_product(c, scale), rounded_product(d, scale)
    if form == ROTATED:
        width, height = abs(width), abs(height)
    else:
        width, height = width - shift - left, height - shift - top
    sound = abs(left) + abs(top) + abs(width) + abs(height) < _FARTHEST
    if not aligned:
        width, height = max(width, one), max(height, one)
    y, x, turn = zero, zero, zero
    if form == ROTATED:
        y, x, turn = top, left, boxes[k, 4]
        top, left = like(a, -0.5) * height, like(a, -0.5) * width
    tall, wide = height / like(a, bins[0]), width / like(a, bins[1])
    frames[k, 0], frames[k, 1], frames[k, 2], frames[k, 3] = top, left, tall, wide
    frames[k, 4], frames[k, 5], frames[k, 6], frames[k, 7] = y, x, cos(turn), sin(turn)
    image, down, across = images[k] if len(images) else 0, ratio, ratio
    sound = sound and abs(turn) < math.inf and (ratio > 0 or max(width, height) <= _LONGEST)
    if sound and ratio == 0:
        down, across = i64(math.ceil(max(tall, zero))), i64(math.ceil(max(wide, zero)))
    places[k, 0], places[k, 1] = level if sound else -1, image
    places[k, 2], places[k, 3] = down, across
    if not (sound and 0 <= image < batch):
        bad[0] = 1


def lay_frames(
    boxes: Array, images: Array, features: Array, sampling: Sampling, index_name: str
) -> tuple[Array, Array]:
    """The frames, in the dtype of `features`, and the places. Waits for the GPU to check them."""
    xp, count = array_module(features), len(boxes)
    frames, places = xp.empty((count, 8), features.dtype), xp.empty((count, 4), np.int64)
    if not count:
        return frames, places
    bins, scales, least_areas, *rest = sampling
    options = bins, padded(scales), padded(least_areas), *rest, len(scales), len(features)
    ids = xp.empty(0, np.int64) if images is None else dense(images, np.int64)
    with np.errstate(over="ignore"):
        rounded, bad = dense(boxes, features.dtype), xp.zeros(1, np.int64)
    _frame.run(count, 16, rounded, ids, options, frames, places, bad)
    if is_set(bad):
        if images is not None:
            require_in_range(index_name, images, len(features))
        refuse_rows("boxes", boxes, ~np.isfinite(boxes).all(1), "be finite")
        expected = "lie within 1e30 cells of the features, and without a sampling_ratio span 2**24"
        refuse_rows("boxes", boxes, places[:, 0] < 0, expected + " at most")
    return frames, places
