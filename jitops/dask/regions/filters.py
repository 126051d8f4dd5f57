"""The ops whose result at an element depends only on those nearby."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from jitops import regions as in_memory
from jitops._core.arrays.kinds import Array
from jitops._core.calls.transfer import to_host
from jitops._core.checks import item_of, require_shape
from jitops.dask.arguments import Shape, as_inputs, chunked, lazy_op
from jitops.dask.regions.places import Space, chunked_labels, nothing_like, space_of
from jitops.dask.regions.windows import filtered
from jitops.regions.grid.frames import spacing_of

_ROUNDING = 1 + 1e-9  # an element just beyond the radius may be computed to lie on it


def _ball(space: Space, radius: Any, spacing: Any) -> Shape:
    """How many elements a radius reaches along each spatial axis."""
    steps, sizes = spacing_of(spacing, len(space.spatial_axes)), space.spatial(space.shape)
    reach = (float(radius) / step * _ROUNDING for step in steps)
    return tuple(int(min(each, size)) for each, size in zip(reach, sizes, strict=True))


def _checked(function: Any, x: da.Array, axes: Any, **options: Any) -> tuple[Space, Any, Any]:
    """The space of `x`, the op in memory with its options, and the dtype of its result."""
    space = space_of(x, axes)
    function = functools.partial(function, axes=space.axes, **options)
    return space, function, function(nothing_like(x, space)).dtype


@lazy_op("labels")
def expand_labels(
    labels: Array,
    distance: float,
    *,
    spacing: float | Sequence[float] | None = None,
    axes: int | Sequence[int] | None = None,
) -> da.Array:
    """Give each zero within `distance` of a region its label, as `jitops.expand_labels` does.

    Each chunk gets a margin of `distance` from its neighbours. With it, it may have 2**27 elements,
    or twice its own if that is more; a longer reach raises `ValueError`. `labels` is computed
    twice, so that only the margins are held.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([4, 0, 0, 0, 0, 0, 0, 9, 2]), chunks=2)
    >>> jitops.dask.expand_labels(labels, 2).compute()
    array([4, 4, 4, 0, 0, 9, 9, 9, 2])
    """
    labels = chunked_labels(*as_inputs(labels=labels))
    options = {"distance": item_of(distance), "spacing": spacing}
    space, function, dtype = _checked(in_memory.expand_labels, labels, axes, **options)
    reach = space.spread(_ball(space, distance, spacing))
    return filtered("expand_labels", function, [labels], reach, "distance", dtype)


@lazy_op("labels")
def find_boundaries(
    labels: Array,
    *,
    connectivity: int | None = None,
    mode: str = "inner",
    axes: int | Sequence[int] | None = None,
) -> da.Array:
    """Mark the elements that have a neighbour with another label, as `jitops.find_boundaries` does.

    `labels` is computed twice, as in `expand_labels`.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([0, 0, 5, 5, 5, 7, 7]), chunks=2)
    >>> jitops.dask.find_boundaries(labels).compute().astype(int)
    array([0, 0, 1, 0, 1, 1, 0])
    """
    (labels,) = as_inputs(labels=labels)
    labels = chunked(labels) if labels.dtype.kind == "b" else chunked_labels(labels)
    options = {"connectivity": connectivity, "mode": mode}
    space, function, dtype = _checked(in_memory.find_boundaries, labels, axes, **options)
    reach = space.spread([1] * len(space.spatial_axes))
    return filtered("find_boundaries", function, [labels], reach, None, dtype)


def _maxima(image: Array, mask: Array = None, **options: Any) -> Array:
    return in_memory.local_maxima(image, mask=mask, **options)


@lazy_op("image", "mask")
def local_maxima(
    image: Array,
    *,
    min_distance: int | Sequence[int] = 1,
    threshold: float | None = None,
    mask: Array = None,
    axes: int | Sequence[int] | None = None,
) -> da.Array:
    """Mark the elements that none within `min_distance` exceeds, as `jitops.local_maxima` does.

    `mask` is rechunked to match `image`. The limit of the reach, and the two passes, are those of
    `expand_labels`.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> image = da.from_array(np.array([1, 0, 3, 3, 0, 2, 0]), chunks=3)
    >>> jitops.dask.local_maxima(image, threshold=1).compute().astype(int)
    array([0, 0, 1, 1, 0, 1, 0])
    """
    image, mask = as_inputs(image=image, mask=mask)
    arrays = [image := chunked(image)]
    if mask is not None:
        require_shape("mask", mask, image.shape, "the image")
        arrays.append(chunked(mask, image.chunks))
    options = {"min_distance": min_distance, "threshold": item_of(threshold)}
    space, function, dtype = _checked(_maxima, image, axes, **options)
    distances = np.broadcast_to(to_host("min_distance", min_distance), len(space.spatial_axes))
    reach = space.spread(distances.tolist())
    return filtered("local_maxima", function, arrays, reach, "min_distance", dtype)


def _morphology(function: Any, turns: int, summary: str) -> Callable[..., da.Array]:
    def lazy(
        mask: Array,
        radius: float = 1,
        *,
        structure: Array = None,
        spacing: float | Sequence[float] | None = None,
        axes: int | Sequence[int] | None = None,
    ) -> da.Array:
        mask = chunked(*as_inputs(mask=mask))
        structure = None if structure is None else to_host("structure", structure).copy()
        options = {"radius": item_of(radius), "structure": structure, "spacing": spacing}
        space, bound, dtype = _checked(function, mask, axes, **options)
        if structure is None:
            cause, once = "radius", _ball(space, radius, spacing)
        else:
            cause, once = "structure", tuple(size // 2 for size in structure.shape)
        reach = space.spread([turns * each for each in once])
        return filtered(name, bound, [mask], reach, cause, dtype)

    lazy.__name__ = lazy.__qualname__ = name = function.__name__
    lazy.__doc__ = (
        f"{summary}, as `jitops.{name}` does.\n\nIt reaches {'twice ' * (turns - 1)}as far as the "
        "ball or `structure`. The limit of that, and the two passes, are those of `expand_labels`."
    )
    return lazy_op("mask")(lazy)


erode = _morphology(in_memory.erode, 1, "Keep the elements that have no zero within `radius`")
dilate = _morphology(in_memory.dilate, 1, "Mark the elements within `radius` of a nonzero one")
opening = _morphology(in_memory.opening, 2, "Erode and then dilate")
closing = _morphology(in_memory.closing, 2, "Dilate and then erode")
