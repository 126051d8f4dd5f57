"""Control over the CPU's caches: stack buffers, prefetching, and stores that bypass them."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.coded import bytes_in, first_element
from jitops._core.jit.compile import rule
from jitops._core.rules.prefetch import LINE, emit_prefetch

STACK_ITEMS = 4096
STREAMED = 128  # elements that one call prefetches, and the most that one streams
STREAM_BYTES = 1 << 24  # a result this large would leave the caches before anything reads it
_LATENCY = 256  # elements that pass while one is fetched
_PIECE = 16  # bytes in one streaming store: the alignment that NumPy's arrays have


def lookahead(nbytes: int, row: int) -> int:
    """How far to prefetch when each `row` elements are read and then written; 0 not to stream."""
    return row + _LATENCY if nbytes >= STREAM_BYTES else 0


@intrinsic
def stack_like(context: Any, like: Any) -> Any:
    """A pointer to `STACK_ITEMS` values like a number or an array's, which alias no argument."""
    kind = getattr(like, "dtype", like)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(context.get_value_type(kind), STACK_ITEMS)

    return types.CPointer(kind)(like), build


@intrinsic
def address(context: Any, array: Any, index: Any) -> Any:
    """A pointer to an element of a flat array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), build


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Start to load `STREAMED` elements. This is only a hint, so they may lie past the end."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = builder.gep(first_element(context, builder, array, args[0]), [args[1]])
        for offset in range(0, STREAMED * bytes_in(array), LINE):
            emit_prefetch(builder, first, ir.IntType(32)(offset))

    return types.void(array, types.int64), build


def _streaming_copy(words: int) -> Any:
    @intrinsic
    def copy(context: Any, target: Any, source: Any, offset: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            unit = ir.VectorType(ir.IntType(32), words) if words > 1 else ir.IntType(32)
            starts = (builder.bitcast(p, ir.IntType(8).as_pointer()) for p in args[:2])
            into, out_of = (
                builder.bitcast(builder.gep(p, [args[2]]), unit.as_pointer()) for p in starts
            )
            store = builder.store(builder.load(out_of, align=4), into, align=4 * words)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

        return types.void(target, source, types.int64), build

    return copy


_stream_word, _stream_piece = _streaming_copy(1), _streaming_copy(_PIECE // 4)


@rule
def stream(out: Any, start: int, source: Any, n: int) -> None:
    """Copy `n` floats to ``out[start:]`` without first reading its lines from memory.

    That saves a third of a map's traffic. The kernel must end with `drain`.
    """
    target, size, done = address(out, start), n * out.itemsize, 0
    head = -(np.int64(out.ctypes.data) + start * out.itemsize) & (_PIECE - 1)
    while done < size:
        if done >= head and done + 4 * _PIECE <= size:
            for piece in range(4):
                _stream_piece(target, source, done + piece * _PIECE)
            done += 4 * _PIECE
        elif done >= head and done + _PIECE <= size:
            _stream_piece(target, source, done)
            done += _PIECE
        else:
            _stream_word(target, source, done)
            done += 4


@intrinsic
def drain(context: Any) -> Any:
    """Make streamed stores visible to other threads."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build
