"""Rules for CUDA kernels that move four neighbouring elements, a *quad*, with one instruction.

A GPU needs many bytes in flight to keep its memory busy, and a load of 16 costs a thread no more
than one of 4. A quad must start at a multiple of its size, which `quad_span` finds out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.coded import first_element, is_array, loaded, stored, vector_at
from jitops._core.jit.compile import rule, variant

WIDEST = 16  # bytes in one load


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, width: int) -> Any:
    """A pointer to `width` elements of a flat array as one vector, and its alignment."""
    pointer = vector_at(context, builder, kind, array, at, width)
    return pointer, min(width * context.get_abi_sizeof(pointer.type.pointee.element), WIDEST)


@functools.cache
def fetcher(width: int, count: int = 1) -> Callable[[Any, int, int], Any]:
    """A rule ``(values, at, apart)`` that puts a tuple of elements in place of each flat array.

    It has `count` stretches of `width`, the first at `at` and each `apart` from the last. They must
    be aligned to their size, or to `WIDEST`. The other `values` stay as they are.
    """

    @intrinsic
    def load(context: Any, values: Any, at: Any, apart: Any) -> Any:
        kinds = [
            types.UniTuple(kind.dtype, width * count) if is_array(kind) else kind for kind in values
        ]

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            results = [builder.extract_value(args[0], k) for k in range(len(kinds))]
            for k, kind in enumerate(values):
                if is_array(kind):
                    at, elements = args[1], []
                    for _ in range(count):
                        pointer, align = _pointer(context, builder, kind, results[k], at, width)
                        vector, at = builder.load(pointer, align=align), builder.add(at, args[2])
                        for lane in range(width):
                            element = builder.extract_element(vector, ir.IntType(32)(lane))
                            elements.append(loaded(context, builder, kind, element))
                    results[k] = context.make_tuple(builder, kinds[k], elements)
            return context.make_tuple(builder, signature.return_type, results)

        return types.BaseTuple.from_types(kinds)(values, types.int64, types.int64), build

    @rule
    def fetch(values: Any, at: int, apart: int) -> Any:
        return tuple(
            sum((_stretch(x, at + k * apart, width) for k in range(count)), ())
            if isinstance(x, np.ndarray)
            else x
            for x in values
        )

    variant(fetch, "cuda")(lambda *_: lambda values, at, apart: load(values, at, apart))
    return fetch


def _stretch(x: Any, at: int, width: int) -> tuple[Any, ...]:
    """What a load of `width` elements gives in Python, which refuses what a GPU would."""
    if (x.ctypes.data + int(at) * x.itemsize) % min(WIDEST, width * x.itemsize):
        raise ValueError(f"misaligned access to {width} elements")
    return tuple(x[at + k] for k in range(width))


def unrolled(step: Callable[[Any, int, Any], Any]) -> Callable[[Any, Any], Any]:
    """A rule ``(state, values)`` that takes ``state = step(state, k, values)`` for each element.

    The first of `values` is a tuple of 1, 4, 8 or 16. The compiler would not unroll a loop of long
    steps, and would then branch to find each element.
    """

    @rule
    def four(state: Any, k: int, values: Any) -> Any:
        half = step(step(state, k, values), k + 1, values)
        return step(step(half, k + 2, values), k + 3, values)

    @rule
    def through(state: Any, values: Any) -> Any:
        if len(values[0]) == 1:
            return step(state, 0, values)
        first = four(state, 0, values)
        if len(values[0]) == 4:
            return first
        second = four(first, 4, values)
        return second if len(values[0]) == 8 else four(four(second, 8, values), 12, values)

    return through


@intrinsic
def _store(context: Any, out: Any, at: Any, quad: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, align = _pointer(context, builder, out, args[0], args[1], 4)
        vector = pointer.type.pointee(None)
        for lane, kind in enumerate(quad):
            element = context.cast(builder, builder.extract_value(args[2], lane), kind, out.dtype)
            place = ir.IntType(32)(lane)
            vector = builder.insert_element(vector, stored(context, builder, out, element), place)
        builder.store(vector, pointer, align=align)

    return types.void(out, types.int64, quad), build


@rule
def store_quad(out: Any, at: int, quad: Any) -> None:
    _stretch(out, at, 4)
    out[at], out[at + 1], out[at + 2], out[at + 3] = quad


variant(store_quad, "cuda")(lambda *_: lambda out, at, quad: _store(out, at, quad))


@intrinsic
def _positions(context: Any, values: Any) -> Any:
    arrays = [k for k, kind in enumerate(values) if is_array(kind)]
    result = types.UniTuple(types.int64, len(arrays))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        found, word = [], ir.IntType(64)
        for k in arrays:
            first = first_element(context, builder, values[k], builder.extract_value(*args, k))
            size = context.get_abi_sizeof(first.type.pointee)
            found.append(builder.udiv(builder.ptrtoint(first, word), word(size)))
        return context.make_tuple(builder, result, found)

    return result(values), build


@rule
def positions(values: Any) -> Any:
    """Where each array among `values` starts in memory, counted in its own elements."""
    return tuple(x.ctypes.data // x.itemsize for x in values if isinstance(x, np.ndarray))


variant(positions, "cuda")(lambda _: lambda values: _positions(values))


@rule
def quad_span(values: Any, n: int) -> tuple[int, int]:
    """The part of ``range(n)`` that is whole, aligned quads in each array among `values`."""
    starts, disagree = positions(values), 0
    for start in starts:
        disagree |= (start ^ starts[0]) & 3
    first = n if disagree else min(-starts[0] & 3, n)
    return first, first + (n - first & -4)
