"""Sampling classes, rankings and Gaussian noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, as_array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.randomness import new_key
from jitops._core.arrays.unwidened import result_like, seen_as
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
    Spec,
)
from jitops._core.checks import (
    as_bool,
    as_finite,
    as_positive,
    refuse_where,
    require_broadcast,
    require_last_axis,
)
from jitops._core.loops.index import Each
from jitops._core.rules.draws import normal
from jitops.autodiff import primitive
from jitops.random.gumbel import pick, rank


@op(probs=Role.CONSTANT | Role.DIRECT, results=lambda probs: Spec(probs.shape[:-1], np.int64))
def categorical(probs: Array, *, rng: Any = None, check: bool = True) -> Array:
    """Draw one class from each distribution on the last axis. One of probability 0 never comes.

    Parameters
    ----------
    probs : array of shape (..., C)
        Finite and not negative, with a positive sum, which need not be 1.
    rng : int or generator, optional
        A seed, or a NumPy, CuPy or torch generator. By default, fresh entropy.
    check : bool
        Verify `probs`, which waits for the GPU. Unchecked bad rows give some class in range.

    Returns
    -------
    int64 array of shape (...)

    Examples
    --------
    >>> jo.random.categorical([[0, 1, 0], [0, 0, 0.2]], rng=0)
    array([1, 2])
    """
    require_last_axis("probs", probs, minimum=1)
    return pick(probs, rng, as_bool("check", check))


@op(scores=Role.CONSTANT, results=lambda scores: Spec(scores.shape, np.int64))
def plackett_luce(
    scores: Array, temperature: float = 1.0, *, rng: Any = None, check: bool = True
) -> Array:
    """Draw a ranking of each list on the last axis.

    Items are picked without replacement, with probability in proportion to
    ``exp(score / temperature)``. Those with a score of ``-inf`` come last.

    Parameters
    ----------
    scores : array of shape (..., N)
    temperature : float
        Above 0.
    rng : int or generator, optional
    check : bool
        Refuse NaN scores, which waits for the GPU.

    Returns
    -------
    int64 array of shape (..., N)
        Indices, first pick first.

    Examples
    --------
    >>> jo.random.plackett_luce([1.0, 3.0, 2.0], temperature=0.01, rng=0)
    array([1, 2, 0])
    """
    require_last_axis("scores", scores)
    temperature = as_positive("temperature", temperature)
    if as_bool("check", check):
        refuse_where("scores", scores, scores != scores, "not be NaN")
    return rank(scores, temperature, new_key(rng, scores))


@Each
def _add_normal(i: int, out: Array, x: Array, key: Any, sigma: float) -> None:
    out[i] = x[i] + type(x[i])(sigma) * normal(key, i, x[i])


@primitive
def _noisy(x: Array, *, key: Any, sigma: float) -> Array:
    out = result_like(x, x.shape, x.dtype)
    _add_normal.run(out.size, 30, out.ravel(), dense(x).ravel(), key, sigma)
    return out


_noisy.defvjp(lambda g, out, x, key, sigma: g)


@op(x=Role.DIRECT, sigma=Role.NUMBER, results=FLOATS)
def add_noise(x: Array, sigma: Array, *, rng: Any = None) -> Array:
    """Add Gaussian noise. It is differentiable in both arguments, and never waits for the GPU.

    Parameters
    ----------
    x : array
    sigma : float or array
        The standard deviation: at least 0, or an array that broadcasts to `x`.
    rng : int or generator, optional

    Examples
    --------
    >>> noisy = jo.random.add_noise(np.zeros(100_000, np.float32), 2.0, rng=0)
    >>> noisy.dtype, round(float(noisy.std()), 1)
    (dtype('float32'), 2.0)
    """
    x = seen_as(x)
    if isinstance(sigma, int | float):
        sigma = as_finite("sigma", sigma, 0)
        return _noisy(x, key=new_key(rng, x), sigma=sigma)
    require_broadcast("sigma", sigma.shape, x.shape)
    zeros = empty(x, x.shape, x.dtype)
    zeros.fill(0)
    return as_array(x + cast(sigma, x.dtype) * _noisy(zeros, key=new_key(rng, x), sigma=1.0))
