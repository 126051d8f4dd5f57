import numpy as np
import pytest

import jitops as jo
from jitops.compat import torchvision as ops
from tests.boxes.reference import REAL_SETS, detections, torchvision_results
from tests.compat.torchvision_calls import METRICS, THRESHOLDS, small_calls
from tests.compat.torchvision_detection_calls import detection_calls

CALLS = small_calls()


def test_every_function_is_recorded():
    calls = [*CALLS.values(), *detection_calls().values()]
    assert {call[0] for call in calls} == set(ops.__all__)


@pytest.mark.parametrize("key", CALLS)
def test_matches_torchvision(device, key):
    (name, *args), want = CALLS[key], torchvision_results()[key]
    got = device.call(getattr(ops, name), *args)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-5, strict=True)
    assert not np.shares_memory(got, args[0])


@pytest.mark.parametrize("name", REAL_SETS)
def test_real_detections(name):
    for threshold in THRESHOLDS:
        want = torchvision_results()[f"{name} {threshold}"]
        np.testing.assert_array_equal(ops.nms(*detections(name)[:2], threshold), want)


@pytest.mark.parametrize("metric", METRICS)
def test_loss_gradients(metric):
    torch = pytest.importorskip("torch")
    name, a, b, reduction = CALLS[f"{metric}_loss sum"]
    want = torchvision_results()[f"{name} sum gradient"]
    np.testing.assert_allclose(jo.grad(getattr(ops, name))(a, b, reduction), want, atol=1e-6)
    a = torch.tensor(a, requires_grad=True)
    getattr(ops, name)(a, torch.tensor(b), reduction).backward()
    np.testing.assert_allclose(a.grad, want, atol=1e-6)


def test_tensors_and_keywords():
    torch = pytest.importorskip("torch")
    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3]]), torch.tensor([0.5, 0.9])
    assert torch.equal(ops.nms(boxes=boxes, scores=scores, iou_threshold=0.5), torch.tensor([1]))
    assert ops.box_iou(boxes1=boxes.half(), boxes2=boxes.half()).dtype == torch.float32
    assert ops.generalized_box_iou_loss(boxes[0], boxes[1]).item() == pytest.approx(0.25)


def test_no_boxes(device):
    none = np.zeros((0, 4), np.float32)
    assert device.call(ops.nms, none, none[:, 0], 0.5).shape == (0,)
    assert device.call(ops.complete_box_iou_loss, none, none, "mean") == 0
    assert device.call(ops.masks_to_boxes, np.zeros((0, 3, 3), bool)).shape == (0, 4)


def test_narrow_integers_do_not_wrap():
    boxes = np.int32([[0, 0, 60000, 60000], [30000, 0, 90000, 60000]])
    assert ops.box_area(boxes)[0] == 60000**2
    assert ops.box_iou(boxes, boxes)[0, 1] == pytest.approx(1 / 3)


def test_bad_input():
    boxes = np.ones((2, 4))
    with pytest.raises(ValueError, match="in_fmt must be one of"):
        ops.box_convert(boxes, "yxyx", "xyxy")
    with pytest.raises(NotImplementedError, match="both be upright or both rotated"):
        ops.box_convert(boxes, "xyxy", "xywhr")
    with pytest.raises(ValueError, match="reduction must be one of"):
        ops.distance_box_iou_loss(boxes, boxes, "max")
    with pytest.raises(ValueError, match="idxs must have one value for each box"):
        ops.batched_nms(boxes, [1, 2], [0], 0.5)
    with pytest.raises(ValueError, match=r"size must be \(height, width\)"):
        ops.clip_boxes_to_image(boxes, 5)
    with pytest.raises(ValueError, match=r"masks must have shape \(N, H, W\)"):
        ops.masks_to_boxes(boxes)
