from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jitops as jo
from tests.stats import references

NAN, INF = np.nan, np.inf
FAMILY = ["softmax", "log_softmax", "logsumexp"]
DIRECTIONS = [{"reverse": r, "exclusive": e} for r in (False, True) for e in (False, True)]


def value_and_gradient(device, function, x, seed):
    value, pullback = jo.vjp(function, device.put(x))
    return device.get((value, *pullback(device.put(np.asarray(seed, x.dtype)))))


def true_gradient(name, x, g, axis):
    p = references.softmax(x, axis)
    if name == "logsumexp":
        return np.expand_dims(g, axis) * p
    g = g * p if name == "softmax" else g
    return g - p * g.sum(axis, keepdims=True)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize(
    ("shape", "axis", "fused"),
    [
        ((3, 141), 1, True),
        ((1, 601), 1, True),
        ((2, 150), 1, False),
        ((2, 37, 17), 1, True),
        ((5, 2, 7), (0, 2), True),
    ],
)
def test_large_paths(name, shape, axis, fused, device, as_if_large, rng):
    as_if_large(fused)
    x = rng.normal(-500, 3, shape).astype(np.float32)
    want = getattr(references, name)(x.astype(float), axis)
    g = rng.normal(size=want.shape)
    value, gradient = value_and_gradient(device, partial(getattr(jo, name), axis=axis), x, g)
    assert_allclose(value, want, rtol=2e-6, atol=3e-7 * (name == "log_softmax"))
    assert_allclose(gradient, true_gradient(name, x.astype(float), g, axis), atol=2e-5)


