"""Calls that compile the family's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import scatter
from jitops._core.jit.threads import GRAIN


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    # Few items into many slots and many into few, as values and as rows: each has its own kernel.
    sizes = (8, 4, 1), (8192, 4, 1), (8, 2 * GRAIN, 1), (8, GRAIN // 4, 8), (8192, GRAIN // 4, 8)
    for slots, items, width in (*sizes, (8, 4, 8)):
        table, data = put(np.ones((slots, width), dtype)), put(np.ones((items, width), dtype))
        ids = put(np.arange(items) % slots)
        scatter.gather(table, ids)
        for name in scatter.__all__:
            if name.startswith("scatter"):
                getattr(scatter, name)(table, ids, data)
            elif name.startswith("segment"):
                getattr(scatter, name)(data, ids, slots)
        scatter.scatter_add(table, ids, data, inplace=True, deterministic=True)
    scatter.segment_sum(data, ids)  # which looks for the largest id
    scatter.propagate(table, ids, ids, slots)
