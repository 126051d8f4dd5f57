"""Picks the boxes that take part and puts them in order, best score first, on the CPU.

A score and its index are packed into one integer, because NumPy sorts those with vector
instructions, many times faster than it finds a stable order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.sorting import best_first
from jitops._core.arrays.unwidened import in_full
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import run_parts, threads_for
from jitops._core.rules.scalar import lowest_bit
from jitops.boxes.formulas.steps import u64
from jitops.boxes.suppression.kernels.criterion import holds_nan
from jitops.boxes.suppression.kernels.simd_cpu import ALL_LANES, LANES, at_most

_INT64 = np.dtype(np.int64)
_SORT_COST = 6  # of a key, in simple operations
_SPARE_BITS = 29  # at the low end of a float32 widened to float64


@rule
def _key(score: Any, index: int, mask: int) -> Any:
    bits = np.float64(0.0 - score).view(np.int64)  # the subtraction also merges the two zeros
    return (bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF)) & ~mask | index


@rule
def _any_nan(values: Any) -> bool:
    found = np.int32(0)
    for i in range(len(values)):
        found = np.int32(found | np.int32(values[i] != values[i]))
    return bool(found != 0)


@kernel
def _pack(
    boxes: Any,
    width: int,
    scores: Any,
    threshold: Any,
    sharing: int,
    rows: int,
    mask: int,
    keys: Any,
) -> tuple[int, int]:
    """Write each candidate's key; return their number, and the first with a NaN or else -1.

    A NaN `threshold` admits everything. `sharing` scores belong to one box. If `rows` is not 0,
    `scores` is the transpose of a matrix with that many rows.
    """
    n, count, bad = len(scores), 0, -1
    threshold, filtered = scores.dtype.type(threshold), threshold == threshold
    if not (filtered or rows or _any_nan(scores) or _any_nan(boxes)):
        for index in range(n):
            keys[index] = _key(scores[index], index, mask)
        return n, bad
    for start in range(0, n, LANES):
        if start + LANES <= n:
            todo = at_most(scores, start, (threshold,)) ^ ALL_LANES
        else:
            todo = (1 << (n - start)) - 1
        while todo:
            index = start + lowest_bit(todo)
            todo &= todo - 1
            score = scores[u64(index)]
            if filtered and not score > threshold:
                continue
            if rows:
                index = index % rows * (n // rows) + index // rows
            if (score != score) | holds_nan(
                boxes, index if sharing == 1 else index // sharing, width
            ):
                bad = index if bad < 0 else min(bad, index)
                continue
            keys[u64(count)] = _key(score, index, mask)
            count += 1
    return count, bad


@kernel
def _unpack(keys: Any, mask: int) -> bool:
    """Leave only the indices; return whether two scores were equal in the bits that were kept."""
    tied = False
    for i in range(len(keys) - 1):
        tied |= (keys[u64(i)] ^ keys[u64(i + 1)]) & ~mask == 0
    for i in range(len(keys)):
        keys[i] &= mask
    return tied


def sort_keys(keys: Array) -> None:
    """Sort in place. Each split at the median, which is cheap, gives work to another thread."""
    threads = threads_for(len(keys) * _SORT_COST)
    if threads == 1:
        keys.sort()
        return
    pieces = [keys]
    while 2 * len(pieces) <= min(threads, len(keys)):
        run_parts(lambda k: pieces[k].partition(len(pieces[k]) // 2), len(pieces))
        pieces[:] = [half for x in pieces for half in (x[: len(x) // 2], x[len(x) // 2 :])]
    run_parts(lambda k: pieces[k].sort(), len(pieces))


def rank(boxes: Array, scores: Array, threshold: float) -> tuple[Array, int]:
    """The flat indices of the scores that take part, in order, and the first with a NaN or -1.

    `boxes` is dense, with a row for each score or for each row of a matrix of `scores`. A vector
    of scores is dense too.
    """
    n, flat, rows, sharing = scores.size, scores, 0, 1
    if scores.ndim == 2:
        # Detectors put the class axis first, and reading that in place saves most of the time.
        rows = len(scores) if scores.strides[0] < scores.strides[1] else 0
        flat, sharing = dense(scores.T if rows else scores).ravel(), n // len(boxes)
    bits, keys = n.bit_length(), np.empty(n, _INT64)
    mask = (1 << bits) - 1
    count, bad = _pack(boxes.ravel(), boxes.shape[1], flat, threshold, sharing, rows, mask, keys)
    order = keys if count == n else keys[:count]
    sort_keys(order)
    if _unpack(order, mask) and (scores.itemsize == 8 or bits > _SPARE_BITS):
        order = order[best_first(in_full(scores[np.unravel_index(order, scores.shape)]))]
    return order, bad
