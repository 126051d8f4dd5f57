"""Labeling on CUDA: lock-free union-find over runs, in four launches.

A thread owns a word. Runs are cut at the ends of words and named by their first element's position,
so the forest needs no prefix sum and lives in the array that becomes the result. Parents only ever
decrease, which makes a region's root its first element, and a stale read an ancestor all the same.
A block first joins its own *tile* of words in shared memory, and most unions end there.
A label is the number of roots up to the region's own.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import FULL_MASK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.rules.quads import positions, store_quad
from jitops._core.rules.scalar import lowest_bit, popcount
from jitops._core.rules.warp import thread_count, thread_index, warp_prefix_sum
from jitops.regions.bits.pack import block_shift, pack_word
from jitops.regions.bits.planes import (
    BANDS,
    BEFORE,
    DISTANCE,
    FOREGROUND,
    I64,
    ONE,
    SPARE,
    STARTS,
    WIDE,
    ZERO,
    U,
    contacts,
    inside,
    low_bits,
)
from jitops.regions.bits.source import UNSIGNED, Source
from jitops.regions.labeling.links import Plan
from jitops.regions.labeling.numbering import capacity, dtype_for

NARROW_LIMIT = 2**32  # positions below it are kept in 32 bits
_TILE_NODES = 8192  # runs that a tile can hold
_LINK_NUMBERS = 128  # that one launch takes as arguments, which spares an upload

# Once runs are joined, two planes are reused: a word's roots, and the roots before it in its block.
# A row for each block follows the words' rows, with the roots before the block in `_EARLIER`.
# ``planes[0, SPARE]`` counts the finished blocks, and at last all roots.
_ROOTS, _EARLIER = SPARE, BEFORE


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
def _unite(planes: Any, forest: Any, i: int, j: int) -> None:
    """`forest` is the parents, the position of their first, and the bits that positions drop."""
    parent, origin, shift = forest
    a = _root(parent, _head(planes, i) - origin >> shift)
    b = _root(parent, _head(planes, j) - origin >> shift)
    while a != b:
        a, b = max(a, b), min(a, b)
        above = I64(cuda.atomic.cas(parent, a, a, b))
        if above == a:
            break
        a = _root(parent, above)  # another thread was first; `above` is lower, so this ends


@rule
def _join_word(
    word: int, planes: Any, forest: Any, links: Any, values: Any, tile: int, within: bool
) -> None:
    """Follow the links that stay `within` the tile that starts at `tile`, or else the others.

    `values` is empty unless only equal elements are joined.
    """
    here = 64 * word
    if (here > tile) == within and planes[word + 1, FOREGROUND] & ~planes[word + 1, STARTS] & ONE:
        _unite(planes, forest, here, here - 1)
    for link in range(links.shape[0]):
        distance = links[link, DISTANCE]
        if word < distance >> 6 or (here - distance > tile) != within:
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
            if len(values) == 0 or values[i + bit] == values[j + bit]:
                _unite(planes, forest, i + bit, j + bit)


@rule
def _share(numbers: Any, links: Any) -> None:
    """Put a tuple into a table in shared memory, which can be indexed."""
    if cuda.threadIdx.x == 0:
        for k in range(len(numbers)):
            links[k // links.shape[1], k % links.shape[1]] = numbers[k]
    cuda.syncthreads()


@functools.cache
def _joining(rows: int, width: int) -> tuple[CudaKernel, CudaKernel]:
    """The kernels for a table of links of this shape."""

    @cuda_kernel(min_blocks=4)
    def join_tiles(planes: Any, parent: Any, numbers: Any, shift: int, how: Any) -> None:
        """A `shift` of 1, for at most one head in each pair of elements, doubles a tile."""
        links = cuda.shared.array((rows, width), np.int64)
        near = cuda.shared.array(_TILE_NODES, np.uint32)
        word, values, by_value = thread_index(), how[0], how[3]
        tile = 64 * (word - I64(cuda.threadIdx.x))
        if word < 4:
            planes[0, word] = ZERO
        heads = rest = pack_word(word, planes, *how)
        while rest:
            node = 64 * word + lowest_bit(rest) - tile >> shift
            near[node], rest = node, rest & (rest - ONE)
        _share(numbers, links)
        if heads:
            compared = values[: len(values) if by_value else 0]
            _join_word(word, planes, (near, tile, shift), links, compared, tile, True)
        cuda.syncthreads()
        while heads:
            head, heads = 64 * word + lowest_bit(heads), heads & (heads - ONE)
            root = tile + (_root(near, head - tile >> shift) << shift)
            is_foreground = planes[(root >> 6) + 1, FOREGROUND] >> U(root & 63) & ONE
            is_head = is_foreground & (planes[(root >> 6) + 1, STARTS] | ONE) >> U(root & 63)
            parent[head] = root if is_head else root + 1

    @cuda_kernel
    def join_seams(planes: Any, parent: Any, numbers: Any, values: Any, tiled: bool) -> None:
        links = cuda.shared.array((rows, width), np.int64)
        _share(numbers, links)
        word = thread_index()
        if 64 * word < parent.size:
            tile = 64 * (word - I64(cuda.threadIdx.x)) if tiled else parent.size
            _join_word(word, planes, (parent, 0, 0), links, values, tile, False)

    return join_tiles, join_seams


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
    label = _roots_through(planes, I64(parent[_head(planes, at)]), words, shift)
    if at >= size:
        label -= _roots_through(planes, I64(U(at) // U(size)) * size - 1, words, shift)
    return label


@cuda_kernel(min_blocks=6)
def _paint(planes: Any, parent: Any, out: Any, size: int, words: int, shift: int) -> None:
    """A thread paints a quad. A warp reads only its own words' parents, which `out` may replace."""
    at, aligned = 4 * thread_index(), positions((out,))[0] & 3 == 0
    a = b = c = d = found = 0
    if at < out.size:
        found = I64(planes[(at >> 6) + 1, FOREGROUND] >> U(at & 63) & U(15))
        heads = found & I64(planes[(at >> 6) + 1, STARTS] >> U(at & 63) & U(15) | ONE)
        while heads:
            k, heads = lowest_bit(np.uint32(heads)), heads & heads - 1
            d = _label_at(planes, parent, at + k, size, words, shift)
            a, b, c = d if k == 0 else a, d if k <= 1 else b, d if k <= 2 else c
    quad = (
        a if found & 1 else 0,
        b if found & 2 else 0,
        c if found & 4 else 0,
        d if found & 8 else 0,
    )
    cuda.syncwarp(FULL_MASK)
    if aligned and at + 4 <= out.size:
        store_quad(out, at, quad)
    else:
        for k in range(min(4, out.size - at)):
            out[at + k] = quad[k]


