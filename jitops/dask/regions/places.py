"""Where a chunk lies in a batch of images, and its regions in those terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops.dask.arguments import Block, Shape, blocks, chunked
from jitops.dask.merges import position_of
from jitops.regions.checks import check_labels
from jitops.regions.grid.frames import frame_of
from jitops.regions.labeling.components import spatial_axes
from jitops.regions.labeling.numbering import dtype_for
from jitops.regions.measure.geometry import coordinates_of
from jitops.regions.measure.painting import paint
from jitops.regions.measure.runs import Runs, runs_of, split_by_image


class Space(NamedTuple):
    """The shape of a whole array, and its spatial axes if the caller named them."""

    shape: Shape
    axes: Shape | None

    @property
    def spatial_axes(self) -> Shape:
        return tuple(range(len(self.shape))) if self.axes is None else self.axes

    def spatial(self, values: Sequence[int]) -> Shape:
        return tuple(values[axis] for axis in self.spatial_axes)

    def batch(self, values: Sequence[int]) -> Shape:
        return tuple(x for axis, x in enumerate(values) if axis not in self.spatial_axes)

    def spread(self, values: Sequence[int]) -> Shape:
        """A value for each axis, from one for each spatial axis. The others get 0."""
        given = dict(zip(self.spatial_axes, values, strict=True))
        return tuple(given.get(axis, 0) for axis in range(len(self.shape)))


class Place(NamedTuple):
    space: Space
    origin: Shape

    def images(self, coordinates: Sequence[Array], like: Array) -> dict[str, Array]:
        """The key ``image``, if there is a batch: the flat places of a chunk's `coordinates`."""
        space = self.space
        if space.axes is None:
            return {}
        where = space.batch(self.origin), space.batch(space.shape)
        return {"image": position_of(coordinates, *where, like)}

    def images_of(self, table: dict[str, Array], like: Array) -> dict[str, Array]:
        """Likewise from the columns that an op in memory gives for a batch."""
        return self.images([x for name, x in table.items() if name.startswith("batch-")], like)

    def stack(self, x: Array) -> Array:
        """A chunk with one first axis for its images, if there is a batch. Channels stay last."""
        if self.space.axes is None:
            return x
        ndim = len(self.origin)
        batch, spatial = self.space.batch(range(ndim)), self.space.axes
        count = int(np.prod(self.space.batch(x.shape[:ndim]), dtype=np.int64))
        shape = (count, *(self.space.spatial(x.shape) or (1,)), *x.shape[ndim:])
        return x.transpose(*batch, *spatial, *range(ndim, x.ndim)).reshape(shape)

    def unstack(self, stack: Array, like: Array) -> Array:
        if self.space.axes is None:
            return stack
        return frame_of(like, self.space.axes, as_given=True).restore(stack)

    def runs(
        self, labels: Array, with_zero: bool = False, c_order: bool = False
    ) -> tuple[Runs, dict[str, Array]]:
        """The runs of the `stack`, and the keys of their slots."""
        stacked, stack = self.space.axes is not None, self.stack(check_labels(labels))
        runs = runs_of(stack, None if with_zero else 0, c_order=c_order or stacked)
        if not stacked:
            return runs, {"label": runs.ids}
        runs, images = split_by_image(runs)
        coordinates = coordinates_of(images, self.space.batch(labels.shape))
        return runs, self.images(coordinates, images) | {"label": runs.ids}


def space_of(x: Array, axes: Any) -> Space:
    return Space(x.shape, None if axes is None else spatial_axes(axes, x.ndim))


def places(x: da.Array, space: Space) -> Iterator[tuple[Block, Place]]:
    return ((block, Place(space, block.origin)) for block in blocks(x))


def chunked_labels(labels: Array, name: str = "labels") -> da.Array:
    return chunked(check_labels(labels, name))


def nothing_like(x: Array, space: Space) -> Any:
    """A batch of one image without elements, on which an op in memory checks its options."""
    ndim = len(space.shape)
    sizes = [int(axis not in space.spatial_axes) for axis in range(ndim)]
    return None if x is None else np.zeros((*sizes, *x.shape[ndim:]), x.dtype)


@op(labels=Role.CONSTANT)
def renumbered(labels: Array, with_zero: bool) -> tuple[Array, Array]:
    """Labels of which the ops in memory never warn, and the table that turns them back.

    They are even, as a chunk that holds only label 255 would be taken for a mask.
    """
    runs, xp = runs_of(check_labels(labels), None if with_zero else 0), array_module(labels)
    old = xp.zeros(2 * len(runs.ids) + 2, runs.ids.dtype)
    old[2::2] = runs.ids
    return paint(runs, xp.arange(2, len(old), 2, dtype=dtype_for(len(old), None))), old
