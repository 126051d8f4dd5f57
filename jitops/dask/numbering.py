"""From the pieces of the chunks to the numbers that labeling in memory gives.

A piece's *rank* counts the pieces of all chunks that begin before it in C order. Of the pieces of
one region, the one of lowest rank begins the region, and the others are *absorbed*. So a region's
number is that rank, less the absorbed pieces of lower rank.

Ranks come from counts for each row, within each *slab*: the chunks that share their place along the
first axis. Only the pieces on faces meet in one task; the others are never listed.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import kernel, rule
from jitops.dask.seams import Job, Ledger, as_stack, pieces_of
from jitops.regions.labeling.numbering import dtype_for
from jitops.scatter import gather


class Rows(NamedTuple):
    """The rows of one chunk in which pieces begin."""

    ends: np.ndarray  # the last piece that begins in each
    images: np.ndarray
    shifts: np.ndarray  # added to a piece's number, it gives its rank in its image and slab
    area: int

    def locate(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image of each piece, and its rank in that image's part of the slab."""
        rows = np.searchsorted(self.ends, pieces)
        return self.images[rows], self.shifts[rows] + pieces


class Border(NamedTuple):
    """What one slab adds to the joining: the pieces on its chunks' faces."""

    totals: np.ndarray  # of all its pieces, for each image
    ids: np.ndarray  # rising
    images: np.ndarray
    ranks: np.ndarray
    joins: np.ndarray


class Numbers(NamedTuple):
    counts: np.ndarray  # of the regions in each image
    earlier: np.ndarray  # the regions in the images before each
    bases: np.ndarray  # the rank of the first piece, by image and slab
    absorbed: np.ndarray  # their ranks, rising, and then one above all ranks
    targets: np.ndarray  # for each of them, how many regions of the stack begin before its own


def _sums_before(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts, dtype=np.int64).reshape(counts.shape) - counts


def rank_slab(job: Job, images: int, *chunks: Ledger) -> tuple[list[Rows], Border]:
    starts = np.concatenate([chunk.tally.starts for chunk in chunks])
    counts = np.concatenate([np.diff(chunk.tally.ends, prepend=0) for chunk in chunks])
    image_of, totals = starts // math.prod(job.shape), np.zeros(images, np.int64)
    np.add.at(totals, image_of, counts)
    order, lasts = np.argsort(starts, kind="stable"), np.empty(starts.size, np.int64)
    lasts[order] = np.cumsum(counts[order], dtype=np.int64) - 1
    lasts -= _sums_before(totals)[image_of]
    image_of = image_of.astype(np.min_scalar_type(images))
    rows, on_faces, done = [], [], 0
    for tally, first_id, _, border in chunks:
        own = slice(done, done := done + tally.ends.size)
        rows.append(Rows(tally.ends, image_of[own], lasts[own] - tally.ends, tally.area))
        on_faces.append((border + first_id, *rows[-1].locate(border)))
    ids, homes, ranks = map(np.concatenate, zip(*on_faces, strict=True))
    joins = np.concatenate([chunk.joins for chunk in chunks], 1)
    return rows, Border(totals, ids, homes, ranks, joins)


@rule
def _root(parent: Any, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@kernel
def _unite(parent: Any, ranks: Any, ours: Any, theirs: Any) -> None:
    """Join the trees of each pair, under the root of lower rank."""
    for k in range(ours.size):
        a, b = _root(parent, ours[k]), _root(parent, theirs[k])
        if ranks[a] < ranks[b]:
            parent[b] = a
        else:
            parent[a] = b


def join(dtype: np.dtype[Any], *slabs: Border) -> Numbers:
    totals = np.stack([slab.totals for slab in slabs], 1)
    bases = _sums_before(totals)
    ids = np.concatenate([slab.ids for slab in slabs])
    ranks = np.concatenate([bases[slab.images, k] + slab.ranks for k, slab in enumerate(slabs)])
    parent = np.arange(ids.size)
    for slab in slabs:
        _unite(parent, ranks, *np.searchsorted(ids, slab.joins))
    while not np.array_equal(above := parent[parent], parent):
        parent = above
    lost = np.flatnonzero(ranks[parent] != ranks)
    lost = lost[np.argsort(ranks[lost])]
    absorbed, roots = np.append(ranks[lost], totals.sum()), ranks[parent[lost]]
    limits = np.append(bases[:, 0], totals.sum())
    limits -= np.searchsorted(absorbed, limits)
    counts = np.diff(limits)
    dtype_for(int(counts.max()), dtype)  # raises before any chunk is written
    targets = np.append(roots - np.searchsorted(absorbed, roots), 0)
    return Numbers(counts, limits[:-1], bases, absorbed, targets)


def paint(
    chunk: Array, job: Job, dtype: Any, numbers: Numbers, slab: int, all_rows: list[Rows], at: int
) -> Array:
    """The final labels of chunk `at` of a `slab`."""
    xp, rows = array_module(chunk), all_rows[at]
    pieces, count = pieces_of(as_stack(chunk, job), job)
    if (count, int(np.count_nonzero(pieces))) != (rows.ends.max(initial=0), rows.area):
        raise RuntimeError(
            "image must give the same chunks each time it is computed, got one that changed "
            "between the two passes: call .persist() on it, or store it first"
        )
    images, ranks = rows.locate(np.arange(1, count + 1))
    ranks += numbers.bases[images, slab]
    lower = np.searchsorted(numbers.absorbed, ranks)
    regions = np.where(numbers.absorbed[lower] == ranks, numbers.targets[lower], ranks - lower)
    table = np.append(0, regions - numbers.earlier[images] + 1).astype(dtype)
    return gather(xp.asarray(table), pieces, mode="drop").reshape(chunk.shape)
