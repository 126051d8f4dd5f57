"""Soft non-maximum suppression."""

from __future__ import annotations

from jitops._core.arrays.kinds import Array
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    floats,
)
from jitops._core.checks import as_bool, as_positive, as_real, one_of
from jitops.boxes.arguments import (
    as_box_list,
    as_groups,
    as_limit,
    as_offset,
    dense_floats,
    kept_indices,
    one_per_box,
    rounded,
)
from jitops.boxes.formulas.upright import METRICS
from jitops.boxes.precision import rounds
from jitops.boxes.suppression.kernels.criterion import criterion
from jitops.boxes.suppression.kernels.soft_kernels import soften


@op(
    boxes=Role.CONSTANT,
    scores=Role.CONSTANT,
    groups=Role.CONSTANT,
    narrow="scores",
    prepare=rounds("score_threshold", like="scores"),
    results=lambda scores: (kept := kept_indices(), floats(scores, kept.shape)),
)
def soft_nms(
    boxes: Array,
    scores: Array,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
    groups: Array | None = None,
    max_output: int | None = None,
    inclusive: bool = False,
    offset: int = 0,
    metric: str = "iou",
) -> tuple[Array, Array]:
    """Take the best box again and again, lowering the scores of the boxes that it overlaps.

    This is Soft-NMS (Bodla et al., 2017). It waits for the GPU. The devices may order two scores
    differently if they are within rounding of each other.

    Parameters
    ----------
    boxes : array, shape (N, 4)
    scores : array, shape (N,)
    method : {"gaussian", "linear"}
        A score is multiplied by ``exp(-iou**2 / sigma)``, or by ``1 - iou`` where the overlap is
        above `iou_threshold`.
    sigma : float
        For the Gaussian method, as in mmcv. TensorFlow's ``soft_nms_sigma`` is half of it.
    iou_threshold, inclusive
        For the linear method; as for `nms`.
    score_threshold : float
        At least 0. A box takes part for as long as its score is above it.
    groups : array of shape (N,), optional
        As for `batched_nms`.
    max_output, offset, metric
        As for `nms`.

    Returns
    -------
    indices : array of int64, shape (K,)
        In the order taken, which is that of the lowered scores.
    scores : array, shape (K,)

    Examples
    --------
    >>> jo.soft_nms([[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]], [0.9, 0.8, 0.5], method="linear")
    (array([0, 2, 1]), array([0.9, 0.5, 0.4]))
    """
    boxes = as_box_list("boxes", boxes)
    scores = dense_floats(one_per_box("scores", scores, boxes))
    groups = None if groups is None else as_groups("groups", groups, boxes)
    metric, sigma = one_of("metric", metric, METRICS), as_positive("sigma", sigma)
    cut = as_real("iou_threshold", iou_threshold, 0, 1), as_bool("inclusive", inclusive)
    if one_of("method", method, ("gaussian", "linear")) == "gaussian":
        cut = 0.0, False
    else:
        sigma = 0.0
    test = criterion(metric, *cut, as_offset(offset), boxes.dtype)
    floor = rounded(as_real("score_threshold", score_threshold, 0), scores.dtype)
    return soften(boxes, scores, groups, test, sigma, floor, as_limit(max_output))
