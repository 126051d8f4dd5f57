"""The passes of `sdca` over the rows of a dense or CSR matrix, on both devices."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import REORDER, Kernel, kernel, rule, variant
from jitops._core.jit.cuda import BLOCK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.loops.rows import Rows
from jitops._core.rules.prefetch import AHEAD, prefetch_row
from jitops._core.rules.scalar import plus
from jitops._core.rules.warp import power_of_two, team_reducer, thread_count, thread_index
from jitops.optim.dual_rules import best_dual, shrunk

REPLAY = -1  # in place of a loss: add up the coefficients that the present duals stand for
_ROUNDS_PER_LAUNCH = 1 << 15  # of the block's threads: a display's watchdog ends a long launch
_ENTRIES_PER_THREAD = 4  # of a typical row, in the block that sweeps


class Matrix(NamedTuple):
    """A matrix in CSR form, in which a dense one needs no `columns`."""

    values: Array
    columns: Array
    starts: Array
    width: int
    sparse: bool


@rule
def _share(team: Any) -> Any:
    """A thread's first entry of a row, and its stride."""
    return team


def _team_sum() -> Any:
    total = team_reducer(plus)
    variant(total, "cpu")(lambda value, lanes: lambda value, lanes: value)
    return total


variant(_share, "cpu")(lambda team: lambda team: (0, 1))
_sum_squares = _team_sum()


@functools.cache
def _kernels(sparse: bool) -> tuple[Rows, Kernel, CudaKernel]:
    """For the outputs, and for a sweep on each device. A `matrix` is (values, columns, starts)."""
    team_sum = _team_sum()

    @rule
    def column(columns: Array, start: int, k: int) -> Any:
        return np.uint64(columns[np.uint64(k)]) if sparse else np.uint64(k - start)

    @rule(fastmath=REORDER)
    def dot(i: int, team: Any, matrix: Any, v: Array, cut: float) -> Any:
        (values, columns, starts), (lane, stride), z = matrix, _share(team), np.float64(0)
        start = starts[i]
        for k in range(start + lane, starts[i + 1], stride):
            z += values[np.uint64(k)] * shrunk(v[column(columns, start, k)], cut)
        return team_sum(z, stride)

    @rule
    def add(i: int, team: Any, matrix: Any, v: Array, factor: float) -> None:
        (values, columns, starts), (lane, stride) = matrix, _share(team)
        start = starts[i]
        for k in range(start + lane, starts[i + 1], stride):
            v[column(columns, start, k)] += factor * values[np.uint64(k)]

    @Rows
    def output(i: int, team: Any, _: Any, matrix: Any, v: Array, cut: float, z: Array) -> None:
        z[i] = dot(i, team, matrix, v, cut)

    @kernel
    def sweep_rows(matrix: Any, order: Any, table: Any, v: Any, cut: float, loss: int) -> None:
        values, columns, starts = matrix
        for position, i in enumerate(order):
            # Rows come in a random order, so ask for each one's memory a few steps early.
            far = order[min(position + 2 * AHEAD, order.size - 1)]
            prefetch_row(starts, far, 2)
            prefetch_row(table, 4 * far, 4)
            near = order[min(position + AHEAD, order.size - 1)]
            prefetch_row(values, starts[near], starts[near + 1] - starts[near])
            if sparse:
                prefetch_row(columns, starts[near], starts[near + 1] - starts[near])

            y, scale, q, change = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
            if loss != REPLAY:
                table[i, 3] = best_dual(loss, dot(i, (0, 1), matrix, v, cut), y, change, q)
                change = table[i, 3] - change
            if change != 0:
                add(i, (0, 1), matrix, v, change * scale)

    # Each step needs the one before it, so one block takes the rows in turn and shares out each
    # row's entries. The iterates are then the CPU's, which steps taken in parallel would not be.
    @cuda_kernel
    def sweep_in_block(matrix: Any, order: Any, table: Any, v: Any, cut: float, loss: int) -> None:
        team = thread_index(), thread_count()
        for position in range(order.size):
            i = order[position]
            y, scale, q, change = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
            if loss != REPLAY:
                new = best_dual(loss, dot(i, team, matrix, v, cut), y, change, q)
                cuda.syncthreads()  # between every thread's read of the dual and its write
                change = new - change
                if team[0] == 0:
                    table[i, 3] = new
            if change != 0:
                add(i, team, matrix, v, change * scale)
            if sparse:  # in a dense matrix a column always belongs to the same thread
                cuda.syncthreads()

    return output, sweep_rows, sweep_in_block


def _for_each_row(loop: Rows, values: Array, starts: Array, *args: Any) -> Array:
    out = array_module(values).empty(len(starts) - 1)
    if out.size:
        loop.run(out.size, 0, max(values.size, 1), 1, values, *args, out)
    return out


def outputs(v: Array, rows: Matrix, cut: float) -> Array:
    """Each row's product with `v` shrunk by `cut`."""
    return _for_each_row(_kernels(rows.sparse)[0], rows.values, rows.starts, rows[:3], v, cut)


@Variants
def sweep(v: Array, rows: Matrix, cut: float, order: Array, table: Array, loss: int) -> None:
    """Visit the rows in `order`, and update `v` and their duals.

    `table` has a line for each row: its label, its weight over l2, its curvature and its dual.
    """
    _kernels(rows.sparse)[1](rows[:3], order, table, v, cut, loss)


@sweep.defcuda
def _sweep_cuda(v: Array, rows: Matrix, cut: float, order: Array, table: Array, loss: int) -> None:
    warps = rows.values.size // (max(1, len(table)) * WARP * _ENTRIES_PER_THREAD) + 1
    threads = min(BLOCK, power_of_two(warps) * WARP)
    step = max(1, _ROUNDS_PER_LAUNCH // (1 + warps * WARP // threads))
    for start in range(0, len(order), step):
        part = order[start : start + step]
        _kernels(rows.sparse)[2].launch(1, threads, rows[:3], part, table, v, cut, loss)


@Rows
def _squared_norm(i: int, team: Any, values: Array, starts: Array, out: Array) -> None:
    (lane, stride), total = _share(team), np.float64(0)
    for k in range(starts[i] + lane, starts[i + 1], stride):
        total += np.float64(values[k]) * np.float64(values[k])
    out[i] = _sum_squares(total, stride)


def squared_norms(values: Array, starts: Array) -> Array:
    return _for_each_row(_squared_norm, values, starts, starts)
