"""Labeling on CUDA: lock-free union-find over runs, in four launches.

A thread owns a word. Runs are cut at the ends of words and named by their first element's position,
so the forest needs no prefix sum and lives in the array that becomes the result. Parents only ever
decrease, which makes a region's root its first element, and a stale read an ancestor all the same.
A label is the number of roots up to the region's own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.compile import rule
from jitops._core.cuda import BLOCK, FULL_MASK, WARP, blocks_for, cuda, cuda_kernel
from jitops._core.kinds import Array, array_module
from jitops._core.scalar import lowest_bit, popcount
from jitops._core.warp import thread_count, thread_index, warp_prefix_sum
from jitops.regions.links import Plan
from jitops.regions.numbering import capacity, dtype_for
from jitops.regions.pack import block_shift, pack_in_warp
from jitops.regions.words import (
    BANDS,
    BEFORE,
    DISTANCE,
    FOREGROUND,
    I64,
    ONE,
    SPARE,
    STARTS,
    UNSIGNED,
    WIDE,
    ZERO,
    Source,
    U,
    contacts,
    inside,
    low_bits,
)

NARROW_LIMIT = 2**32  # positions below it are kept in 32 bits
_OUT_OF_REACH = np.array([[2**62, False, BANDS]])  # a link that spares passing an empty array

# Once runs are joined, two planes are reused: a word's roots, and the roots before it in its block.
# A row for each block follows the words' rows, with the roots before the block in `_EARLIER`.
# ``planes[0, SPARE]`` counts the finished blocks, and at last all roots.
_ROOTS, _EARLIER = SPARE, BEFORE


@cuda_kernel
def _plant(
    planes: Any,
    parent: Any,
    values: Any,
    background: Any,
    mode: int,
    by_value: bool,
    row: int,
    comb: int,
    joins_rows: bool,
) -> None:
    word = thread_index()
    if word < 4:
        planes[0, word] = ZERO
    heads = pack_in_warp(word, planes, values, background, mode, by_value, row, comb, joins_rows)
    while heads:
        head = 64 * word + lowest_bit(heads)
        parent[head] = head
        heads &= heads - ONE


@rule
def _head(planes: Any, position: int) -> int:
    """The first element of the run that a foreground `position` is in."""
    heads = (planes[(position >> 6) + 1, STARTS] | ONE) & low_bits((position & 63) + 1)
    return (position | 63) - I64(cuda.clz(heads))


@rule
def _root(parent: Any, node: int) -> int:
    """Climb, pointing each node on the way to its grandparent."""
    above = I64(parent[node])
    while above != node:
        next_above = I64(parent[above])
        if next_above != above:
            cuda.atomic.min(parent, node, next_above)
        node, above = above, next_above
    return node


@rule
def _unite(planes: Any, parent: Any, i: int, j: int) -> None:
    a, b = _root(parent, _head(planes, i)), _root(parent, _head(planes, j))
    while a != b:
        a, b = max(a, b), min(a, b)
        above = I64(cuda.atomic.cas(parent, a, a, b))
        if above == a:
            break
        a = _root(parent, above)  # another thread was first; `above` is lower, so this ends


@cuda_kernel
def _join(planes: Any, parent: Any, links: Any, values: Any, by_value: bool) -> None:
    word = thread_index()
    here = 64 * word
    if here >= parent.size:
        return
    if planes[word + 1, FOREGROUND] & ~planes[word + 1, STARTS] & ONE:
        _unite(planes, parent, here, here - 1)
    for link in range(links.shape[0]):
        distance = links[link, DISTANCE]
        if word < distance >> 6:
            continue
        facing, left, right = contacts(planes, word, distance, links[link, WIDE])
        if not facing | left | right:
            continue
        allowed = inside(links, link, word)
        facing, left, right = facing & allowed, left & allowed, right & allowed
        # One loop for the three kinds of pair keeps the lanes of a warp together.
        while facing | left | right:
            i, j = here, here - distance
            if facing:
                bit, facing = lowest_bit(facing), facing & (facing - ONE)
            elif left:
                bit, left, j = lowest_bit(left), left & (left - ONE), j - 1
            else:
                bit, right, i = lowest_bit(right), right & (right - ONE), i - 1
            if not by_value or values[i + bit] == values[j + bit]:
                _unite(planes, parent, i + bit, j + bit)


@rule
def _block_prefix(value: int, scratch: Any) -> tuple[int, int]:
    """The sums of `value` over the block's earlier threads and over all of them."""
    through = warp_prefix_sum(value)
    warp = I64(cuda.threadIdx.x) // WARP
    if cuda.laneid == WARP - 1:
        scratch[warp] = through
    cuda.syncthreads()
    earlier, total = through - value, I64(0)
    for other in range(I64(cuda.blockDim.x) // WARP):
        total += scratch[other]
        if other < warp:
            earlier += scratch[other]
    cuda.syncthreads()
    return earlier, total


@cuda_kernel
def _flatten(planes: Any, parent: Any, words: int) -> None:
    """Point every run at its root, and count the roots. The last block sums the blocks' counts."""
    scratch = cuda.shared.array(WARP, np.int64)
    word, roots = thread_index(), ZERO
    if word < words:
        heads = planes[word + 1, STARTS] | (planes[word + 1, FOREGROUND] & ONE)
        while heads:
            bit = lowest_bit(heads)
            root = _root(parent, 64 * word + bit)
            if root == 64 * word + bit:
                roots |= ONE << U(bit)
            else:
                cuda.atomic.min(parent, 64 * word + bit, root)
            heads &= heads - ONE
    earlier, total = _block_prefix(popcount(roots), scratch)
    if word < words:
        planes[word + 1, _ROOTS] = roots
        planes[word + 1, _EARLIER] = U(earlier)
    blocks, finished = I64(cuda.gridDim.x), I64(0)
    if cuda.threadIdx.x == 0:
        planes[words + 1 + I64(cuda.blockIdx.x), _ROOTS] = U(total)
        cuda.threadfence()
        finished = I64(cuda.atomic.add(planes, (0, SPARE), ONE)) + 1
        cuda.threadfence()
    if not cuda.syncthreads_or(np.int32(finished == blocks)):
        return
    done = I64(0)
    for first in range(0, blocks, I64(cuda.blockDim.x)):
        block, count = first + I64(cuda.threadIdx.x), I64(0)
        if block < blocks:  # an atomic read cannot be served from this multiprocessor's cache
            count = I64(cuda.atomic.add(planes, (words + 1 + block, _ROOTS), ZERO))
        earlier, total = _block_prefix(count, scratch)
        if block < blocks:
            planes[words + 1 + block, _EARLIER] = U(done + earlier)
        done += total
    if cuda.threadIdx.x == 0:
        planes[0, SPARE] = U(done)


@rule
def _roots_through(planes: Any, position: int, words: int, shift: int) -> int:
    if position < 0:
        return I64(0)
    word = position >> 6
    earlier = planes[words + 1 + (word >> shift), _EARLIER] + planes[word + 1, _EARLIER]
    return I64(earlier) + popcount(planes[word + 1, _ROOTS] & low_bits((position & 63) + 1))


@cuda_kernel
def _count_images(planes: Any, counts: Any, size: int, words: int, shift: int) -> None:
    for image in range(thread_index(), counts.size, thread_count()):
        earlier = _roots_through(planes, image * size - 1, words, shift)
        counts[image] = _roots_through(planes, (image + 1) * size - 1, words, shift) - earlier


@rule
def _label_at(planes: Any, parent: Any, at: int, size: int, words: int, shift: int) -> int:
    label = 0
    if planes[(at >> 6) + 1, FOREGROUND] >> U(at & 63) & ONE:
        label = _roots_through(planes, I64(parent[_head(planes, at)]), words, shift)
        if at >= size:
            label -= _roots_through(planes, I64(U(at) // U(size)) * size - 1, words, shift)
    return label


@cuda_kernel
def _paint(planes: Any, parent: Any, out: Any, size: int, words: int, shift: int) -> None:
    """A warp paints a word. It reads only that word's parents, so `out` may be `parent`."""
    for word in range(thread_index() // WARP, words, thread_count() // WARP):
        at = 64 * word + I64(cuda.laneid)
        low = _label_at(planes, parent, at, size, words, shift)
        high = _label_at(planes, parent, at + WARP, size, words, shift)
        cuda.syncwarp(FULL_MASK)
        if at < out.size:
            out[at] = low
        if at + WARP < out.size:
            out[at + WARP] = high


def label_stack(
    source: Source, plan: Plan, by_value: bool, dtype: np.dtype[Any] | None, out: Array
) -> tuple[Array, Array]:
    """Flat labels, in `out` if given, and each image's count."""
    values = source[0]
    xp, total = array_module(values), values.size
    words, size = (total + 63) >> 6, total // plan.images
    shift = block_shift(words)
    grid = (-(-words >> shift), 1 << shift)
    planes = xp.empty((1 + words + grid[0], 4), U)
    parent = xp.empty(total, np.uint32 if total < NARROW_LIMIT else np.int64)
    _plant.launch(*grid, planes, parent, *source, by_value, plan.row, plan.comb, plan.joins_rows)
    # Without `by_value` the values are not read, and `parent` saves a signature for each dtype.
    links = xp.asarray(plan.links if len(plan.links) else _OUT_OF_REACH)
    _join.launch(*grid, planes, parent, links, values if by_value else parent, by_value)
    _flatten.launch(*grid, planes, parent, words)
    if plan.images == 1:
        counts = planes[0, SPARE:].view(np.int64)
    else:
        counts = xp.empty(plan.images, np.int64)
        _count_images.launch(blocks_for(counts.size), BLOCK, planes, counts, size, words, shift)
    dtype = dtype_for(size if size <= capacity(dtype) else int(counts.max()), dtype)
    if out is None:
        out = parent.view(dtype) if dtype.itemsize == parent.itemsize else xp.empty(total, dtype)
    bits = out.view(UNSIGNED[dtype.itemsize])
    _paint.launch(
        blocks_for(words * WARP, grid[1]), grid[1], planes, parent, bits, size, words, shift
    )
    return out, counts
