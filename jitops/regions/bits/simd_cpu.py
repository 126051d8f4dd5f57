"""The CPU's vector operations between elements and bits, as portable LLVM IR.

LLVM does not find these forms in scalar loops. They check no bounds.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.coded import load_vector, vector_at

_I32, _I64 = ir.IntType(32), ir.IntType(64)

# Eight entries for each byte of run starts: how many runs after the first element's each element
# lies. Then eight for each byte of foreground: -1 where it is set.
SPREADS = np.array(
    [[(byte & (2 << k) - 2).bit_count() for k in range(8)] for byte in range(256)]
    + [[-(byte >> k & 1) for k in range(8)] for byte in range(256)],
    np.int8,
).ravel()
MASKS = SPREADS.size // 2


def splat(builder: Any, x: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.VectorType(x.type, lanes)(None), x, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lanes)(None))


def unequal_lanes(builder: Any, a: Any, b: Any) -> Any:
    integers = isinstance(a.type.element, ir.IntType)
    compare = builder.icmp_unsigned if integers else builder.fcmp_unordered
    return compare("!=", a, b)


def _unequal(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(unequal_lanes(builder, a, b), _I64)


@intrinsic
def differ_from(typing: Any, array: Any, at: Any, value: Any) -> Any:
    """The bits ``array[at + k] != value``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = load_vector(context, builder, array, args[0], args[1], 64)
        return _unequal(builder, elements, splat(builder, args[2], 64))

    return types.uint64(array, types.int64, array.dtype), build


@intrinsic
def differ(typing: Any, array: Any, at: Any, other: Any) -> Any:
    """The bits ``array[at + k] != array[other + k]``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _unequal(
            builder, *(load_vector(context, builder, array, args[0], i, 64) for i in args[1:])
        )

    return types.uint64(array, types.int64, types.int64), build


@intrinsic
def differ_from_ramp(typing: Any, array: Any, at: Any, first: Any) -> Any:
    """The bits ``array[at + k] != first + k``, for integers."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = load_vector(context, builder, array, args[0], args[1], 64)
        ramp = builder.add(splat(builder, args[2], 64), elements.type(list(range(64))))
        return _unequal(builder, elements, ramp)

    return types.uint64(array, types.int64, array.dtype), build


@intrinsic
def copy_within(typing: Any, array: Any, to: Any, start: Any) -> Any:
    """``array[to : to + 64] = array[start : start + 64]``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = load_vector(context, builder, array, args[0], args[2], 64)
        builder.store(elements, vector_at(context, builder, array, args[0], args[1], 64), align=1)

    return types.void(array, types.int64, types.int64), build


@intrinsic
def paint_eight(
    typing: Any, out: Any, at: Any, table: Any, run: Any, spreads: Any, ahead: Any, mask: Any
) -> Any:
    """``out[at + k] = table[run + spreads[ahead + k]] & spreads[mask + k]``, for k < 8.

    It reads ``table[run : run + 8]``.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choices = load_vector(context, builder, table, args[2], args[3], 8)
        picks, keep = (load_vector(context, builder, spreads, args[4], i, 8) for i in args[5:])
        picks, picked = builder.zext(picks, ir.VectorType(_I32, 8)), choices.type(None)
        for lane in map(_I32, range(8)):  # becomes one permutation where the CPU has it
            choice = builder.extract_element(choices, builder.extract_element(picks, lane))
            picked = builder.insert_element(picked, choice, lane)
        painted = builder.and_(picked, builder.sext(keep, choices.type))
        builder.store(painted, vector_at(context, builder, out, args[0], args[1], 8), align=1)

    index = types.int64
    return types.void(out, index, table, index, spreads, index, index), build


@intrinsic
def store_bits(typing: Any, out: Any, at: Any, word: Any) -> Any:
    """``out[at + k] = word >> k & 1``, for k < 64."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = vector_at(context, builder, out, args[0], args[1], 64)
        bits = builder.bitcast(args[2], ir.VectorType(ir.IntType(1), 64))
        wide = ir.VectorType(context.get_data_type(out.dtype), 64)
        builder.store(builder.zext(bits, wide), address, align=1)

    return types.void(out, types.int64, types.uint64), build
