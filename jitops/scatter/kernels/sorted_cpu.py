"""Reducing sorted ids on the CPU: each run of one id is a whole segment, so no table is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.jit.compile import Kernel, kernel
from jitops._core.jit.threads import GRAIN
from jitops.scatter.slots import Slots

u64 = np.uint64
_SAMPLES = 64


def seems_sorted(slots: Slots) -> bool:
    """Whether a `walker` is worth trying. A smaller job is left to what a plan can replay."""
    ids = slots.ids
    if slots.outer > 1 or ids.size * slots.inner < 2 * GRAIN:
        return False
    sample = ids[:: max(1, ids.size // _SAMPLES)]
    return bool((sample[:-1] <= sample[1:]).all() and 0 <= ids[0] <= ids[-1] < slots.n)


def walker(reduce_run: Callable[..., None], kind: Any, width: int) -> Kernel:
    """A kernel over the items, which gives up and returns True at an id out of order or range.

    ``reduce_run(row, scratch, data, first, stop, inner, *ending)`` fills a segment's `row`, with
    `width` rows of `kind` for scratch. The last of `ending` is what an empty segment holds.
    """

    @kernel(allocates=True)
    def walk(lo: int, hi: int, out: Array, ids: Any, n: int, inner: int, *args: Any) -> bool:
        scratch, first = np.empty(1 + width * inner, kind), lo
        previous = np.int64(ids[lo - 1]) if lo else np.int64(-1)
        if lo and not 0 <= previous < n:
            return True
        while lo and first < hi and ids[u64(first)] == ids[lo - 1]:  # that run is another task's
            first += 1
        while first < hi:
            slot, stop = np.int64(ids[u64(first)]), first + 1
            if not previous < slot < n:
                return True
            while stop < ids.size and ids[u64(stop)] == ids[u64(first)]:
                stop += 1
            for at in range((previous + 1) * inner, slot * inner):
                out[u64(at)] = args[-1]
            reduce_run(out[slot * inner :], scratch, args[0], first, stop, inner, *args[1:])
            previous, first = slot, stop
        if hi == ids.size:
            out[(previous + 1) * inner :] = args[-1]
        return False

    return walk
