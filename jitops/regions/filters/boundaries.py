"""The elements at which labels change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import one_of
from jitops._core.loops.index import Each
from jitops.regions.bits.planes import ZERO, U
from jitops.regions.bits.source import as_numbers
from jitops.regions.bits.words import other_than, unequal, unpack
from jitops.regions.checks import check_labels
from jitops.regions.grid.frames import as_mask, frame_of
from jitops.regions.grid.neighbours import (
    OFFSET,
    TAG,
    columns_for,
    links_within,
    piece_at,
    pieces_of,
    sides_of,
    sizes_of,
)
from jitops.regions.labeling.links import rank_of

_MODES = ("inner", "outer", "thick")
_INNER, _OUTER, _THICK = range(3)


@Each
def _mark(
    piece: Any, values: Any, out: Any, links: Any, sizes: Any, cut: Any, rank: int, mode: int
) -> None:
    line, lo, hi = piece_at(piece, cut)
    first, zero = line * cut[0], type(values[0])(0)
    sides = sides_of(first, sizes)
    for column in range(lo, hi, 64):
        count = min(64, hi - column)
        own = other_than(values, first + column, count, zero)
        changes = rivals = ZERO
        for link in range(len(links) if own or mode != _INNER else 0):
            start, stop = columns_for(links, link, sides, column, column + count, cut[0])
            if start < stop:
                there = first + start + links[link, OFFSET]
                other = unequal(values, first + start, stop - start, there)
                if links[link, TAG] <= rank:
                    changes |= other << U(start - column)
                if mode == _OUTER:
                    other &= other_than(values, there, stop - start, zero)
                    rivals |= other << U(start - column)
        if mode != _THICK:
            changes &= own if mode == _INNER else ~own | rivals
        unpack(out, first + column, count, changes)


@op(labels=Role.CONSTANT, results=as_mask)
def find_boundaries(
    labels: Array,
    *,
    connectivity: int | None = None,
    mode: str = "inner",
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Mark the elements that have a neighbour with another label.

    The edge of the array is no boundary. It does not wait for the GPU.

    Parameters
    ----------
    labels : array of integers or bool
    connectivity : int, optional
        As in `label`. The default, 1, looks across faces.
    mode : {"inner", "outer", "thick"}
        As in scikit-image. ``"thick"`` marks all such elements, and ``"inner"`` those that are not
        0. ``"outer"`` marks those that are 0, and those that touch another region, if only at a
        corner.
    axes : int or sequence of int, optional
        The spatial axes. The others are a batch.

    Returns
    -------
    array of bool

    Examples
    --------
    >>> jo.find_boundaries(np.array([0, 0, 5, 5, 5, 7, 7])).astype(int)
    array([0, 0, 1, 0, 1, 1, 0])
    >>> jo.find_boundaries(np.array([0, 0, 5, 5, 5, 7, 7]), mode="outer").astype(int)
    array([0, 1, 0, 0, 1, 1, 0])
    """
    labels, xp = check_labels(as_numbers(labels)), array_module(labels)
    frame, chosen = frame_of(labels, axes), _MODES.index(one_of("mode", mode, _MODES))
    rank, sizes = rank_of(connectivity, len(frame.shape)), sizes_of(frame.shape)
    out = xp.empty(labels.size, np.bool_)
    if labels.size:
        links = links_within(frame.shape, len(frame.shape) if chosen == _OUTER else rank)
        count, cut = pieces_of(labels, labels.size // sizes[-1], sizes[-1], 4096)
        cost, flat = (len(links) + 1) * (8 + cut[1] // 8), out.view(np.uint8)
        _mark.run(
            count, cost, frame.bits(labels), flat, xp.asarray(links), sizes, cut, rank, chosen
        )
    return frame.restore(out)
