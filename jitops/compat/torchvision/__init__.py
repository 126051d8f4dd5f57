"""The box functions, RoIAlign and the detection losses of ``torchvision.ops``, for any array.

As there, a box with flipped corners overlaps nothing and has a negative size, and rotated formats
are in degrees, anticlockwise. The differences are that x / 0 is 0, integers do not wrap, classes
are compared and never added to coordinates, and bad input raises: NaN or a threshold outside
[0, 1] in the suppression, and in the pooling a box that is not finite or an index out of range.
"""

import importlib as _importlib
import typing as _typing

from jitops._pickling import publish as _publish
from jitops.compat.torchvision.boxes import (
    batched_nms,
    box_area,
    box_convert,
    clip_boxes_to_image,
    masks_to_boxes,
    nms,
    remove_small_boxes,
)
from jitops.compat.torchvision.losses import (
    complete_box_iou_loss,
    distance_box_iou_loss,
    generalized_box_iou_loss,
    sigmoid_focal_loss,
)
from jitops.compat.torchvision.overlap import (
    box_iou,
    complete_box_iou,
    distance_box_iou,
    generalized_box_iou,
)
from jitops.compat.torchvision.pooling import roi_align

if _typing.TYPE_CHECKING:
    from jitops.compat.torchvision.modules import MultiScaleRoIAlign, RoIAlign

__all__ = [
    "batched_nms",
    "box_area",
    "box_convert",
    "box_iou",
    "clip_boxes_to_image",
    "complete_box_iou",
    "complete_box_iou_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "masks_to_boxes",
    "nms",
    "remove_small_boxes",
    "roi_align",
    "sigmoid_focal_loss",
]
_publish(__name__)
__all__ += ["MultiScaleRoIAlign", "RoIAlign"]

_LACKING = """
    Conv2dNormActivation Conv3dNormActivation DeformConv2d DropBlock2d DropBlock3d
    FeaturePyramidNetwork FrozenBatchNorm2d MLP PSRoIAlign PSRoIPool Permute RoIPool
    SqueezeExcitation StochasticDepth deform_conv2d drop_block2d drop_block3d ps_roi_align
    ps_roi_pool roi_pool stochastic_depth
""".split()


def __getattr__(name: str) -> object:
    if name in __all__:  # the two modules, which import torch
        return getattr(_importlib.import_module(f"{__name__}.modules"), name)
    if name in _LACKING:
        raise AttributeError(f"{__name__} lacks {name}: import it from torchvision.ops")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
