"""Folding items into a new table, or into an existing one of any layout. Nothing differentiates."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty, filled
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import may_overlap
from jitops._core.arrays.unwidened import is_half, memory_of
from jitops._core.arrays.variants import Variants
from jitops.scatter.kernels import accumulate_cpu, accumulate_cuda
from jitops.scatter.kernels.combine import ADD, ASSIGN, MAX, ON_BOOLEANS, Combine, identity
from jitops.scatter.kernels.take import take
from jitops.scatter.slots import Slots
from jitops.scatter.values import rounded

LARGEST_SCRATCH = 1 << 24  # slots for which assignment on CUDA may keep a word each
_HALF = np.dtype(np.float16)

_fold = Variants(accumulate_cpu.fold)
_fold.defcuda(accumulate_cuda.fold)


def _fold_into(
    table: Array, items: Array, slots: Slots, combine: Combine, start: Any = None
) -> Array:
    """Change and return `table`, which is C-contiguous. A `start` replaces its old values."""
    if not (table.size and slots.ids.size):
        slots.check()
        if start is not None:
            table.fill(start)
        return table
    out = table.ravel()
    if out.dtype.kind == "b":
        out, items, combine = out.view(np.uint8), items.view(np.uint8), ON_BOOLEANS[combine]
    _fold(out, slots.items(items), slots, combine, start)
    return table


def reduce(
    items: Array, slots: Slots, combine: Combine, dtype: Any, start: Any = None, new: Any = empty
) -> Array:
    """A `new` table of `dtype`. Each slot combines `start` (or the identity) with its items."""
    table = new(items, slots.table_shape, dtype)
    if start is None:
        start = 0 if combine is ADD else identity(combine, table.dtype)
    return _fold_into(table, items, slots, combine, start)


def counts(slots: Slots) -> Array:
    """How many items each slot has, shaped to broadcast against the table."""
    one = filled(slots.ids, (), 1, np.int64)
    return reduce(one, slots.alone(), ADD, np.int64).reshape(slots.dims + (1,) * len(slots.after))


def last_items(slots: Slots) -> Array:
    """For each slot, flattened, the position of its last item, or -1."""
    positions = array_module(slots.ids).arange(slots.ids.size)
    return reduce(positions, slots.alone(), MAX, np.int64, -1)


def fold_copy(table: Array, items: Array, slots: Slots, combine: Combine) -> Array:
    """A copy of `table` with `items`, which have its dtype, combined into it."""
    if is_half(table):
        fold_in_place(out := table.on(table.bits.copy(), "changed"), items, slots, combine)
        return out
    if (
        combine is ASSIGN
        and slots.inner >= accumulate_cpu.WIDE
        and items.size > accumulate_cpu.CACHED
        and items.shape == slots.items_shape
    ):
        # Each slot fetches its last item or its old value, so that no row is moved in vain.
        sources = slots.redirected(last_items(slots), slots.shape, slots.dims)
        return take(items, sources, own=table)
    return _fold_into(table.copy(), items, slots, combine)


def compact(slots: Slots) -> tuple[Array, Array]:
    """The ids, with 0 for a dropped one, and a number below their count that equal ids share."""
    ids = np.where(slots.valid(), slots.ids, 0)
    return ids, np.searchsorted(np.sort(ids), ids)


def _fold_through_copy(table: Array, items: Array, slots: Slots, combine: Combine) -> None:
    """Work on a dense copy of the slots in use. Duplicates then all write back the same row."""
    ids, numbers = compact(slots)
    part = table[slots.key(np.sort(ids))].astype(items.dtype, order="C", copy=False)
    renumbered = slots.redirected(np.where(slots.valid(), numbers, -1), ids.shape)
    _fold_into(part, items, renumbered, combine)
    table, part = memory_of(table), memory_of(part)
    table[slots.key(ids)] = rounded(part.take(numbers, len(slots.before)), table.dtype)


@Variants
def _costs_table(table: Array, slots: Slots, combine: Combine) -> bool:
    """Whether folding a few items directly would take scratch for every slot."""
    return False


@_costs_table.defcuda
def _costs_table_cuda(table: Array, slots: Slots, combine: Combine) -> bool:
    if combine is ASSIGN:
        return slots.n > max(LARGEST_SCRATCH, slots.ids.size)
    return is_half(table) and slots.n > slots.ids.size


def fold_in_place(table: Array, items: Array, slots: Slots, combine: Combine) -> None:
    """Combine `items` into `table`, in time that depends on the items alone."""
    slots.check()
    if not (table.size and slots.ids.size):
        return
    if may_overlap(memory_of(table), memory_of(items)):
        items = items.copy()
    if may_overlap(memory_of(table), slots.ids):
        slots = slots.redirected(slots.ids.copy())
    if (
        table.flags.c_contiguous
        and table.dtype == items.dtype != _HALF
        and not _costs_table(table, slots, combine)
    ):
        _fold_into(table, items, slots, combine)
    else:
        _fold_through_copy(table, items, slots, combine)
