"""Weights and reductions, fused with an elementwise rule or applied to losses already computed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, as_array, detach, is_recorded
from jitops._core.arrays.variants import Variants
from jitops._core.checks import one_of, require_broadcast
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import map_rule, sum_rule
from jitops._core.rules.scalar import like, masked
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast

_COST = 4
_TAME = 2.0**31  # its fourth power is still a float32
_FLOAT64 = np.dtype(np.float64)


class Loss(NamedTuple):
    """A rule of ``(prediction, target, *parameters)``, and one that gives its two derivatives."""

    value: Callable[..., Any]
    slopes: Callable[..., Any]


# In both templates the first argument has the float type that everything is converted to.
@functools.cache
def _weighted(value: Callable[..., Any]) -> Callable[..., Any]:
    @rule
    def weighted(one: Any, prediction: Any, target: Any, weight: Any, parameters: Any) -> Any:
        loss = value(like(one, prediction), like(one, target), *parameters)
        return masked(like(one, weight), loss)

    return weighted


@functools.cache
def _partial(loss: Loss, position: int) -> Callable[..., Any]:
    """`g` times a `share` of the weighted loss's derivative in its prediction, target or weight."""
    value, slopes = loss

    @rule
    def of_input(
        share: Any, g: Any, prediction: Any, target: Any, weight: Any, parameters: Any
    ) -> Any:
        slope = slopes(like(share, prediction), like(share, target), *parameters)[position]
        return masked(like(share, g) * share * like(share, weight), slope)

    @rule
    def of_weight(
        share: Any, g: Any, prediction: Any, target: Any, weight: Any, parameters: Any
    ) -> Any:
        loss = value(like(share, prediction), like(share, target), *parameters)
        return like(share, g) * share * loss

    return of_weight if position == 2 else of_input


class _Call(NamedTuple):
    loss: Loss
    weighted: Callable[..., Any]
    one: Any
    parameters: tuple[Any, ...]
    divisor: int  # of the sum; 0 to keep each element
    dtype: np.dtype[Any]  # of the result


@primitive
def _fused(predictions: Array, targets: Array, weights: Array, *, call: _Call) -> Array:
    _, weighted, one, parameters, divisor, dtype = call
    args = weighted, predictions.shape, one.dtype, one, predictions, targets, weights, parameters
    if divisor:
        return sum_rule(*args, cost=_COST, divisor=divisor, result=dtype)
    return map_rule(*args, cost=_COST)


@_fused.defvjp_joint
def _fused_rule(needed: Any, g: Array, out: Array, *args: Array, call: _Call) -> list[Array]:
    loss, _, one, parameters, divisor, _ = call
    shape, share = args[0].shape, 1 / (divisor or 1)

    def gradient(position: int) -> Array:
        slope = _partial(loss, position)
        if not is_recorded(g, *args):
            return map_rule(slope, shape, one.dtype, one * share, g, *args, parameters, cost=_COST)
        if position == 2:
            return (
                g * share * _fused(*args[:2], one, call=call._replace(divisor=0, dtype=one.dtype))
            )
        arrays = [cast(x, one.dtype) for x in (g, *args)]
        if args[2] is not one:  # `masked` hides a NaN, but not from the next derivative
            slopes = map_rule(
                slope, shape, one.dtype, one, one, *map(detach, args[:2]), one, parameters
            )
            wild = (detach(args[2]) == 0) & ~np.isfinite(slopes)
            arrays[1:3] = [np.where(wild, one / 2, x) for x in arrays[1:3]]
        return np.broadcast_to(slope(share, *arrays, parameters), shape)

    return [unbroadcast(gradient(i), args[i]) if need else None for i, need in enumerate(needed)]


@rule
def _quotient(total: Any, weight: Any, repeats: Any) -> Any:
    return total / (weight * repeats) if weight != 0 else 0.0


@primitive
def _weighted_mean(total: Array, weight: Array, *, repeats: float, dtype: Any) -> Array:
    """`total` over the sum of the weights, each of which counts `repeats` times; 0 if that is 0."""
    return map_rule(_quotient, (), dtype, total, weight, repeats)


@_weighted_mean.defvjp_joint
def _weighted_mean_rule(
    needed: Any, g: Array, out: Array, total: Array, weight: Array, *, repeats: float, dtype: Any
) -> tuple[Array, Array]:
    by_total = _weighted_mean(cast(g, _FLOAT64), weight, repeats=repeats, dtype=_FLOAT64)
    if not needed[1]:
        return by_total, None
    return by_total, -by_total * _weighted_mean(total, weight, repeats=1.0, dtype=_FLOAT64)


@functools.lru_cache(maxsize=256)
def _call(loss: Loss, dtype: Any, divisor: int, result: Any, parameters: Any) -> _Call:
    numbers = tuple(map(dtype.type, parameters))
    return _Call(loss, _weighted(loss.value), dtype.type(1), numbers, divisor, result)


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
    shape, size, dtype = predictions.shape, predictions.size or 1, predictions.dtype
    require_broadcast("targets", targets.shape, shape)
    if weights is not None:
        require_broadcast("weights", weights.shape, shape)
    if dtype.kind != "f":
        dtype = float_dtype(targets.dtype)
    if reduction == "mean" and weights is not None:
        call = _call(loss, dtype, 1, _FLOAT64, parameters)
        total = _fused(predictions, targets, weights, call=call)
        call = _call(_ITSELF, _FLOAT64, 1, _FLOAT64, ())
        weight = _fused(weights, call.one, call.one, call=call)
        return _weighted_mean(total, weight, repeats=size / (weights.size or 1), dtype=dtype)
    divisor = size if reduction == "mean" else int(reduction == "sum")
    call = _call(loss, dtype, divisor, dtype, parameters)
    return _fused(predictions, targets, call.one if weights is None else weights, call=call)


@rule
def _itself(loss: float, _: float) -> float:
    return loss


@rule
def _itself_slopes(loss: float, _: float) -> tuple[float, float]:
    return like(loss, 1), like(loss, 0)


_ITSELF = Loss(_itself, _itself_slopes)


@rule
def _is_wild(x: Any, weight: Any, mask: Any) -> Any:
    return (weight == 0) & (x != mask) & (not abs(x) < np.float32(_TAME))


_may_have_zeros, _may_be_set = Variants(lambda x: not x.all()), Variants(lambda x: x.any())
for _question in (_may_have_zeros, _may_be_set):
    _question.defcuda(lambda x: True)  # cheaper than waiting to find out


def defused(rows: Array, weights: Array, mask: float = 0.0) -> Array:
    """`rows`, with 0 for whatever in one of weight 0 could turn that row's gradient of 0 into NaN.

    `weights` has one for each row, or is None. The value `mask` stays.
    """
    if weights is None or rows.dtype.kind != "f":
        return rows
    require_broadcast("weights", weights.shape, rows.shape[:-1])
    if not _may_have_zeros(each := detach(weights).reshape((*weights.shape, 1))):
        return rows
    wild = map_rule(_is_wild, rows.shape, np.bool_, detach(rows), each, rows.dtype.type(mask))
    return np.where(wild, 0, rows) if _may_be_set(wild) else rows


def reduce(losses: Array, weights: Array, reduction: str) -> Array:
    """Weight and reduce `losses`, one for each example. Booleans and integers give float64."""
    losses = as_array(losses)
    return evaluate(_ITSELF, losses, losses.dtype.type(0), weights, reduction)
