import tracemalloc

import numba
import numpy as np
import pytest
from scipy import special

import jitops as jo
from jitops import losses
from jitops._core.jit.cuda import cuda_kernel
from tests.cases.losses import POINTWISE, cross_entropy, list_mle, reduced
from tests.support import threads


def test_logistic_has_no_kink_at_zero(device):
    def total(x):
        return losses.logistic(x, [0, 1], reduction="sum")

    zeros = np.zeros(2, np.float32)
    assert device.call(jo.grad(total), zeros).tolist() == [0.5, -0.5]
    assert device.call(jo.grad(lambda x: jo.grad(total)(x).sum()), zeros).tolist() == [0.25, 0.25]


def test_extreme_logits(device):
    x, t = np.float32([1e30, -1e30, 200, -200, np.inf, -np.inf]), np.float32([1, 1, 0, 0, 1, 0])
    got = device.call(losses.logistic, x, t, reduction="none")
    np.testing.assert_allclose(got, [0, 1e30, 200, 0, 0, 0], rtol=1e-6)
    slope = device.call(jo.grad(losses.logistic), x, t, reduction="sum")
    assert slope.tolist() == [0, -1, 1, 0, 0, 0]
    assert device.call(losses.poisson, x[4:], np.float32([3, 0]), reduction="none").tolist() == [
        np.inf,
        0,
    ]


@pytest.mark.parametrize("name", POINTWISE)
def test_nan_spreads_unless_its_weight_is_zero(name):
    loss, x, t = getattr(losses, name), np.array([0.3, np.nan]), np.ones(2)
    assert np.isnan(loss(x, t)) and np.isnan(loss(t / 2, x))
    value, slope = jo.value_and_grad(loss)(x, t, weights=[2, 0])
    assert value == pytest.approx(POINTWISE[name](0.3, 1.0)) and slope[1] == 0
    value, slope = jo.value_and_grad(loss)(x, t, weights=[0, 0])
    assert value == 0 and not slope.any()


@pytest.mark.parametrize("name", POINTWISE)
def test_rules_run_in_users_kernels(name, cuda):
    rule, want = getattr(jo.rules, name), POINTWISE[name](0.25, 1.0)
    assert rule(0.25, 1.0) == pytest.approx(want)
    assert numba.njit(lambda p, t: rule(p, t))(0.25, 1.0) == pytest.approx(want)

    @cuda_kernel
    def apply(x):
        x[0] = rule(x[0], x[1])

    x = cuda.put(np.float32([0.25, 1]))
    apply.launch(1, 1, x)
    assert cuda.get(x)[0] == pytest.approx(want)


def test_integers_do_not_overflow():
    assert losses.squared_error(np.uint8([0]), np.uint8([255])) == 255**2
    assert losses.squared_error(np.array([2**62]), -(2**62)) == 2.0**126


@pytest.mark.parametrize("order", "CF")
def test_a_large_sum_is_accurate_repeatable_and_needs_no_temporary(order, rng):
    x, t = (rng.normal(100, 1, (2000, 1500)).astype(np.float32, order=order) for _ in range(2))
    weights = rng.random(1500, np.float32)
    with threads(1):
        alone = losses.huber(x, t, weights=weights)
    tracemalloc.start()
    with threads(3):
        assert losses.huber(x, t, weights=weights) == alone
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 20
    assert alone == pytest.approx(
        reduced(special.huber(1, x.astype(float) - t), weights.astype(float)), 1e-6
    )


def test_cross_entropy_with_large_and_masked_logits(device):
    x = np.float32([[1e30, 1e30, 0], [1e4, 1e4, -np.inf], [-500, 0, 500]])
    ids = np.array([0, 1, 0])
    for targets in (ids, np.eye(3, dtype=np.float32)[ids]):
        got = device.call(losses.softmax_cross_entropy, x, targets, reduction="none")
        np.testing.assert_allclose(got, [np.log(2), np.log(2), 1000], rtol=1e-6)
        slope = device.call(jo.grad(losses.softmax_cross_entropy), x, targets, reduction="sum")
        np.testing.assert_allclose(slope, [[-0.5, 0.5, 0], [0.5, -0.5, 0], [-1, 0, 1]], atol=1e-6)


