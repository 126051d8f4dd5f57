"""Loops over one row, for algorithms that are written once for both devices.

On CUDA a *team* of 1 to `BLOCK` neighbouring threads shares the row, and is described to each by
``(lane, lanes)``. On the CPU the loops run in vector registers, and the team is ``(0, ahead)``:
unless `ahead` is 0, results are streamed while the input that many elements on is prefetched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.compile import rule, variant
from jitops._core.cuda import BLOCK, FULL_MASK, WARP, CudaKernel, cuda
from jitops._core.devices import multiprocessors
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array
from jitops._core.scalar import lowest_bit
from jitops._core.streaming import STREAMED, address, prefetch, stack_like, stream
from jitops._core.threads import GRAIN
from jitops._core.warp import thread_index
from jitops.stats.vectors import larger, plus

BATCH = 8  # loads that a GPU thread has in flight
STRETCH = 1024  # terms that the CPU adds in their own precision before they join a float64 total
ITEMS = 32  # elements for each thread, before a team grows past a warp
LONG = 1 << 15  # a row above this length is worth dividing when there are few
_WARPS = BLOCK // WARP


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`, itself at least 1."""
    return 1 << (n - 1).bit_length()


def lanes_for(n: int) -> int:
    """The size of the team for a row of `n` elements."""
    within_warp = min(WARP, power_of_two(-(-n // 4)))
    return min(BLOCK, max(within_warp, power_of_two(-(-n // ITEMS))))


@Variants
def _rows_to_fill_device(x: Array) -> int:
    return min(16, x.size // GRAIN)  # not the thread count, on which results must not depend


_rows_to_fill_device.defcuda(lambda x: 2 * multiprocessors())


def rows_suffice(x: Array, rows: int) -> bool:
    """Whether one team for each of the `rows` of `x` makes good use of its device."""
    return bool(x.size <= LONG * rows or rows >= _rows_to_fill_device(x))


def launch_teams(kernel: CudaKernel, teams: int, lanes: int, *args: Any) -> None:
    """Run ``kernel(teams, lanes, *args)``, which begins with `join_team`."""
    threads = teams * lanes
    block = min(BLOCK, -(-threads // WARP) * WARP)
    kernel.launch(-(-threads // block), block, teams, lanes, *args)


@rule
def join_team(teams: int, lanes: int) -> Any:
    """This thread's team number and ``(lane, lanes)``.

    Spare threads must reach every barrier too, so they repeat the last team's work and store the
    same values. A kernel therefore never reads what it writes.
    """
    index = thread_index()
    return min(index >> lowest_bit(lanes), teams - 1), (index & (lanes - 1), lanes)


def team_reducer(combine: Callable[[Any, Any], Any]) -> Callable[[Any, int], Any]:
    """A rule that a whole block calls, giving each thread the `combine` of its team's float64s.

    Each rule that calls one needs its own: a shared array does not link into a kernel twice.
    """

    @rule
    def across_team(value: Any, lanes: int) -> Any:
        distance = 1
        while distance < min(lanes, WARP):
            value = combine(value, cuda.shfl_xor_sync(FULL_MASK, value, distance))
            distance *= 2
        if lanes > WARP:
            scratch = cuda.shared.array(_WARPS, np.float64)
            warp, warps = np.int64(cuda.threadIdx.x) // WARP, lanes // WARP
            if cuda.laneid == 0:
                scratch[warp] = value
            cuda.syncthreads()
            first = warp & -warps
            value = scratch[first]
            for other in range(first + 1, first + warps):
                value = combine(value, scratch[other])
            cuda.syncthreads()
        return value

    return across_team


_team_max = team_reducer(larger)


@functools.cache
def row_sums(term: Callable[..., Any], pair: bool = True) -> Callable[..., Any]:
    """A rule ``(team, n, args)``: the two float64 sums of ``term(j, *args)`` for j below n.

    Unless they are a `pair`, the second is of no interest. The first of `args` is prefetched.
    """
    team_sum = team_reducer(plus)

    @rule
    def sums(team: Any, n: int, args: Any) -> Any:
        j, lanes = team
        first = second = np.float64(0)
        while j + (BATCH - 1) * lanes < n:
            a = b = np.float32(0)
            for k in range(BATCH):
                u, v = term(np.uint64(j + k * lanes), *args)
                a, b = a + u, b + v
            first, second = first + a, second + b
            j += BATCH * lanes
        while j < n:
            u, v = term(np.uint64(j), *args)
            first, second = first + u, second + v
            j += lanes
        return team_sum(first, lanes), team_sum(second, lanes) if pair else second

    def on_cpu(team: Any, n: int, args: Any) -> Any:
        first = second = np.float64(0)
        start, ahead = 0, team[1]
        stretch = 2 * STREAMED if ahead else STRETCH
        while start < n:
            if ahead:
                prefetch(args[0], start + ahead)
                prefetch(args[0], start + ahead + STREAMED)
            a = b = np.float32(0)  # float64 terms widen these
            for j in range(min(stretch, n - start)):
                u, v = term(np.uint64(start + j), *args)
                a, b = plus(a, u), plus(b, v)
            first, second = first + a, second + b
            start += stretch
        return first, second

    variant(sums, "cpu")(lambda team, n, args: on_cpu)
    return sums


@rule
def row_max(team: Any, x: Any, top: Any) -> Any:
    """The largest of `top` and the elements of `x` that are not NaN."""
    j, lanes = team
    while j + (BATCH - 1) * lanes < len(x):
        for k in range(BATCH):
            top = larger(top, x[np.uint64(j + k * lanes)])
        j += BATCH * lanes
    while j < len(x):
        top = larger(top, x[np.uint64(j)])
        j += lanes
    return x.dtype.type(_team_max(np.float64(top), lanes))


def _row_max_cpu(team: Any, x: Any, top: Any) -> Any:
    for j in range(len(x)):
        top = larger(top, x[np.uint64(j)])
    return top


variant(row_max, "cpu")(lambda team, x, top: _row_max_cpu)


@functools.cache
def row_map(value: Callable[..., Any], prefetched: tuple[int, ...] = ()) -> Callable[..., None]:
    """A rule ``(team, out, args)`` that sets each ``out[j]`` to ``value(j, *args)``.

    `prefetched` lists up to two of `args` that come from memory and that `row_sums` leaves out.
    Sharing them between the two loops keeps memory busy during both.
    """
    count, (first, second) = len(prefetched), (*prefetched, 0, 0)[:2]

    @rule
    def fill(team: Any, out: Any, args: Any) -> None:
        j, lanes = team
        while j + lanes < len(out):  # a store holds back later loads, so two go before it
            here, there = np.uint64(j), np.uint64(j + lanes)
            out[here], out[there] = value(here, *args), value(there, *args)
            j += 2 * lanes
        if j < len(out):
            out[np.uint64(j)] = value(np.uint64(j), *args)

    def on_cpu(team: Any, out: Any, args: Any) -> None:
        ahead, buffer, start = team[1], stack_like(out), 0
        while start < len(out):
            n = min(STREAMED, len(out) - start) if ahead else len(out)
            target = buffer if ahead else address(out, 0)
            if ahead and count > 0:
                prefetch(args[first], start + ahead)
            if ahead and count > 1:
                prefetch(args[second], start + ahead)
            for j in range(n):
                target[j] = value(np.uint64(start + j), *args)
            if ahead:
                stream(out, start, buffer, n)
            start += n

    variant(fill, "cpu")(lambda team, out, args: on_cpu)
    return fill
