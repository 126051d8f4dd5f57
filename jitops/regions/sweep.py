"""The loop over runs, written once for both devices.

A *step* is a rule ``step(tables, row, slot, start, end, data, given, numbers)`` that sums up one
run and then updates one `row` of the two `tables`, of sums and of minima. It is made by a function
of the device's `add` and `lower`, which on CUDA are atomic. Each CPU thread has its own copy of
the tables; on CUDA the copies spread the atomics of a large region over several addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.compile import Kernel, kernel, rule
from jitops._core.cuda import BLOCK, CudaKernel, blocks_for, cuda, cuda_kernel
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, array_module
from jitops._core.threads import run_parts, threads_for
from jitops._core.warp import thread_count, thread_index
from jitops.regions.runs import Runs
from jitops.regions.words import U

StepMaker = Callable[[Any, Any], Callable[..., None]]

_RUN_COST = 12  # in simple operations
_RUNS_PER_ROW = 4  # the fewest that justify another copy of the tables
_CUDA_COPIES = 64


@rule
def _add(tables: Any, row: int, column: int, value: Any) -> None:
    tables[0][U(row), U(column)] += value


@rule
def _lower(tables: Any, row: int, column: int, value: Any) -> None:
    old = tables[1][U(row), U(column)]
    tables[1][U(row), U(column)] = value if value < old else old


@rule
def _add_atomically(tables: Any, row: int, column: int, value: Any) -> None:
    cuda.atomic.add(tables[0], (row, column), value)


@rule
def _lower_atomically(tables: Any, row: int, column: int, value: Any) -> None:
    if value < tables[1][row, column]:  # a stale read is too high, so no minimum is missed
        cuda.atomic.min(tables[1], (row, column), value)


@functools.cache
def _cpu_loop(make: StepMaker) -> Kernel:
    step = make(_add, _lower)

    @kernel
    def sweep_runs(
        lo: int,
        hi: int,
        first_row: int,
        sums: Any,
        lows: Any,
        starts: Any,
        ends: Any,
        slots: Any,
        data: Any,
        given: Any,
        numbers: Any,
    ) -> None:
        for run in range(U(lo), U(hi)):
            slot = slots[run]
            step((sums, lows), first_row + slot, slot, starts[run], ends[run], data, given, numbers)

    return sweep_runs


@functools.cache
def _cuda_loop(make: StepMaker) -> CudaKernel:
    step = make(_add_atomically, _lower_atomically)

    @cuda_kernel
    def sweep_runs(
        copies: int,
        rows: int,
        sums: Any,
        lows: Any,
        starts: Any,
        ends: Any,
        slots: Any,
        data: Any,
        given: Any,
        numbers: Any,
    ) -> None:
        first_row = thread_index() % copies * rows
        for run in range(thread_index(), starts.size, thread_count()):
            slot = slots[run]
            step((sums, lows), first_row + slot, slot, starts[run], ends[run], data, given, numbers)

    return sweep_runs


@Variants
def _most_copies(starts: Array, elements: int) -> int:
    return threads_for(starts.size * _RUN_COST + elements)


@_most_copies.defcuda
def _most_copies_cuda(starts: Array, elements: int) -> int:
    return _CUDA_COPIES


@Variants
def _loop(starts: Array, make: StepMaker, copies: int, rows: int, *args: Any) -> None:
    loop, n = _cpu_loop(make), starts.size
    if copies == 1:
        loop(0, n, 0, *args)
    else:
        run_parts(lambda k: loop(n * k // copies, n * (k + 1) // copies, k * rows, *args), copies)


@_loop.defcuda
def _loop_cuda(starts: Array, make: StepMaker, copies: int, rows: int, *args: Any) -> None:
    _cuda_loop(make).launch(blocks_for(starts.size), BLOCK, copies, rows, *args)


@functools.cache
def _highest(dtype: Any) -> Any:
    return dtype(np.inf if dtype is np.float64 else np.iinfo(dtype).max)


def sweep(
    make: StepMaker,
    runs: Runs,
    *,
    sums: tuple[int, Any] | None = None,
    lows: tuple[int, Any] | None = None,
    data: Array = None,
    given: Array = None,
    numbers: tuple[int, ...] = (0,),
) -> tuple[Array, Array]:
    """Take a step for every run; return the sums and the minima, a row for each slot.

    `sums` and `lows` give the columns and the dtype of each table that the step uses. `data` is a
    flat image and `given` has a row for each slot.
    """
    unused, rows = runs.starts, runs.ids.size
    xp = array_module(unused)
    copies = _most_copies(unused, 0 if data is None else data.size)
    if sums or lows:
        copies = max(1, min(copies, unused.size // (_RUNS_PER_ROW * rows + 1)))
    added = xp.zeros((copies * rows, sums[0]), sums[1]) if sums else unused
    lowered = xp.full((copies * rows, lows[0]), _highest(lows[1]), lows[1]) if lows else unused
    data, given = (unused if x is None else x for x in (data, given))
    _loop(unused, make, copies, rows, added, lowered, *runs[:3], data, given, numbers)
    if sums and copies > 1:
        added = added.reshape(copies, rows, sums[0]).sum(0)
    if lows and copies > 1:
        lowered = lowered.reshape(copies, rows, lows[0]).min(0)
    return added, lowered
