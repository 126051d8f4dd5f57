"""The samples of a frame, and the four cells that each one reads. All the kernels share these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitops._core.jit.compile import rule
from jitops._core.rules.scalar import like, rounded_product
from jitops.boxes.formulas.steps import greater, i64, lesser, u64

_FEW = 4  # samples along a bin, which cost less to try than to narrow down


@rule
def frame_at(frames: Any, k: int) -> Any:
    f = frames[u64(k)]
    return f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]


@rule
def slack(frame: Any, bins: Any) -> Any:
    """More than rounding can move a sample by."""
    top, left, tall, wide, y, x = frame[:6]
    sides = abs(tall) * like(y, bins[0]) + abs(wide) * like(y, bins[1])
    return like(y, 0.01) + like(y, 1e-6) * (abs(top) + abs(left) + abs(y) + abs(x) + sides)


@rule
def window_around(frame: Any, bins: Any, y: Any, x: Any, down: Any, across: Any) -> Any:
    """The limits ``(top, bottom, left, right)``, in the frame, of a rectangle centred on (y, x)."""
    dy, dx, c, s, spare = y - frame[4], x - frame[5], frame[6], frame[7], slack(frame, bins)
    v, u = dy * c - dx * s, dx * c + dy * s
    dv, du = abs(c) * down + abs(s) * across + spare, abs(c) * across + abs(s) * down + spare
    return v - dv, v + dv, u - du, u + du


@rule
def window_of_map(frame: Any, bins: Any, height: int, width: int) -> Any:
    """Only samples inside it count, so the work on a vast box is bounded by the size of the map."""
    half, one = like(frame[0], 0.5), like(frame[0], 1)
    y, x = half * like(one, height - 1), half * like(one, width - 1)
    return window_around(frame, bins, y, x, y + one, x + one)


@rule
def steps_between(low: Any, high: Any, start: Any, step: Any, count: int) -> tuple[int, int]:
    """A range that holds each of `count` steps from `start` that reaches into [low, high]."""
    if not step > like(step, 1e-6):
        return 0, count
    zero, last = like(step, 0), like(step, count)
    first = lesser(greater((low - start) / step, zero), last)
    end = lesser(greater((high - start) / step + like(step, 1), zero), last)
    return i64(first), min(i64(end), count)


@rule
def _samples(low: Any, high: Any, start: Any, side: Any, count: int) -> tuple[int, int]:
    if count <= _FEW:
        return 0, count
    return steps_between(low, high, start, side / like(side, count), count)


@rule
def _position(start: Any, side: Any, sample: int, count: int) -> Any:
    return start + (like(side, sample) + like(side, 0.5)) * side / like(side, count)


@rule
def _neighbours(at: Any, size: int) -> Any:
    """The cells on both sides of a position, and the weight of the second."""
    at = lesser(greater(at, like(at, 0)), like(at, size - 1))
    first = min(i64(at), size - 1)
    return first, min(first + 1, size - 1), at - like(at, first)


@rule
def share_of_sample(frame: Any, counts: Any) -> Any:
    return like(frame[0], 1) / like(frame[0], max(counts[0] * counts[1], 1))


def over_samples(visit: Callable[..., Any], rotated: bool) -> Callable[..., Any]:
    """A rule that folds ``visit(state, args, cells, weights)`` over the samples of bin (i, j).

    `cells` are four flat positions in the map. The four `weights` of a sample add up to 1.
    """

    @rule
    def walk(state: Any, args: Any, grid: Any, i: int, j: int) -> Any:
        frame, (down, across), window, height, width = grid
        tall, wide, one = frame[2], frame[3], like(frame[0], 1)
        top = frame[0] + rounded_product(like(one, i), tall)
        left = frame[1] + rounded_product(like(one, j), wide)
        a, a_end = _samples(window[0], window[1], top, tall, down)
        b_start, b_end = _samples(window[2], window[3], left, wide, across)
        while a < a_end:
            v, b = _position(top, tall, a, down), b_start
            while b < b_end:
                y, x = v, _position(left, wide, b, across)
                if rotated:
                    y = frame[4] + (rounded_product(x, frame[7]) + rounded_product(v, frame[6]))
                    x = frame[5] + (rounded_product(x, frame[6]) - rounded_product(v, frame[7]))
                if (y >= -one) & (y <= like(one, height)) & (x >= -one) & (x <= like(one, width)):
                    (y0, y1, p), (x0, x1, q) = _neighbours(y, height), _neighbours(x, width)
                    cells = y0 * width + x0, y0 * width + x1, y1 * width + x0, y1 * width + x1
                    weights = (one - p) * (one - q), (one - p) * q, p * (one - q), p * q
                    state = visit(state, args, cells, weights)
                b += 1
            a += 1
        return state

    return walk
