"""The calls that `jitops.precompile` makes for this family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import losses
from jitops._core.loops.sums import FEW, wide_sum
from jitops.autodiff import grad


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    x, ids = put(np.full((2, 4), 0.5, dtype)), put(np.arange(2))
    for loss in (
        losses.squared_error,
        losses.huber,
        losses.log_loss,
        losses.logistic,
        losses.sigmoid_focal,
        losses.poisson,
        losses.hinge,
        losses.smooth_hinge,
        losses.softmax_cross_entropy,
        losses.list_mle,
        losses.box_iou_loss,
        losses.n_pair,
    ):
        grad(loss)(x, x)
    grad(losses.softmax_cross_entropy)(x, ids)
    grad(losses.softmax_triplet)(x, x, x)
    for axis in (0, 1):  # the tape's own sums, as for the gradient of a bias
        wide_sum(put(np.ones((FEW, 2), dtype)), (axis,))
