"""Losses, as ``f(predictions, targets, *, weights=None, reduction="mean")``.

The result has the float dtype of `predictions`. Only a check of class ids waits for the GPU.
"""

from jitops._pickling import publish as _publish
from jitops.losses.cross_entropy import softmax_cross_entropy
from jitops.losses.focal import sigmoid_focal
from jitops.losses.overlap import box_iou_loss
from jitops.losses.pointwise import (
    hinge,
    huber,
    log_loss,
    logistic,
    poisson,
    smooth_hinge,
    squared_error,
)
from jitops.losses.ranking import list_mle, n_pair, softmax_triplet

__all__ = [
    "box_iou_loss",
    "hinge",
    "huber",
    "list_mle",
    "log_loss",
    "logistic",
    "n_pair",
    "poisson",
    "sigmoid_focal",
    "smooth_hinge",
    "softmax_cross_entropy",
    "softmax_triplet",
    "squared_error",
]
_publish(__name__)
