"""The template that turns a scalar rule into broadcasting loops for both devices.

The usual call is one flat loop. The loops are generated for each pattern of operands that occurs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.allocation import SURE_TO_FIT, require_memory
from jitops._core.arrays.kinds import ON_HOST, Array, array_module, kind_of
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import REORDER, Kernel, kernel
from jitops._core.jit.cuda import BLOCK, CudaKernel, busy_threads, cuda, cuda_kernel
from jitops._core.jit.generate import generate
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.broadcast import (
    HOLD,
    STEP,
    VALUE,
    Shape,
    Walk,
    flatten,
    offset,
    split,
    stretch,
    walk_through,
    with_long_rows,
)
from jitops._core.rules.quads import fetcher, positions, store_quad
from jitops._core.rules.scalar import itself, plus
from jitops._core.rules.warp import team_reducer, thread_count, thread_index

_SUM_RUN = 1024  # terms added in their own precision before they join the float64 total
_SUM_BLOCK = 1 << 15  # terms in one total: fixed, so that a sum does not depend on the threads
_ONE_BLOCK = 64 * BLOCK  # terms that one block adds in less time than a second launch takes
_zero = functools.cache(lambda dtype: np.dtype(dtype).type(0))

_CPU_MAP = """
def loop(lo, hi, shape, steps, out, {names}):
    while lo < hi:
        n = min(shape[-1] - lo % shape[-1], hi - lo)
        {starts}
        for j in range(n):
            out[uint64(lo + j)] = function({reads})
        lo += n
"""
_CPU_SUM = """
def loop(first, last, size, shape, steps, zero, totals, {names}):
    for block in range(first, last):
        lo, hi, total = block * SUM_BLOCK, min(size, (block + 1) * SUM_BLOCK), 0.0
        while lo < hi:
            n = min(shape[-1] - lo % shape[-1], hi - lo, SUM_RUN)
            {starts}
            run = zero
            for j in range(n):
                run += function({reads})
            total += run
            lo += n
        totals[block] = total
"""
# Quads where every operand allows them, and single elements for the rest.
_CUDA_START = """
    end = n & -4 if len(shape) == 1 or shape[-1] & 3 == 0 else 0
    for start in positions(({stepping})):
        end = 0 if start & 3 else end
    i = 4 * thread_index()
    while i < end:
        {places}
        {fetches}
        quad = {quad}
"""
_CUDA_MAP = f"""
def loop(n, shape, steps, out, {{names}}):{_CUDA_START}\
        store_quad(out, i, quad)
        i += 4 * thread_count()
    i = end + thread_index()
    while i < n:
        {{places}}
        out[uint64(i)] = function({{reads}})
        i += thread_count()
"""
# `out` has a total for each block. That of a grid of one is the result.
_CUDA_SUM = f"""
def loop(n, shape, steps, divisor, out, {{names}}):
    total = float64(0){_CUDA_START}\
        total += (quad[0] + quad[1]) + (quad[2] + quad[3])
        i += 4 * thread_count()
    i = end + thread_index()
    while i < n:
        {{places}}
        total += function({{reads}})
        i += thread_count()
    total = team_sum(total, BLOCK)
    if cuda.threadIdx.x == 0:
        out[cuda.blockIdx.x] = total / divisor
"""


_KNOWN = {
    "offset": offset,
    "SUM_RUN": _SUM_RUN,
    "SUM_BLOCK": _SUM_BLOCK,
    "BLOCK": BLOCK,
    "cuda": cuda,
    "team_sum": team_reducer(plus),
    "four": fetcher(4),
    "positions": positions,
    "store_quad": store_quad,
    "split": split,
    "thread_index": thread_index,
    "thread_count": thread_count,
}


def _generate(template: str, function: Callable[..., Any], pattern: str, **parts: str) -> Any:
    names = ", ".join(f"x{k}" for k in range(len(pattern)))
    return generate(template.format(names=names, **parts), {**_KNOWN, "function": function})


@functools.cache
def _cpu_loop(template: str, function: Callable[..., Any], pattern: str) -> Kernel:
    start = {
        VALUE: "at{k} = x{k}",
        STEP: "at{k} = offset(lo, shape, steps, {k})",
        HOLD: "at{k} = x{k}[offset(lo, shape, steps, {k})]",
    }
    starts = "; ".join(start[how].format(k=k) for k, how in enumerate(pattern))
    reads = ", ".join(
        f"x{k}[uint64(at{k} + j)]" if how == STEP else f"at{k}" for k, how in enumerate(pattern)
    )
    loop = _generate(template, function, pattern, starts=starts, reads=reads)
    return takes_coded(kernel(fastmath=REORDER if template is _CPU_SUM else frozenset())(loop))


@functools.cache
def _cuda_loop(template: str, function: Callable[..., Any], pattern: str, ndim: int) -> CudaKernel:
    """All operands share the divisions that find an element's coordinates."""
    arrays = [k for k, how in enumerate(pattern) if how != VALUE]
    places = ["c0 = i", *(f"c0, c{a} = split(c0, shape[{a}])" for a in range(ndim - 1, 0, -1))]
    for k in arrays:
        terms = [f"c{a} * steps[{k * ndim + a}]" for a in range(ndim - 1)]
        places.append(
            f"at{k} = {' + '.join([*terms, f'c{ndim - 1}' if pattern[k] == STEP else '0'])}"
        )
    fetch = {STEP: "v{k} = four((x{k},), at{k}, 0)[0]", HOLD: "v{k} = x{k}[uint64(at{k})]"}

    def reads(lane: int) -> str:
        read = {VALUE: "x{k}", STEP: f"v{{k}}[{lane}]", HOLD: "v{k}"}
        return ", ".join(read[how].format(k=k) for k, how in enumerate(pattern))

    loop = _generate(
        template,
        function,
        pattern,
        stepping="out, " + "".join(f"x{k}, " for k in arrays if pattern[k] == STEP),
        places="; ".join(places),
        fetches="; ".join(fetch[pattern[k]].format(k=k) for k in arrays),
        quad=", ".join(f"function({reads(lane)})" for lane in range(4)),
        reads=", ".join(f"x{k}" + f"[uint64(at{k})]" * (k in arrays) for k in range(len(pattern))),
    )
    return takes_coded(cuda_kernel(loop))


