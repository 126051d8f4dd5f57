"""torchvision's pooling layers. They are torch's modules, or plain callables if it is missing."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jitops._core.arrays.kinds import Array
from jitops.boxes.pooling.align import as_bins
from jitops.compat.torchvision.pooling import multi_scale_roi_align, roi_align


class _Callable:
    forward: Any

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.forward(*args, **options)


try:
    _Module: Any = importlib.import_module("torch").nn.Module
except ImportError:
    _Module = _Callable


class RoIAlign(_Module):
    """`roi_align` as a layer, called with ``(input, rois)``."""

    __module__ = __package__

    def __init__(
        self,
        output_size: int | tuple[int, int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Array, rois: Array | Sequence[Array]) -> Array:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return roi_align(input, rois, *options)

    def extra_repr(self) -> str:
        names = "output_size", "spatial_scale", "sampling_ratio", "aligned"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class MultiScaleRoIAlign(_Module):
    """RoIAlign over a feature pyramid, called with ``(x, boxes, image_shapes)``.

    `x` maps names to feature maps, of which those in `featmap_names` are used, and `boxes` has an
    array for each image. The first call fixes each map's scale: the power of two nearest to its
    height over that of the tallest image.
    """

    __module__ = __package__

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: int | tuple[int, int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        self.featmap_names, self.output_size = featmap_names, as_bins(output_size)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.scales: list[float] | None = None

    def forward(
        self, x: Mapping[str, Array], boxes: Sequence[Array], image_shapes: Sequence[Sequence[int]]
    ) -> Array:
        levels = [value for name, value in x.items() if name in self.featmap_names]
        if not levels or (self.scales is not None and len(self.scales) != len(levels)):
            raise ValueError(f"x must have the feature maps {self.featmap_names}, got {list(x)}")
        if self.scales is None:
            if not len(image_shapes):
                raise ValueError("image_shapes must have the size of each image, got none")
            height = max([int(shape[0]) for shape in image_shapes])
            self.scales = [2.0 ** round(math.log2(int(y.shape[-2]) / height)) for y in levels]
        options = self.sampling_ratio, self.canonical_scale, self.canonical_level
        return multi_scale_roi_align(levels, boxes, (self.output_size, (*self.scales,), *options))

    def extra_repr(self) -> str:
        names = "featmap_names", "output_size", "sampling_ratio"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
