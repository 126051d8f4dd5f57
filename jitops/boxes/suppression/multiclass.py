"""Suppression for a whole batch of images with a score for every class."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import in_full, seen_as
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Spec,
    floats,
    length,
)
from jitops._core.checks import as_bool, as_int, one_of
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import cuda_kernel
from jitops._core.jit.threads import map_ranges
from jitops._core.loops.index import Each
from jitops._core.rules.warp import thread_count, thread_index
from jitops.boxes.arguments import NO_LIMIT, as_limit, dense_floats, nan_error
from jitops.boxes.formulas.steps import i64
from jitops.boxes.formulas.upright import METRICS
from jitops.boxes.precision import rounds
from jitops.boxes.suppression.greedy import as_criterion, as_score_threshold
from jitops.boxes.suppression.kernels import nms_cpu, nms_cuda, ranking_cpu, ranking_cuda
from jitops.boxes.suppression.kernels.criterion import Criterion, holds_nan
from jitops.boxes.suppression.kernels.ranking_cuda import CANDIDATES, FIRST_NAN, KEPT
from jitops.boxes.suppression.kernels.tree_cpu import NO_GROUPS


class _Choice(NamedTuple):
    """The options that say which pairs of a row and a class compete, and with which."""

    agnostic: bool
    multi_label: bool
    top_k: int
    per_class: int


def _pad(out: tuple[Array, ...]) -> None:
    for array, padding in zip(out, (0, 0, -1, -1, 0), strict=True):
        array.fill(padding)


@rule
def _emit(image: int, k: int, index: int, classes: int, boxes: Any, out: Any) -> tuple[int, int]:
    """Write all but the score of the detection with a flat `index`, or padding if that is -1."""
    out_boxes, out_classes, out_rows = out
    row, label = (index // classes, index % classes) if index >= 0 else (-1, -1)
    for c in range(4):
        out_boxes[image, k, c] = boxes[image, row, label % boxes.shape[2], c] if index >= 0 else 0
    out_classes[image, k], out_rows[image, k] = label, row
    return row, label


@kernel
def _collect_image(image: int, kept: Any, classes: int, boxes: Any, *out: Any) -> None:
    for k in range(out[0].shape[1]):
        _emit(image, k, kept[k] if k < len(kept) else -1, classes, boxes, out)


def _refuse_nan(firsts: list[int], classes: int) -> None:
    """`firsts` has the flat index of each image's first candidate with a NaN, or -1."""
    for image, index in enumerate(firsts):
        if index >= 0:
            raise nan_error(f"image {image}, row {index // classes}, class {index % classes}")


def _first_of_each(ids: Array, most: int) -> Array:
    """The positions, in order, of the first `most` occurrences of each id."""
    order = np.argsort(ids, kind="stable")
    ranks = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return np.sort(order[ranks < most])


