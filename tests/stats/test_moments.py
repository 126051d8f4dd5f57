import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import jitops as jo
from tests.stats import references
from tests.support import threads

NAN, INF = np.nan, np.inf


def subsets(ndim):
    return [c for k in range(ndim + 1) for c in itertools.combinations(range(ndim), k)]


def test_constant_data_has_no_variance(device):
    x = np.full(3, 300.1, np.float32)
    for options in ({}, {"weights": np.array([0.1, 0.7, 0.3])}, {"skip_nan": True}):
        assert device.call(jo.moments, x, **options) == (x[0], 0)
    sums = device.call(jo.sufficient_statistics, x, 0)
    assert device.call(jo.normalize_moments, *sums)[1] == 0


def test_negative_axis(device):
    assert_array_equal(device.call(jo.moments, np.array([[1, 3], [2, 6]]), -1), [[2, 4], [1, 4]])


@pytest.mark.parametrize(
    ("data", "mean", "sd", "bound"),
    [
        ([10000001, 10000003, 10000002], 10000002, 1, 0),
        ([1.2] + [1.1, 1.3] * 500, 1.2, 0.1, 1e-14),
        ([1000000.2] + [1000000.1, 1000000.3] * 500, 1000000.2, 0.1, 3.6e-10),
        ([10000000.2] + [10000000.1, 10000000.3] * 500, 10000000.2, 0.1, 5.7e-9),
    ],
    ids=["1", "2", "3", "4"],
)
def test_nist_numacc(device, data, mean, sd, bound):
    x = np.array(data, float)
    for options in ({}, {"skip_nan": True}):
        got = device.call(jo.moments, x, correction=1, **options)
        assert_allclose(got[0], mean, rtol=2e-16)
        assert_allclose(np.sqrt(got[1]), sd, rtol=bound)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("first", [None, -3e8])
def test_offset_and_outlier(device, dtype, first, rng):
    x = rng.normal(1e5, 1, (3000 if device.simulated else 400_000, 2)).astype(dtype)
    x[0] = first or x[0]
    for data, axis in ((x, 0), (x.T.copy(), 1)):
        got, want = device.call(jo.moments, data, axis), references.moments(data, axis)
        scale = np.maximum(np.abs(want[0]), np.sqrt(want[1]))
        assert (np.abs(got[0] - want[0]) < scale * (2e-7 if dtype == np.float32 else 1e-13)).all()
        assert_allclose(got[1], want[1], rtol=2e-7 if dtype == np.float32 else 1e-12)


@pytest.mark.slow
@pytest.mark.real_gpu
def test_a_hundred_million_float32(device):
    x = np.full(10**8, 4096.5, np.float32)
    x[::2] -= 1
    assert device.call(jo.moments, x) == (4096, 0.25)
    x[0] = 1e7
    assert_allclose(device.call(jo.moments, x)[1], 0.25 + (1e7 - 4096) ** 2 / 1e8, rtol=1e-6)


@pytest.mark.huge
@pytest.mark.real_gpu
def test_more_than_two_to_the_31_elements(device):
    x = np.zeros((2**16 + 1, 2**15), np.uint8)
    x[-1] = 255
    share = 1 / len(x)
    for axis in (None, 0):
        mean, var = device.call(jo.moments, x, axis)
        assert_allclose(mean, 255 * share)
        assert_allclose(var, 255**2 * share * (1 - share))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_integers_neither_overflow_nor_round(device, dtype):
    info = np.iinfo(dtype)
    top = np.array([info.max - 1, info.max, info.max - 2], dtype)
    assert_allclose(device.call(jo.moments, top), (info.max - 1.0, 2 / 3))
    ends = np.array([info.min, info.max], dtype)
    assert_allclose(device.call(jo.moments, ends)[1], ((info.max - info.min) / 2) ** 2)


