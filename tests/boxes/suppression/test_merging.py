import numpy as np
import pytest

import jitops as jo
from tests.boxes import reference
from tests.boxes.reference import REAL_SETS, detections, scene


@pytest.mark.parametrize("name", REAL_SETS)
@pytest.mark.parametrize("metric", ["iou", "ios"])
def test_real_detections(name, metric):
    boxes, scores, classes = detections(name)
    got = jo.merge_boxes(boxes, scores, 0.5, groups=classes, metric=metric)
    np.testing.assert_equal(got, reference.merge_boxes(boxes, scores, 0.5, classes, metric))


def test_ties_groups_and_empty_boxes(device, rng):
    boxes, groups = scene(rng, 30, dtype=np.float32)[0].round(), rng.integers(2, size=30)
    boxes[::7, 2], scores = boxes[::7, 0], rng.integers(3, size=30).astype(np.float32)
    got = device.call(jo.merge_boxes, boxes, scores, 0.3, groups=groups)
    np.testing.assert_equal(got, reference.merge_boxes(boxes, scores, 0.3, groups))


def test_a_fragment_that_scores_higher_gives_the_whole_box():
    got = jo.merge_boxes(
        np.float32([[0, 0, 100, 50], [80, 0, 100, 50]]), [0.8, 0.9], 0.5, metric="ios"
    )
    np.testing.assert_equal(got, ([[0, 0, 100, 50]], [0.9], [0, 0]))


def test_a_grown_box_claims_nothing_more():
    chain = np.float32([[0, 0, 10, 1], [3, 0, 13, 1], [6, 0, 16, 1]])
    assert jo.merge_boxes(chain, [3, 2, 1], 0.4)[2].tolist() == [0, 0, 1]


def test_bad_input(device):
    boxes = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match="NaN.* row 1"):
        device.call(jo.merge_boxes, boxes, np.float32([1, np.nan]), 0.5)
    with pytest.raises(ValueError, match="groups must have one value for each box"):
        jo.merge_boxes(boxes, [1, 2], 0.5, groups=[0])
    boxes[1, 2] = np.inf
    with pytest.raises(ValueError, match="boxes must be finite.* in row 1"):
        device.call(jo.merge_boxes, boxes, np.float32([1, 2]), 0.5)
