"""Passing messages on the CPU. A thread takes whole targets, and writes each row once.

Edges that are not in the order of their targets are first counted into it, which keeps their order.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import itemsize, load_vector, store_vector, takes_coded
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.threads import run_ranges
from jitops._core.rules.prefetch import LINE, prefetch, prefetch_row
from jitops._core.rules.streaming import stack_like
from jitops.scatter.kernels.combine import ADD, Combine, accumulator, identity
from jitops.scatter.kernels.messages import PASSES, Edges, ends_of, weighted

u64 = np.uint64
RUN = 32  # messages that are added in their own precision before they join a float64 total
_TILE = 1024  # columns whose totals are kept on the stack
_CACHED_BYTES = 1 << 18  # of rows that arrive soon enough unasked
_AHEAD = 16  # edges between the request for a distant row and its use


@kernel
def _survey(lo: int, hi: int, graph: Any, untidy: Any) -> bool:
    """Say whether an edge is out of range. If so, or if one is out of order, set `untidy`."""
    targets, bad, falls = graph[1], 0, 0
    for edge in range(lo, hi):
        bad |= not ends_of(graph, edge)[2]
    for edge in range(lo, min(hi, len(targets) - 1)):
        falls |= targets[u64(edge + 1)] < targets[u64(edge)]
    if bad or falls:
        untidy[0] = 1
    return bad != 0


@kernel
def _put_in_order(lo: int, hi: int, graph: Any, untidy: Any, order: Any, starts: Any) -> None:
    """The last of `order` becomes the count of the edges in range, or -1 if they are tidy."""
    count = len(graph[1])
    order[count] = -1
    if untidy[0]:
        for node in range(len(starts)):
            starts[node] = 0
        for edge in range(count):
            _, target, exists = ends_of(graph, edge)
            if exists:
                starts[u64(target + 1)] += 1
        for node in range(1, len(starts)):
            starts[node] += starts[node - 1]
        order[count] = starts[-1]
        for edge in range(count):
            _, target, exists = ends_of(graph, edge)
            if exists:
                order[u64(starts[u64(target)])] = edge
                starts[u64(target)] += 1


@rule
def _edge_at(order: Any, place: int) -> Any:
    """`order` is that of `_put_in_order`, and whether the edges were sorted already."""
    return place if order[1] else np.int64(order[0][u64(place)])


@functools.cache
def _vector_sum(lanes: int) -> Any:
    """A rule that adds so many columns of a target's messages in vector registers.

    It writes `into` an array or a pointer, at a position. Its `run` is the target, its first place,
    where to stop, and where to stop prefetching. It gives the place after the last message.
    """

    @intrinsic
    def update(context: Any, total: Any, row: Any, at: Any, weight: Any) -> Any:
        """``total += row[at:] * weight``; with no row, zeros."""

        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector = ir.VectorType(context.get_value_type(total.dtype), lanes)
            into, value = builder.bitcast(args[0], vector.as_pointer()), vector([0.0] * lanes)
            if row != types.none:
                value = load_vector(context, builder, row, args[1], args[2], lanes)
                first = builder.insert_element(vector(ir.Undefined), args[3], ir.IntType(32)(0))
                zeros = ir.VectorType(ir.IntType(32), lanes)([0] * lanes)
                factor = builder.shuffle_vector(first, first, zeros)
                term = builder.fmul(value, factor, flags=("contract",))
                value = builder.fadd(builder.load(into, align=4), term, flags=("contract",))
            builder.store(value, into, align=4)

        return types.void(total, row, types.int64, weight), build

    @intrinsic
    def put(context: Any, into: Any, at: Any, total: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            values = load_vector(context, builder, total, args[2], args[1].type(0), lanes)
            store_vector(context, builder, into, args[0], args[1], values)

        return types.void(into, types.int64, total), build

    @rule
    def add(into: Any, x: Any, column: int, run: Any, graph: Any, order: Any, weights: Any) -> int:
        (target, place, stop, last), (sources, targets, _, _, width) = run, graph
        total, one = stack_like(x), x.dtype.type(1)
        update(total, None, 0, None)
        while place < stop:
            edge = _edge_at(order, place)
            if targets[u64(edge)] != target:
                break
            if place < last:
                ahead = sources[u64(_edge_at(order, place + _AHEAD))] * width + column
                for byte in range(0, 2 * LINE, LINE):  # the processor follows with the rest
                    prefetch(x, ahead * itemsize(x) + byte)
            update(total, x, sources[u64(edge)] * width + column, weighted(one, weights, edge))
            place += 1
        put(into[0], into[1], total)
        return place

    return add


_no_sum = rule(lambda into, x, column, run, graph, order, weights: 0)


@functools.cache
def _passer(combine: Combine, dtype: np.dtype[Any], gated: bool) -> Kernel:
    apply, passes, wide = combine.apply, PASSES[gated], accumulator(combine, dtype).type
    start, by_vectors = wide(identity(combine, dtype)), combine is ADD and dtype.kind == "f"
    by_vectors, many, few = by_vectors and not gated, 256 // dtype.itemsize, 32 // dtype.itemsize
    add_many, add_few = (_vector_sum(n) if by_vectors else _no_sum for n in (many, few))

    @rule(inline=False)
    def fill_row(out: Any, x: Any, column: int, run: Any, rest: Any, gate: Any) -> int:
        """The columns from `column` on, for any number of messages. Give the place after them."""
        (graph, order, weights), (target, first, count, last) = rest, run
        width, totals, sums, end = graph[4], stack_like(start), stack_like(x), first
        while end < count and graph[1][u64(_edge_at(order, end))] == target:
            end += 1
        for left in range(column, width, _TILE):
            n, at = min(_TILE, width - left), target * width + left
            done = n - n % few if by_vectors else 0
            for j in range(n):
                totals[j] = start
            for place in range(first, end if done else 0, RUN):
                part, j = (target, place, min(place + RUN, end), last), 0
                while j < done:
                    if j + many <= done:
                        add_many((sums, j), x, left + j, part, *rest)
                    else:
                        add_few((sums, j), x, left + j, part, *rest)
                    j += many if j + many <= done else few
                for j in range(done):
                    totals[j] += sums[j]
            for place in range(first, end if done < n else 0):
                edge = _edge_at(order, place)
                if place < last:
                    prefetch_row(
                        x, graph[0][u64(_edge_at(order, place + _AHEAD))] * width + left, n
                    )
                here = graph[0][u64(edge)] * width + left
                for j in range(u64(done), u64(n)):
                    if passes(gate, edge, u64(here) + j, u64(at) + j):
                        message = weighted(x[u64(here) + j], weights, edge)
                        totals[j] = apply(totals[j], wide(message))
            for j in range(n):
                out[u64(at + j)] = totals[j]
        return end

    @takes_coded
    @kernel
    def pass_messages(
        lo: int, hi: int, out: Any, x: Any, weights: Any, graph: Any, order: Any, gate: Any
    ) -> None:
        """The range counts edges and targets together, so that threads get equal shares of both."""
        _, targets, _, nodes, width = graph
        count, edges = len(targets) if order[-1] < 0 else order[-1], (order, order[-1] < 0)
        last = count - _AHEAD if x.size * x.itemsize > _CACHED_BYTES else 0  # that prefetches
        rest, (first, place) = (graph, edges, weights), _node_at(lo, targets, edges, count, nodes)
        for target in range(first, _node_at(hi, targets, edges, count, nodes)[0]):
            column, end, run = 0, place, (target, place, min(place + RUN + 1, count), last)
            while by_vectors and column + many <= width and end <= place + RUN:
                into = out, target * width + column
                if edges[1] and not len(weights):  # the usual case, with its tests compiled out
                    end = add_many(into, x, column, run, graph, (order, True), weights[:0])
                else:
                    end = add_many(into, x, column, run, *rest)
                column += many
            while by_vectors and column + few <= width and end <= place + RUN:
                end = add_few((out, target * width + column), x, column, run, *rest)
                column += few
            if column < width or end > place + RUN:
                column = 0 if end > place + RUN else column
                end = fill_row(out, x, column, (target, place, count, last), rest, gate)
            place = end

    return pass_messages


@rule
def _node_at(position: int, targets: Any, order: Any, count: int, nodes: int) -> Any:
    """The first target whose number and first edge add up to `position`, and that edge's place."""
    low, high = 0, count
    while low < high:  # the first edge whose place and target add up to it
        middle = (low + high) // 2
        if middle + targets[u64(_edge_at(order, middle))] < position:
            low = middle + 1
        else:
            high = middle
    # The target of the edge before belongs to an earlier range, with all of its edges.
    node = np.int64(targets[u64(_edge_at(order, low - 1))]) + 1 if low else 0
    while low < count and targets[u64(_edge_at(order, low))] < node:
        low += 1
    if low < count:
        return max(node, min(position - low, np.int64(targets[u64(_edge_at(order, low))]))), low
    return max(node, min(position - low, nodes)), low


def pass_messages(out: Array, x: Array, weights: Array, edges: Edges, combine: Combine) -> None:
    """Fill the flat `out` from the flat `x`. `weights` is empty if there are none."""
    (graph, gate), xp = edges.for_kernels(), array_module(x)
    count, nodes = edges.targets.ids.size, edges.targets.n
    index = np.int32 if count < 2**31 else np.int64
    order, starts = xp.empty(count + 1, index), xp.empty(nodes + 1, index)
    missed = run_ranges(_survey, count, 2 * count, graph, untidy := xp.zeros(1, np.uint8))
    run_ranges(_put_in_order, 1, 1, graph, untidy, order, starts)
    edges.sources.report(missed)
    edges.targets.report(missed)
    loop, work = _passer(combine, x.dtype, gate is not None), (count + nodes) * (graph[4] // 2 + 4)
    run_ranges(loop, count + nodes, work, out, x, weights, graph, order, gate)
