"""Operations on 16 adjacent floats at once, and room for them, for CPU kernels.

They do not check bounds.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.coded import load_vector

LANES = 16
ALL_LANES = (1 << LANES) - 1
_INDEX = ir.IntType(32)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    order = ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, order)


@intrinsic
def at_most(typing: Any, array: Any, start: Any, limits: Any) -> Any:
    """A mask whose bit i says that ``array[start + 16 * k + i] <= limits[k]`` for every k."""
    if limits.dtype != array.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        passed = None
        for k in range(len(limits)):
            at = builder.add(args[1], args[1].type(k * LANES))
            values = load_vector(context, builder, array, args[0], at, LANES)
            limit = builder.insert_element(values, builder.extract_value(args[2], k), _INDEX(0))
            below = builder.fcmp_ordered("<=", values, _shuffle(builder, limit, [0] * LANES))
            passed = below if passed is None else builder.and_(passed, below)
        return builder.zext(builder.bitcast(passed, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(array, types.int64, limits), generate


@intrinsic
def least(typing: Any, array: Any, start: Any) -> Any:
    """The minimum of ``array[start : start + 16]``, which must hold no NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = load_vector(context, builder, array, args[0], args[1], LANES)
        for half in (8, 4, 2, 1):
            low = _shuffle(builder, values, list(range(half)))
            high = _shuffle(builder, values, list(range(half, 2 * half)))
            values = builder.select(builder.fcmp_ordered("<", low, high), low, high)
        return builder.extract_element(values, _INDEX(0))

    return array.dtype(array, types.int64), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, like: Any, size: Any) -> Any:
    """A pointer to a constant number of elements of the dtype of `like`, aligned for vectors."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_data_type(like.dtype), size.literal_value)
        room.align = 64
        return room

    return types.CPointer(like.dtype)(like, size), generate
