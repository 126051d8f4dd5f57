"""Squared distances, an axis at a time: the lower envelope of a parabola over each element.

No element looks past the ends of its *run*, a stretch of one value along the axis, because what
lies just beyond them is nearer. So runs are independent, and a task takes those that begin in one
chunk of a line. Successive tasks take neighbouring lines, which share their memory.

Both devices run the same rules in float64, so their results are the same to the last bit. The CPU
first tries the search of `window_cpu`, but only where both are exact.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from jitops.regions.distance.window_cpu import LANES, buffers_for, settle_panel
from jitops.regions.grid.frames import Frame
from jitops.regions.grid.neighbours import cut_rows, piece_at

F64: Any = np.float64
_WIDEST_RATIO = 1e9  # of two steps: float32 then holds every square
_CHUNK_CPU, _CHUNK_CUDA = 128, 16
_LEAST_SPAN, _MOST_SPAN = 128, 1024  # of the columns that one thread sweeps together
_COST = 12  # for each element, in simple operations
_EXACT = 2**24  # the squares below which no rounding can make the search and the envelope differ
_MOST_STEPS = 64  # of the search, which then costs about as much as the envelope
_SMALL_PANEL = 1 << 13  # elements, which are scratch that any image may have


class _Axis(NamedTuple):
    n: int
    stride: int
    step: tuple[float, float]  # the square of `k` steps is ``(k * step[0])**2 * step[1]``
    limit: float
    first: bool  # whether all squares are still 0 or infinite
    search: tuple[int, bool]  # how many steps to look, and whether no answer lies further


@rule
def _square(steps: int, step: Any) -> float:
    length = F64(steps) * step[0]
    return rounded_product(length * length, step[1])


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
def _settle_run(fields: Any, stack: Any, line: Any, start: int, step: Any, limit: float) -> int:
    """Lower the run that begins at `start` to its envelope; return its end."""
    (squares, nearest, values), (first, n, stride) = fields, line
    (sites, heights, origins), bottom, pitch = stack
    top, end, unit = bottom - pitch, start, _square(1, step)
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
    lo: int, hi: int, fields: Any, scratch: Any, cut: Any, how: Any, jobs: int, search: Any
) -> None:
    """A job is a task or, with a `search`, a panel of neighbouring lines."""
    (sites, heights, origins), buffers = scratch
    n, stride, _, chunks = cut
    for part in range(lo, hi):
        own = (sites[part], heights[part], origins[part])
        panel = (buffers[0][part], buffers[1][part], buffers[2][part])
        for job in range(jobs * part // len(sites), jobs * (part + 1) // len(sites)):
            task, lines, down = job, I64(1), I64(1)
            if search[0]:
                outer, across = split(job, (stride + LANES - 1) // LANES)
                across *= LANES
                lines = min(LANES, stride - across)
                place = (outer * n * stride + across, n, stride, lines)
                if settle_panel(fields, panel, place, _square(1, how[0]), search):
                    continue
                task, down = outer * chunks * stride + across, chunks
            for chunk in range(down):
                for line in range(lines):
                    _settle_chunk(task + chunk * stride + line, fields, own, cut, how, True)


@rule
def _step_from(fields: Any, lo: int, hi: int, away: int) -> None:
    """Lower the counts of steps from `lo` to `hi` to one more than those so far `away`."""
    counts, nearest, values = fields
    one = type(counts[0])(1)
    if len(nearest):
        for at in range(lo, hi):
            ours, theirs = nearest[U(at)], nearest[U(at + away)]
            nearest[U(at)] = theirs if counts[U(at + away)] + one < counts[U(at)] else ours
    if len(values):
        for at in range(lo, hi):
            count = counts[U(at + away)] + one
            count = one if values[U(at)] != values[U(at + away)] else count
            counts[U(at)] = min(counts[U(at)], count)
    else:
        for at in range(lo, hi):
            counts[U(at)] = min(counts[U(at)], counts[U(at + away)] + one)


@kernel
def _sweep_cpu(first: int, last: int, fields: Any, cut: Any, n: int, step: Any) -> None:
    """The first axis, which has only walls: count the steps from them, down and then up."""
    squares, stride = fields[0], cut[0]
    for piece in range(first, last):
        outer, lo, hi = piece_at(piece, cut)
        top = outer * n * stride
        for k in range(1, n):
            _step_from(fields, top + k * stride + lo, top + k * stride + hi, -stride)
        for k in range(n - 1, -1, -1):
            row = top + k * stride
            if k:
                _step_from(fields, row - stride + lo, row - stride + hi, stride)
            for at in range(row + lo, row + hi):
                squares[U(at)] = _square(squares[U(at)], step)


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
def _settle_axis(squares: Array, fields: Any, axis: _Axis) -> None:
    n, stride, step, limit, first, search = axis
    if first and stride >= LANES and n < _EXACT and not (fields[1].size and fields[2].size):
        span = min(max(stride // get_num_threads() + 1, _LEAST_SPAN), _MOST_SPAN, stride)
        pieces, row_cut = cut_rows(squares.size // (n * stride), stride, span)
        run_ranges(_sweep_cpu, pieces, 4 * squares.size, fields, row_cut, n, step)
        return
    jobs, cut = _cut(squares.size, n, stride, _CHUNK_CPU if stride > 1 else max(n // 8, 4096))
    work, panel = squares.size * _COST, n * (LANES if stride > 1 else 1)
    parts = min(get_num_threads() * (1 if stride > 1 else 4), work // PLANNED_GRAIN + 1)
    if search[0] and panel <= max(squares.size // (4 * parts), _SMALL_PANEL):
        jobs = squares.size // (n * stride) * -(-stride // LANES)
    else:
        search, panel = (0, False), 0
    parts = min(parts, jobs, jobs if first else squares.size // n)
    scratch = _stacks(fields, (parts,), 0 if first else n), buffers_for(fields, parts, panel)
    run_ranges(_settle_cpu, parts, work, fields, scratch, cut, (step, limit), jobs, search)


@_settle_axis.defcuda
def _(squares: Array, fields: Any, axis: _Axis) -> None:
    tasks, cut = _cut(squares.size, axis.n, axis.stride, _CHUNK_CUDA)
    scratch = _stacks(fields, (), 0 if axis.first else squares.size)
    _settle_cuda.cover(tasks, tasks, fields, scratch, cut, (axis.step, axis.limit))


def _search_for(n: int, step: float, highest: float) -> tuple[int, bool]:
    """`_Axis.search`, if no finite square above `highest` matters."""
    enough = min(n - 1, int(math.sqrt(highest) / step) + 1)
    if highest < _EXACT and enough <= _MOST_STEPS:
        return enough, True
    return min(_MOST_STEPS, int(math.sqrt(_EXACT - 1) / step)), False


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
        axes = [
            (frame.shape[place], math.prod(frame.shape[place + 1 :]), step / unit)
            for place, step in zip(frame.places, spacing, strict=True)
        ]
        highest = min(limit, sum((n * step) ** 2 for n, _, step in axes))
        # With a step's square rounded to float32, float64 holds the sums. But once they are
        # rounded in turn, some would tie that did not, and that would decide a position.
        narrow, whole = squares.itemsize == 4, all(step.is_integer() for *_, step in axes)
        exact = (whole and not by_value) if nearest.size else (whole or narrow)
        for n, stride, step in axes:
            if n > 1:
                factors = (1.0, float(np.float32(step * step))) if narrow else (step, 1.0)
                search = _search_for(n, step, highest) if exact else (0, False)
                _settle_axis(squares, fields, _Axis(n, stride, factors, limit, first, search))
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
