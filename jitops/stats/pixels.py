"""The moments of each channel of an image of 8- or 16-bit integers on the CPU, from exact sums."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import Kernel, kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.axes import reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.rules.streaming import stack_like

u32, u64 = np.uint32, np.uint64
NARROW = frozenset(map(np.dtype, (np.uint8, np.uint16)))
_LANES = 192  # neighbouring elements with totals of their own: a multiple of the usual channels
_ROWS = 8  # of those, added in registers
_PART = 256 * _ROWS * _LANES  # elements in one task, whose sums fit their accumulators


@functools.cache
def _summer(wide: Any) -> Kernel:
    @kernel
    def add_pixels(lo: int, hi: int, x: Any, length: int, channels: int, totals: Any) -> None:
        """Each image has `length` elements. `totals` gets two sums for each task and channel."""
        linear, squares, parts = stack_like(u32(0)), stack_like(wide(0)), -(-length // _PART)
        for task in range(lo, hi):
            image, part = divmod(task, parts)
            at, stop = (
                image * length + part * _PART,
                image * length + min(length, (part + 1) * _PART),
            )
            for j in range(_LANES):
                linear[j], squares[j] = 0, 0
            while at + _ROWS * _LANES <= stop:
                for j in range(_LANES):
                    first, second = u32(0), wide(0)
                    for row in range(_ROWS):
                        value = u32(x[u64(at + row * _LANES + j)])
                        first, second = u32(first + value), wide(second + u32(value * value))
                    linear[j] += first
                    squares[j] += second
                at += _ROWS * _LANES
            for j in range(stop - at):
                linear[j % _LANES] += x[at + j]
                squares[j % _LANES] += wide(x[at + j]) * wide(x[at + j])
            for channel in range(channels):
                total = square = u64(0)
                for j in range(channel, _LANES, channels):
                    total, square = total + u64(linear[j]), square + u64(squares[j])
                totals[task, channel, 0], totals[task, channel, 1] = total, square

    return add_pixels


@kernel
def _finish(
    lo: int, hi: int, totals: Any, count: int, correction: float, mean: Any, var: Any
) -> None:
    channels = totals.shape[1]
    parts = len(totals) * channels // len(mean)
    for group in range(lo, hi):
        image, channel = divmod(group, channels)
        first = second = u64(0)
        for task in range(image * parts, (image + 1) * parts):
            first, second = first + totals[task, channel, 0], second + totals[task, channel, 1]
        # Around the nearest integer to the mean. The products may wrap, but their sum does not.
        pivot = u64(first / count + 0.5)
        drift = np.float64(np.int64(first - pivot * u64(count)))
        around = np.float64(second - u64(2) * pivot * first + pivot * pivot * u64(count))
        scatter = around - drift * drift / count
        mean[group] = pivot + drift / count
        var[group] = scatter / (count - correction) if count > correction else np.nan


@Variants
def pixel_moments(x: Array, axes: Shape, correction: float, dtype: Any) -> Any:
    """Like `plain_moments` for a dense `x`; None unless it is (images, many pixels, channels)."""
    kept, _, count, _ = reduction(x.shape, axes)
    if not _ROWS * _LANES <= count < 2**31 or not x.size:
        return None
    channels, length = math.prod(x.shape[axes[-1] + 1 :]), math.prod(x.shape[axes[0] :])
    if _LANES % channels or length != count * channels:
        return None
    xp, tasks = array_module(x), x.size // length * -(-length // _PART)
    totals, mean, var = xp.empty((tasks, channels, 2), u64), *(xp.empty(kept, dtype) for _ in "mv")
    loop = _summer(u32 if x.itemsize == 1 else u64)
    run_ranges(loop, tasks, x.size // 4, x.ravel(), length, channels, totals)
    run_ranges(_finish, mean.size, 1, totals, count, correction, mean.ravel(), var.ravel())
    return mean, var


pixel_moments.defcuda(lambda x, axes, correction, dtype: None)