class _Plan(NamedTuple):
    size: int
    walk: Walk
    loop: Kernel  # for the CPU, which takes `long_walk` through operands that are `stretched`
    long_walk: Walk
    stretched: tuple[tuple[int, int], ...]


@functools.lru_cache(maxsize=1024)
def _plan(
    template: str, function: Callable[..., Any], shape: Shape, shapes: tuple[Shape | None, ...]
) -> _Plan:
    walk = walk_through(shape, shapes)
    long_walk, stretched = with_long_rows(walk)
    loop = _cpu_loop(template, function, long_walk.pattern)
    return _Plan(math.prod(shape), walk, loop, long_walk, stretched)


def _all_fortran(operands: Sequence[Any], shape: Shape) -> bool:
    """Whether the loop should run on transposes, which are then C-contiguous."""
    found = False
    for x in operands:
        if getattr(x, "shape", None) == shape:
            if x.flags.c_contiguous:
                return False
            if 0 not in x.strides and not (found := x.flags.f_contiguous):
                return False
    return found


def _transposed(operands: Sequence[Any], ndim: int) -> list[Any]:
    return [x if kind_of(x) is None else x[(None,) * (ndim - x.ndim) + (...,)].T for x in operands]


def map_rule(
    function: Callable[..., Any], shape: Shape, dtype: Any, *operands: Any, cost: int = 1
) -> Array:
    """``function(*operands)`` for each element of `shape`, as a new array of `dtype`.

    `operands` are NumPy or CuPy arrays that broadcast to `shape`, and numbers or tuples of numbers,
    which are passed as they are. `cost` is the rule's work in simple operations.
    """
    if len(shape) > 1 and _all_fortran(operands, shape):
        return map_rule(
            function, shape[::-1], dtype, *_transposed(operands, len(shape)), cost=cost
        ).T
    like, flat, shapes = flatten(operands)
    size, walk, loop, (_, sizes, steps), stretched = _plan(_CPU_MAP, function, shape, shapes)
    if size > SURE_TO_FIT:
        require_memory("the result", shape, dtype, like)
    xp = array_module(like)
    out = xp.empty(shape, dtype)
    if size and (xp is np or type(like) in ON_HOST):
        flat = stretch(flat, stretched) if stretched else flat
        run_ranges(loop, size, size * cost, sizes, steps, out.ravel(), *flat)
    elif size:
        on_gpu = _cuda_loop(_CUDA_MAP, function, walk.pattern, len(walk.sizes))
        on_gpu.cover(-(-size // 4), size, walk.sizes, walk.steps, out.ravel(), *flat)
    return out


@takes_coded
@kernel
def _add_totals(lo: int, hi: int, totals: Any, divisor: float, out: Any) -> None:
    total = 0.0
    for part in totals:
        total += part
    out[0] = total / divisor


def sum_rule(
    function: Callable[..., Any],
    shape: Shape,
    dtype: Any,
    *operands: Any,
    cost: int = 1,
    divisor: float = 1,
    result: Any = np.float64,
) -> Array:
    """The sum of what `map_rule` would return, with no temporary.

    It is added up in float64, divided by `divisor`, and returned as a 0-d array of dtype `result`.
    """
    if len(shape) > 1 and _all_fortran(operands, shape):
        shape, operands = shape[::-1], tuple(_transposed(operands, len(shape)))
    like, flat, shapes = flatten(operands)
    size, walk, loop, (_, sizes, steps), stretched = _plan(_CPU_SUM, function, shape, shapes)
    xp = array_module(like)
    if not size:
        return xp.zeros((), result)
    if xp is np or type(like) in ON_HOST:
        flat = stretch(flat, stretched) if stretched else flat
        totals, out = xp.empty(-(-size // _SUM_BLOCK)), xp.empty((), result)
        run_ranges(loop, totals.size, size * cost, size, sizes, steps, _zero(dtype), totals, *flat)
        run_ranges(_add_totals, 1, 1, totals, float(divisor), out.ravel())
        return out
    on_gpu, out = (
        _cuda_loop(_CUDA_SUM, function, walk.pattern, len(walk.sizes)),
        xp.empty((), result),
    )
    args = size, walk.sizes, walk.steps
    if size > _ONE_BLOCK:
        blocks = min(-(-size // (16 * BLOCK)), 2 * busy_threads() // BLOCK)
        totals = xp.empty(blocks, np.float64)
        on_gpu.launch(blocks, BLOCK, *args, 1.0, totals, *flat)
        on_gpu, flat = _cuda_loop(_CUDA_SUM, itself, STEP, 1), [totals]
        args = blocks, (blocks,), (1,)
    on_gpu.launch(1, BLOCK, *args, float(divisor), out.ravel(), *flat)
    return out
