"""Applies a formula ``(a, b, options)`` to boxes, row by row or to all pairs, with gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.checks import common_shape
from jitops._core.compile import Kernel, kernel
from jitops._core.cuda import BLOCK, CudaKernel, blocks_for, cuda_kernel
from jitops._core.dispatch import Variants
from jitops._core.each import Each
from jitops._core.kinds import Array
from jitops._core.layout import cast, dense, empty, float_dtype
from jitops._core.threads import run_ranges
from jitops._core.warp import thread_count, thread_index
from jitops.autodiff.primitive import primitive
from jitops.autodiff.transforms import vjp
from jitops.boxes.arithmetic import i64, reader, u64

_STRIP = 16  # rows of the result that a CUDA thread fills from one box in its registers
_PANEL = 2048  # columns whose boxes stay in the CPU's first cache


class Formula(NamedTuple):
    function: Callable[..., Any]
    width: int = 4  # values in a box
    gives_box: bool = False  # four values, rather than one
    cost: int = 2  # in simple operations


@functools.cache
def _rows(formula: Formula) -> Each:
    function, width, read = formula.function, formula.width, reader(formula.width)

    def one_value(i: Any, a: Any, b: Any, options: Any, out: Any) -> None:
        out[i] = function(read(a, width * i64(i), 1), read(b, width * i64(i), 1), options)

    def one_box(i: Any, a: Any, b: Any, options: Any, out: Any) -> None:
        box = function(read(a, width * i64(i), 1), read(b, width * i64(i), 1), options)
        at = 4 * i64(i)
        out[u64(at)], out[u64(at + 1)], out[u64(at + 2)], out[u64(at + 3)] = box

    return Each(one_box if formula.gives_box else one_value)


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


@Variants
def _pairs(a: Array, b: Array, formula: Formula, options: Any, out: Array) -> None:
    rows, sizes = a.size // formula.width, (a.shape[-2], b.shape[-2])
    args = dense(a).ravel(), b.swapaxes(-1, -2).flatten(), options, out.ravel()
    run_ranges(_pairs_cpu(formula), rows, out.size * formula.cost, *sizes, *args)


@_pairs.defcuda
def _pairs_on_cuda(a: Array, b: Array, formula: Formula, options: Any, out: Array) -> None:
    n, m = out.shape[-2:]
    items = math.prod(out.shape[:-2]) * -(-n // _STRIP) * m
    args = dense(a).ravel(), dense(b).ravel(), options, out.ravel()
    _pairs_cuda(formula).launch(blocks_for(items), BLOCK, items, n, m, *args)


@primitive
def _apply(a: Array, b: Array, *, formula: Formula, options: Any, pairwise: bool) -> Array:
    last = b.shape[-2:-1] if pairwise else (4,) if formula.gives_box else ()
    out = empty(a, a.shape[:-1] + last, a.dtype)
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
    precision. A formula of one box is given the same array twice.
    """
    if a.dtype != b.dtype or a.dtype.kind != "f":
        dtype = float_dtype(a.dtype, b.dtype)
        a, b = (cast(a, dtype),) * 2 if b is a else (cast(a, dtype), cast(b, dtype))
    own = -2 if pairwise else -1
    if b is not a and a.shape[:own] != b.shape[:own]:
        kind = "batch axes" if pairwise else "rows"
        shapes = {f"the {kind} of {k}": x.shape[:own] for k, x in zip(names, (a, b), strict=True)}
        batch = common_shape(**shapes)
        a, b = (np.broadcast_to(x, batch + x.shape[own:]) for x in (a, b))
    return _apply(a, b, formula=formula, options=options, pairwise=pairwise)
