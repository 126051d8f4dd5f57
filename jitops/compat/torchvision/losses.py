"""torchvision's losses for detection. Those of boxes give float32 for half precision."""

from __future__ import annotations

from jitops import losses
from jitops._core.arrays.kinds import Array
from jitops._core.calls.op import op
from jitops._core.calls.results import EVERYWHERE
from jitops._core.checks import as_real, require_shape
from jitops.autodiff.weighted import evaluate
from jitops.compat.torchvision.overlap import pair_results, penalized
from jitops.losses.declarations import of_elements
from jitops.losses.overlap import SHORTFALL


def _loss(metric: str, boxes1: Array, boxes2: Array, reduction: str, eps: float) -> Array:
    if boxes1.ndim == boxes2.ndim == 1 and boxes1.size:  # NumPy would make scalars of one pair
        loss = _loss(metric, boxes1[None], boxes2[None], reduction, eps)
        return loss.reshape(())
    overlap = penalized(metric, boxes1, boxes2, eps, pairwise=False)
    return evaluate(SHORTFALL, overlap, overlap.dtype.type(0), None, reduction)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def generalized_box_iou_loss(
    boxes1: Array, boxes2: Array, reduction: str = "none", eps: float = 1e-7
) -> Array:
    """One minus the generalized IoU of corresponding boxes."""
    return _loss("giou", boxes1, boxes2, reduction, eps)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def distance_box_iou_loss(
    boxes1: Array, boxes2: Array, reduction: str = "none", eps: float = 1e-7
) -> Array:
    """One minus the distance IoU of corresponding boxes."""
    return _loss("diou", boxes1, boxes2, reduction, eps)


@op("boxes1", "boxes2", narrow=None, results=pair_results)
def complete_box_iou_loss(
    boxes1: Array, boxes2: Array, reduction: str = "none", eps: float = 1e-7
) -> Array:
    """One minus the complete IoU of corresponding boxes."""
    return _loss("ciou", boxes1, boxes2, reduction, eps)


@op(
    "inputs",
    "targets",
    results=lambda inputs, targets, reduction: of_elements(inputs, targets, reduction),
    autocast=EVERYWHERE,
)
def sigmoid_focal_loss(
    inputs: Array, targets: Array, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Array:
    """`jitops.losses.sigmoid_focal`, where ``alpha=-1`` turns the balancing off."""
    require_shape("targets", targets, inputs.shape, "inputs")
    balance = None if as_real("alpha", alpha) == -1 else alpha
    return losses.sigmoid_focal(inputs, targets, alpha=balance, gamma=gamma, reduction=reduction)
