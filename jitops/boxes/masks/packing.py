"""Masks as bits, with the area and the extent of each.

A word holds 64 pixels of a row. A mask is stored as columns of words, so that the part of it that
another's extent covers is a few long runs. An extent counts rows and words. Its lower ends are
counted from the far side, so that all four grow from 0 by taking maxima.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import is_half
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.cuda import FULL_MASK, WARP, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import split
from jitops._core.rules.scalar import popcount
from jitops._core.rules.warp import thread_count, thread_index
from jitops.boxes.formulas.steps import i64, u64

AREA, FROM_BOTTOM, BOTTOM, FROM_RIGHT, RIGHT = range(5)
COPIED = 1 << 20  # pixels at a time, of masks that must be made contiguous


class Packed(NamedTuple):
    bits: Array  # (N, words, H)
    summary: Array  # (N, 5)


@intrinsic
def _word_at(typing: Any, pixels: Any, at: Any, telling: Any) -> Any:
    """The bits ``pixels[at + k] & telling != 0``, for k below 64. It checks no bounds."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, index = context.make_array(pixels)(context, builder, args[0]).data, ir.IntType(32)
        vector = ir.VectorType(args[2].type, 64)
        address = builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer())
        mask = builder.insert_element(vector(None), args[2], index(0))
        mask = builder.shuffle_vector(mask, mask, ir.VectorType(index, 64)(None))
        values = builder.and_(builder.load(address, align=1), mask)
        return builder.bitcast(builder.icmp_unsigned("!=", values, vector(None)), ir.IntType(64))

    return types.uint64(pixels, types.int64, pixels.dtype), build


@kernel
def _pack_masks(
    lo: int, hi: int, pixels: Any, telling: Any, width: int, bits: Any, summary: Any
) -> None:
    _, words, height = bits.shape
    tail = ~u64(0) >> u64(64 * words - width)
    for mask in range(lo, hi):
        own = bits[mask]
        for y in range(height):
            start = (mask * height + y) * width
            if start + 64 * words <= len(pixels):
                for w in range(words):
                    own[u64(w), u64(y)] = _word_at(pixels, start + 64 * w, telling)
                own[u64(words - 1), u64(y)] &= tail
            else:
                own[:, y] = 0
                for x in range(width):
                    own[x >> 6, y] |= u64(pixels[start + x] & telling != 0) << u64(x & 63)
        for w in range(words):
            column, area = own[w], 0
            for y in range(height):
                area += popcount(column[u64(y)])
            if area:
                top, bottom = 0, height
                while column[u64(top)] == 0:
                    top += 1
                while column[u64(bottom - 1)] == 0:
                    bottom -= 1
                summary[mask, AREA] += area
                for k, end in enumerate((height - top, bottom, words - w, w + 1)):
                    summary[mask, FROM_BOTTOM + k] = max(summary[mask, FROM_BOTTOM + k], end)


@cuda_kernel
def _pack_rows(pixels: Any, telling: Any, width: int, bits: Any, summary: Any) -> None:
    """A warp takes a row."""
    (masks, words, height), lane = bits.shape, i64(cuda.laneid)
    for row in range(thread_index() // WARP, masks * height, thread_count() // WARP):
        (mask, y), area, left, right = split(row, height), 0, words, 0
        for w in range(words):
            x, at = 64 * w + lane, row * width + 64 * w + lane
            low = x < width and pixels[u64(at)] & telling != 0
            high = x + WARP < width and pixels[u64(at + WARP)] & telling != 0
            word = u64(np.uint32(cuda.ballot_sync(FULL_MASK, low)))
            word |= u64(np.uint32(cuda.ballot_sync(FULL_MASK, high))) << u64(WARP)
            if lane == 0:
                bits[mask, w, y] = word
            if word:
                area, left, right = area + popcount(word), min(left, w), w + 1
        if area and lane == 0:
            cuda.atomic.add(summary, (mask, AREA), area)
            cuda.atomic.max(summary, (mask, FROM_BOTTOM), height - y)
            cuda.atomic.max(summary, (mask, BOTTOM), y + 1)
            cuda.atomic.max(summary, (mask, FROM_RIGHT), words - left)
            cuda.atomic.max(summary, (mask, RIGHT), right)


@Variants
def _pack(pixels: Array, telling: Any, width: int, bits: Array, summary: Array) -> None:
    run_ranges(_pack_masks, len(bits), pixels.nbytes // 8, pixels, telling, width, bits, summary)


@_pack.defcuda
def _pack_cuda(pixels: Array, telling: Any, width: int, bits: Array, summary: Array) -> None:
    _pack_rows.cover(pixels.size // width * WARP, pixels, telling, width, bits, summary)


@functools.cache
def _telling_bits(dtype: np.dtype[Any]) -> Any:
    """The bits of which one is set in a value that is not 0: all but a float's sign."""
    return np.dtype(f"u{dtype.itemsize}").type(256**dtype.itemsize - 1 >> (dtype.kind == "f"))


def pack(masks: Array) -> Packed:
    count, height, width = masks.shape
    masks = masks.bits.view(np.float16) if is_half(masks) else masks  # both have their zeros alike
    bits = empty(masks, (count, -(-width // 64), height), np.uint64, "the packed masks")
    summary, telling = array_module(masks).zeros((count, 5), np.int64), _telling_bits(masks.dtype)
    if masks.size:
        step = count if masks.flags.c_contiguous else -(-COPIED // (height * width))
        for start in range(0, count, step):
            part = slice(start, start + step)
            pixels = dense(masks[part]).ravel().view(telling.dtype)
            _pack(pixels, telling, width, bits[part], summary[part])
    return Packed(bits, summary)


@rule
def common_extent(a: Any, i: int, b: Any, j: int) -> Any:
    """The rows and words, ``(top, bottom, left, right)``, that both masks reach into."""
    (_, words, height), p, q = a[0].shape, a[1], b[1]
    top, bottom = min(p[i, FROM_BOTTOM], q[j, FROM_BOTTOM]), min(p[i, BOTTOM], q[j, BOTTOM])
    left, right = min(p[i, FROM_RIGHT], q[j, FROM_RIGHT]), min(p[i, RIGHT], q[j, RIGHT])
    return height - top, bottom, words - left, right


@rule
def shared_pixels(a: Any, i: int, b: Any, j: int, lane: int, lanes: int) -> int:
    """How many pixels two masks share, in the rows that fall to one of so many `lanes`."""
    top, bottom, left, right = common_extent(a, i, b, j)
    total, rows = 0, (bottom - top - lane + lanes - 1) // lanes
    for w in range(left, right if rows > 0 else left):
        first, second = a[0][u64(i), u64(w)], b[0][u64(j), u64(w)]
        for k in range(rows):
            y = u64(top + lane + k * lanes)
            total += popcount(first[y] & second[y])
    return total
