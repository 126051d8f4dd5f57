"""Softmax cross-entropy, for class ids and for probabilities."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module, detach, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import seen_as
from jitops._core.calls.indices import require_in_range
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    EVERYWHERE,
)
from jitops._core.calls.transfer import is_set
from jitops._core.checks import (
    as_bool,
    as_int,
    refuse_where,
    require_broadcast,
    require_integers,
    require_last_axis,
)
from jitops._core.jit.coded import patches_coded, takes_coded
from jitops._core.jit.compile import rule
from jitops._core.loops.axes import in_memory_order
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule, sum_rule
from jitops._core.loops.exponential_sums import (
    EXP_COST,
    INVERSE,
    LOG_TOTAL,
    scaled_softmax,
    top_and,
    top_and_total,
)
from jitops._core.loops.fold import fold_over
from jitops._core.loops.fold_templates import Fold
from jitops._core.loops.index import Each
from jitops._core.loops.long_integers import as_logits
from jitops._core.loops.row_steps import row_sums
from jitops._core.loops.rows import Rows
from jitops._core.rules.exponentials import below, log_probability, log_total, probability
from jitops._core.rules.scalar import expm1, like, masked
from jitops.autodiff.primitive import primitive
from jitops.autodiff.weighted import defused, reduce
from jitops.losses.declarations import of_rows
from jitops.scatter import scatter_sub
from jitops.stats import log_softmax, softmax

_INT64 = np.dtype(np.int64)

# Throughout, a logit is taken from its row's maximum before the logarithm is added. The usual
# `logsumexp(x) - x[id]` would lose as many digits as the logits have before the point.


@Rows
def _class_row(row: int, team: Any, x: Any, n: int, extra: Any, out: Any) -> None:
    line, (ids, unknown) = x[row * n : row * n + n], extra
    top, total = top_and_total(team, line)
    if team[0] == 0:
        if 0 <= ids[row] < n:
            out[row] = log_total(total) - below(line[ids[row]], top)
        else:
            out[row], unknown[0] = math.nan, 1


@takes_coded
@Each
def _pick_classes(row: Any, out: Any, x: Any, layout: Any, rows: Any, unknown: Any) -> None:
    """The end of `_class_row`, for logits with any steps between rows and between classes."""
    (n, down, across), (ids, top, logarithm) = layout, rows
    if 0 <= ids[row] < n:
        out[row] = logarithm[row] - below(x[np.int64(row) * down + ids[row] * across], top[row])
    else:
        out[row], unknown[0] = math.nan, 1


def _by_rows(body: Rows, x: Array, extra: Any) -> Array:
    """The loss that a row's algorithm gives each row of `x`, or None if they do not suit it."""
    if not x.flags.c_contiguous:
        return None
    return body.over((1,), x.shape[:1], dense(x), extra)


def _top_and_logarithm(x: Array) -> tuple[Array, Array]:
    """Each row's maximum, and the logarithm of its exponentials' sum after subtracting that."""
    if x.flags.c_contiguous or not x.flags.f_contiguous:
        return top_and(LOG_TOTAL, dense(x), (1,))
    top, logarithm = top_and(LOG_TOTAL, dense(x.T), (0,))
    return top.T, logarithm.T


@primitive
def _of_classes(x: Array, ids: Array, *, unknown: Array) -> Array:
    """The loss of each row of `x`. An id out of range gives NaN, and sets the flag `unknown`."""
    if (out := _by_rows(_class_row, x, (dense(ids), unknown))) is not None:
        return out
    (top, logarithm), out = _top_and_logarithm(x), array_module(x).empty(len(x), x.dtype)
    flat, steps = (x.T, (1, len(x))) if x.flags.f_contiguous else (x, (x.shape[1], 1))
    rows = dense(ids), top.ravel(), logarithm.ravel()
    _pick_classes.run(len(x), 4, out, dense(flat).ravel(), (x.shape[1], *steps), rows, unknown)
    return out


