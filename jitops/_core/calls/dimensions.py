"""From the dimension names of DataArrays to the positions that ops work with.

An array is arranged after the earlier one with which it shares the most names. The first array
never moves, so results keep its order. An argument's name says how the op pairs it: every op uses
these names in one sense.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import numpy as np

from jitops._core.arrays.unloaded import is_labelled, require_room
from jitops._core.checks import as_axes, as_axis

Dims = tuple[Hashable, ...]
Values = dict[str, Any]

AXIS_OPTIONS = ("axis", "axes", "channel_axis")
# They list places or labels, and so pair with no array before them.
_LOOKUPS = {"indices", "index", "ids", "old", "sources"}
# They have a value for each place along the op's `axis` or `channel_axis`.
_ALONG = {"weight", "bias", "mean", "var", "g"}
_WITH_CHANNELS = {"image", "intensity_image"}  # which an op takes last
_BROADCAST = {"targets", "weights", "frequency_weights", "sigma", "updates", "shift"}
_BROADCAST |= {"mean_ss", "variance_ss", "mean", "variance", "offset", "scale"}


def positions(option: str, axes: Any, dims: Dims, of: str) -> Any:
    """One axis or several, with the position among `dims` in place of each name."""
    if isinstance(axes, list | tuple):
        return tuple(positions(option, each, dims, of) for each in axes)
    if not isinstance(axes, str):
        return axes
    if axes not in dims:
        raise ValueError(f"{option} must name dimensions of {of}, which has {dims}, got {axes!r}")
    return dims.index(axes)


def _reordered(dims: Dims, leader: Dims) -> Dims:
    """`dims`, with those that the `leader` has too in its order. The others keep their places."""
    shared = (dim for dim in leader if dim in dims)
    return tuple(next(shared) if dim in leader else dim for dim in dims)


def _broadcast(dims: Dims, leader: Dims) -> Dims:
    """Its own dimensions, and then those of the `leader` from the first that they share on."""
    start = next(k for k, dim in enumerate(leader) if dim in dims)
    return tuple(dim for dim in dims if dim not in leader) + leader[start:]


def _ndim(x: Any) -> int:
    return x.ndim if hasattr(x, "ndim") else np.ndim(x)


def _indexed(values: Values, target: Dims, indices: list[Dims]) -> Dims:
    """The dimensions of a scatter's updates. None stands for one that has no name."""
    parts = values["indices"] if isinstance(values["indices"], tuple) else (values["indices"],)
    ndim = max(map(_ndim, parts), default=0)
    items = ((None,) * ndim + max(indices, key=len, default=()))[-ndim:] if ndim else ()
    axis = as_axis(values.get("axis", 0), len(target))
    return target[:axis] + items + target[axis + len(parts) :]


def _required(name: str, values: Values, dims: Dims, first: Dims, rowwise: bool) -> Dims | None:
    """The dimensions that an op pairs the argument with, if it has no choice of them."""
    option = next((option for option in AXIS_OPTIONS if option in values), None)
    if name == "segment_ids":
        return first[as_axis(values.get("axis", 0), len(first)) :][: len(dims)]
    if len(dims) < len(first) and name in _ALONG and option in ("axis", "channel_axis"):
        return tuple(first[axis] for axis in as_axes(values[option], len(first), option))
    if rowwise and (name == "weights" or len(dims) < len(first)):
        return tuple(dim for dim in first[:-1] if name != "weights" or dim in dims)
    return None


def _wanted(
    name: str, values: Values, dims: Dims, earlier: list[Dims], rowwise: bool, broadcast: bool
) -> Dims:
    own = set(dims)
    leader = max(earlier, key=lambda each: (len(own & set(each)), len(each)), default=())
    if own.isdisjoint(leader):
        return dims
    if not own <= set(leader):
        if not own > set(leader):
            return _reordered(dims, leader)
        if name in _WITH_CHANNELS:
            return leader + tuple(dim for dim in dims if dim not in leader)
        broadcast = broadcast or (name in _BROADCAST and name != "updates")
        return _broadcast(dims, leader) if broadcast else _reordered(dims, leader)
    if leader is earlier[0] and not broadcast:
        required = _required(name, values, dims, leader, rowwise)
        if required is not None and set(required) != own:
            remedy = f"pass axis={min(dims, key=leader.index)!r}, or " * (name == "segment_ids")
            raise ValueError(
                f"{name} must have the dimensions that it is paired with, {required} of {leader}, "
                f"got {dims}: {remedy}transpose the first array"
            )
        if required is not None:
            return _broadcast(dims, leader[:-1]) if name == "weights" else required
    axes = values.get("axis", values.get("axes", ()))
    if name == "shift" and axes != () and not values.get("keepdims"):  # it is paired with the sums
        summed = as_axes(axes, len(leader))
        sums = tuple(dim for axis, dim in enumerate(leader) if axis not in summed)
        return _broadcast(dims, sums) if own <= set(sums) else dims
    return _broadcast(dims, leader) if broadcast or name in _BROADCAST else _reordered(dims, leader)


def _holds_labelled(arrays: Iterable[Any]) -> bool:
    return any(is_labelled(x) or (type(x) is tuple and _holds_labelled(x)) for x in arrays)


def by_name(
    values: Values,
    arrays: Collection[str],
    op: str = "",
    *,
    rowwise: bool = False,
    broadcast: bool = False,
    prepare: Callable[[Any], Any] | None = None,
) -> Values:
    """The arguments of a call, with axes as positions and the DataArrays among `arrays` lined up.

    An op is `rowwise` if its weights and class indices lack the last axis of its first array. With
    `broadcast`, all arrays broadcast, whatever their names. ``prepare(x)`` replaces a DataArray
    that has to move; without it, one that is not in memory may be read for that.
    """
    if "xarray" not in sys.modules or not _holds_labelled(values[name] for name in arrays):
        return values
    values, arrays = dict(values), list(arrays)
    first = values[arrays[0]]
    if is_labelled(first):
        for option in values.keys() & AXIS_OPTIONS:
            values[option] = positions(option, values[option], first.dims, arrays[0])

    def line_up(name: str, x: Any, earlier: list[Dims]) -> Any:
        if not is_labelled(x):
            return x
        wanted = _wanted(name, values, x.dims, earlier, rowwise, broadcast or name == "indices")
        earlier.append(wanted)
        if wanted == x.dims:
            return x
        x = prepare(x) if prepare else x
        try:
            if not prepare:
                require_room(x, op)
        except TypeError as error:
            raise TypeError(f"{name} {error}") from None
        # An axis that is only there to broadcast needs a name of its own.
        names = [dim if dim in x.dims else (None, k) for k, dim in enumerate(wanted)]
        return getattr(x, "variable", x).set_dims(names)

    earlier: list[Dims] = []
    for name in arrays:
        if name in _LOOKUPS:
            earlier = []
        elif name == "updates" and "indices" in arrays[1:] and _ndim(first):
            target = first.dims if is_labelled(first) else (None,) * _ndim(first)
            earlier = [_indexed(values, target, earlier), *earlier]
        value = values[name]
        if type(value) is tuple and name == "indices":
            values[name] = tuple(line_up(name, x, earlier) for x in value)
        else:
            values[name] = line_up(name, value, earlier)
    return values
