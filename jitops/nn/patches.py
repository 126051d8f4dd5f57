"""Between images and the matrix of their patches, which turns a convolution into one product.

`unfold` and `fold` are linear and each other's transpose, so each is the other's gradient.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import split
from jitops._core.rules.warp import thread_count, thread_index
from jitops.autodiff import primitive

u64 = np.uint64


class Axis(NamedTuple):
    """How a kernel slides along one axis of an image."""

    size: int
    taps: int
    stride: int
    dilation: int
    padding: int  # before the first pixel
    positions: int


Window = tuple[Axis, Axis]


def _patches_like(x: Array, window: Window) -> Array:
    (n, channels), (rows, columns) = x.shape[:2], window
    shape = (channels, rows.taps, columns.taps, n, rows.positions, columns.positions)
    return empty(x, shape, x.dtype, "the patches")


def _images_like(patches: Array, window: Window) -> Array:
    shape = (patches.shape[3], patches.shape[0], window[0].size, window[1].size)
    return empty(patches, shape, patches.dtype)


def _numbers(x: Array, window: Window) -> tuple[Any, ...]:
    return x.shape[:2], tuple(window[0]), tuple(window[1])


@rule
def _reach(axis: Any, tap: int) -> tuple[int, int, int]:
    """The pixel under `tap` at position 0, and the range of positions where it is in the image."""
    size, _, stride, dilation, padding, positions = axis
    offset = tap * dilation - padding
    first = min(positions, max(0, -(offset // stride)))
    return offset, first, max(first, min(positions, (size - 1 - offset) // stride + 1))


@kernel
def _move_planes(
    lo: int,
    hi: int,
    images: Array,
    patches: Array,
    counts: Any,
    rows: Any,
    columns: Any,
    back: bool,
) -> None:
    """Copy pixels to their patches, or with `back` add the patches up into the pixels."""
    n, channels = counts
    height, width, area = rows[0], columns[0], rows[5] * columns[5]
    for plane in range(lo, hi):
        channel, item = plane // n, plane % n
        image = (item * channels + channel) * height * width
        if back:
            for k in range(image, image + height * width):
                images[u64(k)] = 0
        for i in range(rows[1]):
            top, first_row, end_row = _reach(rows, i)
            for j in range(columns[1]):
                left, first, end = _reach(columns, j)
                patch = (((channel * rows[1] + i) * columns[1] + j) * n + item) * area
                if not back and (end_row - first_row) * (end - first) < area:
                    for k in range(patch, patch + area):
                        patches[u64(k)] = 0
                for row in range(first_row, end_row):
                    source = image + (top + row * rows[2]) * width + left
                    target = patch + row * columns[5]
                    if back:
                        for k in range(first, end):
                            images[u64(source + k * columns[2])] += patches[u64(target + k)]
                    else:
                        for k in range(first, end):
                            patches[u64(target + k)] = images[u64(source + k * columns[2])]


@cuda_kernel
def _unfold_positions(images: Array, patches: Array, counts: Any, rows: Any, columns: Any) -> None:
    """A thread takes one position of one plane, so that a warp writes each tap in one piece."""
    n, channels = counts
    per_tap = n * rows[5] * columns[5]
    for index in range(thread_index(), channels * per_tap, thread_count()):
        channel, place = split(index, per_tap)
        line, column = split(place, columns[5])
        item, row = split(line, rows[5])
        image = (item * channels + channel) * rows[0] * columns[0]
        target = channel * rows[1] * columns[1] * per_tap + place
        for i in range(rows[1]):
            y = row * rows[2] + i * rows[3] - rows[4]
            for j in range(columns[1]):
                x = column * columns[2] + j * columns[3] - columns[4]
                if 0 <= y < rows[0] and 0 <= x < columns[0]:
                    patches[u64(target)] = images[u64(image + y * columns[0] + x)]
                else:
                    patches[u64(target)] = 0
                target += per_tap


@rule
def _position(axis: Any, pixel: int, tap: int) -> int:
    """The position at which `tap` lies on `pixel`, or -1."""
    place = pixel + axis[4] - tap * axis[3]
    if place >= 0 and axis[2] > 1:
        place, rest = split(place, axis[2])
        place = -1 if rest else place
    return place if 0 <= place < axis[5] else -1


@cuda_kernel
def _fold_pixels(images: Array, patches: Array, counts: Any, rows: Any, columns: Any) -> None:
    """A thread gathers all that falls on one pixel: no atomics, and the CPU's order of adding."""
    n, channels = counts
    for index in range(thread_index(), images.size, thread_count()):
        line, x = split(index, columns[0])
        plane, y = split(line, rows[0])
        item, channel = split(plane, channels)
        total = images.dtype.type(0)
        for i in range(rows[1]):
            row = _position(rows, y, i)
            for j in range(columns[1] if row >= 0 else 0):
                column = _position(columns, x, j)
                if column >= 0:
                    patch = ((channel * rows[1] + i) * columns[1] + j) * n + item
                    total += patches[u64((patch * rows[5] + row) * columns[5] + column)]
        images[u64(index)] = total


@Variants
def _move(images: Array, patches: Array, window: Window, back: bool) -> None:
    arrays, planes = (images.ravel(), patches.ravel()), math.prod(images.shape[:2])
    run_ranges(_move_planes, planes, patches.size, *arrays, *_numbers(images, window), back)


@_move.defcuda
def _move_cuda(images: Array, patches: Array, window: Window, back: bool) -> None:
    threads = images.size if back else patches.size // (window[0].taps * window[1].taps)
    loop = _fold_pixels if back else _unfold_positions
    loop.cover(threads, images.ravel(), patches.ravel(), *_numbers(images, window))


@primitive
def unfold(x: Array, *, window: Window) -> Array:
    """From ``(n, channels, height, width)`` to ``(channels, *taps, n, *positions)``."""
    _move(dense(x), patches := _patches_like(x, window), window, False)
    return patches


@primitive
def fold(patches: Array, *, window: Window) -> Array:
    """The transpose of `unfold`: each pixel is the sum of the entries that lie on it."""
    _move(x := _images_like(patches, window), dense(patches), window, True)
    return x


unfold.defvjp(lambda g, out, x, window: fold(g, window=window))
fold.defvjp(lambda g, out, patches, window: unfold(g, window=window))
