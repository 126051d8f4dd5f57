"""Sums, minima, maxima and assignment on CUDA, by atomic operations.

Atomics on one address run one after another, so the kernels join updates before they commit them:
runs of one id in registers or across a warp, and a block's frequent ids in shared memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import reads_coded
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import BLOCK, FULL_MASK, WARP, CudaKernel, cuda, cuda_kernel
from jitops._core.rules.scalar import lowest_bit
from jitops._core.rules.warp import thread_count, thread_index
from jitops.scatter.kernels.combine import ADD, MIN, Combine
from jitops.scatter.slots import Items, Slots, locate

i64 = np.int64

CONTENDED = 1 << 14  # elements below which collisions cost less than avoiding them
ROWS = 4  # that a thread loads before it uses any, to keep the memory bus busy
_WIDE = 8  # elements of a row that fills a memory sector
_CACHE_BITS = 10
_CACHE = 1 << _CACHE_BITS  # sums that a block keeps in shared memory


def _word(kind: Any) -> Any:
    """The integer type as wide as `kind`, which shuffles and compare-and-swap take."""
    return np.int32 if np.dtype(kind).itemsize == 4 else np.int64


@functools.cache
def committer(combine: Combine, kind: Any) -> Callable[[Any, Any, Any], None]:
    """The rule that applies a value to ``out[at]`` atomically.

    For the extrema of floats, `out` is words.
    """
    apply, word = combine.apply, _word(kind)

    @rule
    def add(out: Any, at: Any, value: Any) -> None:
        cuda.atomic.add(out, at, kind(apply(kind(0), value)))

    @rule
    def improve(out: Any, at: Any, value: Any) -> None:
        # An extremum moves one way, so a value that loses to a stale read needs no atomic at all.
        seen = out[at]
        while True:
            wanted = kind(apply(word(seen).view(kind), value)).view(word)
            if wanted == seen:
                break
            found = cuda.atomic.cas(out, at, seen, wanted)
            if found == seen:
                break
            seen = found

    @rule
    def lower(out: Any, at: Any, value: Any) -> None:
        if value < out[at]:
            cuda.atomic.min(out, at, value)

    @rule
    def raise_(out: Any, at: Any, value: Any) -> None:
        if value > out[at]:
            cuda.atomic.max(out, at, value)

    if combine.among is ADD:
        return add
    return improve if issubclass(kind, np.floating) else lower if combine is MIN else raise_


@functools.cache
def _row_folder(combine: Combine, kind: Any) -> CudaKernel:
    merge, commit = combine.among.apply, committer(combine, kind)

    @reads_coded
    @cuda_kernel
    def fold_rows(
        total: int, out: Any, ids: Any, n: int, inner: int, data: Any, plane: int, row: int
    ) -> None:
        """A thread takes one column of `ROWS` neighbouring items."""
        slots, values = cuda.local.array(ROWS, i64), cuda.local.array(ROWS, kind)
        for t in range(thread_index(), total, thread_count()):
            o, chunk, j = locate(t, (ids.size + ROWS - 1) // ROWS, inner)
            for r in range(ROWS):
                i = min(chunk * ROWS + r, ids.size - 1)
                slots[r] = i64(ids[np.uint64(i)]) if i == chunk * ROWS + r else -1
                values[r] = kind(data[np.uint64(o * plane + i * row + j)])
            for r in range(ROWS):
                if r + 1 < ROWS and slots[r + 1] == slots[r]:
                    values[r + 1] = merge(values[r], values[r + 1])
                elif 0 <= slots[r] < n:
                    commit(out, (o * n + slots[r]) * inner + j, values[r])

    return fold_rows


@functools.cache
def _run_joiner(combine: Combine, kind: Any) -> Callable[[Any, Any, Any], Any]:
    merge, word = combine.among.apply, _word(kind)

    @rule
    def join_runs(at: Any, value: Any, lane: Any) -> Any:
        """Join neighbouring lanes with one `at` into the first of them; the others get -1."""
        is_head = (cuda.shfl_up_sync(FULL_MASK, at, 1) != at) | (lane == 0)
        heads = i64(cuda.ballot_sync(FULL_MASK, is_head)) & FULL_MASK
        if heads != FULL_MASK:
            followers = lowest_bit(np.uint64((heads | 1 << WARP) >> lane + 1))
            for distance in (1, 2, 4, 8, 16):
                other = cuda.shfl_down_sync(FULL_MASK, kind(value).view(word), distance)
                if distance <= followers:
                    value = kind(merge(value, word(other).view(kind)))
        return (at if is_head else i64(-1)), value

    return join_runs


@functools.cache
def _value_folder(combine: Combine, kind: Any) -> CudaKernel:
    commit, join_runs = committer(combine, kind), _run_joiner(combine, kind)
    caching = combine.among is ADD  # a frequent id's extremum soon stops changing
    lines = _CACHE if caching else 1

    @reads_coded
    @cuda_kernel
    def fold_values(
        total: int, out: Any, ids: Any, n: int, inner: int, data: Any, plane: int, row: int
    ) -> None:
        """A thread takes one element. The first to ask for a line of the cache keeps it."""
        owners, sums = cuda.shared.array(lines, i64), cuda.shared.array(lines, kind)
        for line in range(cuda.threadIdx.x, lines, BLOCK):
            owners[line], sums[line] = -1, 0
        cuda.syncthreads()
        lane = i64(cuda.threadIdx.x) % WARP
        for start in range(thread_index() - lane, total, thread_count()):
            at, value = i64(-1), kind(0)
            if start + lane < total:
                o, i, j = i64(0), start + lane, i64(0)
                if total != ids.size:
                    o, i, j = locate(i, ids.size, inner)
                slot = i64(ids[np.uint64(i)])
                value = kind(data[np.uint64(o * plane + i * row + j)])
                if 0 <= slot < n:
                    at = (o * n + slot) * inner + j
            at, value = join_runs(at, value, lane)
            if at >= 0:
                owner = i64(-1)
                if caching:
                    line = (at ^ at >> _CACHE_BITS ^ at >> 2 * _CACHE_BITS) & lines - 1
                    owner = owners[line]
                    if owner < 0:
                        owner = cuda.atomic.cas(owners, line, i64(-1), at)
                        owner = at if owner < 0 else owner
                    if owner == at:
                        cuda.atomic.add(sums, line, value)
                if owner != at:
                    commit(out, at, value)
        cuda.syncthreads()
        for line in range(cuda.threadIdx.x, lines, BLOCK):
            if owners[line] >= 0:
                commit(out, owners[line], sums[line])

    return fold_values


def words_of(out: Array, combine: Combine) -> Array:
    """`out` as a `committer` takes it."""
    return out if combine.among is ADD or out.dtype.kind != "f" else out.view(_word(out.dtype))


def fold_atomically(out: Array, items: Items, slots: Slots, combine: Combine) -> None:
    """Add, subtract or take extrema into a flat table of a 32- or 64-bit dtype."""
    m, inner, kind = slots.ids.size, slots.inner, out.dtype.type
    total = slots.outer * m * inner
    if total >= CONTENDED and (inner < _WIDE or out.size <= _CACHE):
        kernel = _value_folder(combine, kind)
    else:
        kernel, total = _row_folder(combine, kind), slots.outer * -(-m // ROWS) * inner
    kernel.cover(total, total, words_of(out, combine), slots.ids, slots.n, inner, *items)


@cuda_kernel
def _find_last(last: Any, ids: Any, started: bool) -> None:
    """Clear the slots in use, and no others; once `started`, give each its last item."""
    for t in range(thread_index(), ids.size, thread_count()):
        i = ids.size - 1 - t  # backwards, so that most items see at once that they have lost
        slot = i64(ids[i])
        if 0 <= slot < last.size:
            if not started:
                last[slot] = 0
            elif last[slot] < i:
                cuda.atomic.max(last, slot, i)


@reads_coded
@cuda_kernel
def _copy_last(
    total: int, out: Any, ids: Any, last: Any, inner: int, data: Any, plane: int, row: int
) -> None:
    for t in range(thread_index(), total, thread_count()):
        o, i, j = locate(t, ids.size, inner)
        slot = i64(ids[i])
        if 0 <= slot < last.size and last[slot] == i:
            out[(o * last.size + slot) * inner + j] = data[o * plane + i * row + j]


def assign(out: Array, items: Items, slots: Slots) -> None:
    """Copy the last item of each slot into a flat table."""
    ids, last = slots.ids, array_module(out).empty(slots.n, np.int64)
    for started in (False, True):
        _find_last.cover(ids.size, last, ids, started)
    total = slots.outer * ids.size * slots.inner
    _copy_last.cover(total, total, out, ids, last, slots.inner, *items)
