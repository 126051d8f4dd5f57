"""Sampling classes and rankings with the Gumbel trick, and Gaussian noise."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core import randomness
from jitops._core.boundary import Role
from jitops._core.checks import (
    as_bool,
    as_finite,
    as_positive,
    refuse_where,
    require_broadcast,
    require_last_axis,
)
from jitops._core.compile import rule
from jitops._core.dispatch import op
from jitops._core.kinds import Array, as_array, detach
from jitops._core.layout import as_float, cast
from jitops._core.loops import map_rule
from jitops._core.scalar import log


@rule
def _perturbed_score(score: float, top: float, temperature: float, u: float) -> float:
    """Minus the sum of a scaled score and Gumbel noise, so that the first pick is the lowest.

    Scores are taken from their list's `top`, or large ones would swallow the noise.
    """
    gap = np.float64(top) - np.float64(score) if score < top else 0.0
    return gap / temperature + log(-log(u))


@rule
def _perturbed_probability(probability: float, u: float) -> float:
    return log(np.float64(probability)) - log(-log(u))


@op(probs=Role.CONSTANT)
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
    if as_bool("check", check):
        refuse_where(
            "probs", probs, ~((probs >= 0) & (probs < math.inf)), "be finite and not negative"
        )
        top = probs.max(-1)
        refuse_where("probs", top, top == 0, "have a positive sum in each row")
    u = randomness.uniform(rng, probs.shape, np.float64, probs)
    keys = map_rule(_perturbed_probability, probs.shape, np.float64, probs, u, cost=30)
    return as_array(cast(keys.argmax(-1), np.int64))


@op(scores=Role.CONSTANT)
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
    top = scores.max(-1, keepdims=True) if scores.size else scores
    u = randomness.uniform(rng, scores.shape, np.float64, scores)
    keys = map_rule(
        _perturbed_score, scores.shape, np.float64, scores, top, temperature, u, cost=30
    )
    # Far below the top a key has no bits left for the noise, which must still break the ties.
    return _argsort_by(keys, u)


def _argsort_by(keys: Array, ties: Array) -> Array:
    first = np.argsort(ties, axis=-1)
    second = np.argsort(np.take_along_axis(keys, first, -1), axis=-1, kind="stable")
    return np.take_along_axis(first, second, -1).astype(np.int64, copy=False)


@op("x", sigma=Role.NUMBER)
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
    x = as_float(x)
    if isinstance(sigma, int | float):
        sigma = as_finite("sigma", sigma, 0)
    else:
        require_broadcast("sigma", sigma.shape, x.shape)
        sigma = cast(sigma, x.dtype)
    return as_array(x + sigma * randomness.normal(rng, x.shape, x.dtype, detach(x)))
