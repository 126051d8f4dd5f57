"""A running sum of exponentials, which is rescaled whenever its maximum grows.

A sum is a pair (top, total) that stands for ``total * exp(top)``. Totals may be negative, so the
same scan gives the gradient, and the gradient of that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import FULL_MASK, WARP, busy_threads, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.broadcast import split as divide
from jitops._core.loops.rows import launch_teams
from jitops._core.rules.exponentials import decay, joined_exponentials
from jitops._core.rules.scalar import log
from jitops._core.rules.warp import join_team, power_of_two

f32, f64 = np.float32, np.float64
RUN = 8  # neighbouring elements that a GPU thread scans by itself, in their own precision
STEPS = 4  # the fewest steps of a team for which a line is cut into parts on CUDA
_COST = 16


@rule
def _place(line: int, geometry: Any) -> Any:
    """Where the scan of a line starts, its step, and how far its inputs lag behind its results."""
    n, inner, reverse, exclusive = geometry
    start = line // inner * n * inner + line % inner
    return (start + (n - 1) * inner, -inner, exclusive) if reverse else (start, inner, exclusive)


# What is scanned and what is stored, given the arrays (exponent, factor, offset).


@rule
def _unit_term(at: Any, arrays: Any) -> Any:
    return arrays[0][at], arrays[0].dtype.type(1)


@rule
def _logarithm(at: Any, arrays: Any, top: Any, total: Any) -> Any:
    return top + log(arrays[0].dtype.type(total))


@rule
def _logarithm_and_residue(at: Any, arrays: Any, top: Any, total: Any) -> Any:
    real = arrays[0].dtype.type
    top, rest = real(top), log(real(total))
    rounded = top + rest
    arrays[1][at] = (top - rounded) + rest if abs(rounded) < np.inf else real(0)
    return rounded


@rule
def _weighted_term(at: Any, arrays: Any) -> Any:
    exponent = arrays[0][at]
    return exponent, f32(0) if exponent == -np.inf else arrays[1][at]


@rule
def _rescaled(at: Any, arrays: Any, top: Any, total: Any) -> Any:
    offset = arrays[2][at]
    masked = (top == -np.inf) | (offset == -np.inf)
    return f32(0) if masked else total * decay(arrays[0].dtype.type(top + offset))


_LOG_SCAN, _WEIGHTED_SCAN = (_unit_term, _logarithm), (_weighted_term, _rescaled)
_EXACT_LOG_SCAN = _unit_term, _logarithm_and_residue


@functools.cache
def _line_kernel(term: Callable[..., Any], result: Callable[..., Any]) -> Any:
    @takes_coded
    @kernel
    def scan_lines(lo: int, hi: int, geometry: Any, out: Any, *arrays: Any) -> None:
        for line in range(lo, hi):
            at, step, lag = _place(line, geometry)
            state = f64(-np.inf), f64(0)
            for i in range(geometry[0]):
                if i >= lag:
                    top, total = term(np.uint64(at - lag * step), arrays)
                    state = joined_exponentials(state, (f64(top), f64(total)))
                out[np.uint64(at)] = result(np.uint64(at), arrays, *state)
                at += step

    return scan_lines


@rule
def _scan_team(pair: Any, lane: int, lanes: int) -> Any:
    distance = 1
    while distance < lanes:
        top = cuda.shfl_up_sync(FULL_MASK, pair[0], distance)
        total = cuda.shfl_up_sync(FULL_MASK, pair[1], distance)
        if lane >= distance:
            pair = joined_exponentials((top, total), pair)
        distance *= 2
    return pair


@functools.cache
def _team_kernel(term: Callable[..., Any], result: Callable[..., Any]) -> Any:
    @takes_coded
    @cuda_kernel
    def scan_teams(tasks: int, lanes: int, geometry: Any, split: Any, args: Any) -> None:
        """Scan one part of a line from the earlier parts' totals, or only find its own total."""
        (lines, span, totalling), (partial, out, arrays) = split, args
        task, (lane, _) = join_team(tasks, lanes)
        part, line = divide(task, lines)
        start, step, lag = _place(line, geometry)
        state, a = (f64(-np.inf), f64(0)), arrays[0]
        for other in range(0 if totalling else part):
            slot = 2 * (other * lines + line)
            state = joined_exponentials(state, (partial[slot], partial[slot + 1]))
        last, real = np.int64(cuda.laneid) | (lanes - 1), a.dtype.type
        nothing = real(-np.inf), real(0)
        tops, totals = cuda.local.array(RUN, a.dtype), cuda.local.array(RUN, a.dtype)
        first = part * span + lane * RUN
        while first < part * span + span:  # as often for every lane and team
            for k in range(RUN):
                i, pair = first + k, nothing
                if lag <= i < geometry[0]:
                    pair = term(np.uint64(start + (i - lag) * step), arrays)
                tops[k], totals[k] = pair
            for k in range(1, RUN):
                earlier = tops[k - 1], totals[k - 1]
                tops[k], totals[k] = joined_exponentials(earlier, (tops[k], totals[k]))
            top, total = _scan_team((tops[RUN - 1], totals[RUN - 1]), lane, lanes)
            before = cuda.shfl_up_sync(FULL_MASK, top, 1), cuda.shfl_up_sync(FULL_MASK, total, 1)
            before = joined_exponentials(
                (real(state[0]), real(state[1])), before if lane else nothing
            )
            for k in range(RUN):
                if first + k < geometry[0] and not totalling:
                    at = np.uint64(start + (first + k) * step)
                    out[at] = result(at, arrays, *joined_exponentials(before, (tops[k], totals[k])))
            top, total = (
                cuda.shfl_sync(FULL_MASK, top, last),
                cuda.shfl_sync(FULL_MASK, total, last),
            )
            if top < state[0]:  # the usual case, in which no earlier term is rescaled
                state = state[0], state[1] + total * decay(top - real(state[0]))
            else:
                state = joined_exponentials(state, (f64(top), f64(total)))
            first += lanes * RUN
        if totalling and lane == 0:
            partial[2 * task], partial[2 * task + 1] = state

    return scan_teams


