import numpy as np
import pytest

from jitops.compat.chainercv import bbox2loc, bbox_iou, loc2bbox, non_maximum_suppression

BOXES = np.float32([[0, 0, 4, 4], [1, 1, 5, 5], [2, 1, 6, 5], [4, 0, 8, 4]])


@pytest.mark.parametrize(
    ("thresh", "want"),
    [(1, [0, 1, 2, 3]), (0.5, [0, 1, 3]), (0.3, [0, 2, 3]), (0.2, [0, 3]), (0, [0])],
)
def test_suppression(device, thresh, want):
    got = device.call(non_maximum_suppression, BOXES, thresh)
    np.testing.assert_array_equal(got, np.int32(want), strict=True)


def test_score_and_limit(device):
    got = device.call(
        non_maximum_suppression, BOXES, thresh=0.5, score=np.float32([1, 2, 3, 4]), limit=2
    )
    assert got.tolist() == [3, 2]
    assert device.call(non_maximum_suppression, BOXES[:0], 0.5).dtype == np.int32


def test_iou(device):
    others = np.float32([[3, 5, 10, 12], [9, 10, 11, 12], [0, 0, 8, 8], [8, 8, 0, 0]])
    np.testing.assert_allclose(
        device.call(bbox_iou, others[2:3], others), [[15 / 98, 0, 1, 0]], 1e-6
    )
    with pytest.raises(IndexError, match="bbox_b must have shape"):
        device.call(bbox_iou, BOXES, BOXES[:, :3])


def test_coding_puts_y_first_and_has_no_clamp(device):
    source, target = np.float32([[0, 0, 10, 20]]), np.float32([[5, 0, 15, 4000]])
    loc = device.call(bbox2loc, source, target)
    np.testing.assert_allclose(loc, [[0.5, 99.5, 0, np.log(200)]], 1e-6)
    np.testing.assert_allclose(device.call(loc2bbox, source, loc), target, atol=2e-3)


def test_an_empty_source_gives_finite_offsets(device):
    assert np.isfinite(device.call(bbox2loc, np.ones((1, 4), np.float32), BOXES[:1])).all()
