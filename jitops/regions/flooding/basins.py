"""The watershed from markers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.unwidened import bits_of, is_half
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.transfer import is_set
from jitops._core.checks import refuse_where, require_shape
from jitops._core.loops.index import Each
from jitops.regions.bits.planes import I64, U, as_signed
from jitops.regions.bits.source import IMAGE, UNSIGNED, as_numbers
from jitops.regions.checks import check_labels, warn_of_mask
from jitops.regions.flooding import flood_cpu, flood_cuda
from jitops.regions.flooding.times import FREE, MOST_ELEMENTS, NEVER, own_time
from jitops.regions.grid.frames import frame_of, mask_bytes
from jitops.regions.grid.neighbours import links_within, side
from jitops.regions.labeling.links import rank_of
from jitops.regions.measure.runs import runs_of

_flood = Variants(flood_cpu.flood)
_flood.defcuda(flood_cuda.flood)


@Each
def _begin(
    at: Any, labels: Any, markers: Any, mask: Any, scene: Any, wide: Any, infinity: int, nan: Any
) -> None:
    times, states, image, _, coding = scene
    inside = len(mask) == 0 or mask[at] != 0
    marked = inside & (markers[at] != 0)
    labels[at] = markers[at] if marked else type(markers[at])(0)
    states[at] = FREE if inside & (not marked) else 0
    times[at] = own_time(I64(at), image, wide, coding) if marked else NEVER
    if inside & (U(image[at]) & ~U(coding[0]) > U(infinity)):
        nan[0] = 1


def _coding_of(values: Array) -> tuple[tuple[int, bool], int]:
    """What `times.level_of` needs, and the bits above which a magnitude is a NaN."""
    dtype = values.dtype
    if is_half(values):
        return (1 << 15, True), int(bits_of(np.inf, values.stored))
    sign = 0 if dtype.kind == "u" else as_signed(1 << 8 * dtype.itemsize - 1)
    if dtype.kind != "f":
        return (sign, False), -1
    return (sign, True), int(dtype.type(np.inf).view(UNSIGNED[dtype.itemsize]))


@op(
    image=IMAGE,
    markers=Role.CONSTANT,
    mask=Role.CONSTANT,
    narrow=None,
    cpu_plans=False,
    results=lambda markers: markers,
)
def watershed(
    image: Array,
    markers: Array,
    *,
    mask: Array = None,
    connectivity: int | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Flood `image` upward from the markers, and label each element by the flood that reaches it.

    An element takes the label of the neighbour that is flooded first. To say when that is, each
    element gets a *time*: a level, and then a number of steps.

    - A marker has its own value as its level, and 0 steps.
    - Any other element looks at its earliest neighbour. If its own value is above that neighbour's
      level, it has that value and 0 steps. Otherwise it has that level, and one step more.
    - Among neighbours with the same time, it takes the lowest label.

    So plateaus, and basins with no marker, are shared out by distance. Where nothing ties, this is
    scikit-image's result. No tie depends on the order of the work: the labels are the same on both
    devices, in any layout and with any number of threads. It waits for the GPU.

    Parameters
    ----------
    image : array
        Any number of dimensions, and fewer than 2**32 elements. To split touching objects, pass
        their negated `distance_transform`.
    markers : array of integers
        Of the image's shape, and 0 where there is no marker.
    mask : array, optional
        Of the image's shape. Where it is 0, nothing is flooded, and markers are ignored.
    connectivity : int, optional
        As in `label`. The default, 1, floods across faces.
    axes : int or sequence of int, optional
        The spatial axes. The others are a batch.

    Returns
    -------
    array
        Of the markers' dtype; 0 where no flood arrives.

    Raises
    ------
    ValueError
        If `image` has a NaN inside the mask.

    Examples
    --------
    >>> jo.watershed(np.array([0, 1, 2, 3, 9, 1, 0]), np.array([4, 0, 0, 0, 0, 0, 7]))
    array([4, 4, 4, 4, 7, 7, 7])
    """
    markers, frame, xp = (
        check_labels(markers, "markers"),
        frame_of(image, axes),
        array_module(image),
    )
    require_shape("markers", markers, image.shape, "the image")
    if mask is not None:
        require_shape("mask", mask, image.shape, "the image")
    ndim, size = len(frame.shape), image.size
    rank = rank_of(connectivity, ndim)
    if size > MOST_ELEMENTS:
        raise ValueError(f"image must have fewer than 2**32 elements, got shape {image.shape}")
    if markers.dtype == np.uint8:
        warn_of_mask(runs_of(markers).ids, "markers")
    labels = xp.empty(size, markers.dtype)
    if not size:
        return frame.restore(labels)
    values, links = frame.flat(as_numbers(image)), xp.asarray(links_within(frame.shape, rank))
    coding, infinity = _coding_of(values)
    bits = values.bits if is_half(values) else values.view(UNSIGNED[values.itemsize])
    states = xp.empty(size, np.min_scalar_type(2 * 4**ndim - 1))
    scene = xp.empty(size, U), states, bits, links, coding
    wide, nan = bits if bits.itemsize == 8 else None, xp.zeros(1, np.int64)
    inside = mask_bytes(frame, mask, values)
    _begin.run(size, 4, labels, frame.flat(markers), inside, scene, wide, infinity, nan)
    del inside
    if coding[1] and is_set(nan):
        bad = image != image
        refuse_where("image", image, bad if mask is None else bad & (mask != 0), "not hold NaN")
    stack = states.reshape(frame.images, *frame.shape)
    for axis in range(ndim):
        for upper in (False, True):
            border = stack[(slice(None),) * (axis + 1) + (-1 if upper else 0,)]
            border |= states.dtype.type(side(axis, ndim, upper) << 1)
    _flood(labels, scene, wide)
    return frame.restore(labels)
