"""Rules for CUDA kernels alone: thread indices, and reductions across a warp or a block."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import FULL_MASK, WARP, cuda


@rule
def thread_index() -> Any:
    """This thread's position in a one-dimensional grid, in 64 bits."""
    return np.int64(cuda.blockIdx.x) * np.int64(cuda.blockDim.x) + np.int64(cuda.threadIdx.x)


@rule
def thread_count() -> Any:
    return np.int64(cuda.gridDim.x) * np.int64(cuda.blockDim.x)


@functools.cache
def warp_reducer(combine: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """A rule that all 32 lanes call, and that gives each the `combine` of all their values."""

    @rule
    def across_warp(value: Any) -> Any:
        for distance in (16, 8, 4, 2, 1):
            value = combine(value, cuda.shfl_xor_sync(FULL_MASK, value, distance))
        return value

    return across_warp


@functools.cache
def block_reducer(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Like `warp_reducer` for a one-dimensional block of whole warps.

    The rule's second argument is a shared array of `WARP` values, free again when it returns.
    """
    across_warp = warp_reducer(combine)

    @rule
    def across_block(value: Any, scratch: Any) -> Any:
        value = across_warp(value)
        if cuda.threadIdx.x % WARP == 0:
            scratch[cuda.threadIdx.x // WARP] = value
        cuda.syncthreads()
        total = scratch[0]
        for warp in range(1, cuda.blockDim.x // WARP):
            total = combine(total, scratch[warp])
        cuda.syncthreads()
        return total

    return across_block


warp_sum = warp_reducer(operator.add)
block_sum = block_reducer(operator.add)


@rule
def warp_prefix_sum(value: Any) -> Any:
    """The sum of `value` over this lane and the lower ones. All 32 lanes must call it."""
    for distance in (1, 2, 4, 8, 16):
        lower = cuda.shfl_up_sync(FULL_MASK, value, distance)
        if cuda.laneid >= distance:
            value = value + lower
    return value
