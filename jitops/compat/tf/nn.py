"""``tf.nn``: moments, batch normalization and two losses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops import losses, stats
from jitops._core.arrays.dtypes import as_float, cast
from jitops._core.arrays.kinds import Array, array_module, as_array
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    EVERYWHERE,
    Spec,
    broadcast,
    floats,
    reduced,
)
from jitops._core.checks import as_axes, as_finite, common_shape, require_broadcast, require_shape
from jitops.autodiff.weighted import Loss, evaluate
from jitops.losses import rules
from jitops.losses.declarations import of_elements
from jitops.stats.variance import moments_of_sums

__all__ = [
    "batch_normalization",
    "log_poisson_loss",
    "moments",
    "normalize_moments",
    "sigmoid_cross_entropy_with_logits",
    "sufficient_statistics",
    "weighted_moments",
]

_LOGISTIC = Loss(rules.bare_logistic, rules.bare_logistic_slopes)


def _two_reductions(x: Spec, axes: Any, keepdims: bool) -> tuple[Spec, ...]:
    return (floats(x, reduced(x.shape, axes, keepdims)),) * 2


@op("x", results=_two_reductions)
def moments(
    x: Array, axes: Any, shift: Any = None, keepdims: bool = False, name: Any = None
) -> tuple[Array, Array]:
    """The mean and the variance, both in the dtype of `x`. `shift` is ignored."""
    return stats.moments(x, axes, keepdims=keepdims)


@op("x", "frequency_weights", results=_two_reductions)
def weighted_moments(
    x: Array, axes: Any, frequency_weights: Array, keepdims: bool = False, name: Any = None
) -> tuple[Array, Array]:
    """The weighted mean and variance; both are 0 where the weights sum to 0."""
    require_broadcast("frequency_weights", frequency_weights.shape, x.shape)
    mean, variance = stats.moments(x, axes, weights=frequency_weights, keepdims=keepdims)
    total = np.broadcast_to(frequency_weights, x.shape).sum(
        as_axes(axes, x.ndim), keepdims=keepdims
    )
    return np.where(total == 0, 0, mean), np.where(total == 0, 0, variance)


@op(
    "x",
    "shift",
    results=lambda x, axes, shift, keepdims: (
        floats(x, ()),
        *_two_reductions(x, axes, keepdims),
        shift,
    ),
)
def sufficient_statistics(
    x: Array, axes: Any, shift: Array = None, keepdims: bool = False, name: Any = None
) -> tuple[Array, Array, Array, Array]:
    """The count, the shifted sum, the shifted sum of squares, and `shift`."""
    _, total, squares, _ = stats.sufficient_statistics(x, axes, shift=shift, keepdims=keepdims)
    count = math.prod(x.shape[axis] for axis in as_axes(axes, x.ndim))
    return array_module(x).full((), count, total.dtype), total, squares, shift


@op(
    "counts",
    "mean_ss",
    "variance_ss",
    "shift",
    narrow="mean_ss",
    nullable=("shift",),
    results=moments_of_sums,
)
def normalize_moments(
    counts: Array, mean_ss: Array, variance_ss: Array, shift: Array, name: Any = None
) -> tuple[Array, Array]:
    """The mean and the variance from `sufficient_statistics`. The variance is never negative."""
    return stats.normalize_moments(counts, mean_ss, variance_ss, shift)


@op(
    "x",
    "mean",
    "variance",
    "offset",
    "scale",
    nullable=("offset", "scale"),
    results=lambda **given: floats(
        given["x"], broadcast(*[x.shape for x in given.values() if isinstance(x, Spec)])
    ),
)
def batch_normalization(
    x: Array,
    mean: Array,
    variance: Array,
    offset: Array,
    scale: Array,
    variance_epsilon: float,
    name: Any = None,
) -> Array:
    """``(x - mean) / sqrt(variance + variance_epsilon) * scale + offset``, with broadcasting."""
    given = {"x": x, "mean": mean, "variance": variance, "offset": offset, "scale": scale}
    common_shape(**{key: value.shape for key, value in given.items() if value is not None})
    x = as_float(x)
    factor = 1 / np.sqrt(variance + as_finite("variance_epsilon", variance_epsilon, 0))
    result = (x - mean) * cast(factor if scale is None else factor * scale, x.dtype)
    return as_array(cast(result if offset is None else result + offset, x.dtype))


@op(
    "labels",
    "logits",
    narrow="logits",
    results=lambda labels, logits: of_elements(logits, labels, "none"),
    autocast=EVERYWHERE,
)
def sigmoid_cross_entropy_with_logits(labels: Array, logits: Array, name: Any = None) -> Array:
    """`jitops.losses.logistic` for each element, but a negative label goes into the formula."""
    require_shape("labels", labels, logits.shape, "logits")
    return evaluate(_LOGISTIC, logits, labels, None, "none")


@op(
    "targets",
    "log_input",
    narrow="log_input",
    results=lambda targets, log_input: of_elements(log_input, targets, "none"),
    autocast=EVERYWHERE,
)
def log_poisson_loss(
    targets: Array, log_input: Array, compute_full_loss: bool = False, name: Any = None
) -> Array:
    """`jitops.losses.poisson` for each element; the full loss adds Stirling's ``ln(targets!)``."""
    require_shape("targets", targets, log_input.shape, "log_input")
    loss = losses.poisson(log_input, targets, reduction="none")
    if not compute_full_loss:
        return loss
    small = (targets >= 0) & (targets <= 1)
    z = np.where(small, 1, cast(targets, loss.dtype))
    return as_array(loss + np.where(small, 0, z * np.log(z) - z + 0.5 * np.log(2 * math.pi * z)))
