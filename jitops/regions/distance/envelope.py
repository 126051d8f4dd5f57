"""Squared distances, an axis at a time: the lower envelope of a parabola over each element.

No element looks past the ends of its *run*, a stretch of one value along the axis, because what
lies just beyond them is nearer. So runs are independent, and a task takes those that begin in one
chunk of a line. Successive tasks take neighbouring lines, which share their memory.

Both devices run the same rules in float64, so their results are the same to the last bit.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import cuda_kernel
from jitops._core.jit.threads import PLANNED_GRAIN, get_num_threads, run_ranges
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import rounded_product
from jitops._core.rules.warp import thread_count, thread_index
from jitops.regions.bits.planes import I64, U
from jitops.regions.grid.frames import Frame

F64: Any = np.float64
_WIDEST_RATIO = 1e9  # of two steps: float32 then holds every square
_CHUNK_CPU, _CHUNK_CUDA = 128, 16
_COST = 12  # for each element, in simple operations


@rule
def _square(steps: int, step: float) -> float:
    length = F64(steps) * step
    return rounded_product(length, length)


@rule
def _is_hidden(before: int, after: int, low: float, middle: float, high: float, unit: float) -> Any:
    """Whether the `middle` parabola is nowhere below both others, so many steps away from it."""
    a, b = F64(before), F64(after)
    rise = rounded_product(b, middle - low) + rounded_product(a, middle - high)
    return rise >= rounded_product(unit, a * b * (a + b))


@rule
def _continues(squares: Any, values: Any, at: int, stride: int) -> Any:
    """Whether the element `at` is in the run of the one before, if that is in one."""
    if len(values):
        return values[U(at)] == values[U(at - stride)]
    return squares[U(at)] != 0


@rule
def _settle_run(fields: Any, stack: Any, line: Any, start: int, step: float, limit: float) -> int:
    """Lower the run that begins at `start` to its envelope; return its end."""
    (squares, nearest, values), (first, n, stride) = fields, line
    (sites, heights, origins), bottom, pitch = stack
    top, end, unit = bottom - pitch, start, step * step
    while True:
        at = first + end * stride
        height = F64(squares[U(at)])
        if height <= limit:
            while top > bottom:
                site, under = I64(sites[U(top)]), U(top - pitch)
                low, middle = F64(heights[under]), F64(heights[U(top)])
                if not _is_hidden(site - I64(sites[under]), end - site, low, middle, height, unit):
                    break
                top -= pitch
            top += pitch
            sites[U(top)], heights[U(top)] = end, height
            if len(nearest):
                origins[U(top)] = nearest[U(at)]
        end += 1
        if end == n or not _continues(squares, values, at + stride, stride):
            break
    entry = bottom
    for k in range(start, end):
        best, origin = F64(math.inf), I64(-1)
        if top >= bottom:
            best = F64(heights[U(entry)]) + _square(k - I64(sites[U(entry)]), step)
            while entry < top:
                ahead = U(entry + pitch)
                other = F64(heights[ahead]) + _square(k - I64(sites[ahead]), step)
                if other >= best:
                    break
                best, entry = other, entry + pitch
            if len(nearest):
                origin = I64(origins[U(entry)])
        if start > 0 or end < n:
            wall = start - 1 if end == n or (start > 0 and k - start < end - k) else end
            other = _square(k - wall, step)
            if other < best or (other == best and wall < k):
                best, origin = other, first + wall * stride
        squares[U(first + k * stride)] = best
        if len(nearest):
            nearest[U(first + k * stride)] = origin
    return end


@rule
def _settle_chunk(task: int, fields: Any, scratch: Any, cut: Any, how: Any, own: bool) -> None:
    """If the task has its `own` scratch, stacks start at 0. Otherwise each lies under its run."""
    (squares, _, values), (n, stride, chunk, chunks) = fields, cut
    rest, across = split(task, stride)
    outer, part = split(rest, chunks)
    first, k = outer * n * stride + across, part * chunk
    stop = min(k + chunk, n)
    # Other tasks may be writing to these elements, but never make one 0.
    if k and squares[U(first + (k - 1) * stride)] != 0:
        while k < stop and _continues(squares, values, first + k * stride, stride):
            k += 1
    while k < stop:
        at = first + k * stride
        if squares[U(at)] == 0:
            k += 1
        else:
            stack = (scratch, I64(0) if own else at, I64(1) if own else stride)
            k = _settle_run(fields, stack, (first, n, stride), k, how[0], how[1])


@kernel
def _settle_cpu(
    lo: int, hi: int, fields: Any, scratch: Any, cut: Any, how: Any, tasks: int
) -> None:
    sites, heights, origins = scratch
    for part in range(lo, hi):
        own = (sites[part], heights[part], origins[part])
        for task in range(tasks * part // len(sites), tasks * (part + 1) // len(sites)):
            _settle_chunk(task, fields, own, cut, how, True)


@cuda_kernel
def _settle_cuda(tasks: int, fields: Any, scratch: Any, cut: Any, how: Any) -> None:
    for task in range(thread_index(), tasks, thread_count()):
        _settle_chunk(I64(task), fields, scratch, cut, how, False)


def _cut(size: int, n: int, stride: int, chunk: int) -> tuple[int, tuple[int, ...]]:
    chunks = -(-n // chunk)
    return size // n * chunks, (n, stride, chunk, chunks)


def _stacks(fields: Any, rows: tuple[int, ...], length: int) -> tuple[Array, Array, Array]:
    (squares, nearest, _), xp = fields, array_module(fields[0])
    return (
        xp.empty((*rows, length), nearest.dtype),
        xp.empty((*rows, length), squares.dtype),
        xp.empty((*rows, length if nearest.size else 0), nearest.dtype),
    )


@Variants
def _settle_axis(squares: Array, fields: Any, n: int, stride: int, how: Any, first: bool) -> None:
    tasks, cut = _cut(squares.size, n, stride, _CHUNK_CPU if stride > 1 else max(n // 8, 4096))
    work = squares.size * _COST
    parts = min(tasks, 4 * get_num_threads(), work // PLANNED_GRAIN + 1)
    parts = parts if first else min(parts, squares.size // n)
    run_ranges(
        _settle_cpu,
        parts,
        work,
        fields,
        _stacks(fields, (parts,), 0 if first else n),
        cut,
        how,
        tasks,
    )


@_settle_axis.defcuda
def _(squares: Array, fields: Any, n: int, stride: int, how: Any, first: bool) -> None:
    tasks, cut = _cut(squares.size, n, stride, _CHUNK_CUDA)
    scratch = _stacks(fields, (), 0 if first else squares.size)
    _settle_cuda.cover(tasks, tasks, fields, scratch, cut, how)


@Each
def _seed(at: Any, values: Any, squares: Any, nearest: Any, to_zeros: bool) -> None:
    squares[at] = np.float32(math.inf) if (values[at] != 0) == to_zeros else np.float32(0)
    if len(nearest):
        nearest[at] = I64(at) if (values[at] != 0) != to_zeros else I64(-1)


def unit_of(spacing: Sequence[float]) -> float:
    """The power of two in which `squared_distances` measures: no step is shorter."""
    least = min(spacing, default=1.0)
    if max(spacing, default=1.0) > _WIDEST_RATIO * least:
        raise ValueError(
            f"spacing must have steps within a factor of {_WIDEST_RATIO:g} of each other, "
            f"got {tuple(spacing)}"
        )
    return math.ldexp(0.5, math.frexp(least)[1])


def position_dtype(size: int) -> Any:
    return np.int32 if size < 2**31 else np.int64


def squared_distances(
    values: Array,
    frame: Frame,
    spacing: Sequence[float],
    dtype: Any,
    *,
    to_zeros: bool = True,
    by_value: bool = False,
    nearest: Array = None,
    limit: float = math.inf,
) -> Array:
    """From each of the flat `values` to the nearest zero, or else nonzero, in `unit_of(spacing)`.

    `nearest` is filled with that element's flat position, or -1. A result above `limit` may be
    too high. The axes are taken in the caller's order, so the layout decides no tie.
    """
    xp, size, unit = array_module(values), values.size, unit_of(spacing)
    squares = xp.empty(size, dtype)
    if nearest is None:
        nearest = xp.empty(0, position_dtype(size))
    if size:
        _seed.run(size, 1, values, squares, nearest, to_zeros)
        fields = squares, nearest, values if by_value else xp.empty(0, np.uint32)
        limit, first = min(float(limit), sys.float_info.max), True
        for place, step in zip(frame.places, spacing, strict=True):
            if (n := frame.shape[place]) > 1:
                stride = math.prod(frame.shape[place + 1 :])
                _settle_axis(squares, fields, n, stride, (step / unit, limit), first)
                first = False
    return squares


def limit_for(radius: float, spacing: Sequence[float]) -> tuple[Any, Any]:
    """The highest square whose root is at most `radius`, and the dtype that is exact up to it."""
    unit = unit_of(spacing)
    reach = min(radius / unit, 1e150)
    limit = reach * reach
    while math.sqrt(limit) > reach:
        limit = math.nextafter(limit, 0)
    while math.sqrt(above := math.nextafter(limit, math.inf)) <= reach:
        limit = above
    whole = limit < 2**24 and all((step / unit).is_integer() for step in spacing)
    return (np.float32(math.floor(limit)), np.float32) if whole else (limit, np.float64)
