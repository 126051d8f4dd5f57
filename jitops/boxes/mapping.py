"""Applies a formula ``(a, b, options)`` to boxes, row by row or to all pairs, with gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.checks import common_shape
from jitops._core.compile import Kernel, kernel, rule
from jitops._core.cuda import BLOCK, CudaKernel, blocks_for, cuda_kernel
from jitops._core.kinds import Array, array_module
from jitops._core.layout import cast, dense, float_dtype, require_memory
from jitops._core.threads import run_ranges
from jitops._core.warp import thread_count, thread_index
from jitops.autodiff.primitive import primitive
from jitops.autodiff.transforms import vjp
from jitops.boxes.arguments import rounded
from jitops.boxes.arithmetic import i64, reader, u64

_STRIP = 16  # rows of the result that a CUDA thread fills from one box in its registers
_SURELY_FITS = 1 << 24
_PANEL = 2048  # columns whose boxes stay in the CPU's first cache


class Formula(NamedTuple):
    function: Callable[..., Any]
    width: int = 4  # values in a box
    gives_box: bool = False  # four values, rather than one
    cost: int = 2  # in simple operations


@functools.cache
def _row_rule(formula: Formula) -> Callable[..., None]:
    function, width, read = formula.function, formula.width, reader(formula.width)

    @rule
    def one_value(i: int, a: Any, b: Any, options: Any, out: Any) -> None:
        out[u64(i)] = function(read(a, width * i, 1), read(b, width * i, 1), options)

    @rule
    def one_box(i: int, a: Any, b: Any, options: Any, out: Any) -> None:
        box = function(read(a, width * i, 1), read(b, width * i, 1), options)
        out[u64(4 * i)], out[u64(4 * i + 1)], out[u64(4 * i + 2)], out[u64(4 * i + 3)] = box

    return one_box if formula.gives_box else one_value


@functools.cache
def _rows_cpu(formula: Formula) -> Kernel:
    fill = _row_rule(formula)

    @kernel
    def box_rows(lo: int, hi: int, a: Any, b: Any, options: Any, out: Any) -> None:
        for i in range(lo, hi):
            fill(i, a, b, options, out)

    return box_rows


@functools.cache
def _rows_cuda(formula: Formula) -> CudaKernel:
    fill = _row_rule(formula)

    @cuda_kernel
    def box_rows(n: int, a: Any, b: Any, options: Any, out: Any) -> None:
        for i in range(thread_index(), n, thread_count()):
            fill(i, a, b, options, out)

    return box_rows


@functools.cache
def _pairs_cpu(formula: Formula) -> Kernel:
    function, width, read = formula.function, formula.width, reader(formula.width)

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
    function, width, read = formula.function, formula.width, reader(formula.width)

    @cuda_kernel
    def box_pairs(items: int, n: int, m: int, a: Any, b: Any, options: Any, out: Any) -> None:
        strips = (n + _STRIP - 1) // _STRIP
        for item in range(thread_index(), items, thread_count()):
            strip = i64(u64(item) // u64(m))
            batch = i64(u64(strip) // u64(strips))
            j, top = item - strip * m, (strip - batch * strips) * _STRIP
            box = read(b, width * (batch * m + j), 1)
            for i in range(batch * n + top, batch * n + min(top + _STRIP, n)):
                out[u64(i * m + j)] = function(read(a, width * i, 1), box, options)

    return box_pairs


def _result(a: Array, b: Array, formula: Formula, pairwise: bool) -> Array:
    last = b.shape[-2:-1] if pairwise else (4,) if formula.gives_box else ()
    shape = a.shape[:-1] + last
    if pairwise and a.size * b.size > _SURELY_FITS:
        require_memory("the result", shape, a.dtype, a)
    return array_module(a).empty(shape, a.dtype)


@primitive
def _apply(a: Array, b: Array, *, formula: Formula, options: Any, pairwise: bool) -> Array:
    out = _result(a, b, formula, pairwise)
    if out.size:
        rows, work, first = a.size // formula.width, out.size * formula.cost, dense(a).ravel()
        if pairwise:
            sizes, columns = (a.shape[-2], b.shape[-2]), b.swapaxes(-1, -2).flatten()
            run_ranges(
                _pairs_cpu(formula), rows, work, *sizes, first, columns, options, out.ravel()
            )
        else:
            second = first if b is a else dense(b).ravel()
            run_ranges(_rows_cpu(formula), rows, 2 * work, first, second, options, out.ravel())
    return out


@_apply.defcuda
def _apply_cuda(a: Array, b: Array, *, formula: Formula, options: Any, pairwise: bool) -> Array:
    out = _result(a, b, formula, pairwise)
    first = dense(a).ravel()
    args = (first, first if b is a else dense(b).ravel(), options, out.ravel())
    if pairwise:
        n, m = out.shape[-2:]
        items = math.prod(out.shape[:-2]) * -(-n // _STRIP) * m
        _pairs_cuda(formula).launch(blocks_for(items), BLOCK, items, n, m, *args)
    else:
        rows = a.size // formula.width
        _rows_cuda(formula).launch(blocks_for(rows), BLOCK, rows, *args)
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
    def on_arrays(*varied: Array) -> Array:
        given = iter(varied)
        a, b = (next(given) if need else x for x, need in zip(boxes, needed, strict=True))
        if pairwise:
            a, b = a[..., :, None, :], b[..., None, :, :]
        value = formula.function(columns_of(a), columns_of(b), options)
        return cast(np.concatenate(value, -1) if formula.gives_box else value[..., 0], out.dtype)

    with np.errstate(all="ignore"):  # the kernels do not warn either
        _, pull_back = vjp(on_arrays, *(x for x, need in zip(boxes, needed, strict=True) if need))
        gradients = iter(pull_back(g))
    return [next(gradients) if need else None for need in needed]


@functools.lru_cache(maxsize=256)
def _typed(options: Any, dtype: np.dtype[Any]) -> Any:
    if type(options) is tuple:
        return tuple(rounded(number, dtype) for number in options)
    return rounded(options, dtype)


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

    `options`, a number or a tuple of them, reach it in the result's dtype. A formula of one box
    is given the same array twice.
    """
    dtype = float_dtype(a.dtype, b.dtype)
    if not a.dtype == b.dtype == dtype:
        a, b = (cast(a, dtype),) * 2 if b is a else (cast(a, dtype), cast(b, dtype))
    own = -2 if pairwise else -1
    if a.shape[:own] != b.shape[:own]:
        kind = "batch axes" if pairwise else "rows"
        shapes = {f"the {kind} of {k}": x.shape[:own] for k, x in zip(names, (a, b), strict=True)}
        batch = common_shape(**shapes)
        a, b = (np.broadcast_to(x, batch + x.shape[own:]) for x in (a, b))
    return _apply(a, b, formula=formula, options=_typed(options, dtype), pairwise=pairwise)
