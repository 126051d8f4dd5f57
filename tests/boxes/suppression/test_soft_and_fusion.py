import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitops as jo
from tests.boxes import reference
from tests.boxes.reference import published, scene


@published("soft_cases")
def test_published_soft_nms(device, case):
    options = {
        key: case[key] for key in ("method", "iou_threshold", "score_threshold") if key in case
    }
    sigma = case["sigma"] * (2 if "2*sigma" in case["weight"] else 1)
    data = np.float32(case["boxes"]), np.float32(case["scores"])
    kept, scores = device.call(jo.soft_nms, *data, sigma=sigma, inclusive=True, **options)
    assert kept.tolist() == case["expected"]
    assert_allclose(scores, case["expected_scores"], atol=case["atol"])


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 0.1, "score_threshold": 0.1},
        {"method": "linear", "iou_threshold": 0.4, "offset": 1, "score_threshold": 0.2},
        {"max_output": 9, "groups": True},
    ],
    ids=str,
)
def test_soft_nms(device, options, rng):
    boxes, scores = scene(rng, 100 if device.simulated else 900)
    boxes[::7, 2], scores = boxes[::7, 0], scores.round(1)  # empty boxes and tied scores
    if "groups" in options:
        options = {**options, "groups": rng.integers(2, size=len(boxes))}
    kept, lowered = device.call(jo.soft_nms, boxes, scores, **options)
    want = reference.soft_nms(boxes, scores, **options)
    assert_array_equal(kept, want[0])
    assert_allclose(lowered, want[1], rtol=1e-12)


def test_soft_nms_with_more_tiles_than_threads(cuda, rng):
    boxes, scores = scene(rng, 2200)
    got = cuda.call(jo.soft_nms, boxes, scores, max_output=6)
    assert_allclose(got, reference.soft_nms(boxes, scores, max_output=6))


def test_a_score_that_falls_to_zero_is_dropped(device):
    data = np.array([[0.0, 0, 1, 1]] * 3), np.array([0.5, 0.5, -1])
    assert device.call(jo.soft_nms, *data, method="linear", score_threshold=0)[0].tolist() == [0]


def test_nan_names_its_row(device, rng):
    boxes, scores = scene(rng, 5)
    boxes[3, 1], scores[1] = np.nan, np.nan
    with pytest.raises(ValueError, match="NaN.*row 3"):
        device.call(jo.soft_nms, boxes, scores)
    with pytest.raises(ValueError, match="NaN.*row 3 of model 1"):
        device.call(
            jo.fuse_boxes, [boxes[:2], boxes], [scores[:2], scores], [np.ones(2), np.ones(5)]
        )


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1, 0, 3], "iou_threshold": 0.3},
        {"score": "max", "weights": [2, 1, 1], "score_threshold": 0.3},
    ],
    ids=str,
)
def test_fusion(device, options, rng):
    n = 60 if device.simulated else 180
    boxes, scores = scene(rng, n, per_object=3)
    boxes[::5] = boxes[::5, [2, 3, 0, 1]]
    args = [np.split(x, 3) for x in (boxes, scores, rng.choice([-4, 7], n))]
    got = device.call(jo.fuse_boxes, *args, **options)
    for actual, expected in zip(got, reference.fuse_boxes(*args, **options), strict=True):
        assert_allclose(actual, expected, rtol=1e-10, strict=True)


def test_fusion_with_more_clusters_than_threads(device):
    boxes = np.arange(70.0)[:, None] * 3 + [0, 0, 2, 2]
    scores, classes = np.linspace(0.9, 0.1, 70), np.zeros(70, int)
    got = device.call(
        jo.fuse_boxes, [boxes, boxes[-3:]], [scores, scores[-3:]], [classes, classes[-3:]]
    )
    order = np.argsort(-(scores := scores * np.where(np.arange(70) < 67, 0.5, 1)))
    assert_array_equal(got[0], boxes[order])
    assert_allclose(got[1], scores[order])


def test_a_model_that_found_nothing_lowers_scores_and_keeps_dtypes():
    found = np.float32([[0, 0, 1, 1]]), np.float32([0.5]), np.int32([3])
    got = jo.fuse_boxes(*([[], x] for x in found))
    for actual, expected in zip(got, (found[0], found[1] / 2, found[2]), strict=True):
        assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hard"}, "method must be one of 'gaussian', 'linear'"),
        ({"sigma": 0}, "sigma must be above 0"),
        ({"score_threshold": -1}, "score_threshold must be in"),
        ({"iou_threshold": 2}, "iou_threshold must be in"),
        ({"groups": [1, 2]}, "groups must have one value for each box"),
    ],
)
def test_bad_soft_options(options, message):
    with pytest.raises(ValueError, match=message):
        jo.soft_nms([[0, 0, 1, 1]], [1], **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes_list": []}, "boxes_list must have an entry for each of one or more models"),
        ({"boxes_list": [np.ones((1, 3))]}, r"boxes_list\[0\] must have shape \(N, 4\)"),
        ({"scores_list": [[1], [1]]}, "scores_list must have an entry for each of 1 models, got 2"),
        ({"classes_list": [[1, 2]]}, r"classes_list\[0\] must have one value for each box"),
        ({"weights": [0]}, "weights must not all be 0"),
        ({"weights": [-1]}, r"weights\[0\] must be in"),
        ({"score": "sum"}, "score must be one of"),
    ],
)
def test_bad_fusion_input(change, message):
    good = {"boxes_list": [np.ones((1, 4))], "scores_list": [[1]], "classes_list": [[0]]}
    with pytest.raises(ValueError, match=message):
        jo.fuse_boxes(**{**good, **change})


def test_the_dtypes_of_a_fusion_do_not_depend_on_the_scores(device):
    boxes = [np.float32([[0, 0, 1, 1]]), np.float64([[0, 0, 1, 1]])]
    for second in (0.1, 0.9):
        scores, classes = [np.float32([0.9]), np.float64([second])], [np.int8([1]), np.int64([1])]
        fused = device.call(jo.fuse_boxes, boxes, scores, classes, score_threshold=0.5)
        assert [x.dtype for x in fused] == [np.float64, np.float64, np.int64]


def test_a_fused_score_is_at_most_its_best_member(device):
    boxes = [np.array([[0.0, 0, 9, 9]] * 2), np.array([[50.0, 50, 60, 60]])]
    lists = boxes, [np.array([0.9, 0.9]), np.array([0.8])], [np.zeros(2, int), np.zeros(1, int)]
    assert device.call(jo.fuse_boxes, *lists, weights=[3, 1])[1] == pytest.approx([0.9, 0.2])
