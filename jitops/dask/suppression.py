"""Greedy non-maximum suppression of detections that come in tiles.

A box's fate depends only on the boxes that it is linked to by a chain of overlaps. So a group of
tiles can settle every box whose chains stay clear of the other tiles. The rest go up a tree, to
ever larger groups; the last has no others, and settles them all.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from jitops import boxes as in_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.sorting import best_first
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops.boxes.arguments import as_ndim, dense_floats, nan_error, one_per_box, rounded
from jitops.dask.arguments import as_inputs, block_at, blocks, chunked, lazy_op, meta_like, on_host
from jitops.dask.graph import Graph

_MARGIN = 1e-3  # of an overlap: far more than rounding can move it
_LONGEST_CHAIN = 32  # links followed before a group leaves all its boxes to the next
_PAIRS = 1 << 20  # compared at a time


class Options(NamedTuple):
    iou_threshold: float
    max_output: int | None
    inclusive: bool
    offset: int
    metric: str
    ndim: int


class Group(NamedTuple):
    """What is known of the tiles from `first` to `last`."""

    first: int
    last: int
    boxes: Array  # the unsettled ones, by rising row
    scores: Array
    rows: Array
    kept_scores: Array  # of the settled boxes that are kept, in any order
    kept_rows: Array


@op(boxes=Role.CONSTANT, scores=Role.CONSTANT, nullable=("scores",), narrow=None)
def _candidates(boxes: Array, scores: Array, tile: int, start: int, floor: float | None) -> Group:
    xp, boxes = array_module(boxes), dense_floats(boxes)
    scores = xp.zeros(len(boxes), boxes.dtype) if scores is None else dense_floats(scores)
    rows = xp.arange(len(boxes), dtype=np.int64)
    if floor is not None:
        rows = rows[scores > rounded(floor, scores.dtype)]
    boxes, scores, rows = boxes[rows], scores[rows], rows + start
    if (bad := rows[np.isnan(boxes).any(1) | np.isnan(scores)]).size:
        raise nan_error(f"row {int(bad[0])}")
    return Group(tile, tile, boxes, scores, rows, scores[:0], rows[:0])


def _halves(rows: Array) -> tuple[Array, Array]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def _bounds(boxes: Array) -> Array:
    """Rows of the low and then the high coordinates of each box, in float64."""
    a, b = _halves(boxes.T)
    return np.concatenate([np.minimum(a, b), np.maximum(a, b)]).astype(np.float64, order="C")


def _hull(bounds: Array) -> Array:
    lows, highs = _halves(bounds)
    return np.concatenate([lows.min(1), highs.max(1)])


def _touch(a: Array, b: Array, offset: int) -> Array:
    """Whether bounds may share some area. The NaN of two infinities counts as yes."""
    ndim = len(a) // 2
    gaps = (x[k] - y[ndim + k] > offset for x, y in ((a, b), (b, a)) for k in range(ndim))
    return ~functools.reduce(operator.or_, gaps)


def _tile_hull(tile: Group) -> np.ndarray:
    count, width = tile.boxes.shape
    return on_host(_hull(_bounds(tile.boxes))) if count else np.full(width, math.nan)


def _columns(*hulls: np.ndarray) -> np.ndarray:
    return np.stack(hulls, 1)


def _exposed(bounds: Array, others: np.ndarray, options: Options) -> Array:
    """Whether each box may overlap one of the tiles whose hulls are `others`."""
    xp, count = array_module(bounds), bounds.shape[1]
    others = others[:, ~np.isnan(others[0])]
    if options.inclusive and options.iou_threshold < _MARGIN:  # an overlap of 0 may be enough
        return xp.full(count, others.size > 0)
    exposed = xp.zeros(count, np.bool_)
    if count:
        near = xp.asarray(others[:, _touch(others, on_host(_hull(bounds)), options.offset)])
        for at in range(0, near.shape[1], step := max(_PAIRS // count, 1)):
            exposed |= _touch(bounds, near[:, at : at + step, None], options.offset).any(0)
    return exposed


def _overlapped(boxes: Array, bounds: Array, rows: Array, by: Array, options: Options) -> Array:
    """Those of `rows` whose overlap with one of the rows `by` may be above the threshold."""
    # No other metric is above the IoU.
    metric, offset = "ios" if options.metric == "ios" else "iou", options.offset
    harmless = max(options.iou_threshold - _MARGIN, 0.0)
    hit, own_bounds = array_module(boxes).zeros(rows.size, np.bool_), bounds.take(rows, 1)
    # Narrow strips keep the pairs few; this many boxes in each balances that against the scans.
    by, size = by[np.argsort(bounds[0][by])], math.isqrt(8 * by.size)
    for at in range(0, by.size, size):
        strip = by[at : at + size]
        near = np.flatnonzero(_touch(own_bounds, _hull(bounds.take(strip, 1)), offset))
        for start in range(0, near.size, step := max(_PAIRS // size, 1)):
            some = near[start : start + step]
            overlaps = in_memory.box_iou(
                boxes[strip], boxes[rows[some]], metric=metric, offset=offset, ndim=options.ndim
            )
            hit[some] |= ~(overlaps <= harmless).all(0)
    return rows[hit]


def _unsettled(boxes: Array, others: np.ndarray, options: Options) -> Array:
    """A mask that has every box that a chain of overlaps links to one of the `others`."""
    bounds = _bounds(boxes)
    mask = _exposed(bounds, others, options)
    newest = np.flatnonzero(mask)
    for _ in range(_LONGEST_CHAIN):
        if not newest.size:
            return mask
        newest = _overlapped(boxes, bounds, np.flatnonzero(~mask), newest, options)
        mask[newest] = True
    return np.ones_like(mask)


def _best_first(scores: Array, rows: Array, limit: int | None) -> Array:
    by_row = np.argsort(rows)
    return by_row[best_first(scores[by_row])[:limit]]


def _settle(hulls: np.ndarray, options: Options, *groups: Group) -> Group:
    first, last = groups[0].first, groups[-1].last
    fields = zip(*(group[2:] for group in groups), strict=True)
    boxes, scores, rows, kept_scores, kept_rows = map(np.concatenate, fields)
    later = _unsettled(boxes, np.delete(hulls, slice(first, last + 1), 1), options)
    now = np.flatnonzero(~later)
    kept = now[in_memory.nms(boxes[now], scores[now], **options._asdict())]
    kept_scores = np.concatenate([kept_scores, scores[kept]])
    kept_rows = np.concatenate([kept_rows, rows[kept]])
    if options.max_output is not None:
        best = _best_first(kept_scores, kept_rows, options.max_output)
        kept_scores, kept_rows = kept_scores[best], kept_rows[best]
    return Group(first, last, boxes[later], scores[later], rows[later], kept_scores, kept_rows)


def _indices(whole: Group) -> Array:
    return whole.kept_rows[_best_first(whole.kept_scores, whole.kept_rows, None)]


@lazy_op("boxes", "scores")
def nms(
    boxes: Array,
    scores: Array | None,
    iou_threshold: float,
    *,
    score_threshold: float | None = None,
    max_output: int | None = None,
    inclusive: bool = False,
    offset: int = 0,
    metric: str = "iou",
    ndim: int = 2,
) -> da.Array:
    """Suppress across tiles, with the result of `jitops.nms` on all the boxes at once.

    Any chunks give that result. When each holds the detections of one tile, most boxes are settled
    where they are, and only those linked to another tile travel.

    Parameters
    ----------
    boxes : dask array, shape (N, 2 * ndim)
        In the coordinates of the whole image.
    scores : array or dask array of shape (N,), or None
        It is rechunked to match `boxes`.
    iou_threshold, score_threshold, max_output, inclusive, offset, metric, ndim
        As for `jitops.nms`. A NaN raises `ValueError` when the result is computed.

    Returns
    -------
    dask array of int64
        The rows of the kept boxes, best score first, in one chunk of unknown size.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> boxes = da.from_array([[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]], chunks=(1, 4))
    >>> jitops.dask.nms(boxes, [0.8, 0.9, 0.7], 0.5).compute()
    array([1, 2])
    """
    boxes, scores = as_inputs(boxes=boxes, scores=scores)
    width = 2 * (ndim := as_ndim(ndim))
    if boxes.shape == (0,):
        boxes = meta_like(boxes, boxes.dtype).reshape(0, width)
    if boxes.shape[1:] != (width,):
        raise ValueError(f"boxes must have shape (N, {width}), got shape {boxes.shape}")
    if scores is not None:
        one_per_box("scores", scores, boxes)
    # With no boxes the op in memory only checks the options.
    given: Any = Options(iou_threshold, max_output, inclusive, offset, metric, ndim)._asdict()
    no_scores = None if scores is None else np.zeros(0)
    in_memory.nms(np.zeros((0, width)), no_scores, score_threshold=score_threshold, **given)
    floor = None if score_threshold is None else float(score_threshold)
    limit = None if max_output is None else int(max_output)
    options = Options(float(iou_threshold), limit, bool(inclusive), int(offset), metric, ndim)

    boxes = chunked(boxes)
    boxes = chunked(boxes, (boxes.chunks[0], (width,)))
    scores = None if scores is None else chunked(scores, boxes.chunks[:1])
    graph = Graph("nms", boxes, scores, floor, options)
    tiles = [
        graph.add("tile", _candidates, chunk, block_at(scores, [tile]), tile, start, floor)
        for (tile, _), (start, _), chunk in blocks(boxes)
    ]
    hulls = graph.add("hulls", _columns, *[graph.add("hull", _tile_hull, tile) for tile in tiles])
    groups = [graph.add("settle", _settle, hulls, options, tile) for tile in tiles]
    whole = graph.tree("merge", groups, _settle, hulls, options)
    return graph.array("kept", [(math.nan,)], meta_like(boxes, np.int64), [(_indices, whole)])
