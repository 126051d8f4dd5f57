"""Half precision beside other dtypes, and beside thresholds."""

import functools
import itertools

import numpy as np
import pytest

import jitops as jo
from jitops.boxes.precision import _rounded
from jitops.compat import chainercv, torchvision
from jitops.compat.tf.image import non_max_suppression

PARTNERS = {
    "box_iou": (jo.box_iou, [[0, 0, 3, 3]]),
    "rotated_box_iou": (jo.rotated_box_iou, [[0, 0, 3, 3, 1]]),
    "encode_boxes": (jo.encode_boxes, [[0, 0, 3, 3]]),
    "decode_boxes": (jo.decode_boxes, [[0, 0, 1, 1]]),
    "mask_iou": (jo.mask_iou, [[[0, 1]]]),
    "bbox_iou": (chainercv.bbox_iou, [[0, 0, 3, 3]]),
    "bbox2loc": (chainercv.bbox2loc, [[0, 0, 3, 3]]),
    "loc2bbox": (chainercv.loc2bbox, [[0, 0, 1, 1]]),
    "fuse_boxes": (lambda a, b: jo.fuse_boxes([a, b], [[1], [1]], [[0], [0]])[0], [[0, 0, 3, 3]]),
}


@pytest.mark.parametrize("name", PARTNERS)
def test_the_wider_float_wins_in_either_order(name):
    function, values = PARTNERS[name]
    pairs = [("float16", "float32", "float32"), ("float16", "float16", "float16")]
    if name != "fuse_boxes":
        pairs += [("int64", "float16", "float16"), ("int64", "float32", "float32")]
    for *dtypes, want in pairs:
        for order in itertools.permutations(dtypes):
            assert function(*(np.array(values, dtype) for dtype in order)).dtype == want, order


def test_no_digit_is_lost():
    a, b = np.float16([[0, 0, 1, 1]]), np.float32([[0, 0, 1, 1 / 3]])
    assert (
        jo.box_iou(a, b) == jo.box_iou(b, a) == jo.box_iou(b=b, a=a) == pytest.approx(1 / 3, 1e-6)
    )


def test_tensors_promote_and_keep_their_gradient():
    torch = pytest.importorskip("torch")
    a = torch.tensor([[0.0, 0, 2, 2]], dtype=torch.bfloat16, requires_grad=True)
    b = torch.tensor([[0.5, 0.5, 1.5, 1.5]])
    assert jo.box_iou(a, b).dtype == jo.box_iou(a, b.half()).dtype == torch.float32
    assert jo.box_iou(b.long(), a).dtype == torch.bfloat16
    jo.box_iou(a, b).sum().backward()
    assert a.grad.tolist() == [[0.125, 0.125, -0.125, -0.125]]


def survivors(scores, threshold):
    """How many of two far boxes each op keeps."""
    boxes, options = np.float32([[0, 0, 1, 1], [5, 5, 6, 6]]), {"score_threshold": threshold}
    padded = jo.multiclass_nms(boxes[None], scores[None, :, None], 0.5, max_output=2, **options)
    return {
        len(jo.nms(boxes, scores, 0.5, **options)),
        len(jo.batched_nms(boxes, scores=scores, groups=[0, 0], iou_threshold=0.5, **options)),
        len(jo.rotated_nms(np.insert(boxes, 4, 0, 1), scores, 0.5, **options)),
        len(jo.mask_nms(np.eye(2, dtype=bool)[:, None], scores, 0.5, **options)),
        len(jo.soft_nms(boxes, scores, **options)[0]),
        len(jo.fuse_boxes([boxes], [scores], [[0, 0]], **options)[0]),
        len(non_max_suppression(boxes, scores, 2, 0.5, threshold)),
        int(padded[4][0]),
    }


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_threshold_is_rounded_as_the_scores_are(dtype):
    make = np.float16
    if dtype == "bfloat16":
        torch = pytest.importorskip("torch")
        make = functools.partial(torch.tensor, dtype=torch.bfloat16)
    for threshold in (0.3, 0.1, 0.7, 1e-7):
        assert survivors(make([threshold, 0.9]), threshold) == {1}


def test_a_threshold_that_is_an_array_or_traced():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    boxes, scores = np.float32([[[0, 0, 1, 1]]]), np.float16([[[0.3]]])

    def count(boxes, scores, threshold):
        return jo.multiclass_nms(boxes, scores, 0.5, score_threshold=threshold, max_output=1)[4]

    compiled = torch.compile(count, fullgraph=True, dynamic=True, backend="eager")
    for threshold, want in ((0.3, 0), (0.299, 1)):
        assert count(boxes, scores, np.array(threshold)) == want
        assert jax.jit(count)(boxes, scores, threshold) == want
        for given in (threshold, torch.tensor(threshold)):
            assert compiled(torch.tensor(boxes), torch.tensor(scores), given) == want


def test_a_side_equal_to_the_least_size_is_not_small():
    assert len(torchvision.remove_small_boxes(np.float16([[0, 0, 0.1, 0.1]]), 0.1)) == 1


def test_rounding(rng):
    numbers = rng.normal(size=2000) * 10.0 ** rng.integers(-9, 6, 2000)
    numbers = [*numbers.tolist(), 0.0, 65519.0, 65520.0, 2049.0, 2051.0, -np.inf]
    with np.errstate(over="ignore"):
        assert [_rounded(x, "float16") for x in numbers] == np.float16(numbers).tolist()
