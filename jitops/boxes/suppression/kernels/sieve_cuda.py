"""Decides most of a long list on CUDA at once, by looking only at each box's neighbours.

A box with no better rival left is kept, whatever happens elsewhere, and its rivals go. A few rounds
of that leave little or nothing for the chain of `nms_cuda`, and no kept box overlaps what is left.

The candidates are sorted by group, size and place, and cut into *tiles* of a warp's width. Tiles,
and *nodes* of several, have bounds: the minima of ``(x1, y1, group, -x2, -y2, -group)``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import BLOCK, FULL_MASK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.rules.scalar import like, lowest_bit
from jitops._core.rules.warp import team_reducer, thread_count, thread_index
from jitops.boxes.formulas.formula import reader
from jitops.boxes.formulas.steps import i64, lesser, u64
from jitops.boxes.suppression.kernels import nms_cuda
from jitops.boxes.suppression.kernels.criterion import (
    Criterion,
    core_rule,
    cores_meet,
    in_precision,
    overlap_rule,
    precedes,
    width_of,
)
from jitops.boxes.suppression.kernels.ranking_cuda import CANDIDATES, KEPT, rank

ROUNDS = 3
NODE = WARP  # tiles
MOST_VISITS = 512  # tiles that a warp looks at before it leaves its boxes to the chain
_GONE, _OPEN, _TAKEN = range(3)  # what is known of a box
_GOLDEN = u64(0x9E3779B97F4A7C15)

u32: Any = np.uint32
_read, _warp_min = reader(4), team_reducer(lesser, within_warp=True)


@rule
def _group_code(groups: Any, index: int) -> int:
    """14 bits that equal groups share. `groups` is empty if there is only one."""
    return i64(u64(groups[u64(index)]) * _GOLDEN >> u64(50)) if len(groups) else 0


@rule
def _interleaved(x: int, y: int) -> int:
    code = 0
    for bit in range(21):
        code |= ((x >> bit & 1) | (y >> bit & 1) << 1) << 2 * bit
    return code


@rule
def _key(core: Any, group: int) -> int:
    """Cells are in proportion to the core, so the scene's extent and its outliers do not matter."""
    side, x, y = max(core[2] - core[0], core[3] - core[1]), core[0] + core[2], core[1] + core[3]
    if not (1e-15 < side < 1e15 and abs(x) + abs(y) < 1e15 * side):
        return group << 48
    size = i64(math.floor(math.log2(side))) >> 1
    cell = like(side, 0.25**size)
    return group << 48 | (size + 32) << 42 | _interleaved(i64(x * cell), i64(y * cell))


@rule
def _meets(bounds: Any, row: int, own: Any) -> bool:
    found = True
    for k in range(6):
        found &= bounds[u64(row), k] <= -own[(k + 3) % 6]
    return found


@rule
def _as_bounds(core: Any, group: int) -> Any:
    code = like(core[0], group)
    return core[0], core[1], code, -core[2], -core[3], -code


@rule
def _ballot(vote: bool) -> Any:
    return u32(cuda.ballot_sync(FULL_MASK, vote))


@rule
def _without_lowest(bits: Any) -> Any:
    return u32(bits & u32(bits - u32(1)))


