"""The passes of `sdca` over the rows of a dense or CSR matrix, on both devices."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import REORDER, Kernel, kernel, rule
from jitops._core.jit.cuda import BLOCK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.rules.prefetch import AHEAD, prefetch_row
from jitops._core.rules.scalar import plus
from jitops._core.rules.warp import power_of_two, team_reducer, thread_count, thread_index
from jitops.optim.dual_rules import best_dual, shrunk

REPLAY = -1  # in place of a loss: add up the coefficients that the present duals stand for
_ROUNDS_PER_LAUNCH = 1 << 15  # of the block's threads: a display's watchdog ends a long launch
_ENTRIES_PER_THREAD = 4  # of a typical row, in the block that sweeps

_warp_sum, _block_sum = team_reducer(plus, within_warp=True), team_reducer(plus)


class Rows(NamedTuple):
    """A matrix in CSR form, in which a dense one needs no `columns`."""

    values: Array
    columns: Array
    starts: Array
    width: int
    sparse: bool


@functools.cache
def _row_rules(sparse: bool) -> tuple[Any, Any]:
    """Rules over a row's entries `first`, ``first + stride``... up to `end`."""

    @rule
    def column(columns: Array, start: int, k: int) -> Any:
        return np.uint64(columns[np.uint64(k)]) if sparse else np.uint64(k - start)

    @rule(fastmath=REORDER)
    def dot(
        values: Array, columns: Array, span: Any, stride: int, v: Array, threshold: float
    ) -> Any:
        start, first, end = span
        z = np.float64(0)
        for k in range(first, end, stride):
            z += values[np.uint64(k)] * shrunk(v[column(columns, start, k)], threshold)
        return z

    @rule
    def add(values: Array, columns: Array, span: Any, stride: int, v: Array, factor: float) -> None:
        start, first, end = span
        for k in range(first, end, stride):
            v[column(columns, start, k)] += factor * values[np.uint64(k)]

    return dot, add


@functools.cache
def _cpu_kernels(sparse: bool) -> tuple[Kernel, Kernel]:
    dot, add = _row_rules(sparse)

    @kernel
    def outputs_range(
        lo: int,
        hi: int,
        values: Array,
        columns: Array,
        starts: Array,
        v: Array,
        cut: float,
        z: Array,
    ) -> None:
        for i in range(lo, hi):
            z[i] = dot(values, columns, (starts[i], starts[i], starts[i + 1]), 1, v, cut)

    @kernel
    def sweep_rows(
        values: Array,
        columns: Array,
        starts: Array,
        order: Array,
        table: Array,
        v: Array,
        cut: float,
        loss: int,
    ) -> None:
        for position, i in enumerate(order):
            # Rows come in a random order, so ask for each one's memory a few steps early.
            far = order[min(position + 2 * AHEAD, order.size - 1)]
            prefetch_row(starts, far, 2)
            prefetch_row(table, 4 * far, 4)
            near = order[min(position + AHEAD, order.size - 1)]
            prefetch_row(values, starts[near], starts[near + 1] - starts[near])
            if sparse:
                prefetch_row(columns, starts[near], starts[near + 1] - starts[near])

            y, scale, q, a = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
            span, change = (starts[i], starts[i], starts[i + 1]), a
            if loss != REPLAY:
                table[i, 3] = best_dual(loss, dot(values, columns, span, 1, v, cut), y, a, q)
                change = table[i, 3] - a
            if change != 0:
                add(values, columns, span, 1, v, change * scale)

    return outputs_range, sweep_rows


