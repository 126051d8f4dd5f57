"""Vector operations on the channels of a cell, as portable LLVM IR. They check no bounds."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.coded import load_vector, store_vector

CHANNELS = 32  # in a slab
TILE = 8


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _scaling(accumulate: bool) -> Any:
    def define(typing: Any, target: Any, to: Any, weight: Any, source: Any, at: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            out = context, builder, target, args[0], args[1]
            values = load_vector(context, builder, source, args[3], args[4], CHANNELS)
            factor = builder.insert_element(values, args[2], ir.IntType(32)(0))
            factor = _shuffle(builder, factor, factor, [0] * CHANNELS)
            values = builder.fmul(factor, values, flags=("contract",))
            if accumulate:
                values = builder.fadd(load_vector(*out, CHANNELS), values, flags=("contract",))
            store_vector(*out, values)

        return types.void(target, types.int64, target.dtype, source, types.int64), build

    return intrinsic(define)


# ``target[to : to + 32] = weight * source[at : at + 32]``, and the same with ``+=``.
set_scaled, add_scaled = _scaling(False), _scaling(True)


@intrinsic
def transpose_tile(
    typing: Any, target: Any, to: Any, to_step: Any, source: Any, at: Any, step: Any
) -> Any:
    """``target[to + j * to_step + i] = source[at + i * step + j]``, for i and j below 8."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def row(kind: Any, place: Any, i: int) -> tuple[Any, Any, Any, Any, Any]:
            memory, start, stride = place
            offset = builder.add(start, builder.mul(stride, stride.type(i)))
            return context, builder, kind, memory, offset

        rows = [load_vector(*row(source, args[3:], i), TILE) for i in range(TILE)]
        for bit in (1, 2, 4):  # swaps that bit of the row's number with that of the column's
            rows = [
                _shuffle(
                    builder,
                    rows[i & ~bit],
                    rows[i | bit],
                    [(j & ~bit | i & bit) + (TILE if j & bit else 0) for j in range(TILE)],
                )
                for i in range(TILE)
            ]
        for j, values in enumerate(rows):
            store_vector(*row(target, args[:3], j), values)

    index = types.int64
    return types.void(target, index, index, source, index, index), build
