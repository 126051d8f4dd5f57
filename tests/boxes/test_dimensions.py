"""Intervals and cuboids."""

import numpy as np
import pytest

import jitops as jo
from jitops.boxes.suppression import greedy
from tests.boxes import reference


def solids(rng, n, ndim):
    """Clusters on whole numbers, with some flipped and some of no size."""
    centres = rng.integers(0, 12 * n ** (1 / ndim) / 2, (max(n // 5, 1), ndim))
    low = centres[rng.integers(len(centres), size=n)] + rng.integers(3, size=(n, ndim))
    boxes = np.hstack([low, low + rng.integers(8, 12, (n, ndim))]).astype(np.float32)
    boxes[::3, [ndim - 1, -1]] = boxes[::3, [-1, ndim - 1]]
    boxes[5::11, -1] = boxes[5::11, ndim - 1]
    return boxes


@pytest.mark.parametrize(
    ("ndim", "metric"), [(1, "iou"), (1, "giou"), (3, "ios"), (3, "ioa"), (3, "giou"), (3, "diou")]
)
def test_measures(rng, ndim, metric):
    a, b = solids(rng, 20, ndim), solids(rng, 20, ndim)
    a[3, 0] = b[4, -1] = np.nan
    for offset in (0, 1):
        options = {"metric": metric, "aligned": True, "offset": offset, "ndim": ndim}
        want = reference.overlap(a[:, None], b, **options)
        np.testing.assert_allclose(jo.box_iou(a[:, None], b, **options), want, atol=1e-6)


@pytest.mark.parametrize("ndim", [1, 3])
def test_sizes(rng, ndim):
    a, b = solids(rng, 9, ndim), solids(rng, 7, ndim)
    np.testing.assert_array_equal(jo.box_area(a, ndim=ndim), reference.area(a))
    want = reference.overlap(a, b, "intersection", ndim=ndim)
    np.testing.assert_array_equal(jo.box_intersection(a, b, ndim=ndim), want)


def test_gradient_of_intervals(rng):
    a, b = rng.normal(size=(3, 2)), rng.normal(size=(4, 2))
    jo.check_grads(lambda a, b: jo.box_iou(a, b, metric="diou", ndim=1), (a, b), order=2)


@pytest.mark.parametrize("ndim", [1, 3])
def test_suppression(device, rng, ndim):
    n = 30 if device.simulated else 700
    boxes, scores, groups = solids(rng, n, ndim), rng.random(n, np.float32), rng.integers(2, size=n)
    for threshold, options in ((0.5, {}), (0.5, {"inclusive": True, "offset": 1}), (0.0, {})):
        options |= {"ndim": ndim}
        got = device.call(jo.batched_nms, boxes, scores, groups, threshold, **options)
        np.testing.assert_array_equal(
            got, reference.nms(boxes, scores, threshold, groups, **options)
        )
    np.testing.assert_array_equal(
        device.call(jo.nms, boxes, scores, 0.4, ndim=ndim),
        reference.nms(boxes, scores, 0.4, ndim=ndim),
    )


def test_a_long_list_of_cuboids_on_cuda(cuda, rng, monkeypatch):
    monkeypatch.setattr(greedy, "SIFTED", 1)
    boxes, scores = solids(rng, 20, 3), rng.random(20, np.float32)
    got = cuda.call(jo.nms, boxes, scores, 0.4, ndim=3)
    np.testing.assert_array_equal(got, reference.nms(boxes, scores, 0.4, ndim=3))


def test_bad_input():
    six = np.ones((2, 6))
    with pytest.raises(ValueError, match=r"boxes must have shape \(N, 4\)"):
        jo.nms(six, [1, 2], 0.5)
    with pytest.raises(ValueError, match=r"a must have shape \(N, 2\)"):
        jo.box_iou(six, six, ndim=1)
    with pytest.raises(ValueError, match="ndim must be at most 3"):
        jo.box_area(six, ndim=4)
    with pytest.raises(ValueError, match="ndim must be 2 for the metric 'ciou'"):
        jo.nms(six, [1, 2], 0.5, ndim=3, metric="ciou")
    with pytest.raises(ValueError, match="metric must be one of"):
        jo.nms(six[:, :4], [1, 2], 0.5, metric="ioa")
    with pytest.raises(ValueError, match="row 1"):
        jo.nms(np.float32([[0] * 6, [0] * 5 + [np.nan]]), np.float32([1, 2]), 0.5, ndim=3)
