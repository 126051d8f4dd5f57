"""Pooling and its transpose, as primitives. Both are linear, so each is the other's gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import result_like
from jitops._core.arrays.variants import Variants
from jitops.autodiff.primitive import primitive
from jitops.boxes.pooling import direct
from jitops.boxes.pooling.frames import padded
from jitops.boxes.pooling.slabs_cpu import run_slabs

MANY_CHANNELS = 8  # from which slabs are faster on the CPU, though they have room for 32
_COST = 64  # of a bin in a group of channels
_TO_LAST, _FROM_LAST = (0, 2, 3, 1), (0, 3, 1, 2)


class Layout(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]  # of the levels
    bins: tuple[int, int]
    channels_last: bool
    rotated: bool
    deterministic: bool

    @property
    def sizes(self) -> tuple[int, int, int, bool]:
        return self.shapes[0][1], *self.bins, self.channels_last

    def in_memory(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in _TO_LAST) if self.channels_last else shape

    def flat(self, x: Array) -> Array:
        return dense(x.transpose(_TO_LAST) if self.channels_last else x).ravel()

    def shown(self, x: Array) -> Array:
        return x.transpose(_FROM_LAST) if self.channels_last else x

    def maps(self, flat: list[Array]) -> tuple[Any, ...]:
        return padded(flat), *(padded([shape[axis] for shape in self.shapes]) for axis in (2, 3))

    def indices(self, count: int, rows: int, columns: int) -> int:
        return count * direct.groups_of(self.shapes[0][1]) * rows * columns


def is_channels_last(x: Array) -> bool:
    _, channels, height, width = x.shape
    across = x.strides[3 if width > 1 else 2]
    return bool(channels > 1 and height * width > 1 and 0 < x.strides[1] < across)


def _pool_directly(pooled: Array, frames: Array, places: Array, maps: Any, layout: Layout) -> None:
    indices = layout.indices(len(frames), *layout.bins)
    direct.pool_bins(layout.rotated).run(indices, _COST, pooled, frames, places, maps, layout.sizes)


@Variants
def _fill_bins(pooled: Array, frames: Array, places: Array, maps: Any, layout: Layout) -> None:
    images, channels = layout.shapes[0][:2]
    if channels < MANY_CHANNELS:
        _pool_directly(pooled, frames, places, maps, layout)
    else:
        args = pooled, frames, places, maps, layout.sizes
        run_slabs(layout.rotated, True, len(layout.shapes), images, *args)


_fill_bins.defcuda(_pool_directly)


@Variants
def _fill_maps(g: Array, frames: Array, places: Array, maps: Any, layout: Layout) -> None:
    (images, channels), args = layout.shapes[0][:2], (g, frames, places, maps, layout.sizes)
    if channels < MANY_CHANNELS:
        groups = direct.groups_of(channels)
        direct.spread_groups(layout.rotated).run(groups, _COST * g.size // channels, *args)
    else:
        run_slabs(layout.rotated, False, len(layout.shapes), images, *args)


@_fill_maps.defcuda
def _fill_maps_cuda(g: Array, frames: Array, places: Array, maps: Any, layout: Layout) -> None:
    if not layout.deterministic:
        indices = layout.indices(len(frames), *layout.bins)
        direct.spread_bins(layout.rotated).run(
            indices, _COST, g, frames, places, maps, layout.sizes
        )
        return
    for level, (images, _, height, width) in enumerate(layout.shapes):
        args = g, frames, places, (maps[0][level], level, height, width), layout.sizes
        direct.collect_cells(layout.rotated).run(
            layout.indices(images, height, width), _COST, *args
        )


@primitive
def pool(frames: Array, places: Array, *levels: Array, layout: Layout) -> Array:
    shape = len(frames), layout.shapes[0][1], *layout.bins
    out = result_like(levels[0], layout.in_memory(shape), frames.dtype)
    if out.size:
        _fill_bins(out.ravel(), frames, places, layout.maps([*map(layout.flat, levels)]), layout)
    return layout.shown(out)


@primitive
def _spread(frames: Array, places: Array, g: Array, *, layout: Layout) -> tuple[Array, ...]:
    xp = array_module(frames)
    outs = [xp.zeros(layout.in_memory(shape), frames.dtype) for shape in layout.shapes]
    if g.size:
        _fill_maps(layout.flat(g), frames, places, layout.maps([x.ravel() for x in outs]), layout)
    return tuple(map(layout.shown, outs))


@pool.defvjp_joint
def _pool_rule(needed: Any, g: Array, out: Array, *args: Array, layout: Layout) -> Any:
    return None, None, *_spread(args[0], args[1], g, layout=layout)


@_spread.defvjp_joint
def _spread_rule(needed: Any, g: Any, out: Any, *args: Array, layout: Layout) -> Any:
    return None, None, pool(args[0], args[1], *g, layout=layout)
