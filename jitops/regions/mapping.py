"""Replacing labels by a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.checks import as_bool, as_int, as_real, refuse_where, require_shape
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import lowest_bit
from jitops.regions.bits.planes import ONE, U
from jitops.regions.bits.words import fetch_ahead, fill_run, unequal
from jitops.regions.checks import check_labels
from jitops.regions.grid.frames import frame_of
from jitops.regions.grid.neighbours import piece_at, pieces_of
from jitops.regions.measure.slots import exact_ids, scrambled, slots_of

_EXACT_IN_FLOAT64 = 2**53


@rule
def _looked_up(label: Any, table: Any, others: Any) -> Any:
    keys, values, edges, shift = table
    value = others[0] if len(others) else type(values[0])(label)
    key = scrambled(U(label))
    bucket = key >> U(shift)
    entry, stop = edges[bucket], edges[bucket + U(1)]
    value = values[U(entry)] if (keys[U(entry)] == key) & (entry < stop) else value
    for later in range(entry + 1, stop):
        value = values[U(later)] if keys[U(later)] == key else value
    return value


@Each
def _replace(piece: Any, labels: Any, out: Any, table: Any, cut: Any, others: Any) -> None:
    """Look a label up only where it differs from the one before. Without `others`, they stay."""
    _, lo, hi = piece_at(piece, cut)
    for first in range(lo, hi, 64):
        count = min(64, hi - first)
        fetch_ahead(labels, first)
        fetch_ahead(out, first)
        lasts = unequal(labels, first, count - 1, first + 1) | ONE << U(count - 1)
        at = first
        while lasts:
            end, lasts = first + lowest_bit(lasts) + 1, lasts & (lasts - ONE)
            fill_run(out, at, end, hi, _looked_up(labels[U(at)], table, others))
            at = end


def _fits(values: Array, dtype: np.dtype[Any]) -> Array:
    cast = values.astype(dtype)
    return (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))


def _replaced(labels: Array, old: Array, new: Array, default: float | None) -> Array:
    """`labels` in the dtype of `new`. The flat `old` are distinct."""
    xp, frame = array_module(labels), frame_of(labels, None)
    out = xp.empty(labels.size, new.dtype)
    if labels.size:
        (possible,) = _fits(old, labels.dtype).nonzero()
        # Sorted by their hashes, the keys fall into buckets that seldom hold two.
        keys, shift = scrambled(old[possible].astype(U)), 62 - len(possible).bit_length()
        order = xp.argsort(keys)
        keys = keys[order]
        edges = xp.searchsorted(keys >> U(shift), xp.arange((1 << 64 - shift) + 1, dtype=U))
        spare = xp.zeros(1, U), xp.zeros(1, new.dtype)  # what the last, empty buckets read
        values = xp.concatenate([new[possible[order]], spare[1]])
        table = xp.concatenate([keys, spare[0]]), values, edges, shift
        others = xp.empty(0, new.dtype) if default is None else xp.full(1, default, new.dtype)
        count, cut = pieces_of(labels, 1, labels.size, 4096)
        _replace.run(count, 2 * cut[1], frame.flat(labels), out, table, cut, others)
    return frame.restore(out)


def _dtype_of(labels: Any, new: Any, default: Any) -> Any:
    if new.dtype.kind != "f" or new.shape == (0,):
        return labels.dtype
    return np.dtype(np.float64) if default is None else new.dtype


@op(
    labels=Role.CONSTANT,
    old=Role.CONSTANT,
    new=Role.CONSTANT,
    narrow="new",
    cpu_plans=False,
    results=lambda labels, new, default: Spec(labels.shape, _dtype_of(labels, new, default), True),
)
def _remap(labels: Array, old: Array, new: Array, *, default: Any) -> Array:
    labels, old = check_labels(labels), check_labels(old, "old")
    if new.ndim:
        require_shape("new", new, old.shape, "old")
    xp, dtype = array_module(labels), _dtype_of(labels, new, default)
    if dtype.kind != "f":
        hint = f"fit the labels' dtype {dtype} (widen them with astype)"
        refuse_where("new", new, xp.logical_not(_fits(new, dtype)), hint)
        if default is not None:
            limits = np.iinfo(dtype)
            default = as_int("default", default, minimum=int(limits.min), maximum=int(limits.max))
    elif default is not None:
        default = np.nan if default != default else as_real("default", default)
    elif labels.itemsize == 8:
        vast = abs(labels.astype(dtype)) >= _EXACT_IN_FLOAT64
        refuse_where("labels", labels, vast, "be below 2**53 to stay among floats (give default)")
    new, old = xp.broadcast_to(new.astype(dtype), old.shape).ravel(), dense(old).ravel()
    if len(slots_of(old)[0]) < len(old):
        rising = xp.sort(old)
        again = rising[1:][rising[1:] == rising[:-1]][0].item()
        raise ValueError(f"old must not repeat a label, got {again} more than once")
    return _replaced(labels, old, new, default)


def remap(labels: Array, old: Array, new: Array, *, default: float | None = None) -> Array:
    """Replace each label in `old` by the entry of `new` in its place, all at once.

    Time and memory follow the elements and the entries, never the size of the labels. It waits for
    the GPU.

    Parameters
    ----------
    labels : array of integers
    old : array of integers
        Distinct. They need not occur in `labels`.
    new : array or number
        Of the shape of `old`, or one value for them all. Integers must fit the labels' dtype.
        Floats, such as a column of `region_stats`, paint a measurement over each region.
    default : number, optional
        What the other values become, 0 included. Without it they stay.

    Returns
    -------
    array
        Of the labels' dtype. For floats it has their dtype with `default`, and else float64.

    Examples
    --------
    >>> jo.remap(np.array([1, 2, 0, 3]), [1, 2], [2, 1])
    array([2, 1, 0, 3])
    >>> jo.remap(np.array([1, 2, 0, 3]), [1, 2], [0.5, 2.5], default=np.nan)
    array([0.5, 2.5, nan, nan])
    """
    return _remap(labels, exact_ids(old, "old"), exact_ids(new, "new"), default=default)


@op(labels=Role.CONSTANT, ids=Role.CONSTANT, cpu_plans=False, results=lambda labels: labels)
def _keep_labels(labels: Array, ids: Array, *, invert: bool) -> Array:
    labels, invert = check_labels(labels), as_bool("invert", invert)
    ids, _ = slots_of(dense(check_labels(ids, "ids")).ravel())
    if invert:
        return _replaced(labels, ids, array_module(ids).zeros(len(ids), labels.dtype), None)
    return _replaced(labels, ids, ids.astype(labels.dtype), 0)


def keep_labels(labels: Array, ids: Array, *, invert: bool = False) -> Array:
    """Set to 0 every label that is not among `ids`. It waits for the GPU.

    Parameters
    ----------
    labels : array of integers
    ids : array of integers
        They may repeat, and need not occur in `labels`.
    invert : bool
        Set those to 0 that are among them.

    Examples
    --------
    >>> jo.keep_labels(np.array([1, 2, 0, 3]), [3, 1])
    array([1, 0, 0, 3])
    """
    return _keep_labels(labels, exact_ids(ids, "ids"), invert=invert)
