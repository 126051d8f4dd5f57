"""Short distances on the CPU: a vector of elements looks outward along an axis, a step at a time.

It stops where a step alone is as long as the best that each has found. That costs in proportion to
the distance, but far less than the envelope while objects are small. A *panel*, which is one line
along the last axis or `LANES` neighbouring lines along another, is copied to a buffer for it.

A buffer has a vector for the result, then one of NaN, the panel, and another of NaN. Steps beyond
the panel land on those.
"""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import load_vector, vector_at
from jitops._core.jit.compile import rule
from jitops.regions.bits.planes import I64, U
from jitops.regions.bits.simd_cpu import splat, unequal_lanes

LANES = 16
_START = 2 * LANES  # of the panel in a buffer


@intrinsic
def _copy_vector(typing: Any, out: Any, to: Any, source: Any, at: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = load_vector(context, builder, source, args[2], args[3], LANES)
        builder.store(elements, vector_at(context, builder, out, args[0], args[1], LANES), align=1)

    return types.void(out, types.int64, source, types.int64), build


@intrinsic
def _search(typing: Any, heights: Any, origins: Any, values: Any, where: Any, unit: Any) -> Any:
    """Put a vector's least squares at the head of the buffers; say if more steps cannot lower any.

    `origins` and `values` may be None. `where` is the vector's place, the distance between two
    steps, the panel's end, how many lanes count, and the most steps. `unit` is a step's square.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at, pitch, end, count, most = (builder.extract_value(args[3], k) for k in range(5))
        tracks, walls = origins != types.none, values != types.none
        index = at.type

        def load(which: int, place: Any) -> Any:
            return load_vector(context, builder, signature.args[which], args[which], place, LANES)

        def variable(value: Any) -> Any:
            with builder.goto_entry_block():
                slot = builder.alloca(value.type)
            builder.store(value, slot)
            return slot

        best, steps = variable(load(0, at)), variable(index(1))
        origin = variable(load(1, at)) if tracks else None
        own = load(2, at) if walls else None
        weight = splat(builder, args[4], LANES)
        kind = ir.FunctionType(weight.type, [weight.type] * 3)
        name = f"llvm.fma.v{LANES}f{heights.dtype.bitwidth}"
        fused = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        live = builder.sub(builder.shl(index(1), count), index(1))
        head, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)

        builder.position_at_end(head)
        k = builder.load(steps)
        square = splat(builder, builder.sitofp(builder.mul(k, k), args[4].type), LANES)
        bound = builder.fmul(square, weight)
        above = builder.fcmp_ordered(">=" if tracks else ">", builder.load(best), bound)
        above = builder.and_(builder.zext(builder.bitcast(above, ir.IntType(LANES)), index), live)
        unsettled = builder.icmp_unsigned("!=", above, index(0))
        builder.cbranch(builder.and_(unsettled, builder.icmp_signed("<=", k, most)), body, done)

        builder.position_at_end(body)
        away = builder.mul(k, pitch)
        # Of equally near elements, the first along the axis wins.
        for place, edge, beyond, wins in (
            (builder.sub(at, away), index(LANES), "<", "<=" if tracks else "<"),
            (builder.add(at, away), end, ">", "<"),
        ):
            place = builder.select(builder.icmp_signed(beyond, place, edge), edge, place)
            height = load(0, place)
            if walls:
                real = builder.fcmp_ordered("==", height, height)
                wall = builder.and_(real, unequal_lanes(builder, load(2, place), own))
                height = builder.select(wall, height.type(None), height)
            offer, old = builder.call(fused, [square, weight, height]), builder.load(best)
            lower = builder.fcmp_ordered(wins, offer, old)
            builder.store(builder.select(lower, offer, old), best)
            if tracks:
                builder.store(builder.select(lower, load(1, place), builder.load(origin)), origin)
        builder.store(builder.add(k, index(1)), steps)
        builder.branch(head)

        builder.position_at_end(done)
        for which, result in enumerate([best, origin] if tracks else [best]):
            out = vector_at(context, builder, signature.args[which], args[which], index(0), LANES)
            builder.store(builder.load(result), out, align=1)
        return builder.not_(unsettled)

    return types.boolean(
        heights, origins, values, types.UniTuple(types.int64, 5), heights.dtype
    ), build


@rule
def _copy(out: Any, to: int, source: Any, at: int, count: int) -> None:
    if count == LANES:
        _copy_vector(out, to, source, at)
    else:
        for k in range(count):
            out[U(to + k)] = source[U(at + k)]


@rule(inline=False)
def _move(field: Any, buffer: Any, walk: Any, back: bool) -> None:
    first, jump, size, lines = walk
    for k in range((size + LANES - 1) // LANES if len(field) else 0):
        at, slot, count = first + k * jump, _START + k * LANES, min(lines, size - k * LANES)
        if back:
            _copy(field, at, buffer, slot, count)
        else:
            _copy(buffer, slot, field, at, count)


@rule
def settle_panel(fields: Any, buffers: Any, place: Any, unit: float, search: Any) -> bool:
    """Lower a panel's squares, or say False and leave them as they were.

    `place` is its first element, the length and the stride of its lines, and how many there are.
    `search` is the most steps to take, and whether those are enough in any case.
    """
    (squares, nearest, labels), (heights, origins, values) = fields, buffers
    first, n, stride, lines = place
    pitch, jump, lines = (I64(LANES), stride, lines) if stride > 1 else (I64(1), LANES, LANES)
    walk, end = (first, jump, n * pitch, lines), _START + n * pitch
    for k in range(LANES):
        heights[U(LANES + k)] = heights[U(end + k)] = math.nan
    _move(squares, heights, walk, False)
    _move(nearest, origins, walk, False)
    _move(labels, values, walk, False)
    at = first
    for slot in range(_START, end, LANES):
        count = min(lines, end - slot)
        where = (slot, pitch, end, count, search[0])
        if len(nearest):
            settled = _search(heights, origins, None, where, unit)
            _copy(nearest, at, origins, 0, count)
        elif len(labels):
            settled = _search(heights, None, values, where, unit)
        else:
            settled = _search(heights, None, None, where, unit)
        if not (settled or search[1]):
            _move(squares, heights, walk, True)
            _move(nearest, origins, walk, True)
            return False
        _copy(squares, at, heights, 0, count)
        at += jump
    return True


def buffers_for(fields: Any, parts: int, panel: int) -> tuple[Array, ...]:
    """For each of the `fields` that is in use, room for `parts` panels of so many elements."""
    xp, length = array_module(fields[0]), panel and _START + panel + LANES
    return tuple(xp.empty((parts, length if field.size else 0), field.dtype) for field in fields)