@patches_coded
@Each
def _set_at_ids(row: Any, out: Any, n: int, ids: Any, g: Any, losses: Any) -> None:
    """The loss tells the probability of the right class, which `out` may hold only rounded."""
    if 0 <= ids[row] < n:
        out[np.int64(row) * n + ids[row]] = masked(g[row], expm1(-losses[row]))


def _of_classes_rule(g: Array, out: Array, x: Array, ids: Array, *, unknown: Array) -> Array:
    if is_recorded(g, x):
        key = array_module(ids).arange(len(ids)), ids
        return scatter_sub(g[:, None] * softmax(defused(x, g, -math.inf)), key, g, mode="drop")
    gradient = scaled_softmax(x, g[:, None], (1,))
    _set_at_ids.run(len(x), 8, gradient.ravel(), x.shape[1], *map(dense, (ids, g, out)))
    return gradient


_of_classes.defvjp(_of_classes_rule, None)


@rule
def _surprise(x: Any, share: Any, top: Any, logarithm: Any) -> Any:
    return (np.float32(0) if share == 0 else -share * log_probability(x, top, logarithm),)


_EXPECTED_SURPRISE = Fold(_surprise, 1, (0.0,))


@rule
def _surprise_at(j: Any, x: Any, shares: Any, top: Any, logarithm: Any) -> Any:
    return _surprise(x[j], shares[j], top, logarithm)[0], np.float32(0)


_sum_surprises = row_sums(_surprise_at, False, streams=2)


@Rows
def _probabilities_row(row: int, team: Any, x: Any, n: int, shares: Any, out: Any) -> None:
    line = x[row * n : row * n + n]
    top, total = top_and_total(team, line)
    logarithm = x.dtype.type(log_total(total))
    loss = _sum_surprises(team, n, (line, shares[row * n :], top, logarithm))[0]
    if team[0] == 0:
        out[row] = loss


@primitive
def _of_probabilities(x: Array, shares: Array) -> Array:
    if (out := _by_rows(_probabilities_row, x, shares)) is not None:
        return out
    operands = x, shares, *_top_and_logarithm(x)
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return fold_over(_EXPECTED_SURPRISE, (0,), x.dtype, *(a.T for a in operands))[0].ravel()
    return fold_over(_EXPECTED_SURPRISE, (1,), x.dtype, *operands)[0].ravel()


_SUM = Fold(rule(lambda x: (x,)), 1, (0.0,))


@rule
def _excess(x: Any, share: Any, g: Any, top: Any, factor: Any, whole: Any) -> Any:
    return masked(g, probability(x, top, factor) * whole - share)


def _by_logits(x: Array, shares: Array, g: Array, *, axes: Shape) -> Array:
    sums = *top_and(INVERSE, dense(x), axes), *fold_over(_SUM, axes, x.dtype, shares)
    return map_rule(_excess, x.shape, x.dtype, x, shares, g, *sums, cost=EXP_COST)


@_of_probabilities.defvjp_joint
def _of_probabilities_rule(needed: Any, g: Array, out: Array, x: Array, shares: Array) -> Any:
    if is_recorded(g, x, shares):
        x, shares = defused(x, g, -math.inf), defused(shares, g)
        by_x = needed[0] and _weighted(g, softmax(x) * np.sum(shares, 1, keepdims=True) - shares)
    else:
        by_x = needed[0] and in_memory_order(_by_logits, x, shares, g[:, None], axes=(1,))
    return by_x, needed[1] and _weighted(-g, log_softmax(x))


def _weighted(g: Array, rows: Array) -> Array:
    if is_recorded(g, rows):
        return masked(g[:, None], rows)
    return map_rule(masked, rows.shape, rows.dtype, g[:, None], rows)