def test_extreme_values(device):
    x = np.array([[INF, 1], [1, -INF], [NAN, 1], [3e38, 3e38], [3e38, -3e38]], np.float32)
    mean, var = device.call(jo.moments, x, 1)
    assert_array_equal(mean, np.float32([INF, -INF, NAN, 3e38, 0]))
    assert_array_equal(var, [NAN, NAN, NAN, 0, INF])
    assert device.call(jo.moments, np.array([1e200, -1e200])) == (0, INF)
    mean, var = device.call(jo.moments, np.array([0, 2000] * 40, np.float16))
    assert (mean, mean.dtype, var, var.dtype) == (1000, np.float16, 1e6, np.float32)


@pytest.mark.parametrize("large", [False, True])
def test_every_set_of_axes(device, large, as_if_large, rng):
    if large:
        as_if_large()
    x = rng.normal(5, 2, (3, 2, 5, 4) if device.simulated else (3, 7, 18, 41))
    for axes in subsets(4):
        assert_allclose(device.call(jo.moments, x, axes), references.moments(x, axes), atol=1e-12)


def test_many_alternating_axes(device, rng):
    x, axes = rng.normal(size=(2, 3, 2, 2, 3, 2)), (0, 2, 4)
    assert_allclose(device.call(jo.moments, x, axes), references.moments(x, axes))


@pytest.mark.parametrize(
    ("shape", "axes"), [((700,), (0,)), ((2, 300), (1,)), ((90, 17), (0,)), ((5, 2, 70), (0, 2))]
)
def test_groups_in_parts(device, shape, axes, as_if_large, rng):
    as_if_large()
    x = rng.normal(5, 2, shape)
    assert_allclose(device.call(jo.moments, x, axes), references.moments(x, axes))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axes"), [((70, 2500), (0,)), ((3, 9000, 4, 2), (1, 3)), ((3000, 5, 9), (0, 2))]
)
def test_large_layouts_repeat_on_any_number_of_threads(shape, axes, dtype, rng):
    x = rng.normal(1e4, 2, shape).astype(dtype)
    with threads(1):
        alone = jo.moments(x, axes, correction=1)
    with threads(5):
        assert_array_equal(jo.moments(x, axes, correction=1), alone)
    assert_allclose(alone, references.moments(x, axes, correction=1), rtol=np.finfo(dtype).eps * 99)


@given(st.data())
def test_matches_numpy_in_any_memory_order(data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, max_side=4))
    x = data.draw(arrays.arrays(float, shape, elements=st.floats(-1e3, 1e3)))
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    axes = data.draw(st.sampled_from(subsets(x.ndim)))
    assert_allclose(jo.moments(x, axes), (x.mean(axes), x.var(axes)), atol=1e-9, strict=True)


@pytest.mark.parametrize("shape", [(), (5,), (4, 1), (3, 1, 5), (3, 4, 5)])
def test_weights_broadcast(device, shape, rng):
    x, weights = rng.normal(size=(3, 4, 5)), np.asarray(rng.uniform(1, 2, shape))
    for axis in (0, (1, 2)):
        got = device.call(jo.moments, x, axis, weights=weights, correction=1)
        assert_allclose(got, references.moments(x, axis, weights=weights, correction=1))


def test_whole_weights_repeat_elements(device, rng):
    x, counts = rng.normal(size=9), rng.integers(0, 4, 9)
    repeated = np.repeat(x, counts)
    got = device.call(jo.moments, x, weights=counts, correction=1)
    assert_allclose(got, (repeated.mean(), repeated.var(ddof=1)))


def test_what_is_left_out_has_no_effect(device):
    x = np.array([[1e300, 1, 3], [NAN, 1, 3], [INF, 1, 3], [1, 2, 3], [1, 2, 3]])
    weights = np.array([[0, 1, 1]] * 3 + [[0, 0, 0], [1, -1, 1.0]])
    want = [[2, 2, 2, NAN, NAN], [1, 1, 1, NAN, NAN]]
    assert_array_equal(device.call(jo.moments, x, 1, weights=weights), want)
    x = np.array([[NAN, 1, 3], [NAN, NAN, NAN], [NAN, 5, NAN]])
    got = device.call(jo.moments, x, 1, skip_nan=True, correction=1)
    assert_array_equal(got, [[2, NAN, 5], [2, NAN, NAN]])


