"""The first pass of labeling: each chunk on its own, then the seams between neighbours.

A chunk here is a stack of images, and a *piece* is a region of one chunk. The pieces of a stack are
numbered from 1 right through it. Only faces and tallies leave a chunk's device.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops.dask.arguments import Shape, on_host
from jitops.regions import label
from jitops.regions.labeling.links import Step

_END = {-1: slice(None, 1), 0: slice(None), 1: slice(-1, None)}
_ALL_BUT = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}


class Job(NamedTuple):
    """What is the same for every chunk."""

    shape: Shape  # of a whole image
    steps: frozenset[Step]
    by_value: bool
    background: Any
    seamed: Shape  # the axes along which a chunk has neighbours, if only itself
    last_cut: int  # the last axis with more than one chunk, or 0


class Tally(NamedTuple):
    """Where a chunk's pieces begin. A *row* is a stretch of a chunk that is unbroken in C order."""

    starts: np.ndarray  # the flat position in the whole stack of each row in which some begin
    ends: np.ndarray  # the last piece that begins there
    area: int


class Survey(NamedTuple):
    tally: Tally
    first_id: int  # added to a piece's number, it gives an id that no other piece has
    faces: dict[tuple[int, int], np.ndarray]  # the pieces, by axis and side; none if all are 0
    values: dict[tuple[int, int], np.ndarray]  # the image there, if `by_value`


class Ledger(NamedTuple):
    """All that the numbering needs to know of a chunk."""

    tally: Tally
    first_id: int
    joins: np.ndarray  # pairs of ids of pieces that touch, shape (2, n)
    border: np.ndarray  # the pieces on its faces


@functools.lru_cache(maxsize=64)
def crossings(steps: frozenset[Step], seamed: Shape) -> dict[Step, list[Step]]:
    """For one of each two opposite neighbours of a chunk, the steps that lead into it.

    Of each step only the part along the seam is given.
    """
    found: dict[Step, list[Step]] = {}
    for step in sorted(steps):
        choices = [{0, move} if axis in seamed else {0} for axis, move in enumerate(step)]
        for way in itertools.product(*choices):
            if way < (0,) * len(way):
                found.setdefault(way, []).append(tuple(np.subtract(step, way).tolist()))
    return dict(sorted(found.items()))


@functools.lru_cache(maxsize=64)
def _structure(steps: frozenset[Step], ndim: int) -> np.ndarray:
    structure = np.zeros((3,) * (ndim + 1), np.bool_)
    for step in steps:
        structure[1][tuple(move + 1 for move in step)] = True
    return structure


def as_stack(chunk: Array, job: Job) -> Array:
    return chunk.reshape(-1, *chunk.shape[-len(job.shape) :])


def pieces_of(stack: Array, job: Job) -> tuple[Array, int]:
    structure = _structure(job.steps, len(job.shape))
    return label(stack, structure, by_value=job.by_value, background=job.background)


def _tally(pieces: Array, origin: Shape, job: Job) -> Tally:
    # Pieces are numbered in C order, so the highest one so far counts those that have begun.
    highest = on_host(pieces.max(tuple(range(job.last_cut + 1, pieces.ndim))))
    ends = np.maximum.accumulate(highest.ravel())
    rows = np.flatnonzero(np.diff(ends, prepend=0))
    starts = np.full(rows.size, np.ravel_multi_index(origin, job.shape), np.int64)
    for axis, coordinates in enumerate(np.unravel_index(rows, highest.shape)):
        starts += coordinates * math.prod(job.shape[axis:])
    return Tally(starts, ends[rows], int(np.count_nonzero(pieces)))


def survey(chunk: Array, job: Job, origin: Shape, first_id: int) -> Survey:
    stack = as_stack(chunk, job)
    pieces, count = pieces_of(stack, job)
    found = Survey(_tally(pieces, origin, job), first_id, {}, {})
    for axis, side in itertools.product(job.seamed, (-1, 1)):
        key = (slice(None),) * (axis + 1) + (_END[side],)
        face = on_host(pieces[key].astype(np.min_scalar_type(count)))
        if face.any():
            found.faces[axis, side] = face
            if job.by_value:
                found.values[axis, side] = on_host(stack[key])
    return found


def _side(chunk: Survey, way: Step) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The pieces and the values on the face, edge or corner that lies `way` from the centre."""
    face = next((axis, side) for axis, side in enumerate(way) if side)
    if face not in chunk.faces:
        return None
    key = (slice(None), *(_END[side] for side in way))
    return chunk.faces[face][key], chunk.values[face][key] if chunk.values else None


def _without_repeats(pairs: np.ndarray) -> np.ndarray:
    """Drop each pair that equals the one before it."""
    new = np.ones(pairs.shape[1], np.bool_)
    new[1:] = (pairs[0, 1:] != pairs[0, :-1]) | (pairs[1, 1:] != pairs[1, :-1])
    return pairs.compress(new, 1)


def _joins(chunk: Survey, neighbour: Survey, way: Step, shifts: list[Step]) -> list[np.ndarray]:
    ours, theirs = _side(chunk, way), _side(neighbour, tuple(-side for side in way))
    if ours is None or theirs is None:
        return []
    found, our_mask, their_mask = [], ours[0] != 0, theirs[0] != 0
    for shift in shifts:
        here = (slice(None), *(_ALL_BUT[move] for move in shift))
        there = (slice(None), *(_ALL_BUT[-move] for move in shift))
        touch = our_mask[here] & their_mask[there]
        if ours[1] is not None and theirs[1] is not None:
            touch &= ours[1][here] == theirs[1][there]
        found.append(_without_repeats(np.stack([ours[0][here][touch], theirs[0][there][touch]])))
    pairs = np.concatenate(found, 1)
    pairs = _without_repeats(pairs.take(np.lexsort(pairs), 1))
    return [pairs.astype(np.int64) + np.array([[chunk.first_id], [neighbour.first_id]])]


def stitch(job: Job, chunk: Survey, *neighbours: Survey | None) -> Ledger:
    """`neighbours` has an entry for each of the `crossings`: None where the image ends."""
    joins = [np.empty((2, 0), np.int64)]
    ways = crossings(job.steps, job.seamed).items()
    for neighbour, (way, shifts) in zip(neighbours, ways, strict=True):
        if neighbour is not None:
            joins += _joins(chunk, neighbour, way, shifts)
    on_face = np.zeros(chunk.tally.ends.max(initial=0) + 1, np.bool_)
    for face in chunk.faces.values():
        on_face[face] = True
    border = np.flatnonzero(on_face[1:]) + 1
    return Ledger(chunk.tally, chunk.first_id, np.concatenate(joins, 1), border)
