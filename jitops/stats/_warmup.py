"""Calls that compile this family's kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitops import stats
from jitops._core.arrays.kinds import Array
from jitops.autodiff import vjp


def warm_up(put: Callable[[Array], Array], dtype: Any) -> None:
    """Call each op and its gradient, on rows and on columns."""

    def both_ways(function: Callable[..., Array], *args: Array) -> None:
        function(*args)
        value, pullback = vjp(function, *args)
        pullback(value)

    # Just too large for the kernels that take tiny arrays of any layout.
    x, channels = put(np.ones((5, 16, 16), dtype)), put(np.ones(16, dtype))
    softmaxes = stats.softmax, stats.log_softmax, stats.logsumexp, stats.logcumsumexp
    for axis in (1, -1):
        for function in (stats.moments, stats.standardize, *softmaxes):
            both_ways(partial(function, axis=axis), x)
        stats.moments(x, axis, weights=x)
        stats.moments(x, axis, skip_nan=True)
        stats.normalize_moments(*stats.sufficient_statistics(x, axis))
        both_ways(partial(stats.batch_norm, channel_axis=axis), x, channels, channels)
        stats.batch_norm(x, mean=channels, var=channels, channel_axis=axis)
    both_ways(stats.layer_norm, x, channels, channels)
    images = put(np.ones((513, 32, 16), dtype))  # and large enough to be mapped in pieces
    both_ways(partial(stats.batch_norm, channel_axis=-1), images, channels, channels)
    stats.RunningMoments().update(x)
