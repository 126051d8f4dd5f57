"""`sdca`: stochastic dual coordinate ascent for linear models."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.randomness import generator
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.transfer import moved
from jitops._core.checks import as_finite, as_int, as_positive, one_of, require_integers
from jitops._core.devices import CPU
from jitops._core.loops.index import Each
from jitops.optim import dual_rules as rules
from jitops.optim.dual_kernels import REPLAY, Matrix, outputs, squared_norms, sweep

_LOSSES = {
    "squared": rules.SQUARED,
    "logistic": rules.LOGISTIC,
    "poisson": rules.POISSON,
    "hinge": rules.HINGE,
    "smooth_hinge": rules.SMOOTH_HINGE,
}


class DualSolution(NamedTuple):
    """What `sdca` returns."""

    coef: Array
    dual: Array
    objective: float
    gap: float
    epochs: int
    converged: bool


class _Settings(NamedTuple):
    loss: int
    l2: float
    l1: float
    tol: float
    max_epochs: int
    rng: np.random.Generator


def sdca(
    features: Any,
    labels: Array,
    *,
    loss: str = "squared",
    l2: float = 1.0,
    l1: float = 0.0,
    weights: Array = None,
    tol: float = 1e-6,
    max_epochs: int = 1000,
    dual: Array = None,
    prior: Array = None,
    rng: Any = 0,
) -> DualSolution:
    r"""Fit a linear model by stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

    .. math:: \min_w \sum_i c_i L(x_i \cdot w, y_i)
              + \frac{\text{l2}}{2} \|w - \text{prior}\|^2 + \text{l1} \|w\|_1

    It needs no learning rate, and its duality gap bounds the distance to the minimum. For an
    intercept, add a constant column. It computes in float64, and waits for the GPU after each
    epoch.

    Parameters
    ----------
    features : array or sparse matrix of shape (n, d)
        A sparse one is SciPy's or CuPy's. CSR is used as it is; other formats are converted.
    labels : array of shape (n,)
        For the three classifiers 0 and 1, or -1 and 1. For "poisson", at least 0.
    loss : {"squared", "logistic", "poisson", "hinge", "smooth_hinge"}
        "squared" is :math:`(z - y)^2 / 2` and "poisson" is :math:`e^z - y z`. "smooth_hinge" is
        quadratic for margins between 0 and 1.
    l2 : float
        Above 0.
    l1 : float
    weights : array of shape (n,), optional
        The :math:`c_i`, at least 0. By default 1.
    tol : float
        Stop once the gap is at most `tol` times the objective's magnitude. If `max_epochs` comes
        first there is a `RuntimeWarning`, unless `tol` is 0.
    max_epochs : int
    dual : array of shape (n,), optional
        An earlier solution's, to start from.
    prior : array of shape (d,), optional
        What `l2` pulls towards, in place of 0.
    rng : int or numpy.random.Generator
        Shuffles the examples in each epoch.

    Returns
    -------
    coef : array of shape (d,)
    dual : array of shape (n,)
    objective, gap : float
        The minimum lies between ``objective - gap`` and `objective`.
    epochs : int
    converged : bool
        These six are the fields of a named tuple.

    Examples
    --------
    >>> fit = jo.optim.sdca([[1.0, 0.0], [0.0, 2.0]], [2.0, 5.0], l2=1.0)
    >>> fit.coef, fit.gap, fit.converged
    (array([1., 2.]), 0.0, True)
    """
    settings = _Settings(
        _LOSSES[one_of("loss", loss, _LOSSES)],
        as_positive("l2", l2),
        as_finite("l1", l1, 0),
        as_finite("tol", tol, 0),
        as_int("max_epochs", max_epochs, minimum=0),
        generator(rng),
    )
    columns = starts = shape = None
    if hasattr(features, "tocsr"):
        matrix = features.tocsr()
        features, columns, starts, shape = matrix.data, matrix.indices, matrix.indptr, matrix.shape
    fit = _solve(features, labels, weights, dual, prior, columns, starts, shape, settings)
    if settings.tol and not fit.converged:
        warnings.warn(
            f"sdca stopped after {fit.epochs} epochs with a duality gap of {fit.gap:.3g} on an "
            f"objective of {fit.objective:.3g}: raise max_epochs or l2, or scale the features",
            RuntimeWarning,
            stacklevel=2,
        )
    return fit


def _sparse_rows(values: Array, columns: Array, starts: Array, shape: tuple[int, ...]) -> Matrix:
    """A CSR matrix that has been checked, with no column twice in a row."""
    require_integers("features.indices", columns)
    require_integers("features.indptr", starts)
    xp, starts = array_module(values), dense(starts, np.int64)
    if not (
        starts.shape == (shape[0] + 1,)
        and values.ndim == 1
        and columns.shape == values.shape
        and starts[0] == 0
        and starts[-1] <= values.size
        and (starts[1:] >= starts[:-1]).all()
    ):
        raise ValueError("features must be a valid CSR matrix, got row pointers that do not fit")
    values, columns = values[: int(starts[-1])], columns[: int(starts[-1])]
    if columns.size and not (columns.min() >= 0 and columns.max() < shape[1]):
        raise IndexError(f"features must have column indices in [0, {shape[1]}), got others")
    rising = xp.ones(columns.size + 1, bool)
    rising[1:-1] = columns[1:] > columns[:-1]
    rising[starts] = True
    if not rising.all():
        row = np.searchsorted(starts, xp.arange(columns.size), side="right") - 1
        order = np.lexsort(np.stack([columns.astype(np.int64), row]))
        values, columns = values[order], columns[order]
        rising[1:-1] = columns[1:] > columns[:-1]
        rising[starts] = True
        slot = np.cumsum(rising) - 1  # of each entry once its repeats are merged
        values = np.bincount(slot[:-1], weights=values).astype(values.dtype)
        columns, starts = columns[rising[:-1]], slot[starts]
    index = np.int32 if shape[1] < 2**31 else np.int64
    return Matrix(dense(values), dense(columns, index), dense(starts, np.int64), shape[1], True)


def _vector(name: str, x: Array, length: int, low: float = -math.inf) -> Array:
    if x.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), got shape {x.shape}")
    x = x.astype(np.float64)
    _require(name, np.isfinite(x) & (x >= low), x, "finite" + " and at least 0" * (low == 0))
    return x


def _require(name: str, good: Array, x: Array, expected: str) -> None:
    if np.count_nonzero(good) < good.size:
        row = int(good.argmin())
        raise ValueError(f"{name} must be {expected}, got {float(x[row])} in row {row}")


def _table(rows: Matrix, labels: Array, weights: Array, dual: Array, settings: _Settings) -> Array:
    """For each row: its label, its weight over l2, its curvature and a feasible dual."""
    n, loss = len(weights), settings.loss
    counted = weights > 0  # the other rows are never visited, and may hold anything
    if labels.shape == (n,) and not counted.all():
        labels = np.where(counted, labels, True)
    y = _vector("labels", labels, n, 0 if loss == rules.POISSON else -math.inf)
    a = np.zeros_like(y) if dual is None else _vector("dual", dual, n)
    if loss == rules.POISSON:
        a = np.minimum(a, y)
    elif loss != rules.SQUARED:
        negative = 0 if (y == 0).any() else -1
        _require("labels", (y == 1) | (y == negative), y, "0 and 1, or -1 and 1")
        y = (y == 1).astype(np.float64) * 2 - 1
        a = y * np.clip(y * a, 0, 1)
    norms = np.where(counted, squared_norms(rows.values, rows.starts), 0.0)
    _require("the squared norms of features", np.isfinite(norms), norms, "finite")
    with np.errstate(all="ignore"):
        scale = weights / settings.l2
        curvature = scale * norms
    _require("weights * |features|**2 / l2", np.isfinite(curvature), curvature, "finite")
    return dense(np.stack([y, scale, curvature, np.where(counted, a, 0.0)], axis=1))


@Each
def _row_terms(i: int, terms: Array, z: Array, table: Array, weights: Array, loss: int) -> None:
    """A row's parts of the objective and of the gap."""
    value, gap = rules.loss_and_gap(loss, z[i], table[i, 0], table[i, 3])
    weight = weights[i]
    terms[0, i], terms[1, i] = (weight * value, weight * gap) if weight else (0.0, 0.0)


