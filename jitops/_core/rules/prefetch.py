"""The CPU's caches. Memory read in a random order must be asked for before it is needed."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.coded import first_element
from jitops._core.jit.compile import rule

AHEAD = 6  # rows between the request and the use
PADDING = 16  # elements around what a thread writes, so that no other shares its cache lines
LINE = 64
_MOST_BYTES = 512  # further into a row, the hardware has noticed the pattern


def emit_prefetch(builder: Any, base: Any, byte: Any) -> None:
    """Within an intrinsic, ask for the cache line `byte` bytes past the pointer `base`."""
    pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    address = builder.gep(builder.bitcast(base, pointer), [byte])
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
    builder.call(function, [address, word(0), word(3), word(1)])  # read, keep, data


@intrinsic
def prefetch(typing: Any, array: Any, byte: Any) -> Any:
    """Start loading the cache line that lies `byte` bytes into `array`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, first_element(context, builder, array, args[0]), args[1])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@rule
def prefetch_row(flat: Any, start: int, length: int) -> None:
    """Start loading ``flat[start : start + length]``. It is harmless if that is out of bounds."""
    for byte in range(0, min(length * flat.itemsize, _MOST_BYTES) + LINE - flat.itemsize, LINE):
        prefetch(flat, start * flat.itemsize + byte)
