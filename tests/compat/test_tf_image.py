import numpy as np
import pytest

from jitops.compat.tf.image import non_max_suppression

BOXES = np.float32(
    [
        [1, 1, 0, 0],
        [0, 0.1, 1, 1.1],
        [0, 0.9, 1, -0.1],
        [0, 10, 1, 11],
        [1, 10.1, 0, 11.1],
        [1, 101, 0, 100],
    ]
)
SCORES = np.float32([0.9, 0.75, 0.6, 0.95, 0.5, 0.3])


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"max_output_size": 30}, [3, 0, 5]),
        ({"max_output_size": np.int32(2), "name": "nms"}, [3, 0]),
        ({"max_output_size": 0}, []),
        ({"max_output_size": 3, "score_threshold": 0.3}, [3, 0]),
        ({"max_output_size": 3, "iou_threshold": 0.9}, [3, 0, 1]),
    ],
)
def test_selection(device, options, want):
    got = device.call(lambda *args: non_max_suppression(*args, **options), BOXES, SCORES)
    np.testing.assert_array_equal(got, np.int32(want), strict=True)


def test_nan_and_minus_infinity_never_win(device):
    scores = np.float32([np.nan, 0.75, 0.6, -np.inf, 0.5, -np.inf])
    assert device.call(non_max_suppression, BOXES, scores, 9).tolist() == [1, 4]


def test_bad_input():
    with pytest.raises(ValueError, match="max_output_size must be at least 0"):
        non_max_suppression(BOXES, SCORES, -1)
    with pytest.raises(ValueError, match=r"iou_threshold must be in \[0, 1\]"):
        non_max_suppression(BOXES, SCORES, 3, 1.2)
