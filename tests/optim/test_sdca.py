from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, sparse, special

from jitops.optim import dual_kernels, dual_rules, sdca
from tests.support import threads

LOSSES = {
    "squared": lambda z, y: (z - y) ** 2 / 2,
    "logistic": lambda z, y: np.logaddexp(0, -(2 * y - 1) * z),
    "poisson": lambda z, y: np.exp(z) - y * z,
    "hinge": lambda z, y: np.maximum(0, 1 - (2 * y - 1) * z),
    "smooth_hinge": lambda z, y: special.huber(1, np.maximum(0, 1 - (2 * y - 1) * z)),
}


def problem(rng, n=12, d=4):
    x = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6)
    x[0], weights = 0, rng.random(n)
    weights[1] = 0
    return x, rng.integers(2, size=n), weights


def csr_on(device, matrix):
    """The parts of a CSR matrix that `sdca` reads, which CuPy's class has too."""
    parts = device.put({name: getattr(matrix, name) for name in ("data", "indices", "indptr")})
    return SimpleNamespace(tocsr=lambda: SimpleNamespace(**parts, shape=matrix.shape))


@pytest.mark.parametrize(
    "loss, label, dual",
    [
        ("squared", 1, 0.1),
        ("hinge", 0, -0.533333),
        ("smooth_hinge", 0, -0.4),
        ("logistic", 1, 0.220642),
        ("poisson", 1, -0.152646),
    ],
)
def test_one_step_equals_tensorflow_s(device, loss, label, dual):
    options = {"weights": [1.5], "l2": 2, "prior": [0.3], "max_epochs": 1, "tol": 0}
    fit = device.call(sdca, np.array([[2.0]]), [label], loss=loss, **options)
    assert fit.dual == pytest.approx(dual, abs=1e-6)
    assert fit.coef == pytest.approx(0.3 + 1.5 * dual, abs=1e-6)


def test_newton_s_method_finds_far_roots():
    assert dual_rules.best_dual(dual_rules.POISSON, 40.0, 0.0, 0.0, 1.0) == pytest.approx(
        -36.405, abs=1e-3
    )
    for z in (-700.0, -30.0, 0.0, 1.0, 30.0, 700.0):
        for q in (0.0, 1e-9, 1.0, 1e4, 1e12):
            for a in (0.0, 1e-12, 0.4, 1.0):
                args = (-2 * q - 1e3, 2 * q + 1e3)
                u = optimize.brentq(
                    lambda u, z=z, q=q, a=a: u + z + q * (special.expit(u) - a), *args, maxiter=999
                )
                got = dual_rules.best_dual(dual_rules.LOGISTIC, z, 1.0, a, q)
                assert got == pytest.approx(special.expit(u), rel=1e-6, abs=1e-15), (z, q, a)


@pytest.mark.parametrize("l1", [0, 0.3])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gap_bounds_the_distance_to_the_minimum(rng, loss, l1):
    (x, y, weights), prior = problem(rng), rng.normal(size=4)

    def objective(w):
        return (
            weights @ LOSSES[loss](x @ w, y) + 0.25 * np.sum((w - prior) ** 2) + l1 * abs(w).sum()
        )

    options = {"loss": loss, "l2": 0.5, "l1": l1, "weights": weights, "prior": prior}
    fit = sdca(x, y, **options, tol=1e-12, max_epochs=10_000)
    best = optimize.minimize(objective, fit.coef + 0.01, method="Nelder-Mead", tol=1e-9).fun
    assert fit.converged and best - 1e-3 < objective(fit.coef) <= best + 1e-10
    for epochs in range(3):
        early = sdca(x, y, **options, tol=0, max_epochs=epochs)
        assert early.objective == pytest.approx(objective(early.coef))
        assert early.objective - early.gap <= best + 1e-10 and early.epochs == epochs


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("loss", LOSSES)
def test_sparse_and_dense_take_the_same_steps_on_both_devices(device, rng, loss, dtype):
    x, y, weights = problem(rng, 6, 40)
    x, options = x.astype(dtype), {"loss": loss, "l1": 0.1, "tol": 0, "max_epochs": 2}
    want = sdca(x, y, weights=weights, **options)
    for features in (device.put(x), csr_on(device, sparse.csr_array(x))):
        fit = device.call(sdca, features, y, weights=weights, **options)
        assert fit.coef.dtype == fit.dual.dtype == dtype
        for got, expected in zip(fit, want, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-9)


def test_a_block_of_several_warps_resumes_from_duals(cuda, rng, monkeypatch):
    monkeypatch.setattr(dual_kernels, "_ENTRIES_PER_THREAD", 1)
    x, y, _ = problem(rng, 5, 150)
    options = {"dual": rng.normal(size=5), "tol": 0, "max_epochs": 1}
    for features in (cuda.put(x), csr_on(cuda, sparse.csr_array(x))):
        np.testing.assert_allclose(
            cuda.call(sdca, features, y, **options).coef, sdca(x, y, **options).coef
        )


