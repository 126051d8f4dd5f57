"""Gradient rules for NumPy's functions that move, select, join and convert elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module, detach, device_of, is_recorded
from jitops._core.calls.transfer import to_device
from jitops._core.checks import as_axes, as_axis
from jitops._core.devices import device_name
from jitops.autodiff.operators import implements
from jitops.autodiff.primitive import primitive
from jitops.autodiff.reductions import sum_over
from jitops.autodiff.tape import Part
from jitops.autodiff.variable import plain


def unbroadcast(g: Array, like: Array) -> Array:
    """Sum `g` over the axes along which `like` was broadcast, and give it the dtype of `like`."""
    if g.shape != like.shape:
        extra = g.ndim - like.ndim
        stretched = (extra + i for i, n in enumerate(like.shape) if n != g.shape[extra + i])
        g = sum_over(g, axis=(*range(extra), *stretched), keepdims=True).reshape(like.shape)
    return cast(g, like.dtype)


@primitive
def _reshape(x: Array, *, shape: Any) -> Array:
    return x.reshape(shape)


@primitive
def _transpose(x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


@primitive
def _broadcast(x: Array, *, shape: Any) -> Array:
    return np.broadcast_to(x, shape)


@primitive
def _astype(x: Array, *, dtype: Any, copy: bool) -> Array:
    return x.astype(dtype, copy=copy)


@primitive
def _move(x: Array, *, device: str) -> Array:
    return to_device(x, device)


_reshape._reads = _transpose._reads = lambda args, out: ()
_reshape.defvjp(lambda g, out, x, shape: g.reshape(x.shape))
_transpose.defvjp(lambda g, out, x, axes: g.transpose(tuple(map(axes.index, range(len(axes))))))
_broadcast.defvjp(lambda g, out, x, shape: unbroadcast(g, x))
_astype.defvjp(lambda g, out, x, dtype, copy: cast(g, x.dtype))
_move.defvjp(lambda g, out, x, device: _move(g, device=device_name(device_of(x))))


@implements(np.reshape)
def reshape(a: Array, shape: Any) -> Array:
    return _reshape(a, shape=shape)


@implements(np.ravel)
def ravel(a: Array) -> Array:
    return reshape(a, -1)


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    return reshape(a, np.expand_dims(detach(a), axis).shape)


@implements(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    return reshape(a, detach(a).squeeze(axis).shape)


@implements(np.transpose)
def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    order = range(a.ndim)[::-1] if axes is None else np.atleast_1d(axes)
    return _transpose(a, axes=tuple(as_axis(axis, a.ndim, "axes") for axis in order))


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(a.ndim))
    i, j = as_axis(axis1, a.ndim, "axis1"), as_axis(axis2, a.ndim, "axis2")
    axes[i], axes[j] = j, i
    return _transpose(a, axes=tuple(axes))


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    numbered = np.broadcast_to(0, range(a.ndim))  # the length of each axis is its number
    return _transpose(a, axes=np.moveaxis(numbered, source, destination).shape)


@implements(np.broadcast_to)
def broadcast_to(array: Array, shape: Any) -> Array:
    return _broadcast(array, shape=shape)


@implements(np.astype)
def astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    if np.dtype(dtype).kind == "c":
        raise TypeError(f"dtype must be real for a Variable, got {np.dtype(dtype)}")
    return _astype(x, dtype=dtype, copy=copy)


@implements(np.copy)
def copy(a: Array) -> Array:
    return astype(a, a.dtype)


@implements("to_device")
def move(x: Array, device: str) -> Array:
    return _move(x, device=device)


@primitive
def _slice(x: Array, *, key: Any) -> Array:
    return x[key]


@primitive
def _embed(x: Array, *, key: Any, shape: tuple[int, ...]) -> Array:
    out = array_module(x).zeros(shape, x.dtype)
    out[key] = x
    return out


@primitive
def select(x: Array, *, key: tuple[Any, ...]) -> Array:
    """``x[key]`` where `key` holds arrays. Its rule is a scatter, so that family registers it."""
    return x[key]


@select.defcuda
def _select_in_range(x: Array, *, key: tuple[Any, ...]) -> Array:
    """CuPy would wrap an index that is out of range. The check waits for the GPU."""
    is_mask = [getattr(part, "dtype", None) == np.bool_ for part in key]
    spans = [
        part.ndim if mask else int(part is not None and part is not ...)
        for part, mask in zip(key, is_mask, strict=True)
    ]
    result, axis = x[key], 0
    for part, mask, span in zip(key, is_mask, spans, strict=True):
        if not (mask or _is_basic(part)) and part.size:
            for index in array_module(x).stack([part.min(), part.max()]).tolist():
                if not -x.shape[axis] <= index < x.shape[axis]:
                    raise IndexError(
                        f"index {index} is out of bounds for axis {axis} with size {x.shape[axis]}"
                    )
        axis += x.ndim - sum(spans) if part is ... else span
    return result


@_slice.defvjp
def _slice_rule(g: Array, out: Array, x: Array, *, key: Any) -> Any:
    def add_to(total: Array) -> None:
        total[key] += g

    whole = functools.partial(_embed, g, key=key, shape=x.shape)
    return whole() if is_recorded(g) else Part(whole, add_to)


_embed.defvjp(lambda g, out, x, key, shape: _slice(g, key=key))


def _is_basic(part: Any) -> bool:
    return (
        part is None
        or part is ...
        or (isinstance(part, slice | int | np.integer) and not isinstance(part, bool))
    )


@implements("getitem")
def getitem(x: Array, key: Any) -> Array:
    parts = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, parts)):
        return _slice(x, key=parts)

    def as_index(part: Any) -> Array:
        index = array_module(x).asarray(plain("the index", part))
        return index if index.size or index.dtype.kind != "f" else index.astype(np.int64)

    return select(x, key=tuple(part if _is_basic(part) else as_index(part) for part in parts))


def _along(axis: int, part: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis + (part,)


@implements(np.take)
def take(a: Array, indices: Any, axis: int | None = None) -> Array:
    return a.ravel()[indices] if axis is None else a[_along(as_axis(axis, a.ndim), indices)]


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int = -1) -> Array:
    axis, arange = as_axis(axis, arr.ndim), array_module(arr).arange
    grid = [arange(n).reshape((-1,) + (1,) * (arr.ndim - i - 1)) for i, n in enumerate(arr.shape)]
    return arr[(*grid[:axis], indices, *grid[axis + 1 :])]


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    axes = as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: str = "constant") -> Array:
    if mode != "constant":
        raise TypeError(f"numpy.pad has no gradient rule for mode={mode!r}")
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if min(map(min, widths), default=0) < 0:
        raise ValueError(f"pad_width must not be negative, got {pad_width}")
    spans = list(zip(widths, array.shape, strict=True))
    key = tuple(slice(before, before + n) for (before, _), n in spans)
    return _embed(array, key=key, shape=tuple(sum(width) + n for width, n in spans))


@primitive
def _concatenate(*arrays: Array, axis: int) -> Array:
    return array_module(arrays[0]).concatenate(arrays, axis)


@primitive
def _split(x: Array, *, cuts: tuple[int, ...], axis: int) -> tuple[Array, ...]:
    return tuple(x[_along(axis, slice(*span))] for span in itertools.pairwise((0, *cuts, None)))


@_concatenate.defvjp_joint
def _concatenate_rule(needed: Any, g: Array, out: Array, *arrays: Array, axis: int) -> list[Array]:
    cuts = tuple(itertools.accumulate(x.shape[axis] for x in arrays[:-1]))
    pieces = zip(_split(g, cuts=cuts, axis=axis), arrays, needed, strict=True)
    return [cast(piece, x.dtype) if need else None for piece, x, need in pieces]


_split.defvjp(lambda g, out, x, cuts, axis: _concatenate(*g, axis=axis))


@implements(np.concatenate)
def concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    if axis is None:
        arrays, axis = [np.ravel(x) for x in arrays], 0
    return _concatenate(*arrays, axis=as_axis(axis, np.ndim(arrays[0])))


@implements(np.stack)
def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    xp = array_module(next(x for x in arrays if hasattr(x, "array")))
    items = [x if hasattr(x, "reshape") and not np.isscalar(x) else xp.asarray(x) for x in arrays]
    axis = as_axis(axis, items[0].ndim + 1)
    return _concatenate(
        *(x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in items), axis=axis
    )


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = as_axis(axis, ary.ndim)
    spans = np.array_split(np.broadcast_to(0, ary.shape[axis]), indices_or_sections)
    if sum(map(len, spans)) != ary.shape[axis]:  # cuts that go backwards make pieces overlap
        bounds = itertools.pairwise((0, *indices_or_sections, None))
        return [ary[_along(axis, slice(*span))] for span in bounds]
    return list(_split(ary, cuts=tuple(itertools.accumulate(map(len, spans[:-1]))), axis=axis))


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    np.split(np.broadcast_to(0, ary.shape), indices_or_sections, axis)  # for NumPy's checks
    return array_split(ary, indices_or_sections, axis)


@implements("unstack")
def unstack(x: Array) -> list[Array]:
    """The rows of `x`, as one step: slicing each would cost a whole gradient for every row."""
    rows = _split(x, cuts=tuple(range(1, len(x))), axis=0) if len(x) else ()
    return [row.reshape(x.shape[1:]) for row in rows]


@implements(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    if axis is None:
        a, axis = a.ravel(), 0
    axis = as_axis(axis, a.ndim)
    before, n, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if not isinstance(repeats, int | np.integer):
        xp = array_module(repeats)
        return a[_along(axis, xp.repeat(xp.arange(n), repeats))]
    spread = broadcast_to(a.reshape((*before, n, 1, *after)), (*before, n, repeats, *after))
    return spread.reshape((*before, n * repeats, *after)).copy()


@implements(np.tile)
def tile(A: Array, reps: Any) -> Array:
    counts = tuple(np.atleast_1d(reps).tolist())
    ndim = max(A.ndim, len(counts))
    pairs = list(
        zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - A.ndim) + A.shape, strict=True)
    )
    spread = broadcast_to(A.reshape([k for _, n in pairs for k in (1, n)]), sum(pairs, ()))
    return spread.reshape([count * n for count, n in pairs]).copy()
