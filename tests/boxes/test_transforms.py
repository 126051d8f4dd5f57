import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitops as jo
from tests.boxes.reference import scene

ONE_BOX = {"xyxy": [1, 2, 5, 8], "yxyx": [2, 1, 8, 5], "xywh": [1, 2, 4, 6], "cxcywh": [3, 5, 4, 6]}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(ONE_BOX, repeat=2)))
def test_conversions(device, source, target):
    boxes = np.float32([ONE_BOX[source]])
    got = device.call(jo.box_convert, boxes, source, target)
    assert got.tolist() == [ONE_BOX[target]] and not np.shares_memory(got, boxes)


def test_legacy_clipping_stops_at_the_last_pixel(device):
    got = device.call(jo.clip_boxes, np.float32([[-1, np.nan, np.inf, 99]]), 20, 30, offset=1)
    assert_array_equal(got, [[0, np.nan, 29, 19]])


@pytest.mark.parametrize("offset", [0, 1])
def test_decoding_undoes_encoding(device, offset, rng):
    anchors, targets = np.split(scene(rng, 20)[0], 2)
    options = {"offset": offset, "weights": [10, 9, 5, 4]}
    deltas = device.call(jo.encode_boxes, anchors, targets, **options)
    assert_allclose(device.call(jo.decode_boxes, anchors, deltas, **options), targets, atol=1e-10)


def test_the_exponent_is_clamped(device):
    args = np.float32([[-8, -8, 8, 8]]), np.float32([[0, 0, 1e4, 5]])
    assert_allclose(device.call(jo.decode_boxes, *args), [[-500, -500, 500, 500]], 1e-6)
    free = device.call(jo.decode_boxes, *args, max_exponent=None)
    assert_allclose(free[0, 2:], [np.inf, 8 * np.exp(5)], 1e-6)


def test_the_anchors_of_py_faster_rcnn():
    anchors = jo.base_anchors(16, [0.5, 1, 2], [8, 16, 32], offset=1)
    assert anchors[::4].tolist() == [
        [-84, -40, 99, 55],
        [-120, -120, 135, 135],
        [-168, -344, 183, 359],
    ]


BOX = np.ones((1, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jo.box_convert(BOX, "xyxy", "ltrb"), "out_format must be one of 'xyxy', .*'ltrb'"),
        (lambda: jo.box_convert(BOX.T, "xyxy", "xywh"), r"boxes must have shape \(N, 4\)"),
        (lambda: jo.clip_boxes(BOX, -1, 5), "height must be in"),
        (lambda: jo.encode_boxes(np.ones((2, 4)), np.ones((3, 4))), "rows of anchors.*of targets"),
        (lambda: jo.encode_boxes(BOX, BOX, weights=(1, 1)), "weights must be four numbers"),
        (lambda: jo.decode_boxes(BOX, BOX, weights=(1, 1, 0, 1)), "weights must be above 0"),
        (lambda: jo.decode_boxes(BOX, np.ones((1, 8))), "deltas must have shape"),
        (lambda: jo.base_anchors(16, [0], [1]), "ratios must be finite and above 0"),
        (lambda: jo.base_anchors(16, [1], [[1]]), "scales must be a number or a list"),
        (lambda: jo.grid_anchors(BOX[0], 8, 2, 2), r"base must have shape \(A, 4\)"),
        (lambda: jo.grid_anchors(BOX, (8, 8, 8), 2, 2), "stride must be a number or a pair"),
        (lambda: jo.grid_anchors(BOX, 8, -1, 2), "height must be at least 0"),
        (lambda: jo.grid_anchors(BOX, 8, 10**7, 10**7), "the anchors of shape .* would take"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