def test_repeated_and_unsorted_columns_add_up(device):
    x = sparse.csr_array(([1.0, 2, 3, 4, 5, 6], [2, 0, 2, 1, 1, 1], [0, 3, 3, 5, 6, 6]), (5, 3))
    fit = device.call(sdca, csr_on(device, x), np.arange(5.0), tol=0, max_epochs=2)
    np.testing.assert_allclose(
        fit.coef, sdca(x.toarray(), np.arange(5.0), tol=0, max_epochs=2).coef
    )
    assert x.nnz == 6


@pytest.mark.parametrize("loss", LOSSES)
def test_a_warm_start(rng, loss):
    x, y, weights = problem(rng)
    first = sdca(sparse.coo_matrix(x), y, loss=loss, weights=weights)
    again = sdca(x, y, loss=loss, weights=weights, dual=first.dual)
    assert again.epochs == 0 < first.epochs
    np.testing.assert_allclose(again.coef, first.coef)
    wild = sdca(x, y, loss=loss, weights=weights, dual=rng.normal(0, 5, len(y)))
    assert wild.objective == pytest.approx(first.objective, rel=1e-5)


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "hinge"])
def test_reaches_scikit_learn_s_optimum(loss):
    pytest.importorskip("sklearn")
    from sklearn import datasets, linear_model, svm

    load = datasets.load_diabetes if loss in ("squared", "poisson") else datasets.load_breast_cancer
    x, y = load(return_X_y=True)
    x, y = (x - x.mean(0)) / x.std(0), y / (100 if y.max() > 1 else 1)
    weights, l2 = 1.0 + np.arange(len(y)) % 3, 10
    model = {
        "squared": linear_model.Ridge(alpha=l2),
        "logistic": linear_model.LogisticRegression(C=1 / l2, solver="newton-cholesky"),
        "poisson": linear_model.PoissonRegressor(
            alpha=l2 / weights.sum(), solver="newton-cholesky"
        ),
        "hinge": svm.LinearSVC(C=1 / l2, loss="hinge", max_iter=10**6, random_state=0),
    }[loss]
    want = model.set_params(fit_intercept=False, tol=1e-10).fit(x, y, sample_weight=weights).coef_
    for features in (x, sparse.csr_matrix(x)):
        fit = sdca(features, y, loss=loss, l2=l2, weights=weights, tol=1e-13, max_epochs=10**5)
        np.testing.assert_allclose(fit.coef, want.ravel(), atol=1e-5)


def test_threads_change_no_bit(rng):
    x, y, _ = problem(rng, 3000, 100)
    fits = []
    for count in (1, 3):
        with threads(count):
            fits.append(sdca(x, y, loss="logistic", tol=0, max_epochs=2))
    np.testing.assert_equal(*fits)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(device, shape):
    for features in (device.put(np.zeros(shape)), csr_on(device, sparse.csr_array(shape))):
        fit = device.call(sdca, features, np.ones(shape[0]), loss="hinge")
        assert fit.converged and fit.coef.tolist() == [0] * shape[1]


def test_stopping_early_warns(rng):
    with pytest.warns(RuntimeWarning, match="duality gap"):
        assert not sdca(*problem(rng)[:2], max_epochs=1).converged


def broken(**parts):
    matrix = sparse.csr_array(np.eye(3))
    vars(matrix).update({name: np.array(part) for name, part in parts.items()})
    return matrix


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"loss": "huber"}, ValueError, "loss"),
        ({"l2": 0}, ValueError, "l2"),
        ({"l2": 1e-320}, ValueError, "l2"),
        ({"features": np.ones(3)}, ValueError, r"\(n, d\)"),
        ({"features": np.diag([1, np.nan, 1])}, ValueError, "features .* row 1"),
        ({"features": broken(indices=[0, 3, 1])}, IndexError, "column indices"),
        ({"features": broken(indptr=[0, 2, 1, 3])}, ValueError, "row pointers"),
        ({"features": broken(indptr=[0, 1, 2, 9])}, ValueError, "row pointers"),
        ({"labels": None}, TypeError, "labels"),
        ({"labels": [1, 0]}, ValueError, "labels"),
        ({"labels": [1, 0, np.inf]}, ValueError, "row 2"),
        ({"labels": [1, 0, -1], "loss": "hinge"}, ValueError, "0 and 1, or -1 and 1"),
        ({"labels": [1, 0, -1], "loss": "poisson"}, ValueError, "at least 0"),
        ({"weights": [1, -1, 1]}, ValueError, "weights"),
        ({"prior": [1]}, ValueError, "prior"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        sdca(**{"features": np.eye(3), "labels": [1, 0, 1], **change})
