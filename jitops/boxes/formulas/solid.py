"""Overlap measures of intervals and of cuboids: those of `upright`, along one axis or three.

A row holds all the minima and then all the maxima. An axis may have its ends in either order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like, rounded_product
from jitops.boxes.formulas.steps import greater, lesser, positive, ratio
from jitops.boxes.formulas.upright import ordered, unless_nan

Rule = Callable[..., Any]


@rule
def _own(p: Any, q: Any, offset: Any) -> Any:
    return p[1] - p[0] + offset


@rule
def _shared(p: Any, q: Any, offset: Any) -> Any:
    return positive(lesser(p[1], q[1]) - greater(p[0], q[0]) + offset)


@rule
def _around(p: Any, q: Any, offset: Any) -> Any:
    return greater(p[1], q[1]) - lesser(p[0], q[0]) + offset


@rule
def _between(p: Any, q: Any, offset: Any) -> Any:
    return (p[0] - q[0] + (p[1] - q[1])) * like(p[0], 0.5)


def _over_axes(length: Rule, ndim: int, squares: bool = False) -> Rule:
    """The formula for the product of a `length` along all the axes, or the sum of its `squares`."""

    @rule
    def along(a: Any, b: Any, offset: Any, k: int) -> Any:
        side = length(ordered(a[k], a[k + ndim]), ordered(b[k], b[k + ndim]), like(a[0], offset))
        return rounded_product(side, side) if squares else side

    @rule
    def one(a: Any, b: Any, offset: Any) -> Any:
        return along(a, b, offset, 0)

    @rule
    def three(a: Any, b: Any, offset: Any) -> Any:
        x, y, z = along(a, b, offset, 0), along(a, b, offset, 1), along(a, b, offset, 2)
        return x + y + z if squares else rounded_product(rounded_product(x, y), z)

    return one if ndim == 1 else three


@functools.cache
def measures(ndim: int) -> dict[str, Rule]:
    """The formulas by name: the metrics, and ``area`` and ``intersection``."""
    own, common, hull = (_over_axes(length, ndim) for length in (_own, _shared, _around))
    apart, diagonal = (_over_axes(length, ndim, squares=True) for length in (_between, _around))

    @rule
    def area(a: Any, _: Any, offset: Any) -> Any:
        return own(a, a, offset)

    @rule
    def areas(a: Any, b: Any, offset: Any) -> Any:
        return common(a, b, offset), own(a, a, offset), own(b, b, offset)

    @rule
    def intersection(a: Any, b: Any, offset: Any) -> Any:
        shared, first, second = areas(a, b, offset)
        return unless_nan(shared, first, second)

    @rule
    def iou(a: Any, b: Any, offset: Any) -> Any:
        shared, first, second = areas(a, b, offset)
        return ratio(shared, first + second - shared)

    @rule
    def ios(a: Any, b: Any, offset: Any) -> Any:
        shared, first, second = areas(a, b, offset)
        return unless_nan(ratio(shared, lesser(first, second)), first, second)

    @rule
    def ioa(a: Any, b: Any, offset: Any) -> Any:
        shared, first, second = areas(a, b, offset)
        return unless_nan(ratio(shared, first), first, second)

    @rule
    def giou(a: Any, b: Any, offset: Any) -> Any:
        shared, first, second = areas(a, b, offset)
        union, around = first + second - shared, hull(a, b, offset)
        return ratio(shared, union) - ratio(positive(around - union), around)

    @rule
    def diou(a: Any, b: Any, offset: Any) -> Any:
        return iou(a, b, offset) - ratio(apart(a, b, offset), diagonal(a, b, offset))

    return {each.__name__: each for each in (area, intersection, iou, ios, ioa, giou, diou)}