@Variants
def _detect(
    boxes: Array,
    scores: Array,
    out: Any,
    floor: float,
    test: Criterion,
    choice: _Choice,
    check: bool,
) -> None:
    images, n, classes = scores.shape
    out_boxes, out_scores, out_classes, out_rows, counts = out
    firsts, by_class = [-1] * images, boxes.reshape(images, n, -1, 4)
    limit = out_rows.shape[1]
    wanted = NO_LIMIT if choice.per_class < limit else limit
    out_scores.fill(0)

    def detect(lo: int, hi: int) -> None:
        for image in range(lo, hi):
            listed, own = boxes[image].reshape(-1, 4), scores[image]
            order, firsts[image] = ranking_cpu.rank(listed, own, floor)
            if not choice.multi_label:
                order = order[_first_of_each(order // classes, 1)]
            order = order[: choice.top_k]
            places = order // classes if boxes.ndim == 3 else order
            groups = NO_GROUPS if choice.agnostic else order % classes
            kept = order[nms_cpu.suppress(listed, places, groups, test, wanted)]
            if choice.per_class < limit:
                kept = kept[_first_of_each(kept % classes, choice.per_class)[:limit]]
            _collect_image(image, kept, classes, by_class, out_boxes, out_classes, out_rows)
            counts[image], out_scores[image, : len(kept)] = (
                len(kept),
                in_full(own[np.divmod(kept, classes)]),
            )

    map_ranges(detect, images, scores.size // 4)
    if check:
        _refuse_nan(firsts, classes)


@cuda_kernel
def _collect(boxes: Any, scores: Any, state: Any, out: Any) -> None:
    """Turn the flat indices in `out_rows` into the padded results."""
    out_boxes, out_scores, out_classes, out_rows, counts = out
    images, limit = out_rows.shape
    rows, classes = boxes.shape[1], len(scores) // (images * boxes.shape[1])
    for i in range(thread_index(), images * limit, thread_count()):
        image, k = i // limit, i % limit
        index = out_rows[image, k] if k < state[image, KEPT] else -1
        row, label = _emit(image, k, index, classes, boxes, (out_boxes, out_classes, out_rows))
        out_scores[image, k] = scores[(image * rows + row) * classes + label] if index >= 0 else 0
        if k == 0:
            counts[image] = state[image, KEPT]


@Each
def _mark_best(row: Any, scores: Any, boxes: Any, classes: int, marks: Any) -> None:
    """Set the mark of a row's best class, of those that hold no NaN. The others are 0 already."""
    best, own_boxes = -1, len(boxes) == 4 * len(scores)
    for k in range(i64(row) * classes, (i64(row) + 1) * classes):
        if scores[k] == scores[k] and (best < 0 or scores[k] > scores[best]):
            if not (own_boxes and holds_nan(boxes, k, 4)):
                best = k
    if best >= 0:
        marks[best] = 1


@Each
def _keep_top(image: Any, state: Any, top_k: int) -> None:
    state[image, CANDIDATES] = min(state[image, CANDIDATES], top_k)


@Each
def _ration(image: Any, survivors: Any, state: Any, tallies: Any, most: int, kept: Any) -> None:
    """Copy an image's survivors to `kept`, but only the first `most` of each class."""
    count = 0
    for k in range(state[image, KEPT]):
        label = survivors[image, k] % tallies.shape[1]
        if count == kept.shape[1]:
            break
        if tallies[image, label] < most:
            kept[image, count], count = survivors[image, k], count + 1
            tallies[image, label] += 1
    state[image, KEPT] = count


@_detect.defcuda
def _detect_cuda(
    boxes: Array,
    scores: Array,
    out: Any,
    floor: float,
    test: Criterion,
    choice: _Choice,
    check: bool,
) -> None:
    images, n, classes = scores.shape
    scores, listed, kept = dense(scores), boxes.reshape(-1, 4), out[3]
    xp, only = array_module(scores), None
    if not choice.multi_label:
        only = xp.zeros(scores.size, np.uint8), 1
        _mark_best.run(images * n, classes, scores.ravel(), boxes.ravel(), classes, only[0])
    order, state = ranking_cuda.rank(listed, scores.reshape(images, -1), floor, only=only)
    if kept.size:
        if choice.top_k < n * classes:
            _keep_top.run(images, 1, state, choice.top_k)
        rationed, most = choice.per_class < kept.shape[1], max(min(n * classes, choice.top_k), 1)
        survivors = empty(kept, (images, most), np.int64, "the kept boxes") if rationed else kept
        nms_cuda.suppress(listed, 1 if choice.agnostic else classes, test, order, state, survivors)
        if rationed:
            tallies = xp.zeros((images, classes), np.int64)
            _ration.run(images, most, survivors, state, tallies, choice.per_class, kept)
        by_class = boxes.reshape(images, n, -1, 4)
        _collect.cover(kept.size, by_class, scores.ravel(), state, out)
    else:
        _pad(out)
    if check:
        from_end = state.get()[:, FIRST_NAN].tolist()
        _refuse_nan([n * classes - k if k else -1 for k in from_end], classes)


def _padded_results(boxes: Spec, scores: Spec, max_output: Any) -> tuple[Spec, ...]:
    shape = scores.shape[0], length("max_output", max_output)
    integers = [Spec(each, np.int64) for each in (shape, shape, shape[:1])]
    return floats(boxes, (*shape, 4)), floats(scores, shape), *integers


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT | Role.DIRECT,
    narrow=("boxes", "scores"),
    prepare=rounds("score_threshold", like="scores"),
    results=_padded_results,
)
def multiclass_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    score_threshold: float | None,
    max_output: int,
    class_agnostic: bool = False,
    inclusive: bool = False,
    offset: int = 0,
    metric: str = "iou",
    check: bool = True,
    multi_label: bool = True,
    pre_nms_top_k: int | None = None,
    max_per_class: int | None = None,
) -> tuple[Array, Array, Array, Array, Array]:
    """Turn a batch of raw detections into each image's best `max_output`, in padded arrays.

    Every pair of a row and a class whose score is above `score_threshold` is a candidate, and each
    class is suppressed as by `nms`. Equal scores keep the lower row first, then the lower class.
    On CUDA this takes at most six launches, whatever the batch and the data, and one more for each
    of the last three options.

    Parameters
    ----------
    boxes : array, shape (B, N, 4) or (B, N, C, 4)
        Rows ``(x1, y1, x2, y2)``, shared by the classes or one for each.
    scores : array, shape (B, N, C)
    iou_threshold, score_threshold, inclusive, offset, metric
        As for `nms`.
    max_output : int
        K, the most detections of one image, over all classes.
    class_agnostic : bool
        Let different classes suppress each other.
    check : bool
        Raise `ValueError` for a candidate that holds NaN, which waits for the GPU once. With False
        such candidates are skipped, and nothing waits.
    multi_label : bool
        With False only each row's best class is a candidate, as in YOLO.
    pre_nms_top_k : int, optional
        Suppress only among so many of an image's best candidates.
    max_per_class : int, optional
        The most detections of one class in an image. It applies after the suppression, and before
        `max_output`.

    Returns
    -------
    boxes : array, shape (B, K, 4)
        Best score first, padded with 0.
    scores : array, shape (B, K)
        Padded with 0.
    classes, indices : arrays of int64, shape (B, K)
        Each detection's class and its row in the input, padded with -1.
    counts : array of int64, shape (B,)
        The number of detections in each image.

    Examples
    --------
    >>> boxes = [[[0, 0, 10, 10], [1, 1, 10, 10]]]
    >>> scores = [[[0.9, 0.1], [0.8, 0.7]]]
    >>> _, best, classes, indices, counts = jo.multiclass_nms(
    ...     boxes, scores, 0.5, score_threshold=0.25, max_output=3
    ... )
    >>> best, classes, indices, counts
    (array([[0.9, 0.7, 0. ]]), array([[ 0,  1, -1]]), array([[ 0,  1, -1]]), array([2]))
    """
    if scores.ndim != 3:
        raise ValueError(f"scores must have shape (B, N, C), got shape {scores.shape}")
    shared, by_class = (*scores.shape[:2], 4), (*scores.shape, 4)
    if boxes.shape not in (shared, by_class):
        raise ValueError(
            f"boxes must have shape {shared} or {by_class} to go with scores, "
            f"got shape {boxes.shape}"
        )
    boxes, scores = dense_floats(boxes), seen_as(scores)
    test = as_criterion(one_of("metric", metric, METRICS), iou_threshold, inclusive, offset, boxes)
    floor = as_score_threshold(score_threshold, scores)
    choice = _Choice(
        as_bool("class_agnostic", class_agnostic),
        as_bool("multi_label", multi_label),
        as_limit(pre_nms_top_k, "pre_nms_top_k"),
        as_limit(max_per_class, "max_per_class"),
    )
    check = as_bool("check", check)
    shape = (len(scores), as_int("max_output", max_output, minimum=0))
    out = (
        empty(boxes, (*shape, 4), boxes.dtype),
        empty(boxes, shape, scores.dtype),
        empty(boxes, shape, np.int64),
        empty(boxes, shape, np.int64),
        empty(boxes, shape[:1], np.int64),
    )
    if scores.size:
        _detect(boxes, scores, out, floor, test, choice, check)
    else:
        _pad(out)
    return out
