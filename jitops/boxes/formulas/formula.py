"""What the engines need to know of a box formula, and how they read its boxes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jitops._core.jit.compile import rule
from jitops.boxes.formulas.steps import u64


class Formula(NamedTuple):
    """A function ``(a, b, options)`` of two boxes."""

    function: Callable[..., Any]
    width: int = 4  # values in a box
    gives_box: bool = False  # four values, rather than one
    cost: int = 2  # in simple operations
    if_ordered: Callable[..., Any] | None = None  # what `function` calls once corners are in order


@functools.cache
def reader(width: int) -> Callable[..., Any]:
    """A rule ``(flat, start, step)`` that reads a box's values, `step` apart, as a tuple."""

    @rule
    def four(x: Any, at: int, step: int) -> Any:
        return x[u64(at)], x[u64(at + step)], x[u64(at + 2 * step)], x[u64(at + 3 * step)]

    @rule
    def five(x: Any, at: int, step: int) -> Any:
        a, b, c, d = four(x, at, step)
        return a, b, c, d, x[u64(at + 4 * step)]

    @rule
    def two(x: Any, at: int, step: int) -> Any:
        return x[u64(at)], x[u64(at + step)]

    @rule
    def six(x: Any, at: int, step: int) -> Any:
        return four(x, at, step) + two(x, at + 4 * step, step)

    return {2: two, 4: four, 5: five, 6: six}[width]
