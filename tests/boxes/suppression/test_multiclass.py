import numpy as np
import pytest

import jitops as jo
from jitops._core.jit import threads as pool
from tests.boxes import reference
from tests.support import threads

OPTIONS = {"score_threshold": 0.45, "max_output": 70}


def batch(rng, images=2, n=30, classes=5):
    boxes = reference.scene(rng, images * n * classes, 40, np.float32)[0]
    return boxes.reshape(images, n, classes, 4), rng.random((images, n, classes), np.float32).round(
        1
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_agnostic": True, "inclusive": True, "offset": 1},
        {"score_threshold": None},
        {"max_output": 0},
        {"score_threshold": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("shared", [True, False])
def test_against_the_reference(device, shared, options, rng):
    boxes, scores = batch(rng)
    args, options = (boxes[:, :, 0] if shared else boxes, scores, 0.4), {**OPTIONS, **options}
    got = device.call(jo.multiclass_nms, *args, **options)
    np.testing.assert_equal(got, reference.multiclass_nms(*args, **options))


def test_padding_does_not_look_like_an_index(device):
    args = np.float32([[[0, 0, 1, 1]] * 2]), np.float32([[[0.9], [0.8]]]), 0.5
    boxes, scores, classes, indices, counts = device.call(
        jo.multiclass_nms, *args, score_threshold=0, max_output=3
    )
    assert indices.tolist() == classes.tolist() == [[0, -1, -1]] and counts.tolist() == [1]
    assert not boxes[0, 1:].any() and not scores[0, 1:].any()


def test_a_detectors_own_layout_on_several_threads(rng, monkeypatch):
    monkeypatch.setattr(pool, "GRAIN", 64)
    boxes, scores = batch(rng, 5, 300, 7)
    raw = np.concatenate([boxes[:, :, 0], scores], 2).transpose(0, 2, 1).copy().transpose(0, 2, 1)
    with threads(3):
        got = jo.multiclass_nms(raw[..., :4], raw[..., 4:], 0.4, **OPTIONS)
    np.testing.assert_equal(got, reference.multiclass_nms(boxes[:, :, 0], scores, 0.4, **OPTIONS))


def test_nan(device, rng):
    boxes, scores = batch(rng, n=6)
    boxes[1, 4, 3, 0], scores[1, 4, 3], scores[0, 0, 0] = np.nan, 1, np.nan
    with pytest.raises(ValueError, match="NaN.*image 1, row 4, class 3"):
        device.call(jo.multiclass_nms, boxes, scores, 0.4, **OPTIONS)
    with pytest.raises(ValueError, match="NaN.*image 0, row 0, class 0"):
        device.call(jo.multiclass_nms, boxes, scores, 0.4, score_threshold=None, max_output=1)
    got = device.call(jo.multiclass_nms, boxes, scores, 0.4, check=False, **OPTIONS)
    scores[1, 4, 3] = 0
    np.testing.assert_equal(got, reference.multiclass_nms(boxes, scores, 0.4, **OPTIONS))


@pytest.mark.parametrize("images", [1, 4])
def test_launches_are_fixed_and_nothing_waits(cuda, images, rng):
    args = cuda.put(batch(rng, images))
    with cuda.counting() as count:
        jo.multiclass_nms(*args, 0.4, score_threshold=0.9, max_output=5, check=False)
    assert count.waits == 0 and count.launches == 6


@pytest.mark.real_gpu
@pytest.mark.parametrize("score_threshold", [0.04, 0.25])
def test_a_yolo_batch_agrees_with_the_cpu(cuda, score_threshold):
    from benchmarks.boxes import yolo_batch

    args, options = (*yolo_batch(16), 0.5), {"score_threshold": score_threshold, "max_output": 300}
    np.testing.assert_equal(
        cuda.call(jo.multiclass_nms, *args, **options), jo.multiclass_nms(*args, **options)
    )


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 3, 0)])
def test_no_images_or_no_classes(device, shape):
    args = np.zeros((*shape[:2], 4)), np.zeros(shape), 0.5
    np.testing.assert_equal(
        device.call(jo.multiclass_nms, *args, **OPTIONS), reference.multiclass_nms(*args, **OPTIONS)
    )


def test_bad_input(rng):
    boxes, scores = batch(rng)
    with pytest.raises(ValueError, match=r"scores must have shape \(B, N, C\)"):
        jo.multiclass_nms(boxes[0], scores[0], 0.5, **OPTIONS)
    with pytest.raises(ValueError, match=r"boxes must have shape \(2, 30, 4\) or \(2, 30, 5, 4\)"):
        jo.multiclass_nms(boxes[:, 1:], scores, 0.5, **OPTIONS)
    with pytest.raises(TypeError, match="max_output must be an integer"):
        jo.multiclass_nms(boxes, scores, 0.5, score_threshold=0, max_output=None)
    with pytest.raises(MemoryError, match="would take"):
        jo.multiclass_nms(boxes, scores, 0.5, score_threshold=0, max_output=10**13)


@pytest.mark.parametrize(
    "options",
    [
        {"multi_label": False},
        {"pre_nms_top_k": 7},
        {"max_per_class": 2},
        {"multi_label": False, "pre_nms_top_k": 9, "max_per_class": 1, "class_agnostic": True},
        {"pre_nms_top_k": 0, "max_per_class": 1},
        {"max_per_class": 0},
    ],
    ids=str,
)
def test_limits_on_candidates_and_classes(device, rng, options):
    n = 12 if device.simulated else 200
    scores = (rng.integers(12, size=(2, n, 3)) / 16 + [0.25, 0, 0]).astype(np.float32)
    boxes = reference.scene(rng, 6 * n, 20, np.float32)[0].reshape(2, n, 3, 4)
    boxes[0, :3, 0, 0] = scores[1, :3, 0] = np.nan
    options = {"score_threshold": 0.3, "max_output": 5, "check": False, **options}
    for given in (boxes, boxes[:, :, 0]):
        got = device.call(jo.multiclass_nms, given, scores, 0.5, **options)
        np.testing.assert_equal(got, reference.multiclass_nms(given, scores, 0.5, **options))


def test_one_label_for_each_box():
    args, options = (
        ([[[0, 0, 1, 1]]], [[[0.9, 0.6]]], 0.5),
        {"score_threshold": 0.25, "max_output": 2},
    )
    assert jo.multiclass_nms(*args, **options)[2].tolist() == [[0, 1]]
    assert jo.multiclass_nms(*args, **options, multi_label=False)[2].tolist() == [[0, -1]]
    with pytest.raises(ValueError, match="max_per_class must be at least 0"):
        jo.multiclass_nms(*args, **options, max_per_class=-1)
