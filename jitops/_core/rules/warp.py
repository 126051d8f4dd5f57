"""Rules for CUDA kernels alone: thread indices, and reductions across a team of threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import FULL_MASK, WARP, cuda
from jitops._core.rules.scalar import lowest_bit

_SCRATCH = 2 * WARP


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`, itself at least 1."""
    return 1 << (n - 1).bit_length()


@rule
def thread_index() -> Any:
    """This thread's position in a one-dimensional grid, in 64 bits."""
    return np.int64(cuda.blockIdx.x) * np.int64(cuda.blockDim.x) + np.int64(cuda.threadIdx.x)


@rule
def thread_count() -> Any:
    return np.int64(cuda.gridDim.x) * np.int64(cuda.blockDim.x)


@rule
def join_team(teams: int, lanes: int) -> Any:
    """This thread's team number and ``(lane, lanes)``. A team is a power of two of neighbours.

    Spare threads must reach every barrier too, so they repeat the last team's work and store the
    same values. A kernel therefore never reads what it writes.
    """
    index = thread_index()
    return min(index >> lowest_bit(lanes), teams - 1), (index & (lanes - 1), lanes)


@rule
def _swap(value: Any, distance: int) -> Any:
    return cuda.shfl_xor_sync(FULL_MASK, value, distance)


@rule
def _put(scratch: Any, at: Any, value: Any) -> None:
    scratch[at] = value


@rule
def _get(scratch: Any, at: Any, like: Any) -> Any:
    return type(like)(scratch[at])


_OF_PAIRS = (
    rule(lambda x, distance: (_swap(x[0], distance), _swap(x[1], distance))),
    rule(lambda scratch, at, x: (_put(scratch, at, x[0]), _put(scratch, WARP + at, x[1]))),
    rule(lambda scratch, at, x: (_get(scratch, at, x[0]), _get(scratch, WARP + at, x[1]))),
)


def team_reducer(
    combine: Callable[[Any, Any], Any], *, pairs: bool = False, within_warp: bool = False
) -> Callable[[Any, int], Any]:
    """A rule ``(value, lanes)`` that gives each thread the `combine` of its team's values.

    They are numbers, or `pairs` of them, that float64 can hold. The whole block must call it, and
    each calling rule needs its own, as a shared array does not link into a kernel twice. If teams
    are `within_warp`, a whole warp is enough and any rule may call it.
    """
    swap, put, get = _OF_PAIRS if pairs else (_swap, _put, _get)

    @rule
    def across_warp(value: Any, lanes: Any) -> Any:
        distance = 1
        while distance < lanes:
            value, distance = combine(value, swap(value, distance)), 2 * distance
        return value

    @rule
    def across_team(value: Any, lanes: Any) -> Any:
        value = across_warp(value, min(lanes, WARP))
        if lanes > WARP:
            scratch = cuda.shared.array(_SCRATCH, np.float64)
            warp, warps = np.int64(cuda.threadIdx.x) // WARP, lanes // WARP
            if cuda.laneid == 0:
                put(scratch, warp, value)
            cuda.syncthreads()
            value = get(scratch, (warp & -warps) | (cuda.laneid & warps - 1), value)
            cuda.syncthreads()
            value = across_warp(value, warps)
        return value

    return across_warp if within_warp else across_team


@rule
def warp_prefix_sum(value: Any) -> Any:
    """The sum of `value` over this lane and the lower ones. All 32 lanes must call it."""
    for distance in (1, 2, 4, 8, 16):
        lower = cuda.shfl_up_sync(FULL_MASK, value, distance)
        if cuda.laneid >= distance:
            value = value + lower
    return value