def test_what_is_left_out_gets_no_gradient(device):
    def loss(x, **options):
        mean, var = jo.moments(x, 1, **options)
        return (mean + var)[0]

    x, want = np.array([[NAN, 1, 3], [NAN, NAN, NAN]]), [[0, -0.5, 1.5], [0, 0, 0]]
    assert_array_equal(device.call(jo.grad(loss), x, skip_nan=True), want)
    assert_array_equal(device.call(jo.grad(loss), x, weights=~np.isnan(x)), want)


def test_gradient_with_a_large_offset(device):
    x = np.float32([0, 0, 1]) + 2**23
    got = device.call(jo.grad(lambda x: jo.moments(x)[1]), x)
    assert_allclose(got, np.array([-2, -2, 4]) / 9, rtol=1e-6)


def test_gradient_over_columns(as_if_large, rng):
    as_if_large()
    jo.check_grads(lambda x: jo.moments(x, 0, correction=1), [rng.normal(size=(40, 3))], order=2)


def test_a_shift_saves_the_sums(device):
    x = np.float32([4097, 4098, 4099])
    sums = device.call(jo.sufficient_statistics, x, None, shift=4000)
    assert_allclose(device.call(jo.normalize_moments, *sums), (4098, 2 / 3), rtol=1e-6)


def test_sums_of_batches_add_up(rng):
    x, shift = rng.normal(3, 1, (10, 4, 2)), np.arange(4.0).reshape(4, 1)
    a, b = (jo.sufficient_statistics(p, (0, 2), shift=shift, keepdims=True) for p in (x[:3], x[3:]))
    assert not np.shares_memory(a[3], shift)
    got = jo.normalize_moments(a[0] + b[0], a[1] + b[1], a[2] + b[2], shift)
    assert_allclose(got, references.moments(x, (0, 2), keepdims=True))


def test_sums_of_nothing(device):
    counts, sums = np.array([0, -1, 2]), np.array([1.0, 1.0, 2.0])
    got = device.call(jo.normalize_moments, counts, sums, sums)
    assert_array_equal(got, [[NAN, NAN, 1], [NAN, NAN, 0]])


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jo.moments(X, (1, -1)), ValueError, "axis must not repeat"),
        (lambda: jo.moments(X, 2), ValueError, r"axis must be in \[-2, 2\)"),
        (lambda: jo.moments(X, 1.0), TypeError, "axis must be an integer"),
        (lambda: jo.moments(X, weights=[1, 2]), ValueError, r"weights must broadcast to .*2, 3"),
        (lambda: jo.moments(X, weights=X[None]), ValueError, "weights must broadcast"),
        (lambda: jo.moments(X, correction=-1), ValueError, "correction must be"),
        (lambda: jo.moments(X, correction="1"), TypeError, "correction must be"),
        (lambda: jo.moments(X, skip_nan="yes"), TypeError, "skip_nan must be True or False"),
        (lambda: jo.moments(None), TypeError, "x must be an array"),
        (lambda: jo.moments(["a"]), TypeError, "x must hold"),
        (lambda: jo.sufficient_statistics(X, 0, shift=[1, 2]), ValueError, "shift must broadcast"),
        (lambda: jo.normalize_moments(2, X, X.T), ValueError, r"variance_ss of shape \(3, 2\)"),
        (lambda: jo.normalize_moments(None, X, X), TypeError, "counts must be an array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((700, 601, 3), (0, 1)),
        ((2, 1700, 4), 1),
        ((3, 400_001), 1),
        ((2000, 5), 0),
        ((40, 2, 50), (0, 2)),
    ],
)
def test_channels_of_images(dtype, shape, axes, rng):
    top = np.iinfo(dtype).max
    nearly_white = np.full(shape, top, dtype)
    nearly_white.flat[-1] -= 1
    for image in (rng.integers(0, top, shape, dtype, endpoint=True), nearly_white):
        mean, var = jo.moments(image, axes, correction=1)
        below = top - image.astype(np.longdouble)
        np.testing.assert_allclose(mean, top - below.mean(axes), 1e-14)
        np.testing.assert_allclose(var, below.var(axes, ddof=1), 1e-10)