@Variants
def _run(out: Array, arrays: Any, geometry: Shape, rules: Any) -> None:
    lines = out.size // geometry[0]
    run_ranges(_line_kernel(*rules), lines, _COST * out.size, geometry, out, *arrays)


@_run.defcuda
def _run_cuda(out: Array, arrays: Any, geometry: Shape, rules: Any) -> None:
    n, inner, *_ = geometry
    lines, lanes = out.size // n, 1 if 2 * inner >= WARP else min(WARP, power_of_two(-(-n // RUN)))
    steps, resident = -(-n // (lanes * RUN)), busy_threads()
    # Each part adds up the totals before it, so there are no more parts than steps in one.
    parts = max(1, min(resident // (lines * lanes), steps // STEPS, math.isqrt(4 * steps)))
    span = -(-steps // parts) * lanes * RUN
    parts = -(-n // span)
    partial = array_module(out).empty(2 * parts * lines if parts > 1 else 2)
    loop, args = _team_kernel(*rules), (partial, out, tuple(arrays))
    if parts > 1:
        launch_teams(loop, (parts - 1) * lines, lanes, geometry, (lines, span, True), args)
    launch_teams(loop, parts * lines, lanes, geometry, (lines, span, False), args)


def _scan(rules: Any, arrays: Any, axes: Shape, reverse: bool, exclusive: bool) -> Array:
    shape, (axis,) = arrays[0].shape, axes
    out = array_module(arrays[0]).empty(shape, arrays[0].dtype)
    if out.size:
        geometry = shape[axis], math.prod(shape[axis + 1 :]), int(reverse), int(exclusive)
        _run(out.ravel(), [dense(each).ravel() for each in arrays], geometry, rules)
    return out


def log_scan(x: Array, residue: Array, **how: Any) -> Array:
    """``log(cumsum(exp(x)))``. A dense `residue`, unless None, gets what rounding each has lost."""
    if residue is None:
        return _scan(_LOG_SCAN, (x := dense(x), x, x), **how)
    return _scan(_EXACT_LOG_SCAN, (x := dense(x), residue, x), **how)


def weighted_scan(exponent: Array, factor: Array, offset: Array, **how: Any) -> Array:
    """Element j is the sum of ``factor[i] * exp(exponent[i] + offset[j])`` over the i up to j."""
    return _scan(_WEIGHTED_SCAN, (exponent, factor, offset), **how)
