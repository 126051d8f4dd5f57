"""The loop over runs, written once for both devices.

A *step* is a rule ``step(tables, row, slot, start, end, data, given, numbers)`` that sums up one
run and then updates one `row` of the two `tables`, of sums and of minima. It is made by a function
of the device's `add` and `lower`, which on CUDA are atomic. Where regions have many runs, each CPU
thread has its own copy of the tables; where they have few, its own range of rows. On CUDA the
copies spread the atomics of a large region over several addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.cuda import CudaKernel, cuda, cuda_kernel
from jitops._core.jit.threads import run_parts, threads_for
from jitops._core.rules.warp import thread_count, thread_index
from jitops.regions.bits.planes import U
from jitops.regions.measure.runs import Runs

StepMaker = Callable[[Any, Any], Callable[..., None]]
Layout = tuple[int, Any] | None
"""The columns and the dtype of a table, if there is one."""

UNUSED = 0  # in place of an array: the cheapest argument to pass, on either device
HIGHEST = {type(x): x for x in (np.float64("inf"), np.int64(2**63 - 1), np.uint64(2**64 - 1))}

_RUN_COST = 12  # in simple operations
_RUNS_PER_ROW = 4  # the fewest that justify another copy of the tables
_CUDA_COPIES = 64
_ANY_SLOT = 2**63 - 1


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
        first_slot: int,
        end_slot: int,
        first_row: int,
        starts: Any,
        ends: Any,
        slots: Any,
        sums: Any,
        lows: Any,
        data: Any,
        given: Any,
        numbers: Any,
    ) -> None:
        for run in range(U(lo), U(hi)):
            slot = slots[run]
            if U(slot - first_slot) < U(end_slot - first_slot):
                row = first_row + slot
                step((sums, lows), row, slot, starts[run], ends[run], data, given, numbers)

    return sweep_runs


@functools.cache
def _cuda_loop(make: StepMaker) -> CudaKernel:
    step = make(_add_atomically, _lower_atomically)

    @cuda_kernel
    def sweep_runs(copies: int, rows: int, runs: Any, tables: Any, inputs: Any) -> None:
        (starts, ends, slots), first_row = runs, thread_index() % copies * rows
        for run in range(thread_index(), starts.size, thread_count()):
            step(tables, first_row + slots[run], slots[run], starts[run], ends[run], *inputs)

    return sweep_runs


def _copies(most: int, runs: int, rows: int) -> int:
    return max(1, min(most, runs // (_RUNS_PER_ROW * rows + 1)))


def _blank(like: Array, rows: int, sums: Layout, lows: Layout) -> tuple[Array, Array]:
    return (
        array_module(like).zeros((rows, sums[0]), sums[1]) if sums else UNUSED,
        filled(like, (rows, lows[0]), HIGHEST[lows[1]], lows[1]) if lows else UNUSED,
    )


def _merged(tables: Any, copies: int, sums: Layout, lows: Layout) -> tuple[Array, Array]:
    if copies == 1:
        return tables
    return (
        tables[0].reshape(copies, -1, sums[0]).sum(0) if sums else UNUSED,
        tables[1].reshape(copies, -1, lows[0]).min(0) if lows else UNUSED,
    )


@Variants
def _sweep(
    starts: Array, runs: Runs, make: StepMaker, sums: Layout, lows: Layout, inputs: Any
) -> tuple[Array, Array]:
    loop, n, rows = _cpu_loop(make), len(starts), len(runs.ids)
    threads = threads_for(n * _RUN_COST + (0 if inputs[0] is UNUSED else inputs[0].size))
    if threads == 1:
        tables = _blank(starts, rows, sums, lows)
        loop(0, n, 0, _ANY_SLOT, 0, starts, runs.ends, runs.slots, *tables, *inputs)
        return tables
    copies = _copies(threads, n, rows) if sums or lows else threads
    shares, tables = threads // copies, _blank(starts, copies * rows, sums, lows)
    edges = [*(rows * k // shares for k in range(shares)), _ANY_SLOT]

    def part(number: int) -> None:
        share, copy = divmod(number, copies)
        span = n * copy // copies, n * (copy + 1) // copies
        loop(*span, *edges[share : share + 2], copy * rows, *runs[:3], *tables, *inputs)

    run_parts(part, shares * copies)
    return _merged(tables, copies, sums, lows)


@_sweep.defcuda
def _sweep_cuda(
    starts: Array, runs: Runs, make: StepMaker, sums: Layout, lows: Layout, inputs: Any
) -> tuple[Array, Array]:
    n, rows = len(starts), len(runs.ids)
    copies = _copies(_CUDA_COPIES, n, rows)
    tables = _blank(starts, copies * rows, sums, lows)
    _cuda_loop(make).cover(n, copies, rows, runs[:3], tables, inputs)
    return _merged(tables, copies, sums, lows)


def sweep(
    make: StepMaker,
    runs: Runs,
    *,
    sums: Layout = None,
    lows: Layout = None,
    data: Array = UNUSED,
    given: Array = UNUSED,
    numbers: Any = UNUSED,
) -> tuple[Array, Array]:
    """Take a step for every run; return the sums and the minima, a row for each slot.

    `sums` and `lows` describe each table that the step uses. `data` is a flat image, `given` an
    array of what is known about the slots, and `numbers` a number or a tuple of them.
    """
    return _sweep(runs.starts, runs, make, sums, lows, (data, given, numbers))
