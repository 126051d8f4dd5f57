"""Weights and reductions, fused with an elementwise rule or applied to losses already computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.checks import one_of, require_broadcast
from jitops._core.compile import rule
from jitops._core.kinds import Array, as_array, is_recorded
from jitops._core.layout import cast, float_dtype
from jitops._core.loops import map_rule, sum_rule
from jitops._core.scalar import like
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.losses.rules import masked

_COST = 4


class Loss(NamedTuple):
    """A rule of ``(prediction, target, *parameters)``, and one that gives its two derivatives."""

    value: Callable[..., Any]
    slopes: Callable[..., Any]


# In both templates `one` only carries the float type that everything is converted to.
@functools.cache
def _weighted(value: Callable[..., Any]) -> Callable[..., Any]:
    @rule
    def weighted(one: Any, prediction: Any, target: Any, weight: Any, parameters: Any) -> Any:
        loss = value(like(one, prediction), like(one, target), *parameters)
        return masked(like(one, weight), loss)

    return weighted


@functools.cache
def _partial(loss: Loss, position: int) -> Callable[..., Any]:
    """`g` times the weighted loss's derivative in its prediction, target or weight."""
    value, slopes = loss

    @rule
    def of_input(
        one: Any, g: Any, prediction: Any, target: Any, weight: Any, parameters: Any
    ) -> Any:
        slope = slopes(like(one, prediction), like(one, target), *parameters)[position]
        return masked(like(one, g) * like(one, weight), slope)

    @rule
    def of_weight(
        one: Any, g: Any, prediction: Any, target: Any, weight: Any, parameters: Any
    ) -> Any:
        return like(one, g) * value(like(one, prediction), like(one, target), *parameters)

    return of_weight if position == 2 else of_input


@primitive
def _fused(
    predictions: Array, targets: Array, weights: Array, *, loss: Loss, parameters: Any, summed: bool
) -> Array:
    one, *rest = parameters
    run = sum_rule if summed else map_rule
    operands = one, predictions, targets, weights, tuple(rest)
    return run(_weighted(loss.value), predictions.shape, one.dtype, *operands, cost=_COST)


@_fused.defvjp_joint
def _fused_rule(
    needed: tuple[bool, ...],
    g: Array,
    out: Array,
    *args: Array,
    loss: Loss,
    parameters: Any,
    summed: bool,
) -> list[Array]:
    one, *rest = parameters
    shape = args[0].shape

    def gradient(position: int) -> Array:
        if not is_recorded(g, *args):
            return map_rule(
                _partial(loss, position), shape, one.dtype, one, g, *args, tuple(rest), cost=_COST
            )
        if position == 2:
            return g * _fused(*args[:2], one, loss=loss, parameters=parameters, summed=False)
        arrays = [cast(x, one.dtype) for x in (g, *args)]
        return np.broadcast_to(_partial(loss, position)(1.0, *arrays, tuple(rest)), shape)

    return [unbroadcast(gradient(i), args[i]) if need else None for i, need in enumerate(needed)]


@functools.lru_cache(maxsize=64)
def _numbers(dtype: np.dtype[Any], *parameters: float) -> tuple[Any, ...]:
    return tuple(map(dtype.type, (1, *parameters)))


def _divide(total: Array, weights: Array, size: int) -> Array:
    """`total` over the sum of the weights, broadcast to `size` elements; 0 if that is 0."""
    if weights is None or not size:
        return (total[()] if type(total) is np.ndarray else total) / (size or 1)
    weight = weights.sum(dtype=np.float64) * (size / weights.size)
    return np.where(weight == 0, 0.0, total / np.where(weight == 0, 1.0, weight))


def evaluate(
    loss: Loss,
    predictions: Array,
    targets: Array,
    weights: Array,
    reduction: str,
    *parameters: float,
) -> Array:
    """Check the arguments that all losses share, and run `loss` in one pass."""
    one_of("reduction", reduction, ("mean", "sum", "none"))
    shape = predictions.shape
    require_broadcast("targets", targets.shape, shape)
    if weights is not None:
        require_broadcast("weights", weights.shape, shape)
    dtype = predictions.dtype if predictions.dtype.kind == "f" else float_dtype(targets.dtype)
    numbers = _numbers(dtype, *parameters)
    scale = numbers[0] if weights is None else weights
    result = _fused(
        predictions, targets, scale, loss=loss, parameters=numbers, summed=reduction != "none"
    )
    if reduction == "mean":
        result = _divide(result, weights, math.prod(shape))
    return np.array(result, dtype) if type(result) is np.float64 else cast(result, dtype)


@rule
def _itself(loss: float, _: float) -> float:
    return loss


@rule
def _itself_slopes(loss: float, _: float) -> tuple[float, float]:
    return like(loss, 1), like(loss, 0)


_ITSELF = Loss(_itself, _itself_slopes)


def reduce(losses: Array, weights: Array, reduction: str) -> Array:
    """Weight and reduce `losses`, one for each example. Booleans and integers give float64."""
    losses = as_array(losses)
    return evaluate(_ITSELF, losses, losses, weights, reduction)
