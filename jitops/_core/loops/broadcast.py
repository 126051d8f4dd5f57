"""How a loop steps through operands that broadcast, with none of them expanded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from jitops._core.arrays.kinds import NOT_ARRAYS, Array, kind_of
from jitops._core.arrays.layout import dense, unexpanded
from jitops._core.jit.compile import rule

Shape: TypeAlias = tuple[int, ...]
# How an operand moves along the innermost axis: not an array, one element a step, or not at all.
VALUE, STEP, HOLD = "vsh"
_WIDE = 32  # elements in a row that is worth a loop of its own
_MANY = 512  # short rows that are worth joining


def flatten(operands: Sequence[Any]) -> tuple[Array, list[Any], tuple[Shape | None, ...]]:
    """One of the arrays; each operand as a kernel takes it; and the shape that each stands for.

    A number, or a tuple of numbers, stays as it is and has the shape None.
    """
    like, flat, shapes = None, list(operands), []
    for k, x in enumerate(operands):
        if type(x) is ndarray and x.flags.carray:
            like, flat[k], shape = x, x.ravel(), x.shape
        elif type(x) in NOT_ARRAYS or kind_of(x) is None:
            shape = None
        else:
            like = unexpanded(x)
            flat[k], shape = dense(like).ravel(), like.shape
        shapes.append(shape)
    return like, flat, tuple(shapes)


def element_steps(shape: Shape | None, ndim: int) -> Shape:
    """How far a dense array of `shape`, broadcast to `ndim` axes, moves along each of them."""
    full = (1,) * (ndim - len(shape or ())) + (shape or ())
    return tuple(0 if n == 1 else math.prod(full[axis + 1 :]) for axis, n in enumerate(full))


def merge_axes(
    shape: Shape, axes: Sequence[int], steps: Sequence[Shape], at_least: int
) -> tuple[Shape, Shape]:
    """The sizes of `axes`, with those merged that every operand steps through as one.

    Also returns each operand's steps along them, one operand after another. Leading axes of length
    1 make them `at_least` so many.
    """
    merged: list[tuple[int, Shape]] = []
    for axis in axes:
        size, along = shape[axis], tuple(own[axis] for own in steps)
        if size != 1:
            if merged and merged[-1][1] == tuple(size * step for step in along):
                size *= merged.pop()[0]
            merged.append((size, along))
    merged = [(1, (0,) * len(steps))] * (at_least - len(merged)) + merged
    return (
        tuple(size for size, _ in merged),
        tuple(along[k] for k in range(len(steps)) for _, along in merged),
    )


@rule
def split(position: Any, size: Any) -> tuple[Any, Any]:
    """``divmod`` for numbers that are not negative."""
    outer = np.int64(0)
    if position >= size:  # a division is slow, and many positions need none
        outer = np.int64(np.uint64(position) // np.uint64(size))
    return outer, position - outer * size


@rule
def offset(position: Any, sizes: Any, steps: Any, operand: int) -> int:
    """Where an operand keeps the element at a flat `position` among the axes of `merge_axes`."""
    first, total = operand * len(sizes), 0
    for axis in range(len(sizes) - 1, 0, -1):
        position, within = split(position, sizes[axis])
        total += within * steps[first + axis]
    return total + position * steps[first]


class Walk(NamedTuple):
    """A pass over every element of a shape, in C order."""

    pattern: str  # a letter for each operand
    sizes: Shape
    steps: Shape


def walk_through(shape: Shape, shapes: Sequence[Shape | None]) -> Walk:
    each = [element_steps(own, len(shape)) for own in shapes]
    sizes, steps = merge_axes(shape, range(len(shape)), each, 1)
    pattern = "".join(
        VALUE if own is None else STEP if last or sizes == (1,) else HOLD
        for own, last in zip(shapes, steps[len(sizes) - 1 :: len(sizes)], strict=True)
    )
    return Walk(pattern, sizes, steps)


def with_long_rows(walk: Walk) -> tuple[Walk, tuple[tuple[int, int], ...]]:
    """`walk` with many short rows joined, so that a CPU loop vectorizes, if small copies allow it.

    Also returns what `stretch` must do to each operand, or nothing if the walk is unchanged.
    """
    pattern, sizes, steps = walk
    ndim, size = len(sizes), math.prod(sizes)
    if sizes[-1] >= _WIDE or size <= _MANY * sizes[-1]:
        return walk, ()
    shapes = [
        tuple(n if step else 1 for n, step in zip(sizes, steps[k * ndim :], strict=False))
        for k in range(len(pattern))
    ]
    # A value for each channel of small images is repeated for each pixel.
    repeats = [
        sizes[-1] if how == HOLD and math.prod(own) > 1 else 1
        for how, own in zip(pattern, shapes, strict=True)
    ]
    if any(n > 1 and 8 * n * math.prod(own) > size for n, own in zip(repeats, shapes, strict=True)):
        return walk, ()
    joined = walk_through(
        sizes,
        [
            None if how == VALUE else (*own[:-1], own[-1] * n)
            for how, own, n in zip(pattern, shapes, repeats, strict=True)
        ],
    )
    if len(joined.sizes) != 2 or joined.sizes[1] >= _WIDE:
        return joined, tuple((n, 1) for n in repeats)
    # Now each array runs straight through, or has one row, such as a pixel's channels, to tile.
    (rows, width), count = joined.sizes, 4 * _WIDE
    pairs = list(zip(joined.steps[::2], joined.steps[1::2], strict=True))
    tiled = Walk(
        joined.pattern,
        (-(-rows // count), width * count),
        tuple(step for outer, inner in pairs for step in (outer * count, inner)),
    )
    tiles = [count if pair == (0, 1) else 1 for pair in pairs]
    return tiled, tuple(zip(repeats, tiles, strict=True))


def stretch(flat: list[Any], counts: Sequence[tuple[int, int]]) -> list[Any]:
    """For each operand, repeat every element so many times, and then the whole so many times."""
    for k, (each, whole) in enumerate(counts):
        if each > 1:
            flat[k] = flat[k].repeat(each)
        if whole > 1:
            flat[k] = flat[k][None].repeat(whole, 0).ravel()
    return flat