@functools.lru_cache(maxsize=256)
def _in_parts(links: bytes, width: int) -> list[tuple[int, ...]]:
    """A table of links as the arguments of one launch after another."""
    numbers = np.frombuffer(links, np.int64).tolist() or [2**62, 0, BANDS] + [0] * (width - 3)
    step = max(_LINK_NUMBERS // width, 1) * width
    return [tuple(numbers[k : k + step]) for k in range(0, len(numbers), step)]


def label_stack(
    source: Source,
    plan: Plan,
    by_value: bool,
    dtype: np.dtype[Any] | None,
    out: Array,
    unique: bool,
) -> tuple[Array, Array]:
    """Flat labels, in `out` if given, and each image's count."""
    values = source[0]
    xp, total = array_module(values), values.size
    words, size = (total + 63) >> 6, total // plan.images
    apart, width = int(plan.joins_rows and not by_value and plan.row % 2 == 0), plan.links.shape[1]
    shift = min(block_shift(words), (_TILE_NODES << apart >> 6).bit_length() - 1)
    grid = (-(-words >> shift), 1 << shift)
    planes = xp.empty((1 + words + grid[0], 4), U)
    parent = xp.empty(total, np.uint32 if total < NARROW_LIMIT else np.int64)
    how = *source, by_value, plan.row, plan.comb, plan.joins_rows
    compared = values if by_value else values[:0]
    for part, numbers in enumerate(_in_parts(plan.links.tobytes(), width)):
        join_tiles, join_seams = _joining(len(numbers) // width, width)
        if part == 0:
            join_tiles.launch(*grid, planes, parent, numbers, apart, how)
        join_seams.launch(*grid, planes, parent, numbers, compared, part == 0)
    _flatten.launch(*grid, planes, parent, words)
    if plan.images == 1:
        counts = planes[0, SPARE:].view(np.int64)
    else:
        counts = xp.empty(plan.images, np.int64)
        _count_images.cover(counts.size, planes, counts, size, words, shift)
    size = highest = total if unique else size  # elements that are numbered together
    if highest > capacity(dtype):  # so only the counts can tell
        highest = int(counts.sum() if unique else counts.max())
    dtype = dtype_for(highest, dtype)
    if out is None:
        out = parent.view(dtype) if dtype.itemsize == parent.itemsize else xp.empty(total, dtype)
    bits = out.view(UNSIGNED[dtype.itemsize])
    _paint.launch(-(-total // (4 * grid[1])), grid[1], planes, parent, bits, size, words, shift)
    return out, counts
