"""Greedy suppression on CUDA, for a batch of ranked lists, in one launch and linear memory.

A block takes the next chunk of candidates, one to a thread, and notes which of them overlap. It
then tests them against the kept boxes as earlier chunks publish those, so that many chunks do
their share of the tests at once. When its turn comes it only has to settle its own chunk, with
bit operations, and append the survivors.

Chunks are handed out by a counter, so the block that another waits for is always running already.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core import devices
from jitops._core.arrays.kinds import Array
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import FULL_MASK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.rules.scalar import lowest_bit, popcount
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.suppression.kernels.criterion import (
    Criterion,
    core_rule,
    cores_meet,
    in_precision,
    overlap_rule,
    width_of,
)
from jitops.boxes.suppression.kernels.ranking_cuda import (
    CANDIDATES,
    KEPT,
    PROGRESS,
    TICKET,
    grid_for,
)

CHUNK = 512
_KEPT_BITS = 36  # PROGRESS is the chunks settled, above this many bits of the boxes kept


@functools.cache
def _tile_rules(metric: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Rules for a tile in shared memory: a core, and a row and a group, for each of its boxes."""
    core, overlap = core_rule(width_of(metric)), overlap_rule(metric)

    @rule
    def stage(problem: Any, image: int, index: int, cores: Any, labels: Any) -> Any:
        """Put a candidate in this thread's place in the tile, and return it."""
        boxes, groups, size, sharing, classes, _, offset, inset = problem
        flat, k = image * size + i64(index), cuda.threadIdx.x
        row = flat if sharing == 1 else i64(u64(flat) // u64(sharing))
        group = i64(u64(index) % u64(classes)) if classes else i64(groups[u64(flat)])
        bounds = core(boxes, row, offset, inset)
        cores[k, 0], cores[k, 1], cores[k, 2], cores[k, 3] = bounds
        labels[k, 0], labels[k, 1] = row, group
        return bounds, row, group

    @rule
    def rivals_among(problem: Any, mine: Any, cores: Any, labels: Any, word: int, size: int) -> Any:
        """A bit for each of a word's 32 places, of the tile's first `size`, that suppresses `mine`.

        The cores are compared without a branch, so that their loads overlap.
        """
        near = found = np.uint32(0)
        bit = WARP
        while bit:  # NVVM makes slow code of a `range`
            bit -= 1
            k = u64(WARP * word + bit)
            meet = cores_meet(mine[0], (cores[k, 0], cores[k, 1], cores[k, 2], cores[k, 3]))
            near = np.uint32(near + near + np.uint32(meet))
        near = np.uint32(near & np.uint32((1 << min(size - WARP * word, WARP)) - 1))
        boxes, bound, offset = problem[0], problem[5], problem[6]
        while near:
            bit = lowest_bit(near)
            near, k = np.uint32(near & np.uint32(near - 1)), u64(WARP * word + bit)
            if labels[k, 1] == mine[2] and overlap(boxes, labels[k, 0], mine[1], offset) > bound:
                found = np.uint32(found | np.uint32(1 << bit))
        return found

    return stage, rivals_among


@rule
def _broadcast(value: int, mailbox: Any) -> int:
    """Thread 0's `value`, for the whole block."""
    if cuda.threadIdx.x == 0:
        mailbox[0] = value
    cuda.syncthreads()
    value = mailbox[0]
    cuda.syncthreads()
    return value


@rule
def _await_progress(state: Any, image: int, known: int, mailbox: Any) -> int:
    """Wait for PROGRESS to pass `known`. The boxes that it counts are then visible to the block."""
    progress = known
    if cuda.threadIdx.x == 0:
        while progress == known:
            progress = cuda.atomic.add(state, (image, PROGRESS), 0)
        cuda.threadfence()
    return _broadcast(progress, mailbox)


@rule
def _settle(alive: bool, rivals: Any, survivors: Any) -> Any:
    """Resolve a chunk warp by warp. `rivals` has a bit for each earlier box that overlaps this one.

    Returns whether this box is kept, how many before it are, and how many in all.
    """
    warp, before, total = cuda.threadIdx.x // WARP, 0, 0
    for turn in range(len(survivors)):
        if turn == warp:
            mine, kept = rivals[turn], np.uint32(0)
            undecided = np.uint32(cuda.ballot_sync(FULL_MASK, alive))
            waiting = alive
            while undecided:  # the first undecided lane is always kept, so this ends
                wins = waiting and (mine & undecided) == 0
                kept = np.uint32(kept | np.uint32(cuda.ballot_sync(FULL_MASK, wins)))
                alive = alive and (mine & kept) == 0
                waiting = waiting and alive and not wins
                undecided = np.uint32(cuda.ballot_sync(FULL_MASK, waiting))
            before = total + popcount(np.uint32(kept & cuda.lanemask_lt()))
            if cuda.laneid == 0:
                survivors[turn] = kept
        cuda.syncthreads()
        total += popcount(survivors[turn])
        if turn < warp and rivals[turn] & survivors[turn]:
            alive = False
    return alive, before, total


@functools.cache
def _greedy(metric: str, chunk: int, number: Any) -> CudaKernel:
    stage, rivals_among = _tile_rules(metric)
    warps = chunk // WARP

    @cuda_kernel(max_threads=chunk, min_blocks=1)
    def greedy(
        boxes: Any,
        groups: Any,
        sharing: int,
        classes: int,
        test: Any,
        order: Any,
        state: Any,
        kept: Any,
    ) -> None:
        cores = cuda.shared.array((chunk, 4), number, alignment=16)  # for one load a core
        labels = cuda.shared.array((chunk, 2), np.int64)
        survivors, mailbox = cuda.shared.array(warps, np.uint32), cuda.shared.array(1, np.int64)
        rivals = cuda.local.array(warps, np.uint32)
        bound, offset, inset = in_precision(boxes, test)
        problem = (boxes, groups, order.shape[1], sharing, classes, bound, offset, inset)
        thread, limit = i64(cuda.threadIdx.x), kept.shape[1]
        for image in range(i64(cuda.blockIdx.y), len(order), i64(cuda.gridDim.y)):
            count, seen = state[image, CANDIDATES], 0
            while seen < limit:
                ticket = i64(0)
                if thread == 0:
                    ticket = cuda.atomic.add(state, (image, TICKET), 1)
                ticket = _broadcast(ticket, mailbox)
                if ticket * chunk >= count:
                    break
                alive = ticket * chunk + thread < count
                index = order[image, min(ticket * chunk + thread, count - 1)]
                mine = stage(problem, image, index, cores, labels)
                cuda.syncthreads()
                for word in range(warps):
                    rivals[word] = 0
                    if alive and WARP * word < thread:
                        rivals[word] = rivals_among(problem, mine, cores, labels, word, thread)

                progress, seen = i64(0), 0
                while progress >> _KEPT_BITS < ticket:
                    progress = _await_progress(state, image, progress, mailbox)
                    published = progress & ((1 << _KEPT_BITS) - 1)
                    if published == limit:
                        seen = limit
                        break
                    while seen < published:
                        length = min(chunk, published - seen)
                        if thread < length:
                            stage(problem, image, kept[image, seen + thread], cores, labels)
                        cuda.syncthreads()
                        for word in range((length + WARP - 1) // WARP):
                            if alive and rivals_among(problem, mine, cores, labels, word, length):
                                alive = False
                        cuda.syncthreads()
                        seen += length
                if seen == limit:
                    break

                alive, before, total = _settle(alive, rivals, survivors)
                if alive and seen + before < limit:
                    kept[image, seen + before] = index
                seen = min(seen + total, limit)
                if thread == 0:
                    state[image, KEPT] = seen
                cuda.syncthreads()
                if thread == 0:
                    cuda.threadfence()  # after the barrier, it covers the whole block's stores
                    cuda.atomic.max(state, (image, PROGRESS), (ticket + 1) << _KEPT_BITS | seen)

    return greedy


def suppress(
    boxes: Array, groups: Array | int, criterion: Criterion, order: Array, state: Array, kept: Array
) -> None:
    """Fill each row of `kept` from that of `order`, and the column KEPT of the state.

    `groups` is an id for each score, or a number of classes that the scores cycle through.
    """
    lists, size = order.shape
    # One block to a multiprocessor: more would only crowd the counter that they all watch.
    grid = grid_for(lists, -(-size // CHUNK), devices.multiprocessors())
    ids, classes = (state[0], groups) if isinstance(groups, int) else (groups, 0)
    args = (
        boxes.ravel(),
        ids,
        order.size // len(boxes),
        classes,
        criterion[1:],
        order,
        state,
        kept,
    )
    _greedy(criterion.metric, CHUNK, boxes.dtype.type).launch(grid, CHUNK, *args)
