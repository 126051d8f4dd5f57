"""Calls recorded from TensorFlow give the same values, dtypes and refusals."""

import functools
import json

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from jitops.compat import tf
from tests.support import DATA

RECORDED = json.loads((DATA / "tensorflow.json").read_text())["cases"]
TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-11}


def revive(value):
    if isinstance(value, list):
        return list(map(revive, value))
    if not isinstance(value, dict):
        return value
    numbers = [float(x) if isinstance(x, str) else x for x in value["data"]]  # "nan" and "inf"
    return np.array(numbers, value["dtype"]).reshape(value["shape"])


def replay(call, device):
    function = functools.reduce(getattr, call["fn"].split("."), tf)
    options = {name: revive(value) for name, value in call["kwargs"].items()}
    result = function(*device.put(revive(call["args"])), **device.put(options))
    if "steps" in call:
        result = [result(device.put(np.array(step))) for step in call["steps"]]
    return device.get(result)


@pytest.mark.parametrize("name", sorted({call["fn"] for call in RECORDED}))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_recorded_calls(name, device):
    for call in (call for call in RECORDED if call["fn"] == name):
        if call.get("raises"):
            with pytest.raises((TypeError, ValueError, IndexError), match="must"):
                replay(call, device)
            continue
        got, want = tree.leaves(replay(call, device)), tree.leaves(revive(call["expected"]))
        for actual, expected in zip(got, want, strict=True):
            if expected is None or expected.dtype.kind != "f":
                np.testing.assert_array_equal(actual, expected, call["note"], strict=True)
                continue
            bound = TOLERANCE[expected.dtype.name]
            whole = np.stack(want) if "steps" in call else expected
            scale = np.abs(whole[np.abs(whole) < np.finfo(whole.dtype).max]).max(initial=0)
            np.testing.assert_allclose(
                actual, expected, bound, bound * scale / 2, err_msg=call["note"], strict=True
            )


def test_v1_scatters_work_in_place_and_check_their_rows():
    ref = np.zeros((3, 2))
    assert tf.compat.v1.scatter_add(ref, [1], 2.0) is ref and ref.sum() == 4
    with pytest.raises(ValueError, match="updates must have the shape of the indexed rows"):
        tf.compat.v1.scatter_update(ref, [0, 1], np.ones((2, 3)))


def test_integer_division_truncates_after_each_duplicate(device):
    ref = np.array([-7, 100, 2**62 + 1, -(2**63), 5])
    indices, divisors = np.array([0, 1, 1, 2, 3, 4, 4]), np.array([2, -3, 4, 1, 2, 2**32, 2**32])
    got = device.call(tf.compat.v1.scatter_div, ref, indices, divisors)
    assert got.tolist() == [-3, -8, 2**62 + 1, -(2**62), 0]


def test_where_tensorflow_is_wrong():
    x = np.float32([1e6, 1e6 + 1])
    got = tf.nn.batch_normalization(x, np.float32(1e6), np.float32(0), np.float32(0.5), None, 1e-3)
    np.testing.assert_allclose(got, [0.5, 0.5 + 1e-3**-0.5], 1e-6)
    assert tf.keras.optimizers.schedules.CosineDecayRestarts(1.0, 10)(81910) == 1


def test_gradients_flow(rng):
    def f(x, w):
        pooled = tf.math.unsorted_segment_sqrt_n(x, [0, 2, -1, 2], 3)
        picked = tf.gather_nd(tf.tensor_scatter_nd_add(x, [[1]], pooled[:1]), [[1, 0], [3, 1]])
        return (
            picked,
            tf.nn.weighted_moments(x, [0], w),
            tf.math.unsorted_segment_max(x, [0, 0, 1, 1], 2),
        )

    jo.check_grads(f, (rng.normal(size=(4, 2)), rng.uniform(1, 2, (4, 1))))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_dividing_by_the_lowest_integer(device, dtype):
    low = np.iinfo(dtype).min
    ref, divisors = np.array([low, 100, low], dtype), np.array([low, low, 2], dtype)
    result = device.call(tf.compat.v1.scatter_div, ref, [0, 1, 2], divisors)
    assert result.tolist() == [1, 0, low // 2]
    assert tf.compat.v1.scatter_div(np.array([low], dtype), 0, low) == 1


@pytest.mark.parametrize(
    ("ref", "updates", "error"),
    [
        ([10], [2.5], TypeError),
        ([10], 2.5, ValueError),
        ([10], 2**70, ValueError),
        (np.uint8([10]), -2, ValueError),
        (np.float32([10]), [1e-60], ValueError),
        ([True], [True], TypeError),
    ],
)
def test_a_divisor_that_the_variable_cannot_hold(ref, updates, error):
    with pytest.raises(error, match="updates must|ref must"):
        tf.compat.v1.scatter_div(np.array(ref), [0], updates)


@pytest.mark.parametrize("shape", [5, [2.7]])
def test_scatter_nd_needs_integer_lengths(shape):
    with pytest.raises(TypeError, match="shape must"):
        tf.scatter_nd([[0]], [1.0], shape)


def test_sqrt_n_of_a_sum_beyond_float16():
    result = tf.math.unsorted_segment_sqrt_n(np.full(4, 3e4, np.float16), [0] * 4, 1)
    assert result.dtype == np.float16 and result == 6e4