@functools.cache
def _cuda_kernels(sparse: bool) -> tuple[CudaKernel, CudaKernel]:
    dot, add = _row_rules(sparse)

    @cuda_kernel
    def outputs_by_warp(
        values: Array, columns: Array, starts: Array, v: Array, cut: float, z: Array
    ) -> None:
        lane = np.int64(cuda.laneid)
        for i in range(thread_index() // WARP, z.size, thread_count() // WARP):
            span = (starts[i], starts[i] + lane, starts[i + 1])
            whole = _warp_sum(dot(values, columns, span, WARP, v, cut), WARP)
            if lane == 0:
                z[i] = whole

    # Each step needs the one before it, so one block takes the rows in turn and shares out each
    # row's entries. The iterates are then the CPU's, which steps taken in parallel would not be.
    @cuda_kernel
    def sweep_in_block(
        values: Array,
        columns: Array,
        starts: Array,
        order: Array,
        table: Array,
        v: Array,
        cut: float,
        loss: int,
    ) -> None:
        thread, stride = thread_index(), thread_count()
        for position in range(order.size):
            i = order[position]
            y, scale, q, a = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
            span, change = (starts[i], starts[i] + thread, starts[i + 1]), a
            if loss != REPLAY:
                z = _block_sum(dot(values, columns, span, stride, v, cut), stride)
                cuda.syncthreads()  # between every thread's read of `a` and its write
                new = best_dual(loss, z, y, a, q)
                change = new - a
                if thread == 0:
                    table[i, 3] = new
            if change != 0:
                add(values, columns, span, stride, v, change * scale)
            if sparse:  # in a dense matrix a column always belongs to the same thread
                cuda.syncthreads()

    return outputs_by_warp, sweep_in_block


@Variants
def outputs(v: Array, rows: Rows, cut: float) -> Array:
    """Each row's product with `v` shrunk by `cut`."""
    z = np.empty(len(rows.starts) - 1)
    run_ranges(_cpu_kernels(rows.sparse)[0], z.size, rows.values.size, *rows[:3], v, cut, z)
    return z


@outputs.defcuda
def _outputs_cuda(v: Array, rows: Rows, cut: float) -> Array:
    z = array_module(v).empty(len(rows.starts) - 1)
    _cuda_kernels(rows.sparse)[0].cover(z.size * WARP, *rows[:3], v, cut, z)
    return z


@Variants
def sweep(v: Array, rows: Rows, cut: float, order: Array, table: Array, loss: int) -> None:
    """Visit the rows in `order`, and update `v` and their duals.

    `table` has a line for each row: its label, its weight over l2, its curvature and its dual.
    """
    _cpu_kernels(rows.sparse)[1](*rows[:3], order, table, v, cut, loss)


@sweep.defcuda
def _sweep_cuda(v: Array, rows: Rows, cut: float, order: Array, table: Array, loss: int) -> None:
    warps = rows.values.size // (max(1, len(table)) * WARP * _ENTRIES_PER_THREAD) + 1
    threads = min(BLOCK, power_of_two(warps) * WARP)
    step = max(1, _ROUNDS_PER_LAUNCH // (1 + warps * WARP // threads))
    for start in range(0, len(order), step):
        part = order[start : start + step]
        _cuda_kernels(rows.sparse)[1].launch(1, threads, *rows[:3], part, table, v, cut, loss)


@rule
def _sum_of_squares(values: Array, first: int, end: int, stride: int) -> Any:
    total = np.float64(0)
    for k in range(first, end, stride):
        total += np.float64(values[k]) * np.float64(values[k])
    return total


@kernel
def _norms_range(lo: int, hi: int, values: Array, starts: Array, out: Array) -> None:
    for i in range(lo, hi):
        out[i] = _sum_of_squares(values, starts[i], starts[i + 1], 1)


@cuda_kernel
def _norms_by_warp(values: Array, starts: Array, out: Array) -> None:
    lane = np.int64(cuda.laneid)
    for i in range(thread_index() // WARP, out.size, thread_count() // WARP):
        whole = _warp_sum(_sum_of_squares(values, starts[i] + lane, starts[i + 1], WARP), WARP)
        if lane == 0:
            out[i] = whole


@Variants
def squared_norms(values: Array, starts: Array) -> Array:
    out = np.empty(len(starts) - 1)
    run_ranges(_norms_range, out.size, values.size, values, starts, out)
    return out


@squared_norms.defcuda
def _squared_norms_cuda(values: Array, starts: Array) -> Array:
    out = array_module(values).empty(len(starts) - 1)
    _norms_by_warp.cover(out.size * WARP, values, starts, out)
    return out