_ARRAYS = ("features", "labels", "weights", "dual", "prior", "columns", "starts")


@op(nullable=_ARRAYS[2:], cpu_plans=False, **dict.fromkeys(_ARRAYS, Role.CONSTANT))  # type: ignore[arg-type]
def _solve(
    features: Array,
    labels: Array,
    weights: Array,
    dual: Array,
    prior: Array,
    columns: Array,
    starts: Array,
    shape: tuple[int, ...] | None,
    settings: _Settings,
) -> DualSolution:
    xp, dtype = array_module(features), float_dtype(features.dtype)
    loss, l2, l1, tol, max_epochs, rng = settings
    size = features.shape if shape is None else shape
    if len(size) != 2:
        raise ValueError(f"features must have shape (n, d), got shape {size}")
    n, d = size
    values = dense(features, dtype)
    if shape is None:
        rows = Matrix(values.ravel(), xp.empty(0, np.int32), xp.arange(n + 1) * d, d, False)
    else:
        rows = _sparse_rows(values, columns, starts, shape)
    weights = xp.ones(n) if weights is None else _vector("weights", weights, n, 0)
    table = _table(rows, labels, weights, dual, settings)
    center = 0.0 if prior is None else _vector("prior", prior, d)
    v = empty(features, (d,), np.float64, "coef")  # the coefficients before l1 shrinks them
    v[...] = center
    cut, terms = l1 / l2, xp.empty((2, n))
    active = moved(np.flatnonzero(weights > 0), CPU)
    if dual is not None:
        sweep(v, rows, cut, xp.asarray(active), table, REPLAY)

    for epochs in range(max_epochs + 1):
        if epochs:
            sweep(v, rows, cut, xp.asarray(rng.permutation(active)), table, loss)
        _row_terms.run(n, 40, terms, outputs(v, rows, cut), table, weights, loss)
        coef, sums = v - v.clip(-cut, cut), terms.sum(1)
        sums[0] += (l2 / 2 * (coef - center) ** 2 + l1 * abs(coef)).sum()
        objective, gap = sums.tolist()
        converged = math.isfinite(objective) and gap <= tol * abs(objective)
        if converged:
            break
    return DualSolution(
        coef.astype(dtype), table[:, 3].astype(dtype), objective, gap, epochs, converged
    )