@pytest.mark.parametrize("shape", [(2, 5, 1100), (700, 3, 40), (1, 1, 16)])
def test_softmax_over_channels(shape, rng):
    x = rng.normal(0, 30, shape).astype(np.float32)
    axis = (0, 1) if shape[0] == 700 else 1
    want = references.softmax(x.astype(float), axis)
    x[..., 3], want[..., 3] = -INF, 0
    x[..., 7], want[..., 7] = INF, x.shape[0] ** (axis == 1) * x.shape[2] / x.size
    x[..., 0, 9], want[..., 9] = np.nan, np.nan
    assert_allclose(jo.softmax(x, axis), want, rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_is_accurate_down_to_the_normal_floats(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.tiny) + 1, 0, 20_001).astype(dtype)
    exact = np.exp(x.astype(np.longdouble))
    got = jo.softmax(np.stack([x, np.zeros_like(x)], 1))[:, 0]
    assert_allclose(got, (exact / (1 + exact)).astype(float), rtol=3 * info.eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_masked_and_distant_entries(device, dtype, axis):
    x = np.array(
        [[-INF, 800, 800], [-INF, -INF, -INF], [-900, 0, -INF], [-1e30, -1e30, -INF]], dtype
    )
    p = np.array([[0, 0.5, 0.5], [0, 0, 0], [0, 1, 0], [0.5, 0.5, 0]])
    ln2, g = np.log(2), np.array([[1.0, 2, 4]] * 4)
    logs = [[-INF, -ln2, -ln2], [-INF] * 3, [-900, 0, -INF], [-ln2, -ln2, -INF]]

    def turned(a):
        return np.ascontiguousarray(np.transpose(a) if axis == 0 else a)

    for function, seed, want, gradient in (
        (jo.softmax, np.where(p, g, INF), p, p * (g - (g * p).sum(1, keepdims=True))),
        (jo.log_softmax, g, logs, g - 7 * p),
        (jo.logsumexp, np.ones(4), [800 + ln2, -INF, 0, -1e30], p),
    ):
        got = value_and_gradient(device, partial(function, axis=axis), turned(x), turned(seed))
        assert_allclose(got[0], turned(want), rtol=1e-6)
        assert_allclose(got[1], turned(gradient), rtol=1e-6)


@pytest.mark.parametrize("name", [*FAMILY, "logcumsumexp"])
def test_second_order_with_masks(name):
    def loss(x):
        y = getattr(jo, name)(x)
        return np.square(np.where(np.isfinite(y), y, 0)).sum()

    curvature = jo.grad(lambda x: np.square(jo.grad(loss)(x)).sum())
    got = curvature(np.array([[-INF, 1, -INF, 2], [-INF] * 4]))
    assert np.isfinite(got).all()
    if name != "logcumsumexp":
        assert_allclose(got[0, 1::2], curvature(np.array([1.0, 2])))


@pytest.mark.parametrize("n", [3, 70])
@pytest.mark.parametrize("order", "CF")
def test_nan_and_infinity(device, n, order):
    x = np.zeros((4, n), np.float32, order)
    x[0, 0] = x[1, -1] = x[2, 0] = NAN
    x[2, 1] = x[3, 1] = x[3, 2] = INF
    assert_array_equal(device.call(jo.logsumexp, x), [NAN, NAN, NAN, INF])
    p = device.call(jo.softmax, x)
    assert np.isnan(p[:3]).all()
    assert_array_equal(p[3], np.isinf(x[3]) / 2)
    assert np.isnan(device.call(jo.log_softmax, x)[:3]).all()


@pytest.mark.parametrize("name", [*FAMILY, "logcumsumexp"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_documented_bounds(name, dtype, device, rng):
    x = rng.normal([[0], [2e4]], 2, (2, 200 if device.simulated else 50_000)).astype(dtype)
    got = device.call(getattr(jo, name), x)
    want = getattr(references, name)(x.astype(np.longdouble)).astype(float)
    if name == "softmax":
        assert_allclose(got, want, rtol=2e-6 if dtype == np.float32 else 1e-14)
    else:
        errors = np.abs(got - want).reshape(2, -1).max(1) / np.abs(x).max(1)
        assert (errors < (1e-6 if dtype == np.float32 else 1e-13)).all()


def test_a_long_row_is_summed_in_float64():
    x = np.zeros(20_000_000, np.float32)
    assert_allclose(jo.logsumexp(x), np.log(2e7), rtol=1e-7)
    assert_allclose(jo.logcumsumexp(x[: 10**6] + 1)[-1], np.log(1e6) + 1, rtol=1e-7)


def test_all_axes_and_integers():
    x = np.arange(6).reshape(2, 3)
    assert_allclose(jo.softmax(x, None), references.softmax(x, None), strict=True)
    assert jo.logsumexp(x, None, keepdims=True).shape == (1, 1)


def test_masked_entries_do_not_poison_the_scan(device):
    x = np.array([-INF, -INF, 1])
    assert_array_equal(device.call(jo.grad(lambda x: jo.logcumsumexp(x)[-1]), x), [0, 0, 1])
    assert_array_equal(value_and_gradient(device, jo.logcumsumexp, x, [NAN, INF, 2])[1], [0, 0, 2])


def test_reverse_scan(device):
    reverse = partial(jo.logcumsumexp, reverse=True)
    assert_allclose(device.call(reverse, np.float32([120, 0, -1])), [120, 0.3132617, -1], rtol=1e-6)
    gradient = value_and_gradient(device, reverse, np.arange(3.0), [1, -2, 3])[1]
    assert_allclose(gradient, [0.0900, -0.2932, 2.2031], atol=1e-4)


@pytest.mark.parametrize("options", DIRECTIONS, ids=str)
@pytest.mark.parametrize(("shape", "axis"), [((1, 270), 1), ((3, 21), 1), ((2, 9, 16), 1)])
def test_scan_in_parts(device, shape, axis, options, as_if_large, rng):
    as_if_large()
    x, g = rng.normal(0, 200, shape), rng.normal(size=shape)
    x[rng.random(shape) < 0.2] = -INF
    value, gradient = value_and_gradient(
        device, partial(jo.logcumsumexp, **options, axis=axis), x, g
    )
    want = references.logcumsumexp(x, axis, **options)
    assert_allclose(value, want)
    # The share of input j in output i, wherever the sum for i includes j.
    x, want, g = (np.moveaxis(a, axis, -1) for a in (x, want, g))
    included = np.tri(shape[axis], k=-options["exclusive"], dtype=bool)
    included = (included.T if options["reverse"] else included) & (x > -INF)[..., None, :]
    with np.errstate(all="ignore"):
        shares = np.where(included, np.exp(x[..., None, :] - want[..., None]), 0)
    assert_allclose(np.moveaxis(gradient, axis, -1), (g[..., None] * shares).sum(-2), atol=1e-10)


@pytest.mark.parametrize("options", DIRECTIONS, ids=str)
def test_scan_to_the_third_order(options, rng):
    def finite(x):
        y = jo.logcumsumexp(x, **options)
        return np.where(np.isfinite(y), y, 0)

    jo.check_grads(finite, [rng.normal(size=(2, 5))], order=3)


@given(st.lists(st.floats(-1e4, 1e4) | st.sampled_from([-INF, INF, NAN]), max_size=40))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scan_and_total_match_numpy(values):
    x = np.array(values)
    assert_allclose(jo.logcumsumexp(x), np.logaddexp.accumulate(x), atol=1e-14)
    assert_allclose(jo.logsumexp(x), np.logaddexp.reduce(x), atol=1e-14)


@pytest.mark.parametrize("name", [*FAMILY, "logcumsumexp"])
def test_bad_input(name):
    function = getattr(jo, name)
    with pytest.raises(ValueError, match=r"axis must be in \[-1, 1\)"):
        function([1.0], 1)
    with pytest.raises(TypeError, match="axis must be an integer"):
        function([1.0], "rows")
    with pytest.raises((TypeError, ValueError), match="axis must"):
        function([1.0], (0, 0))
