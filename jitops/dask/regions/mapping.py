"""Replacing labels by a table, which may itself be lazy."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from jitops import regions as in_memory
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import as_bool, item_of
from jitops.dask.arguments import as_inputs, blocks, lazy_op, meta_like
from jitops.dask.graph import Graph
from jitops.dask.regions.places import chunked_labels
from jitops.regions.checks import check_labels
from jitops.regions.measure.painting import paint
from jitops.regions.measure.runs import runs_of
from jitops.regions.measure.slots import exact_ids, places_in


def _joined(dtype: Any, *parts: Array) -> Array:
    flat = np.concatenate([array_module(part).asarray(part).ravel() for part in parts])
    return flat.astype(dtype.newbyteorder("="))


def _whole(graph: Graph, x: Array) -> Any:
    """The elements of `x` in one flat array, or the task that makes it."""
    if isinstance(x, da.Array):
        return graph.add("join", _joined, x.dtype, *(block.ref for block in blocks(x)))
    return graph.add("table", _joined, x.dtype, x.copy())


def _as_column(x: Array) -> Array:
    return x.ravel() if isinstance(x, da.Array) and x.ndim > 1 else x


def _second_pass(graph: Graph, labels: da.Array, dtype: Any, lazy: bool, *call: Any) -> da.Array:
    """A lazy table is likely to come from the labels, which are then better computed again."""
    function, table, *options = call
    calls = [(function, block.ref, table, *options) for block in blocks(labels)]
    meta = meta_like(labels, dtype)
    return graph.array("paint", labels.chunks, meta, calls, reread_after=[table] * lazy)


def _sorted(old: Array, new: Array, single: bool, like: Any, dtype: Any) -> tuple[Array, Array]:
    xp = array_module(old)
    in_memory.remap(xp.zeros(0, like), old, new.reshape(()) if single else new)  # checks them
    order, wide = np.argsort(old), np.float32 if dtype == np.float16 else dtype
    return old[order], xp.broadcast_to(new, old.shape)[order].astype(wide)


@op(labels=Role.CONSTANT, narrow=None)
def _remapped(labels: Array, table: tuple[Array, Array], default: Any, dtype: Any) -> Array:
    (old, new), xp, runs = table, array_module(labels), runs_of(check_labels(labels), None)
    if default is not None:
        values = xp.full(len(runs.ids), default, new.dtype)
    elif dtype.kind == "f":  # this refuses labels that a float would round
        values = in_memory.remap(runs.ids, [0], [0.0])
    else:
        values = runs.ids.copy()
    rows = places_in(old, runs.ids)
    (listed,) = (rows >= 0).nonzero()
    values[listed] = new[rows[listed]]
    return paint(runs, values).astype(dtype, copy=False)


@lazy_op("labels", "old", "new")
def remap(labels: Array, old: Array, new: Array, *, default: float | None = None) -> da.Array:
    """Replace each label in `old` by the entry of `new` in its place, as `jitops.remap` does.

    `old` and `new` may be lazy columns of unknown length, such as those of `region_stats`. Then
    `labels` is computed again once they are ready, and their values are checked by ``compute``.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([4, 4, 0, 9]), chunks=1)
    >>> table = jitops.dask.region_stats(labels, properties="area")
    >>> jitops.dask.remap(labels, table["label"], table["area"]).compute()
    array([2, 2, 0, 1])
    """
    given = {"old": exact_ids(old, "old"), "new": exact_ids(new, "new")}
    labels, old, new = as_inputs(("old", "new"), labels=labels, **given)
    for name, value in (("old", old), ("new", new)):
        if value is None:
            raise TypeError(f"{name} must be an array, got None")
    labels, old, default = chunked_labels(labels), check_labels(old, "old"), item_of(default)
    if lazy := isinstance(old, da.Array) or isinstance(new, da.Array):
        if new.ndim and new.shape != old.shape and not np.isnan(old.size + new.size):
            raise ValueError(f"new must have the shape of old, {old.shape}, got {new.shape}")
        xp, size = np, int(new.size != 0)
        samples = np.zeros(size, old.dtype), np.zeros(size, new.dtype)
    else:
        xp, samples = array_module(old), (old, new)
    dtype = in_memory.remap(xp.zeros(0, labels.dtype.name), *samples, default=default).dtype
    old, new = _as_column(old), _as_column(new)
    graph = Graph("remap", labels, old, new, default)
    columns = _whole(graph, old), _whole(graph, new)
    table = graph.add("sort", _sorted, *columns, not new.ndim, labels.dtype.name, dtype)
    return _second_pass(graph, labels, dtype, lazy, _remapped, table, default, dtype)


@op(labels=Role.CONSTANT)
def _kept(labels: Array, ids: tuple[Array], invert: bool) -> Array:
    runs = runs_of(check_labels(labels))
    return paint(runs, runs.ids * ((places_in(*ids, runs.ids) < 0) == invert))


def _rising(ids: Array) -> tuple[Array]:
    return (np.sort(ids),)


@lazy_op("labels", "ids")
def keep_labels(labels: Array, ids: Array, *, invert: bool = False) -> da.Array:
    """Set to 0 every label that is not among `ids`, as `jitops.keep_labels` does.

    `ids` may be a lazy column of unknown length. Then `labels` is computed again once it is ready.

    Examples
    --------
    >>> import dask.array as da, jitops.dask
    >>> labels = da.from_array(np.array([4, 4, 0, 9]), chunks=1)
    >>> table = jitops.dask.region_stats(labels, properties="area")
    >>> jitops.dask.keep_labels(labels, table["label"][table["area"] == 1]).compute()
    array([0, 0, 0, 9])
    """
    labels, ids = as_inputs(("ids",), labels=labels, ids=exact_ids(ids, "ids"))
    if ids is None:
        raise TypeError("ids must be an array, got None")
    labels, ids, invert = (
        chunked_labels(labels),
        check_labels(ids, "ids"),
        as_bool("invert", invert),
    )
    graph, lazy = Graph("keep_labels", labels, ids, invert), isinstance(ids, da.Array)
    table = graph.add("sort", _rising, _whole(graph, ids))
    return _second_pass(graph, labels, labels.dtype.newbyteorder("="), lazy, _kept, table, invert)
