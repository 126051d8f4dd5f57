"""Folding items into a table on CUDA: by atomics where they will do, else in sorted order.

The sorted fold gives the same bits on every run. A thread joins the runs of one id in a chunk of
the sorted items. Its first and last run may go on in other chunks, so they become the items of
another, much smaller round. Every slot is thus written once, however skewed the ids are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.unwidened import is_half
from jitops._core.jit.cuda import CudaKernel, cuda_kernel
from jitops._core.loops.index import Each
from jitops._core.rules.warp import thread_count, thread_index
from jitops.scatter.kernels.atomic_cuda import assign, fold_atomically
from jitops.scatter.kernels.combine import ASSIGN, MUL, Combine, accumulator, identity
from jitops.scatter.slots import Items, Slots, locate

CHUNK = 32  # at least 4, or a round would not shrink the items


@functools.cache
def _run_folder(combine: Combine, dtype: np.dtype[Any]) -> CudaKernel:
    apply, merge = combine.apply, combine.among.apply
    wide, neutral = dtype.type, identity(combine, dtype)

    @cuda_kernel
    def fold_runs(
        out: Any, keys: Any, order: Any, data: Any, next_keys: Any, next_data: Any, sizes: Any
    ) -> None:
        outer, n, inner, plane, row, length, permuted = sizes
        chunks = next_keys.size // 2
        for t in range(thread_index(), outer * chunks * inner, thread_count()):
            o, chunk, j = locate(t, chunks, inner)
            carry = 2 * (o * chunks + chunk) * inner + j
            key, run, is_first = keys[chunk * length], neutral, chunks > 1
            for p in range(chunk * length, min((chunk + 1) * length, keys.size)):
                value = wide(data[o * plane + (order[p] if permuted else p) * row + j])
                if keys[p] != key:
                    if is_first:
                        next_data[carry], is_first = run, False
                    else:
                        at = (o * n + np.int64(key)) * inner + j
                        out[at] = apply(wide(out[at]), run)
                    key, run = keys[p], neutral
                run = wide(merge(run, value))
            if is_first:
                next_data[carry], run = run, neutral
            next_data[carry + inner] = run
            if o == 0 and j == 0:
                next_keys[2 * chunk], next_keys[2 * chunk + 1] = keys[chunk * length], key
            if chunks == 1 and key < n:  # dropped items have the key n, so they are the last run
                at = (o * n + np.int64(key)) * inner + j
                out[at] = apply(wide(out[at]), run)

    return fold_runs


def sorted_ids(slots: Slots) -> tuple[Array, Array]:
    """The ids in order, with n for each dropped one, and the items in that order."""
    if slots.ordering is None:
        # A radix sort takes time in the width of its keys.
        dtype = np.int64 if slots.n >= 2**31 else np.int32 if slots.n >= 2**16 else np.uint16
        keys = np.where(slots.valid(), slots.ids, slots.n).astype(dtype, copy=False)
        order = np.argsort(keys, kind="stable")
        slots.ordering = keys[order], order
    return slots.ordering


def _fold_in_order(out: Array, items: Items, slots: Slots, combine: Combine) -> None:
    xp, wide = array_module(out), accumulator(combine, out.dtype)
    (keys, order), outer, inner = sorted_ids(slots), slots.outer, slots.inner
    (data, plane, row), chunks = items, 0
    while chunks != 1:
        permuted, chunks = int(chunks == 0), -(-keys.size // CHUNK)
        total = outer * chunks * inner
        next_keys, next_data = xp.empty(2 * chunks, keys.dtype), xp.empty(2 * total, wide)
        sizes = (outer, slots.n, inner, plane, row, CHUNK, permuted)
        _run_folder(combine, wide).cover(total, out, keys, order, data, next_keys, next_data, sizes)
        keys, data, plane, row = next_keys, next_data, 2 * chunks * inner, inner


@Each
def _copy(at: Any, out: Any, values: Any) -> None:
    out[at] = values[at]


@contextlib.contextmanager
def totals_for(out: Array, is_read: bool) -> Iterator[Array]:
    """The flat `out`, or if that has half precision, float32 totals that are rounded into it."""
    totals = array_module(out).empty(out.size, out.dtype) if is_half(out) else out
    if is_read and totals is not out:
        _copy.run(out.size, 1, totals, out)
    yield totals
    if totals is not out:
        _copy.run(out.size, 1, out, totals)


def fold(out: Array, items: Items, slots: Slots, combine: Combine, start: Any) -> None:
    """Like `fold_cpu.fold`."""
    slots.check()
    if is_half(out) and combine is not ASSIGN:
        with totals_for(out, start is None) as totals:
            fold(totals, items, slots, combine, start)
        return
    if start is not None:
        out.fill(start)
    if combine is ASSIGN:
        assign(out, items, slots)
    elif combine.among is MUL or (slots.deterministic and out.dtype.kind == "f"):
        _fold_in_order(out, items, slots, combine)
    elif out.itemsize >= 4:
        fold_atomically(out, items, slots, combine)
    elif slots.n <= slots.ids.size:  # there are no narrower atomics, but a wide copy is cheap
        widened = out.astype(np.int32)
        fold_atomically(widened, items, slots, combine)
        out[...] = widened
    else:
        _fold_in_order(out, items, slots, combine)
