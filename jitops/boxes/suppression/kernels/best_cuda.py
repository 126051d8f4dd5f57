"""Rules for CUDA kernels that find the best of the threads' candidates."""

from __future__ import annotations

from typing import Any

from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import FULL_MASK, WARP, cuda
from jitops.boxes.formulas.steps import i64
from jitops.boxes.suppression.kernels.criterion import precedes


@rule
def warp_best(value: Any, index: Any) -> Any:
    """The highest value of all 32 lanes and its index, the lowest among equals."""
    for distance in (16, 8, 4, 2, 1):
        other = cuda.shfl_xor_sync(FULL_MASK, value, distance)
        other_index = cuda.shfl_xor_sync(FULL_MASK, index, distance)
        if precedes(other, other_index, value, index):
            value, index = other, other_index
    return value, index


@rule
def block_best(value: Any, index: Any, values: Any, indices: Any) -> Any:
    """Like `warp_best` for a block, given two shared arrays of `WARP` entries."""
    value, index = warp_best(value, index)
    if cuda.laneid == 0:
        values[cuda.threadIdx.x // WARP], indices[cuda.threadIdx.x // WARP] = value, index
    cuda.syncthreads()
    warp = min(i64(cuda.laneid), i64(cuda.blockDim.x // WARP) - 1)
    value, index = values[warp], indices[warp]
    cuda.syncthreads()
    return warp_best(value, index)
