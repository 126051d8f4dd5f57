"""A batch of images in the order that kernels read it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.calls.results import Spec
from jitops._core.checks import as_positive
from jitops.regions.bits.source import runs_backwards, source_of
from jitops.regions.labeling.components import spatial_axes

T = TypeVar("T")


class Frame(NamedTuple):
    """An order of an array's axes: those of the batch, and then the spatial ones."""

    order: tuple[int, ...]
    batch: tuple[int, ...]  # the sizes of the former
    shape: tuple[int, ...]  # and of the latter
    places: tuple[int, ...]  # where in `shape` each of the caller's spatial axes is

    @property
    def images(self) -> int:
        return math.prod(self.batch)

    def view(self, x: Array) -> Array:
        """`x` with its axes in this order. Further axes stay last."""
        return x.transpose((*self.order, *range(len(self.order), x.ndim)))

    def flat(self, x: Array) -> Array:
        """The elements of `x` for a kernel to read, with booleans as bytes."""
        flat = dense(self.view(x)).ravel()
        return flat.view(np.uint8) if flat.dtype.kind == "b" else flat

    def bits(self, x: Array) -> Array:
        """Likewise with integers as unsigned, for a kernel that only tests them for equality."""
        return source_of(self.view(x), 0)[0]

    def restore(self, x: Array, leading: tuple[int, ...] = ()) -> Array:
        """A dense result, or a stack of them of shape `leading`, with the caller's axes."""
        n = len(leading)
        back = (n + self.order.index(axis) for axis in range(len(self.order)))
        return x.reshape(leading + self.batch + self.shape).transpose((*range(n), *back))

    def arranged(self, values: Sequence[T]) -> tuple[T, ...]:
        """A value for each of the caller's spatial axes, in the order of `shape`."""
        return tuple(values[self.places.index(place)] for place in range(len(self.places)))


def frame_of(x: Array, axes: Any, *, as_given: bool = False) -> Frame:
    """The frame that follows the memory of `x`, or has the spatial `axes` `as_given`."""
    spatial = tuple(range(x.ndim)) if axes is None else spatial_axes(axes, x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in spatial]
    inner = list(spatial) if as_given else sorted(spatial)
    if not as_given and runs_backwards(x.transpose(others + inner), len(others)):
        inner.reverse()
    return Frame(
        (*others, *inner),
        tuple(x.shape[axis] for axis in others),
        tuple(x.shape[axis] for axis in inner),
        tuple(map(inner.index, spatial)),
    )


def spacing_of(spacing: Any, ndim: int) -> tuple[float, ...]:
    """The step along each spatial axis. None stands for 1."""
    if spacing is None:
        return (1.0,) * ndim
    if not isinstance(spacing, tuple | list) and getattr(spacing, "ndim", 0) != 1:
        return (as_positive("spacing", spacing),) * ndim
    if len(spacing) != ndim:
        raise ValueError(f"spacing must be one number or {ndim}, one for each axis, got {spacing}")
    return tuple(as_positive("spacing", each) for each in spacing)


def as_mask(first: Spec, /) -> Spec:
    """The declaration of a result that has a boolean for each element of the op's first array."""
    return Spec(first.shape, np.bool_)


def mask_bytes(frame: Frame, mask: Array, like: Array) -> Array:
    """An optional mask for a kernel: bytes that are 0 outside it, or no bytes at all."""
    if mask is None:
        return array_module(like).empty(0, np.uint8)
    return frame.flat(mask if mask.dtype.kind == "b" else mask != 0)
