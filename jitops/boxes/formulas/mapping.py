"""Applies a formula ``(a, b, options)`` to boxes, row by row or to all pairs, with gradients."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, array_module, detach, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import in_full, result_like, seen_as
from jitops._core.arrays.variants import Variants
from jitops._core.checks import common_shape
from jitops._core.jit.coded import reads_coded, takes_coded
from jitops._core.jit.compile import Kernel, kernel, rule
from jitops._core.jit.cuda import BLOCK, CudaKernel, busy_threads, cuda, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import split
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import itself, like, lowest_bit
from jitops._core.rules.warp import power_of_two
from jitops.autodiff.primitive import primitive
from jitops.autodiff.transforms import vjp
from jitops.boxes.formulas.formula import Formula, reader
from jitops.boxes.formulas.gradients import gradients
from jitops.boxes.formulas.steps import i64, u64
from jitops.boxes.formulas.upright import corners

_STRIP = 32  # the most rows of the result that a CUDA thread fills from the boxes in its registers
_PANEL = 2048  # columns whose boxes stay in the CPU's first cache


@functools.cache
def _rows(formula: Formula) -> Each:
    function, width, read = formula.function, formula.width, reader(formula.width)

    def one_value(i: Any, a: Any, b: Any, options: Any, out: Any) -> None:
        out[i] = function(read(a, width * i64(i), 1), read(b, width * i64(i), 1), options)

    def one_box(i: Any, a: Any, b: Any, options: Any, out: Any) -> None:
        box = function(read(a, width * i64(i), 1), read(b, width * i64(i), 1), options)
        at = 4 * i64(i)
        out[u64(at)], out[u64(at + 1)], out[u64(at + 2)], out[u64(at + 3)] = box

    return takes_coded(Each(one_box if formula.gives_box else one_value))


@functools.cache
def _pairs_cpu(formula: Formula) -> Kernel:
    function, width, read = formula.function, formula.width, reader(formula.width)

    @takes_coded
    @kernel
    def box_pairs(
        lo: int, hi: int, n: int, m: int, a: Any, columns: Any, options: Any, out: Any
    ) -> None:
        for left in range(0, m, _PANEL):
            for i in range(lo, hi):
                box = read(a, width * i, 1)
                source, target = i // n * width * m + left, i * m + left
                for j in range(min(_PANEL, m - left)):
                    out[u64(target + j)] = function(box, read(columns, source + j, m), options)

    return box_pairs


@functools.cache
def _pairs_cuda(formula: Formula) -> CudaKernel:
    width, read, size = formula.width, reader(formula.width), BLOCK * formula.width
    arrange, measure = (
        (corners, formula.if_ordered) if formula.if_ordered else (itself, formula.function)
    )
    rounded = like if formula.if_ordered else rule(lambda _, options: options)

    @takes_coded
    @cuda_kernel(min_blocks=4 if formula.if_ordered else 2)
    def box_pairs(sizes: Any, a: Any, b: Any, offset: Any, out: Any) -> None:
        """A block takes a tile: its rows' boxes are in shared memory, its columns' in registers.

        A thread's four columns are `lanes` apart, so stores coalesce however rows are aligned.
        """
        n, m, height, lanes, across, down = sizes
        rows = cuda.shared.array(size, a.dtype, alignment=16)
        thread, offset = i64(cuda.threadIdx.x), rounded(a[0], offset)
        line, left = split(i64(cuda.blockIdx.x), across)
        batch, top = split(line, down)
        first, count = batch * n + top * height, min(height, n - top * height)
        if thread < count:
            box = arrange(read(a, width * (first + thread), 1))
            for k in range(width):
                rows[width * thread + k] = box[k]
        i, lane = split(thread, lanes)
        j, base, last = 4 * lanes * left + lane, batch * m, m - 1
        b0 = arrange(read(b, width * (base + min(j, last)), 1))
        b1 = arrange(read(b, width * (base + min(j + lanes, last)), 1))
        b2 = arrange(read(b, width * (base + min(j + 2 * lanes, last)), 1))
        b3 = arrange(read(b, width * (base + min(j + 3 * lanes, last)), 1))
        cuda.syncthreads()
        while i < count and j < m:
            box, at = read(rows, width * i, 1), (first + i) * m + j
            out[u64(at)] = measure(box, b0, offset)
            if j + lanes < m:
                out[u64(at + lanes)] = measure(box, b1, offset)
            if j + 2 * lanes < m:
                out[u64(at + 2 * lanes)] = measure(box, b2, offset)
            if j + 3 * lanes < m:
                out[u64(at + 3 * lanes)] = measure(box, b3, offset)
            i += BLOCK >> lowest_bit(lanes)

    return box_pairs


@reads_coded
@Each
def _transpose(i: Any, columns: Any, boxes: Any, m: int, width: int) -> None:
    """Each list of `m` boxes as `width` rows of coordinates, which the CPU reads as vectors."""
    batch, j = split(i64(i), m)
    for k in range(width):
        columns[(batch * width + k) * m + j] = boxes[i64(i) * width + k]


@Variants
def _pairs(a: Array, b: Array, formula: Formula, options: Any, out: Array) -> None:
    rows, sizes = a.size // formula.width, (a.shape[-2], b.shape[-2])
    columns = array_module(b).empty(b.size, b.dtype)
    _transpose.run(b.size // formula.width, 4, columns, dense(b).ravel(), sizes[1], formula.width)
    args = dense(a).ravel(), columns, options, out.ravel()
    run_ranges(_pairs_cpu(formula), rows, out.size * formula.cost, *sizes, *args)


@_pairs.defcuda
def _pairs_on_cuda(a: Array, b: Array, formula: Formula, options: Any, out: Array) -> None:
    n, m = out.shape[-2:]
    lanes = min(BLOCK, power_of_two(-(-m // 4)))
    strip = min(max(out.size // (8 * busy_threads()), 1), _STRIP)
    height = min(BLOCK, strip * BLOCK // lanes)
    tiles = -(-m // (4 * lanes)), -(-n // height)
    args = (n, m, height, lanes, *tiles), dense(a).ravel(), dense(b).ravel(), options, out.ravel()
    _pairs_cuda(formula).launch(math.prod(out.shape[:-2] + tiles), BLOCK, *args)


@primitive
def _apply(a: Array, b: Array, *, formula: Formula, options: Any, pairwise: bool) -> Array:
    last = b.shape[-2:-1] if pairwise else (4,) if formula.gives_box else ()
    out = result_like(a, a.shape[:-1] + last, a.dtype)
    if out.size and pairwise:
        _pairs(a, b, formula, options, out)
    elif out.size:
        first, cost = dense(a).ravel(), formula.cost * (8 if formula.gives_box else 2)
        second = first if b is a else dense(b).ravel()
        _rows(formula).run(a.size // formula.width, cost, first, second, options, out.ravel())
    return out


def columns_of(boxes: Array) -> tuple[Array, ...]:
    """The form in which a formula takes whole arrays of boxes: each coordinate as (..., 1)."""
    return tuple(boxes[..., k : k + 1] for k in range(boxes.shape[-1]))


@_apply.defvjp_joint
def _apply_rule(
    needed: tuple[bool, ...],
    g: Array,
    out: Array,
    *boxes: Array,
    formula: Formula,
    options: Any,
    pairwise: bool,
) -> list[Array]:
    if not is_recorded(g, *boxes):
        return gradients(formula, boxes[0], boxes[1], options, g, needed, pairwise)

    def on_arrays(*varied: Array) -> Array:
        given = iter(varied)
        a, b = (next(given) if need else in_full(x) for x, need in zip(boxes, needed, strict=True))
        if pairwise:
            a, b = a[..., :, None, :], b[..., None, :, :]
        value = formula.function(columns_of(a), columns_of(b), options)
        return cast(np.concatenate(value, -1) if formula.gives_box else value[..., 0], out.dtype)

    with np.errstate(all="ignore"):  # the kernels do not warn either
        _, pull_back = vjp(on_arrays, *(x for x, need in zip(boxes, needed, strict=True) if need))
        found = iter(pull_back(g))
    return [next(found) if need else None for need in needed]


def apply(
    formula: Formula,
    a: Array,
    b: Array,
    options: Any,
    *,
    pairwise: bool = False,
    names: tuple[str, str] = ("a", "b"),
) -> Array:
    """`formula` on the broadcast rows of `a` and `b`, or on all pairs of their last rows.

    `options` is a Python number or a tuple of floats, which the formula rounds to the boxes'
    precision. For a formula of one box, `b` is None.
    """
    if b is None:
        a = seen_as(a)
        b = detach(a)
    elif a.dtype != b.dtype or a.dtype.kind != "f":
        dtype = float_dtype(a.dtype, b.dtype)
        a, b = seen_as(a, dtype), seen_as(b, dtype)
    own = -2 if pairwise else -1
    if b is not a and a.shape[:own] != b.shape[:own]:
        kind = "batch axes" if pairwise else "rows"
        shapes = {f"the {kind} of {k}": x.shape[:own] for k, x in zip(names, (a, b), strict=True)}
        batch = common_shape(**shapes)
        a, b = (
            x if x.shape[:own] == batch else np.broadcast_to(x, batch + x.shape[own:])
            for x in (a, b)
        )
    return _apply(a, b, formula=formula, options=options, pairwise=pairwise)
