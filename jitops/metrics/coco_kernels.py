"""The two steps of COCO's evaluation, on the host: matching in an image, and a class's curves.

A detection's *verdict* at one IoU threshold has two bits for each range of areas: whether it is a
hit, and whether it is a miss. With neither it is ignored.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.jit.compile import kernel, rule

i64: Any = np.int64
u64: Any = np.uint64
RANGES = 4  # all, small, medium, large
_LEAST, _MOST = (0.0, 0.0, 32.0**2, 96.0**2), (1e10, 32.0**2, 96.0**2, 1e10)
_HIT, _MISS = 1, 1 << RANGES


@rule
def _ranges_of(area: float) -> int:
    """A bit for each range that holds `area`. The ends belong to both sides."""
    bits = 0
    for k in range(RANGES):
        bits |= i64(_LEAST[k] <= area <= _MOST[k]) << k
    return bits


@rule
def _placed(boxes: Any, row: int) -> Any:
    """COCO's ``(x, y, w, h)``, from which an IoU rounds as it does in pycocotools."""
    a, b, c, d = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    return min(a, c), min(b, d), abs(c - a), abs(d - b)


@rule
def _overlap(found: Any, true: Any, crowd: bool) -> float:
    width = min(found[0] + found[2], true[0] + true[2]) - max(found[0], true[0])
    height = min(found[1] + found[3], true[1] + true[3]) - max(found[1], true[1])
    if width <= 0 or height <= 0:
        return 0.0
    shared, area = width * height, found[2] * found[3]
    return shared / (area if crowd else area + true[2] * true[3] - shared)


@rule
def _all_finite(boxes: Any) -> bool:
    fine = True
    for row in range(len(boxes)):
        for k in range(4):
            fine &= abs(boxes[row, k]) < math.inf
    return fine


@kernel(allocates=True)
def judge(found: Any, true: Any, thresholds: Any, limit: int, out: Any) -> bool:
    """Match one image's detections, taken in `order`; return whether its numbers are all usable.

    It gives each detection its rank in its class and its verdicts, and each true box the ranges
    in which it counts. `crowd` and `areas` may be empty.
    """
    (boxes, scores, classes, order), (true_boxes, true_classes, crowd, areas) = found, true
    ranks, verdicts, counted = out
    if not (_all_finite(boxes) and _all_finite(true_boxes)):
        return False
    for g in range(len(true_boxes)):
        box = _placed(true_boxes, g)
        area = areas[g] if len(areas) else box[2] * box[3]
        if not area >= 0:
            return False
        counted[g] = 0 if len(crowd) and crowd[g] else _ranges_of(area)
    taken = np.zeros((len(true_boxes), len(thresholds)), np.uint8)  # a bit for each range
    near, overlaps = np.empty(len(true_boxes), np.int64), np.empty(len(true_boxes))
    slots = 4
    while slots < 2 * len(boxes):
        slots *= 2
    seen = np.full(slots, -1)  # a hash table of each class's latest detection
    lowest = thresholds.min()
    for d in order:
        if scores[d] != scores[d]:
            return False
        slot = i64(u64(classes[d]) * u64(0x9E3779B97F4A7C15) >> u64(32)) & slots - 1
        while seen[slot] >= 0 and classes[seen[slot]] != classes[d]:
            slot = slot + 1 & slots - 1
        ranks[d] = ranks[seen[slot]] + 1 if seen[slot] >= 0 else 0
        seen[slot], box, count = d, _placed(boxes, d), 0
        for g in range(len(true_boxes) if ranks[d] < limit else 0):
            if true_classes[g] == classes[d]:
                value = _overlap(box, _placed(true_boxes, g), len(crowd) > 0 and crowd[g])
                if value >= lowest:
                    near[count], overlaps[count], count = g, value, count + 1
        misses = _MISS * _ranges_of(box[2] * box[3]) if ranks[d] < limit else 0
        for t in range(len(thresholds)):
            verdict = misses
            for k in range(RANGES if count else 0):
                # One that counts beats one that does not; then the higher IoU, then the later.
                chosen, best = -1, (0, thresholds[t])
                for i in range(count):
                    g, merit = near[i], (counted[near[i]] >> k & 1, overlaps[i])
                    if not taken[g, t] >> k & 1 and overlaps[i] >= thresholds[t] and merit >= best:
                        chosen, best = g, merit
                if chosen >= 0:
                    verdict = verdict & ~(_MISS << k) | best[0] * _HIT << k
                    if not (len(crowd) and crowd[chosen]):
                        taken[chosen, t] |= 1 << k
            verdicts[d, t] = verdict
    return True


@kernel(allocates=True)
def trace_curves(lo: int, hi: int, ranked: Any, totals: Any, options: Any, out: Any) -> None:
    """For the classes from `lo` to `hi`, each range and each threshold: the AP and the recalls.

    Class c has the detections from ``starts[c]`` to ``starts[c + 1]``, best first, and
    ``totals[c]`` true boxes in each range. Precision peaks at hits, so only those are noted.
    """
    (starts, ranks, verdicts), (limits, levels), (precision, recall) = ranked, options, out
    for c in range(lo, hi):
        own_ranks, size = ranks[starts[c] : starts[c + 1]], starts[c + 1] - starts[c]
        places, misses_before = np.empty(size + 1, np.int64), np.empty(size + 1, np.int64)
        for k in range(RANGES):
            for t in range(len(verdicts) if totals[c, k] else 0):
                own, hits, misses = verdicts[t, starts[c] : starts[c + 1]], 0, 0
                for d in range(size):
                    verdict = i64(own[u64(d)]) >> k
                    if verdict & _HIT:
                        places[u64(hits)], misses_before[u64(hits)] = d, misses
                        hits += 1
                    misses += verdict >> RANGES & 1
                for m in range(len(limits)):
                    found = 0
                    for h in range(hits):
                        found += own_ranks[places[h]] < limits[m]
                    recall[c, k, t, m] = found / totals[c, k]
                peak = total = 0.0
                for level in levels[::-1]:
                    while hits and hits / totals[c, k] >= level:
                        peak, hits = max(peak, hits / (hits + misses_before[hits - 1])), hits - 1
                    total += peak
                precision[c, k, t] = total / len(levels)
