"""Picks the boxes that take part and puts them in order, for a batch of lists on CUDA.

Only the GPU knows how many scores pass the threshold, often one in a thousand, so CuPy's sort
would have to order them all or wait for the count. Here the candidates are compacted, sorted in
tiles and merged at most twice, each element finding its own place by counting those before it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import reads_coded
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import (
    BLOCK,
    FULL_MASK,
    WARP,
    CudaKernel,
    busy_threads,
    cuda,
    cuda_kernel,
)
from jitops._core.rules.scalar import like, popcount
from jitops._core.rules.warp import thread_count, thread_index
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.suppression.kernels.criterion import holds_nan, precedes

TILE = 1024
FAN_IN = 32  # the most tiles that one merge is enough for

# The columns of the state, which has a row for each list. FIRST_NAN counts back from the end of
# the list, so that 0 can mean none. The last three belong to the suppression.
CANDIDATES, FIRST_NAN, TICKET, PROGRESS, KEPT = range(5)
_STATE_WIDTH = 16  # a cache line, so that the lists' atomics do not queue behind each other


def grid_for(lists: int, blocks: int, most: int) -> tuple[int, int]:
    """A grid with up to `blocks` for each list, and about `most` in all."""
    return min(blocks, -(-most // lists)), min(lists, 65535)


@rule
def _passes(only: Any, index: int) -> bool:
    return True if only is None else only[0][u64(index)] == only[1]


@reads_coded
@cuda_kernel
def _compact(
    boxes: Any, scores: Any, threshold: Any, sharing: int, only: Any, state: Any, order: Any
) -> None:
    """List the candidates in no particular order. A NaN `threshold` admits everything."""
    _, lists, size = order.shape
    lane = i64(cuda.laneid)
    for image in range(cuda.blockIdx.y, lists, cuda.gridDim.y):
        for start in range(thread_index() - lane, size, thread_count()):
            index, chosen = start + lane, False
            if index < size:
                score = scores[u64(image * size + index)]
                if score > like(score, threshold) or threshold != threshold:
                    row = i64(u64(image * size + index) // u64(sharing))
                    if score != score or holds_nan(boxes[0], row, boxes[1]):
                        cuda.atomic.max(state, (image, FIRST_NAN), size - index)
                    else:
                        chosen = _passes(only, image * size + index)
            votes = np.uint32(cuda.ballot_sync(FULL_MASK, chosen))
            if votes:
                base = i64(0)
                if lane == 0:
                    base = cuda.atomic.add(state, (image, CANDIDATES), popcount(votes))
                base = cuda.shfl_sync(FULL_MASK, base, 0)
                if chosen:
                    order[0, image, base + popcount(np.uint32(votes & cuda.lanemask_lt()))] = index


@functools.cache
def _sort_tiles(tile: int, score_type: Any, index_type: Any) -> CudaKernel:
    @reads_coded
    @cuda_kernel
    def sort_tiles(scores: Any, state: Any, order: Any) -> None:
        """Sort each tile of ``order[0]`` into ``order[1]``. Several blocks share a tile."""
        values, indices = cuda.shared.array(tile, score_type), cuda.shared.array(tile, index_type)
        thread, threads = i64(cuda.threadIdx.x), i64(cuda.blockDim.x)
        for image in range(cuda.blockIdx.y, len(state), cuda.gridDim.y):
            count = state[image, CANDIDATES]
            for start in range(thread_index() - thread, count, thread_count()):
                first = start - start % tile
                length = min(tile, count - first)
                for k in range(thread, length, threads):
                    indices[k] = order[0, image, first + k]
                    values[k] = scores[u64(image * order.shape[2] + indices[k])]
                cuda.syncthreads()
                mine = start - first + thread
                if mine < length:
                    score, index, place = values[mine], indices[mine], first
                    for k in range(length):
                        place += i64(precedes(values[u64(k)], indices[u64(k)], score, index))
                    order[1, image, place] = index
                cuda.syncthreads()

    return sort_tiles


@reads_coded
@cuda_kernel
def _merge(scores: Any, state: Any, order: Any, side: int, run: int, span: int) -> None:
    """Merge the sorted runs of ``order[side]`` into runs of length `span` on the other side."""
    for image in range(cuda.blockIdx.y, len(state), cuda.gridDim.y):
        count, source = state[image, CANDIDATES], order[side, image]
        values = scores[image * len(source) :]
        for position in range(thread_index(), count, thread_count()):
            index = source[position]
            score, first = values[index], position - position % span
            place = first
            for start in range(first, min(first + span, count), run):
                low, high = start, min(start + run, count)
                while low < high:
                    middle = (low + high) >> 1
                    other = source[u64(middle)]
                    if precedes(values[u64(other)], other, score, index):
                        low = middle + 1
                    else:
                        high = middle
                place += low - start
            order[1 - side, image, place] = index


def rank(
    boxes: Array, scores: Array, threshold: float, *, by: Array = None, only: Any = None
) -> tuple[Array, Array]:
    """The indices of the scores that take part, in order, for each row of `scores`; and the state.

    Both arguments are dense and not empty. `boxes` has a row for each score, or for each run of
    equally many. The launches depend on the shapes alone, and nothing waits.

    The order is that of the scores, or `by` other numbers. `only` may be a flat array, with an
    entry for each score, and the value that it must have for a box to be listed.
    """
    lists, size = scores.shape
    index_type = np.int32 if size < 2**31 else np.int64
    order = empty(scores, (2, lists, size), index_type, "the list of candidates")
    state = array_module(scores).zeros((lists, _STATE_WIDTH), np.int64)
    threads = min(BLOCK, TILE, -(-size // WARP) * WARP)
    grid = grid_for(lists, -(-size // threads), 2 * busy_threads() // BLOCK)
    sharing = scores.size // len(boxes)
    flat = boxes.ravel(), boxes.shape[1]
    _compact.launch(grid, threads, flat, scores.ravel(), threshold, sharing, only, state, order)
    scores = (scores if by is None else by).ravel()
    _sort_tiles(TILE, scores.dtype.type, index_type).launch(grid, threads, scores, state, order)
    tiles = -(-size // TILE)
    fan_in = tiles if tiles <= FAN_IN else math.isqrt(tiles - 1) + 1
    side, run = 1, TILE
    while run < size:
        _merge.launch(grid, threads, scores, state, order, side, run, run * fan_in)
        side, run = 1 - side, run * fan_in
    return order[side], state
