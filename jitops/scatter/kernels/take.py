"""Reading items from a table, on both devices, optionally through a rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.jit.coded import is_coded, reads_coded, takes_coded
from jitops._core.jit.compile import Kernel, kernel, rule, variant
from jitops._core.jit.cuda import CudaKernel, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.rules import streaming
from jitops._core.rules.prefetch import AHEAD, LINE, prefetch_row
from jitops._core.rules.streaming import address, drain, stream
from jitops._core.rules.warp import thread_count, thread_index
from jitops.scatter.kernels.atomic_cuda import ROWS
from jitops.scatter.slots import Slots, locate

Rule = Callable[[Any, Any], Any]
u64 = np.uint64
i64: Any = np.int64

_TILE = 2048  # elements gathered before a rule runs over them, in vector registers
_SHORT = 8
_NEAR_BYTES = 1 << 19  # of a table whose rows arrive soon enough unasked
_AS_BITS: dict[Any, Any] = {np.dtype(np.bool_): np.uint8, np.dtype(np.float16): np.uint16}


@rule
def _as_found(found: Any, own: Any) -> Any:
    return found


@rule
def _copy_row(out: Any, at: Any, table: Any, source: Any, length: Any) -> None:
    if length < _SHORT:
        for j in range(u64(_SHORT - 1)):  # unrolled: setting up a loop would take longer
            if j < length:
                out[at + j] = table[source + j]
    else:
        for j in range(length):
            out[at + j] = table[source + j]


@rule
def _stream_row(out: Any, at: Any, table: Any, source: Any, length: Any) -> None:
    stream(out, i64(at), address(table, source), i64(length))


@variant(_stream_row, "cpu")
def _converting(out: Any, at: Any, table: Any, source: Any, length: Any) -> Any:
    return _copy_row if is_coded(out) or is_coded(table) else None


@functools.cache
def _cpu_taker(finish: Rule, keep_own: bool, scalar: bool, streams: bool) -> Kernel:
    """With `streams`, rows bypass the caches on their way out."""
    plain, move_row = finish is _as_found, _stream_row if streams else _copy_row

    @kernel
    def take_items(
        lo: int, hi: int, out: Any, own: Any, table: Any, ids: Any, n: int, inner: int, fill: Any
    ) -> int:
        missed, is_far = 0, n * inner * table.itemsize > _NEAR_BYTES
        while lo < hi:
            o, first = divmod(lo, ids.size)
            count = min(ids.size - first, hi - lo, _TILE // inner + 1)
            if scalar:
                for k in range(count):
                    slot, at = u64(np.int64(ids[u64(first + k)])), u64(lo + k)
                    if slot < u64(n):
                        out[at] = table[u64(o * n) + slot]
                    else:
                        out[at] = own[at] if keep_own else fill
                        missed += 1
            else:
                for k in range(count):
                    if is_far and first + k + AHEAD < ids.size:
                        prefetch_row(table, (o * n + ids[u64(first + k + AHEAD)]) * inner, inner)
                    slot, at = u64(np.int64(ids[u64(first + k)])), u64((lo + k) * inner)
                    if slot < u64(n):
                        source = (u64(o * n) + slot) * u64(inner)
                        move_row(out, at, table, source, u64(inner))
                    else:
                        for j in range(u64(inner)):
                            out[at + j] = own[at + j] if keep_own else fill
                        missed += 1
            if not plain:
                for q in range(u64(lo * inner), u64((lo + count) * inner)):
                    out[q] = finish(out[q], own[q])
            lo += count
        if streams:
            drain()
        return missed

    return takes_coded(take_items) if plain else reads_coded(take_items)


@functools.cache
def _cuda_taker(finish: Rule, keep_own: bool, kind: Any) -> CudaKernel:
    plain = finish is _as_found

    @takes_coded
    @cuda_kernel
    def take_items(
        total: int, out: Any, own: Any, table: Any, ids: Any, n: int, inner: int, fill: Any
    ) -> None:
        """A thread takes one column of `ROWS` items, so far apart that each load is coalesced."""
        found, apart = cuda.local.array(ROWS, kind), (ids.size + ROWS - 1) // ROWS
        for t in range(thread_index(), total, thread_count()):
            o, first, j = locate(t, apart, inner)
            for r in range(ROWS):
                i = min(first + r * apart, ids.size - 1)
                slot = np.int64(ids[u64(i)])
                if 0 <= slot < n:
                    found[r] = table[u64((o * n + slot) * inner + j)]
                else:
                    found[r] = own[u64((o * ids.size + i) * inner + j)] if keep_own else fill
            for r in range(ROWS):
                if first + r * apart < ids.size:
                    at = u64((o * ids.size + first + r * apart) * inner + j)
                    out[at] = found[r] if plain else finish(found[r], own[at])

    return take_items


@Variants
def _take(
    out: Array, own: Array, table: Array, slots: Slots, fill: Any, finish: Rule, keep_own: bool
) -> None:
    arguments = (out, own, table, slots.ids, slots.n, slots.inner, fill)
    rows = slots.outer * slots.ids.size
    streams = (
        out.nbytes >= streaming.STREAM_BYTES
        and slots.inner * out.itemsize >= 2 * LINE
        and out.itemsize >= 4
        and finish is _as_found
    )
    loop = _cpu_taker(finish, keep_own, slots.inner == 1, streams)
    slots.report(run_ranges(loop, rows, out.size, *arguments))


@_take.defcuda
def _take_cuda(
    out: Array, own: Array, table: Array, slots: Slots, fill: Any, finish: Rule, keep_own: bool
) -> None:
    slots.check()
    total = slots.outer * -(-slots.ids.size // ROWS) * slots.inner
    _cuda_taker(finish, keep_own, out.dtype.type).cover(
        total, total, out, own, table, slots.ids, slots.n, slots.inner, fill
    )


def _needed_part(table: Array, slots: Slots) -> tuple[Array, Slots]:
    """Only the slots in use, so that a few items never cost a copy of a whole strided table."""
    slots.check()
    valid = slots.valid()
    part = table[slots.key(np.where(valid, slots.ids, 0))]
    positions = array_module(table).arange(valid.size)
    return part, slots.redirected(np.where(valid, positions, -1), valid.shape)


def take(
    table: Array, slots: Slots, fill: Any = None, own: Array = None, finish: Rule = _as_found
) -> Array:
    """``finish(found, own)`` for each item, where `found` is in the item's slot.

    `own` is shaped like the items. An item with no slot finds `fill`, a scalar of the table's
    dtype, or if that is None its own value.
    """
    dtype = table.dtype if table.dtype.isnative else table.dtype.newbyteorder()
    result = empty(table, slots.items_shape, dtype)
    if not (result.size and table.size):
        slots.check()
        result[...] = own if fill is None else fill
        return result
    is_dense = (
        table.flags.c_contiguous and dtype is table.dtype and getattr(table.flags, "aligned", 1)
    )
    if not is_dense and slots.ids.size < slots.n:
        table, slots = _needed_part(table, slots)
    keep_own, fill = fill is None, table.dtype.type(0) if fill is None else fill
    out, table = result.ravel(), dense(table, dtype).ravel()
    own = table if own is None else dense(own).ravel()
    if (bits := _AS_BITS.get(out.dtype)) is not None:
        out, own, table, fill = out.view(bits), own.view(bits), table.view(bits), fill.view(bits)
    _take(out, own, table, slots, fill, finish, keep_own)
    return result
