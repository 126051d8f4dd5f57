"""The clustering step of weighted box fusion, on both devices and in float64.

The boxes come sorted by class and then by weight. `merits` has the weight and the score of each.
The clusters of a class are written from that class's first row on, so that classes are independent.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import WARP, cuda, cuda_kernel
from jitops._core.rules.scalar import lowest_bit, rounded_product
from jitops._core.rules.warp import power_of_two, team_reducer
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.formulas.upright import corners, iou
from jitops.boxes.suppression.kernels.criterion import better, cores_meet
from jitops.boxes.suppression.kernels.simd_cpu import LANES, at_most

# A cluster's columns after its box: its members' total weight, number, first row and best score.
WEIGHT, MEMBERS, LEADER, BEST, COLUMNS = range(4, 9)
THREADS = 128
VISITS = 1 << 20  # the most clusters that a thread visits in a launch, which a watchdog may end
_MOST_BLOCKS = 4096
_block_best = team_reducer(better, pairs=True)


@rule
def _box(table: Any, row: int) -> Any:
    return table[u64(row), 0], table[u64(row), 1], table[u64(row), 2], table[u64(row), 3]


@rule
def _join(clusters: Any, k: int, box: Any, merits: Any, row: int) -> None:
    """Add a box to cluster `k`. A running mean leaves a lone or a repeated box exactly as it is."""
    weight, clusters[k, BEST] = merits[row, 0], max(clusters[k, BEST], merits[row, 1])
    clusters[k, WEIGHT] += weight
    clusters[k, MEMBERS] += 1
    first = clusters[k, MEMBERS] == 1
    if first:
        clusters[k, LEADER] = row
    share = weight / clusters[k, WEIGHT]
    for c in range(4):
        step = rounded_product(share, box[c] - clusters[k, c])
        clusters[k, c] = box[c] if first else clusters[k, c] + step


@kernel
def _cluster_cpu(
    boxes: Any, merits: Any, starts: Any, threshold: float, clusters: Any, bounds: Any
) -> None:
    """`bounds` repeats the clusters' boxes in runs of 16, upper ends negated, for `at_most`."""
    for label in range(len(starts) - 1):
        start, count = starts[label], 0
        for row in range(start, starts[label + 1]):
            box = corners(_box(boxes, row))
            best, chosen = threshold, count
            for run in range(0, count, LANES):
                hits = at_most(bounds, 4 * run, (box[2], box[3], -box[0], -box[1]))
                hits &= (1 << min(count - run, LANES)) - 1
                while hits:
                    k = run + lowest_bit(hits)
                    hits &= hits - 1
                    value = iou(_box(clusters, start + k), box, 0.0)
                    if value > best:
                        best, chosen = value, k
            _join(clusters, start + chosen, box, merits, row)
            count = max(count, chosen + 1)
            for c in range(4):
                end = clusters[start + chosen, c]
                bounds[(chosen // LANES * 4 + c) * LANES + chosen % LANES] = end if c < 2 else -end


@cuda_kernel
def _cluster_cuda(
    boxes: Any, merits: Any, starts: Any, threshold: float, clusters: Any, ends: Any, span: Any
) -> None:
    """A block takes a class, and its threads share the search for each box's cluster.

    It adds the `span` of its class's rows. `ends` has the end of each class's clusters so far.
    """
    for label in range(i64(cuda.blockIdx.x), len(starts) - 1, i64(cuda.gridDim.x)):
        end = ends[label] if span[0] else starts[label]
        for row in range(starts[label] + span[0], min(starts[label] + span[1], starts[label + 1])):
            box = corners(_box(boxes, row))
            best, chosen = threshold, end
            for k in range(starts[label] + cuda.threadIdx.x, end, i64(cuda.blockDim.x)):
                if cores_meet(_box(clusters, k), box):
                    value = iou(_box(clusters, k), box, 0.0)
                    if value > best:
                        best, chosen = value, k
            best, chosen = _block_best((best, chosen), i64(cuda.blockDim.x))
            if cuda.threadIdx.x == 0:
                _join(clusters, chosen, box, merits, row)
            end = max(end, chosen + 1)
            cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            ends[label] = end


@Variants
def cluster(boxes: Array, merits: Array, starts: Array, threshold: float, clusters: Array) -> None:
    """Fill `clusters`, a row of zeros for each box. Class i is ``starts[i]:starts[i + 1]``."""
    bounds = np.zeros(4 * (len(boxes) + LANES))
    _cluster_cpu(boxes, merits, starts, threshold, clusters, bounds)


@cluster.defcuda
def _cluster_on_cuda(
    boxes: Array, merits: Array, starts: Array, threshold: float, clusters: Array
) -> None:
    blocks = min(len(starts) - 1, _MOST_BLOCKS)
    threads = min(THREADS, max(WARP, power_of_two(len(boxes))))
    args = (
        boxes,
        merits,
        starts,
        threshold,
        clusters,
        array_module(boxes).empty(len(starts), np.int64),
    )
    rows = max(1, VISITS // -(-len(boxes) // threads))
    for first in range(0, len(boxes), rows):
        _cluster_cuda.launch(blocks, threads, *args, (first, first + rows))