@functools.cache
def _arranging(width: int, node: int) -> tuple[CudaKernel, CudaKernel]:
    core_of = core_rule(width)

    @cuda_kernel
    def place_boxes(boxes: Any, groups: Any, test: Any, keys: Any, known: Any) -> None:
        _, offset, inset = in_precision(boxes, test)
        for i in range(thread_index(), len(keys), thread_count()):
            keys[i], known[i] = (
                _key(core_of(boxes, i, offset, inset), _group_code(groups, i)),
                _GONE,
            )

    @cuda_kernel(max_threads=node * WARP, min_blocks=1)
    def bound_tiles(boxes: Any, groups: Any, test: Any, state: Any, index: Any) -> None:
        """A block takes a node."""
        order, known, cores, tiles, nodes = index
        _, offset, inset = in_precision(boxes, test)
        at, far = thread_index(), like(inset, math.inf)
        bounds = far, far, far, far, far, far
        if at < state[0, CANDIDATES]:
            i = i64(order[at])
            core, known[i] = core_of(boxes, i, offset, inset), _OPEN
            bounds = _as_bounds(core, _group_code(groups, i))
            for k in range(4):
                cores[4 * at + k] = core[k]
        for k in range(6):
            least = _warp_min(lesser(bounds[k], far), WARP)  # a NaN meets nothing
            if cuda.laneid == 0:
                tiles[at // WARP, k] = least
        cuda.syncthreads()
        if cuda.threadIdx.x < 6:
            least = far
            for tile in range(node):
                least = lesser(tiles[i64(cuda.blockIdx.x) * node + tile, cuda.threadIdx.x], least)
            nodes[cuda.blockIdx.x, cuda.threadIdx.x] = least

    return place_boxes, bound_tiles


def _comparison(metric: str) -> Callable[..., Any]:
    overlap = overlap_rule(metric)

    @rule
    def compare(problem: Any, index: Any, mine: Any, askers: Any, tile: int, strikes: bool) -> Any:
        """The lanes among `askers` whose box has a better rival in `tile` that has not gone.

        If it `strikes`, their worse rivals go instead.
        """
        (boxes, scores, groups, count, bound, offset), (order, known, cores) = problem, index[:3]
        at, beaten = min(WARP * tile + i64(cuda.laneid), count - 1), u32(0)
        other, theirs = i64(order[u64(at)]), _read(cores, 4 * at, 1)
        present, their_score = known[u64(other)] != _GONE, scores[u64(other)]
        while askers:
            lane, askers = lowest_bit(askers), _without_lowest(askers)
            i, core = (
                cuda.shfl_sync(FULL_MASK, mine[0], lane),
                _read(cores, 4 * (mine[2] + lane), 1),
            )
            better = precedes(their_score, other, cuda.shfl_sync(FULL_MASK, mine[1], lane), i)
            rival = present & cores_meet(core, theirs) & (better != strikes) & (other != i)
            if rival and (len(groups) == 0 or groups[u64(i)] == groups[u64(other)]):
                first, second = (i, other) if strikes else (other, i)
                rival = overlap(boxes, first, second, offset) > bound
            else:
                rival = False
            if rival and strikes:
                known[u64(other)], present = _GONE, False
            if _ballot(rival and not strikes):
                beaten = u32(beaten | u32(1 << lane))
        return beaten

    return compare


@functools.cache
def _round(metric: str, node: int) -> CudaKernel:
    compare = _comparison(metric)

    @rule
    def search(problem: Any, index: Any, mine: Any, active: Any, most: int, strikes: bool) -> Any:
        """`compare` the `active` lanes with every tile near them; return those not beaten."""
        (tiles, nodes), own, lane = index[3:], mine[2] // WARP, i64(cuda.laneid)
        row, used = tiles[own], (problem[3] + WARP * node - 1) // (WARP * node)
        hull, base = (row[0], row[1], row[2], row[3], row[4], row[5]), 0
        while base < used and active:
            hits = _ballot(base + lane < used and _meets(nodes, base + lane, hull))
            while hits and active:
                near, first = u32(0), (base + lowest_bit(hits)) * node
                if active & _ballot(_meets(nodes, base + lowest_bit(hits), mine[3])):
                    there = lane < node and WARP * (first + lane) < problem[3]
                    near = _ballot(there and _meets(tiles, first + lane, hull))
                hits = _without_lowest(hits)
                while near and active:
                    tile, near = first + lowest_bit(near), _without_lowest(near)
                    askers = u32(active & _ballot(_meets(tiles, tile, mine[3])))
                    if askers:
                        active = u32(active ^ compare(problem, index, mine, askers, tile, strikes))
                    most -= 1
                    if most < 0:
                        return u32(0)
            base += WARP
        return active

    @cuda_kernel
    def sift(
        boxes: Any, scores: Any, groups: Any, test: Any, state: Any, index: Any, most: int
    ) -> None:
        """A warp takes a tile. What it reads of others may be stale, which only defers a box."""
        (order, known, cores), (bound, offset, _) = index[:3], in_precision(boxes, test)
        at, count = thread_index(), state[0, CANDIDATES]
        first = at - i64(cuda.laneid)
        if first >= count:
            return
        i = i64(order[min(at, count - 1)])
        own = _as_bounds(_read(cores, 4 * min(at, count - 1), 1), _group_code(groups, i))
        problem, mine = (boxes, scores, groups, count, bound, offset), (i, scores[i], first, own)
        active = _ballot(at < count and known[i] == _OPEN)
        if active:  # most boxes are beaten within their own tile
            active = u32(active ^ compare(problem, index, mine, active, first // WARP, False))
        for strikes in range(2):  # the second search visits no tile that the first did not
            active = search(problem, index, mine, active, most, strikes == 1)
        if active >> u32(cuda.laneid) & 1:
            known[i] = _TAKEN

    return sift


@cuda_kernel
def _take(kept: Any, state: Any, known: Any) -> None:
    for k in range(thread_index(), state[0, KEPT], thread_count()):
        known[kept[0, k]] = _TAKEN


@cuda_kernel
def _list(order: Any, state: Any, kept: Any) -> None:
    count = min(state[0, CANDIDATES], kept.size)
    for k in range(thread_index(), count, thread_count()):
        kept[0, k] = order[0, k]
    if thread_index() == 0:
        state[0, KEPT] = count


def suppress(
    boxes: Array, scores: Array, groups: Array, floor: float, test: Criterion, kept: Array
) -> Array:
    """Fill the one row of `kept`, and return the state. `groups` may be None."""
    xp, n, flat = array_module(boxes), len(boxes), boxes.ravel()
    keys, known, listed = xp.empty(n, np.int64), xp.empty(n, np.uint8), scores[None]
    ids, blocks = keys[:0] if groups is None else groups, -(-n // (NODE * WARP))
    place_boxes, bound_tiles = _arranging(width_of(test.metric), NODE)
    place_boxes.cover(n, flat, ids, test[1:], keys, known)
    order, state = rank(boxes, listed, floor, by=keys[None])
    bounds = xp.empty((blocks * NODE, 6), boxes.dtype), xp.empty((blocks, 6), boxes.dtype)
    index = order[0], known, xp.empty(4 * n, boxes.dtype), *bounds
    bound_tiles.launch(blocks, NODE * WARP, flat, ids, test[1:], state, index)
    sift, threads = (
        _round(test.metric, NODE),
        BLOCK // 4,
    )  # small blocks spread over more of the GPU
    for _ in range(ROUNDS):
        sift.launch(
            -(-n // threads), threads, flat, scores, ids, test[1:], state, index, MOST_VISITS
        )
    order, state = rank(boxes, listed, floor, only=(known, _OPEN))
    nms_cuda.suppress(boxes, 1 if groups is None else groups, test, order, state, kept)
    _take.cover(kept.size, kept, state, known)
    order, state = rank(boxes, listed, floor, only=(known, _TAKEN))
    _list.cover(kept.size, order, state, kept)
    return state