@op("predictions", "targets", "weights", rowwise=True, results=of_rows, autocast=EVERYWHERE)
def softmax_cross_entropy(
    predictions: Array,
    targets: Array,
    *,
    weights: Array = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    check: bool = True,
) -> Array:
    """The cross-entropy of the softmax of logits, with classes on the last axis.

    Parameters
    ----------
    predictions : array of shape (..., C)
        Logits. ``-inf`` masks a class.
    targets : array of shape (...) or (..., C)
        Integer class ids in ``[0, C)``, or probabilities.
    weights : array, optional
        One for each example: broadcasts to (...).
    reduction : {"mean", "sum", "none"}
    ignore_index : int, optional
        Examples with this class id get weight 0.
    check : bool
        Raise `IndexError` for an id out of range and `ValueError` for a negative probability, which
        waits for the GPU. Unchecked, such an id gives a NaN loss. An example of weight 0 may
        hold anything.

    Examples
    --------
    >>> jo.losses.softmax_cross_entropy([[0, 0], [0, 90]], [1, 0], reduction="none").round(1)
    array([ 0.7, 90. ])
    """
    require_last_axis("predictions", predictions, minimum=1)
    batch, classes, check = predictions.shape[:-1], predictions.shape[-1], as_bool("check", check)
    logits = as_logits(predictions, (-1,))
    if targets.shape == predictions.shape:
        if ignore_index is not None:
            raise ValueError("ignore_index must be None when targets holds probabilities")
        if check and _any_negative(detach(targets)):
            shares = _counted(targets, weights, batch)
            refuse_where("targets", shares, shares < 0, "not be negative")
        each = _each_example(_of_probabilities, logits, seen_as(targets, logits.dtype))
        return reduce(each, weights, reduction)
    if targets.shape != batch:
        raise ValueError(
            f"targets must have shape {batch} (class ids) or {predictions.shape} (probabilities), "
            f"got {targets.shape}"
        )
    require_integers("targets", targets)
    ids, unknown = detach(targets), array_module(logits).zeros(1, _INT64)
    if ignore_index is not None:
        counted = ids != as_int("ignore_index", ignore_index)
        ids = np.where(counted, ids, 0)
        weights = counted if weights is None else _without(weights, counted)
    each = _each_example(functools.partial(_of_classes, unknown=unknown), logits, cast(ids, _INT64))
    loss = reduce(each, weights, reduction)
    if check and is_set(unknown):  # last, so that the GPU has all the work before the wait
        require_in_range("targets", _counted(ids, weights, batch), classes)
    return loss


_is_negative = rule(lambda x: like(x, x < 0))


def _any_negative(x: Array) -> bool:
    """It waits for the GPU."""
    x = seen_as(x)
    return is_set(sum_rule(_is_negative, x.shape, x.dtype, x, result=_INT64).reshape(1))


def _each_example(function: Any, logits: Array, labels: Array) -> Array:
    """Call `function` with the batch as one axis."""
    if not logits.size:
        return logits[..., 0]
    if logits.ndim == 2:
        return function(logits, labels)
    flags, axes = detach(logits).flags, logits.ndim - 1
    # A Fortran-ordered batch is flattened in its own order, so that it need not be copied.
    if turn := flags.f_contiguous and not flags.c_contiguous:
        logits, labels = (
            x.transpose((*range(axes)[::-1], *range(axes, x.ndim))) for x in (logits, labels)
        )
    each = function(*(x.reshape((-1, *x.shape[axes:])) for x in (logits, labels)))
    each = each.reshape(logits.shape[:-1])
    return each.T if turn else each


def _counted(targets: Array, weights: Array, batch: tuple[int, ...]) -> Array:
    """`targets` with zeros for the examples of weight 0, which may hold anything."""
    if weights is None:
        return detach(targets)
    require_broadcast("weights", weights.shape, batch)
    shape = weights.shape + (1,) * (targets.ndim - len(batch))
    return np.where(detach(weights).reshape(shape) != 0, detach(targets), 0)


def _without(weights: Array, counted: Array) -> Array:
    require_broadcast("weights", weights.shape, counted.shape)
    return np.where(counted, weights, 0)
