import copy
import pickle

import numpy as np
import pytest

import jitops as jo
from jitops.compat import torchvision as ops
from tests.compat.torchvision_detection_calls import RECORDED, detection_calls, run, training_sets
from tests.support import run_python

CALLS = detection_calls()
with np.load(RECORDED) as file:
    RESULTS = dict(file)


def assert_as_recorded(key, tensor):
    found = run(ops, tensor, *CALLS[key])
    assert f"{key} {len(found)}" not in RESULTS
    for k, got in enumerate(found):
        bound = 2e-3 if got.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(got, RESULTS[f"{key} {k}"], bound, bound / 10, strict=True)


@pytest.mark.parametrize("key", CALLS)
def test_values_and_gradients(key):
    assert_as_recorded(key, pytest.importorskip("torch").tensor)


@pytest.mark.parametrize("key", ["roi_align of a list", "roi_align 3 True", "levels abc"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_on_cuda(key, tensor_on):
    assert_as_recorded(key, tensor_on)


def test_match_boxes_is_the_matcher():
    for name, anchors, targets in training_sets():
        for keep_best in (False, True):
            got = jo.match_boxes(anchors, targets, 0.7, 0.3, keep_best=keep_best)
            np.testing.assert_array_equal(got, RESULTS[f"match {name} {keep_best}"])


def test_a_half_precision_loss_survives_a_scaled_gradient():
    torch = pytest.importorskip("torch")
    a = torch.tensor([[0.0, 0, 20, 20]], dtype=torch.float16, requires_grad=True)
    loss = ops.generalized_box_iou_loss(a, a.detach() + 10, "sum")
    (loss * 65536).backward()
    assert loss.dtype == torch.float32 and a.grad.isfinite().all() and a.grad.all()


def test_the_layers_are_modules_with_no_state():
    torch = pytest.importorskip("torch")
    model = torch.nn.ModuleList([ops.RoIAlign(2, 0.5, 2), ops.MultiScaleRoIAlign(["a"], 2, 2)])
    assert repr(pickle.loads(pickle.dumps(model))) == repr(copy.deepcopy(model)) == repr(model)
    assert "spatial_scale=0.5" in repr(model) and not model.state_dict()


@pytest.mark.slow
def test_the_layers_work_without_torch():
    program = """
        import sys
        import numpy as np
        from jitops.compat import torchvision as ops
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        print(ops.RoIAlign(1, 1.0, 2).forward.__name__, callable(ops.RoIAlign(1, 1.0, 2)))
    """
    assert run_python(program) == "forward True"


def test_bad_input():
    x = np.ones((2, 1, 3, 3), np.float32)
    assert ops.roi_align(x, [[1, 0, 0, 2, 2]], 1).shape == (1, 1, 1, 1)
    assert ops.roi_align(x, [], 1).shape == (0, 1, 1, 1)
    for index in (2, -1, np.nan):
        with pytest.raises(IndexError, match=r"batch index of boxes\[1\] must be in \[0, 2\)"):
            ops.roi_align(x, np.array([[0, 0, 0, 1, 1], [index, 0, 0, 1, 1]]), 1)
    with pytest.raises(ValueError, match=r"boxes\[0\] must have shape \(N, 4\)"):
        ops.roi_align(x, [np.ones((1, 5))], 1)
    with pytest.raises(ValueError, match="x must have the feature maps"):
        ops.MultiScaleRoIAlign(["a"], 2, 2)({"b": x}, [], [(3, 3)])
    with pytest.raises(ValueError, match="targets must have the shape of inputs"):
        ops.sigmoid_focal_loss(x, x[0])
    with pytest.raises(ValueError, match="an even number of columns"):
        ops.clip_boxes_to_image(np.ones((1, 5)), (3, 3))
    with pytest.raises(AttributeError, match="lacks roi_pool: import it from torchvision.ops"):
        ops.roi_pool  # noqa: B018
