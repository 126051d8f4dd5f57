"""Gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array, array_module, detach
from jitops._core.checks import as_int, as_positive, as_real
from jitops.autodiff.tape import is_float
from jitops.autodiff.transforms import stop_gradient, vjp
from jitops.autodiff.variable import no_grad, plain


def _floats(result: Any) -> list[Array]:
    items = [np.asarray(x) if isinstance(x, float | np.generic) else x for x in tree.leaves(result)]
    return [x for x in items if is_float(x)]


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    *,
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    rng: Any = 0,
) -> None:
    """Compare the gradients of `f` with central differences, along a random direction.

    Parameters
    ----------
    f : callable
        Returns an array, or nested lists, tuples and dicts of arrays.
    args : sequence
        The point to check at, away from any kink. Floats are converted to float64.
    order : int
        The highest derivative to check.
    eps : float
        The step of the differences.
    rtol, atol : float
        The tolerance, relative to the derivative's magnitude and absolute.
    rng : int or numpy.random.Generator
        The source of the directions.

    Raises
    ------
    AssertionError
        Naming the order and the argument whose derivative is wrong.

    Examples
    --------
    >>> jo.check_grads(lambda a, b: np.tanh(a @ b), (np.ones((2, 3)), np.full(3, 0.2)), order=3)
    """
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple of arguments, got {type(args).__name__}")
    order, eps = as_int("order", order, minimum=1), as_positive("eps", eps)
    rtol, atol = as_real("rtol", rtol, 0), as_real("atol", atol, 0)
    generator = np.random.default_rng(rng)
    named = [
        (name, plain(name, x) if isinstance(x, float) or hasattr(x, "shape") else x)
        for name, x in tree.named_leaves(tuple(args), "args")
    ]
    names = [name for name, x in named if is_float(x)]
    if not names:
        raise TypeError("args must hold at least one float or float array, got none")

    def flat_f(*point: Array) -> list[Array]:
        supply = iter(point)
        leaves = [next(supply) if is_float(x) else x for _, x in named]
        return _floats(f(*tree.unflatten(tuple(args), leaves)))

    def noise(like: Array) -> Array:
        return array_module(like).asarray(generator.standard_normal(like.shape))

    def check(
        function: Callable[..., list[Array]], point: list[Array], names: list[str], level: int
    ) -> None:
        with no_grad():
            value, pullback = vjp(function, *point)
            seeds = [noise(y) for y in value]
            gradients = pullback(seeds)
        for k, (name, gradient) in enumerate(zip(names, gradients, strict=True)):
            direction = noise(point[k])
            ahead, behind = (
                stop_gradient(
                    function(*point[:k], _shifted(point[k], step, direction), *point[k + 1 :])
                )
                for step in (eps, -eps)
            )
            terms = [
                _slope(a, b, eps) * seed for a, b, seed in zip(ahead, behind, seeds, strict=True)
            ]
            numeric = sum(float(term.sum()) for term in terms)
            analytic = float((detach(gradient) * direction).sum())
            scale = sum(float((term * term).sum()) for term in terms) ** 0.5
            if not abs(numeric - analytic) <= atol + rtol * max(scale, abs(numeric)):
                raise AssertionError(
                    f"the derivative of order {level} with respect to {name} is {analytic:.8g}, "
                    f"but finite differences give {numeric:.8g}"
                )
        if level < order:
            count = len(point)

            def derivative(*both: Array) -> list[Array]:
                return list(vjp(function, *both[:count])[1](list(both[count:])))

            seed_names = [f"the gradient of result {i}" for i in range(len(seeds))]
            check(derivative, point + seeds, names + seed_names, level + 1)

    check(flat_f, [x.astype(np.float64) for _, x in named if is_float(x)], names, 1)


def _shifted(x: Array, step: float, direction: Array) -> Array:
    return array_module(x).asarray(x + step * direction)


def _slope(ahead: Array, behind: Array, eps: float) -> Array:
    """The central difference; 0 where the result is the same infinity or NaN on both sides."""
    constant = (ahead == behind) | (np.isnan(ahead) & np.isnan(behind))
    with np.errstate(invalid="ignore"):
        return np.where(constant, 0.0, (ahead - behind) / (2 * eps))
