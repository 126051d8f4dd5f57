"""The loops along one row, from which the bodies of `Rows` are written once for both devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.jit.coded import is_coded
from jitops._core.jit.compile import rule, variant
from jitops._core.rules.quads import fetcher, quad_span, store_quad, unrolled
from jitops._core.rules.scalar import larger, plus
from jitops._core.rules.streaming import STREAMED, address, prefetch, stack_like, stream
from jitops._core.rules.warp import team_reducer

BATCH = 16  # elements that a GPU thread has in flight
STRETCH = 1024  # terms that the CPU adds in their own precision before they join a float64 total
_team_max = team_reducer(larger)


@functools.cache
def row_walk(step: Callable[[Any, Any], Any], batch: int) -> Callable[..., Any]:
    """A rule for CUDA, ``(team, n, args, state)``, that takes a thread through its share of a row.

    ``state = step(state, values)`` gets `args` with a tuple of `batch`, 4 or 1 elements in place of
    each array. They have all been requested before the first is used.
    """
    many, four, one = fetcher(4, batch // 4), fetcher(4), fetcher(1)

    @rule
    def walk(team: Any, n: int, args: Any, state: Any) -> Any:
        (lane, lanes), (first, end) = team, quad_span(args, n)
        j, apart = first + 4 * lane, 4 * lanes
        while j + (batch // 4 - 1) * apart < end:
            state, j = step(state, many(args, j, apart)), j + batch * lanes
        while j < end:
            state, j = step(state, four(args, j, 0)), j + apart
        j = lane
        while j < n - (end - first):
            state, j = step(state, one(args, j if j < first else j + end - first, 0)), j + lanes
        return state

    return walk


@functools.cache
def row_sums(
    term: Callable[..., Any],
    pair: bool = True,
    *,
    streams: int = 1,
    of_batch: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A rule ``(team, n, args)``: the two float64 sums of ``term(j, *args)`` for j below n.

    Unless they are a `pair`, the second is of no interest. The first of `args` is an array, which
    is prefetched, and so many `streams` are arrays in all. On CUDA, ``of_batch(*values)`` may give
    the sums for the `values` of `row_walk` in a better way.
    """

    @rule
    def add(run: Any, k: int, values: Any) -> Any:
        a, b = term(k, *values)
        return run[0] + a, run[1] + b

    add_all = unrolled(add)
    batch_sums = of_batch or rule(lambda *values: add_all((np.float32(0), np.float32(0)), values))

    @rule
    def step(totals: Any, values: Any) -> Any:
        a, b = batch_sums(*values)
        return totals[0] + a, totals[1] + b

    walk, team_sum = row_walk(step, BATCH if streams == 1 else BATCH // 2), team_reducer(plus)

    @rule
    def sums(team: Any, n: int, args: Any) -> Any:
        first, second = walk(team, n, args, (np.float64(0), np.float64(0)))
        return team_sum(first, team[1]), team_sum(second, team[1]) if pair else np.float64(0)

    def on_cpu(team: Any, n: int, args: Any) -> Any:
        first = second = np.float64(0)
        start, ahead = 0, team[1]
        stretch = 2 * STREAMED if ahead else STRETCH
        while start < n:
            if ahead:
                prefetch(args[0], start + ahead)
                prefetch(args[0], start + ahead + STREAMED)
            a = b = np.float32(0)  # float64 terms widen these
            for j in range(min(stretch, n - start)):
                u, v = term(np.uint64(start + j), *args)
                a, b = plus(a, u), plus(b, v)
            first, second = first + a, second + b
            start += stretch
        return first, second

    variant(sums, "cpu")(lambda team, n, args: on_cpu)
    return sums


@rule
def _raise_top(top: Any, values: Any) -> Any:
    for k in range(len(values[0])):
        top = larger(top, values[0][k])
    return top


_walk_to_top = row_walk(_raise_top, BATCH)


@rule
def row_max(team: Any, x: Any, top: Any) -> Any:
    """The largest of `top` and the elements of `x` that are not NaN."""
    return _team_max(_walk_to_top(team, len(x), (x,), top), team[1])


def _row_max_cpu(team: Any, x: Any, top: Any) -> Any:
    for j in range(len(x)):
        top = larger(top, x[np.uint64(j)])
    return top


variant(row_max, "cpu")(lambda team, x, top: _row_max_cpu)


@functools.cache
def row_map(value: Callable[..., Any], prefetched: tuple[int, ...] = ()) -> Callable[..., None]:
    """A rule ``(team, out, args)`` that sets each ``out[j]`` to ``value(j, *args)``.

    `prefetched` lists up to two of `args` that come from memory and that `row_sums` leaves out.
    Sharing them between the two loops keeps memory busy during both.
    """
    count, (first, second) = len(prefetched), (*prefetched, 0, 0)[:2]

    four, eight = fetcher(4), fetcher(4, 2)

    @rule
    def quad(k: int, values: Any) -> Any:
        return (
            value(k, *values),
            value(k + 1, *values),
            value(k + 2, *values),
            value(k + 3, *values),
        )

    @rule
    def fill(team: Any, out: Any, args: Any) -> None:
        (lane, lanes), (start, end) = team, quad_span(args + (out,), len(out))  # noqa: RUF005
        j, apart = start + 4 * lane, 4 * lanes
        while j + apart < end:  # a store holds back later loads, so two go before it
            values = eight(args, j, apart)
            store_quad(out, j, quad(0, values))
            store_quad(out, j + apart, quad(4, values))
            j += 2 * apart
        if j < end:
            store_quad(out, j, quad(0, four(args, j, 0)))
        j = lane
        while j < len(out) - (end - start):
            at = np.uint64(j if j < start else j + end - start)
            out[at], j = value(at, *args), j + lanes

    def on_cpu(team: Any, out: Any, args: Any) -> None:
        ahead, buffer, start = team[1], stack_like(out), 0
        while start < len(out):
            n = min(STREAMED, len(out) - start) if ahead else len(out)
            target = buffer if ahead else address(out, 0)
            if ahead and count > 0:
                prefetch(args[first], start + ahead)
            if ahead and count > 1:
                prefetch(args[second], start + ahead)
            for j in range(n):
                target[j] = value(np.uint64(start + j), *args)
            if ahead:
                stream(out, start, buffer, n)
            start += n

    def into_coded(team: Any, out: Any, args: Any) -> None:
        for j in range(len(out)):
            out[np.uint64(j)] = value(np.uint64(j), *args)

    variant(fill, "cpu")(lambda team, out, args: into_coded if is_coded(out) else on_cpu)
    return fill
