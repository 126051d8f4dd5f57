"""`nms` over tiles against NMS over all the boxes at once."""

import dask.array as da
import numpy as np
import pytest

import jitops as jo
import jitops.dask as jd
from jitops.dask import suppression
from tests.dask.common import assert_same, computed, detections, never_computed, scattered


def check(boxes, scores, counts, threshold, **options):
    got = computed(jd.nms(da.from_array(boxes, (counts, 4)), scores, threshold, **options))
    assert_same(got, jo.nms(boxes, scores, threshold, **options))
    return got.tolist()


@pytest.mark.parametrize("threshold", [0, 0.2, 0.5, 0.8, 1])
@pytest.mark.parametrize("inclusive", [False, True])
def test_tiles_whose_objects_straddle_the_borders(threshold, inclusive, rng):
    check(*detections(rng), threshold, inclusive=inclusive)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "ios"},
        {"metric": "ciou"},
        {"offset": 1},
        {"score_threshold": 0.3},
        {"score_threshold": 2},
        {"max_output": 17},
        {"max_output": 0},
    ],
    ids=str,
)
def test_options(options, rng):
    check(*detections(rng), 0.4, **options)


def test_any_chunks_any_corners_and_no_scores(rng):
    boxes, scores, counts = detections(rng)
    shuffled = rng.permutation(boxes)[:, [2, 1, 0, 3]]
    got = jd.nms(scattered(rng, shuffled, 9), scattered(rng, scores), 0.5)
    assert_same(computed(got, "threads"), jo.nms(shuffled, scores, 0.5))
    check(boxes, None, counts, 0.5)
    check(boxes.astype(np.float16), scores.astype(">f2"), (0, *counts, 0), 0.5)


@pytest.mark.parametrize("length", [8, 9, 100, 101])
def test_a_chain_carries_a_decision_far_into_the_next_tile(length):
    """The first box is in a tile of its own, and every second box after it stays."""
    boxes = np.array([[0, 0, 10, 1]], np.float32) + np.outer(
        range(length), np.float32([3, 0, 3, 0])
    )
    scores = -np.arange(length, dtype=np.float32)
    assert check(boxes.astype(np.float32), scores, (1, length - 1), 0.5) == [*range(0, length, 2)]


def test_small_integer_boxes_that_only_touch(rng):
    for offset in (0, 1):
        corners = rng.integers(0, 30, (150, 2))
        corners = corners[np.argsort(corners[:, 0])]
        boxes = np.hstack([corners, corners + rng.integers(0, 3, (150, 2))]).astype(np.float32)
        scores = rng.choice(np.float32([0.0, -0.0, 1, np.inf, -np.inf]), 150)
        check(boxes, scores, (10,) * 15, 0.1, offset=offset)


def test_infinite_boxes(rng):
    boxes, scores, counts = detections(rng)
    boxes[[3, 200]] = [[-np.inf, 0, np.inf, 500], [np.inf, 0, np.inf, 9]]
    check(boxes, scores, counts, 0.3, metric="ios")


def test_most_boxes_never_leave_their_tile(rng, monkeypatch):
    boxes, scores, counts = detections(rng, tiles=4, objects=60, size=1600)
    settle, moved = suppression._settle, []

    def counting(hulls, options, *groups):
        moved.append(sum(len(group.boxes) for group in groups) if len(groups) > 1 else 0)
        return settle(hulls, options, *groups)

    monkeypatch.setattr(suppression, "_settle", counting)
    check(boxes, scores, counts, 0.5)
    assert 0 < max(moved) < len(boxes) / 5


def test_no_boxes():
    for boxes in (da.zeros((0, 4)), da.zeros(0)):
        assert_same(computed(jd.nms(boxes, [], 0.5)), np.zeros(0, np.int64))


def test_a_nan_is_named_by_its_row_in_the_whole(rng):
    boxes, scores, counts = detections(rng)
    boxes[300, 1], scores[300] = np.nan, 0
    check(boxes, scores, counts, 0.5, score_threshold=0)
    with pytest.raises(ValueError, match="row 300"):
        check(boxes, scores, counts, 0.5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jd.nms(x[:, :3], None, 0.5), ValueError, r"boxes must have shape \(N, 4\)"),
        (lambda x: jd.nms(x, [1, 2], 0.5), ValueError, "scores must have one value"),
        (lambda x: jd.nms(x, None, 1.5), ValueError, "iou_threshold"),
        (lambda x: jd.nms(x, None, 0.5, score_threshold=0), ValueError, "needs scores"),
        (lambda x: jd.nms(x, None, 0.5, metric="near"), ValueError, "metric"),
        (lambda x: jd.nms(x, None, 0.5, max_output=-1), ValueError, "max_output"),
    ],
)
def test_bad_arguments_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(never_computed((6, 4)))


@pytest.mark.parametrize("ndim", [1, 3])
def test_intervals_and_solid_boxes(ndim, rng):
    corners = rng.uniform(0, (400, 20, 20)[:ndim], (200, ndim)).astype(np.float32)
    corners = corners[corners[:, 0].argsort()]
    boxes, scores = np.hstack([corners, corners + 15]), rng.random(200, np.float32)
    want = jo.nms(boxes, scores, 0.2, ndim=ndim)
    assert 10 < len(want) < 190
    assert_same(computed(jd.nms(da.from_array(boxes, 25), scores, 0.2, ndim=ndim)), want)