def test_cross_entropy_unchecked_never_waits_or_reads_out_of_range(device, rng):
    x, ids = device.put((rng.normal(size=(3, 4)), np.array([1, 4, -(2**40)])))
    with device.counting() as count:
        got = losses.softmax_cross_entropy(x, ids, check=False, reduction="none")
    assert not count.waits and np.isnan(device.get(got)).tolist() == [False, True, True]


def test_cross_entropy_ignores_an_id(device, rng):
    x, ids = rng.normal(size=(3, 4)), np.array([1, -100, 3])
    value, slope = device.call(
        jo.value_and_grad(losses.softmax_cross_entropy), x, ids, ignore_index=-100
    )
    assert value == pytest.approx(cross_entropy(x[::2], ids[::2]).mean()) and not slope[1].any()


@pytest.mark.parametrize("p", [1, 2])
def test_triplet_at_large_and_zero_distances(device, p):
    a, near, far = np.float32([[[0, 0]], [[100, 0]], [[101, 0]]])
    assert device.call(losses.softmax_triplet, a, near, far, p) == pytest.approx(0.0723295, 1e-5)
    for args in ((a, a, a), (a, near * 1e30, far)):
        assert np.isfinite(device.call(jo.grad(losses.softmax_triplet, (0, 1, 2)), *args, p)).all()


def test_list_mle_ignores_padding_and_keeps_far_scores_finite(device):
    scores, relevance = np.float32([[120, -np.inf, 0, -1]]), np.uint8([[0, 9, 2, 1]])
    value, slope = device.call(jo.value_and_grad(losses.list_mle), scores, relevance)
    assert value == pytest.approx(list_mle(np.array([[120.0, 0, -1]]), [[0, 2, 1]])[0])
    np.testing.assert_allclose(slope, [[2, 0, -1, -1]], atol=1e-5)


X = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: losses.huber(X[:, :1], X[:, 0]), ValueError, r"targets must broadcast.*\(2, 1\)"),
        (lambda: losses.huber(X, X, weights=[1, 2]), ValueError, "weights must broadcast"),
        (lambda: losses.huber(X, X, reduction="avg"), ValueError, "reduction must be one of"),
        (lambda: losses.huber(X, X, delta=0), ValueError, "delta must be above 0"),
        (
            lambda: losses.softmax_cross_entropy(X, [0, 3]),
            IndexError,
            r"targets\[1\] must be in \[0, 3\), got 3",
        ),
        (lambda: losses.softmax_cross_entropy(X, [-1, 0]), IndexError, "got -1"),
        (
            lambda: losses.softmax_cross_entropy(X, [0.0, 1.0]),
            TypeError,
            "targets must hold integers",
        ),
        (lambda: losses.softmax_cross_entropy(X, [0]), ValueError, "targets must have shape"),
        (
            lambda: losses.softmax_cross_entropy(X, X - 1),
            ValueError,
            "targets must not be negative",
        ),
        (lambda: losses.softmax_cross_entropy(1.0, 0), ValueError, "predictions must have a last"),
        (lambda: losses.n_pair(X, X.T), ValueError, "positives must have the shape of anchors"),
        (lambda: losses.softmax_triplet(X, X, X, 3), ValueError, "p must be one of 1, 2"),
        (lambda: losses.list_mle(X, X[0]), ValueError, "targets must have the shape"),
        (lambda: losses.box_iou_loss(X, X), ValueError, r"predictions must have shape \(..., 4\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("other", [0.5, np.nan])
def test_a_negative_probability_is_refused_after_many_good_calls_and_beside_nan(device, other):
    logits = device.put(np.zeros((2, 2), np.float32))
    good, bad = (np.float32([[other, 0.5], [last, 0.5]]) for last in (0.5, -0.5))
    for _ in range(12):
        each = losses.softmax_cross_entropy(logits, device.put(good), reduction="none")
    assert float(each[1]) == pytest.approx(np.log(2))
    with pytest.raises(ValueError, match=r"targets must not be negative, got -0.5 at \(1, 0\)"):
        losses.softmax_cross_entropy(logits, device.put(bad), reduction="none")
