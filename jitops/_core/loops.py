"""The template that turns a scalar rule into broadcasting loops for both devices.

Operands are never expanded. Axes that every operand steps through alike are merged, so the usual
call is one flat loop; the loops are generated for each pattern of operands that occurs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitops._core.compile import REORDER, Kernel, kernel, rule
from jitops._core.cuda import BLOCK, WARP, CudaKernel, blocks_for, cuda, cuda_kernel
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, array_module, kind_of
from jitops._core.layout import dense, empty, unexpanded
from jitops._core.threads import run_ranges
from jitops._core.warp import block_sum, thread_count, thread_index

# How an operand moves along the innermost axis: not an array, one element a step, or not at all.
_VALUE, _STEP, _HOLD = "vsh"
_SUM_RUN = 1024  # terms added in their own precision before they join the float64 total
_SUM_BLOCK = 1 << 15  # terms in one total: fixed, so that a sum does not depend on the threads
_NUMBERS = frozenset({bool, int, float, tuple, *np.sctypeDict.values()})
_WIDE = 32  # elements in a row that is worth a loop of its own
_SMALL = 1 << 12  # elements for which no rule is worth a second thread


class _Plan(NamedTuple):
    pattern: str
    shape: tuple[int, ...]  # merged axes
    steps: tuple[int, ...]  # for each operand in turn, its element stride along each merged axis
    operands: list[Any]  # flat arrays and numbers


@functools.lru_cache(maxsize=512)
def _merge_axes(
    shape: tuple[int, ...], shapes: tuple[tuple[int, ...] | None, ...]
) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    padded = [(1,) * (len(shape) - len(s or ())) + (s or ()) for s in shapes]
    sizes: list[int] = []
    moving: list[tuple[bool, ...]] = []
    for axis, size in enumerate(shape):
        moves = tuple(s[axis] != 1 for s in padded)
        if moving and moves == moving[-1]:
            sizes[-1] *= size
        elif size != 1:
            sizes.append(size)
            moving.append(moves)
    if not sizes:
        sizes, moving = [1], [(True,) * len(shapes)]
    steps = tuple(
        math.prod(
            n for n, later in zip(sizes[axis + 1 :], moving[axis + 1 :], strict=True) if later[k]
        )
        * moving[axis][k]
        for k in range(len(shapes))
        for axis in range(len(sizes))
    )
    pattern = "".join(
        _VALUE if s is None else _STEP if moves else _HOLD
        for s, moves in zip(shapes, moving[-1], strict=True)
    )
    return pattern, tuple(sizes), steps


def _plan(shape: tuple[int, ...], operands: Sequence[Any]) -> _Plan:
    flat: list[Any] = []
    shapes: list[tuple[int, ...] | None] = []
    for x in operands:
        if kind_of(x) is None:
            flat.append(x)
            shapes.append(None)
            continue
        x = unexpanded(x)
        flat.append(dense(x).ravel())
        shapes.append(x.shape)
    return _Plan(*_merge_axes(shape, tuple(shapes)), flat)


def _plain_plan(shape: tuple[int, ...], operands: Sequence[Any]) -> tuple[str, list[Any]] | None:
    """The pattern and flat operands if all arrays are whole, dense and NumPy's; else None.

    Planning in general takes several microseconds, which is most of a small call.
    """
    pattern, flat = "", []
    for x in operands:
        if type(x) is np.ndarray and x.shape == shape and x.flags.carray:
            pattern += _STEP
            flat.append(x if len(shape) == 1 else x.ravel())
        elif type(x) in _NUMBERS:
            pattern += _VALUE
            flat.append(x)
        else:
            return None
    return pattern, flat


def _widened(plan: _Plan) -> _Plan:
    """`plan` with short rows, such as an image's channels, joined so that the CPU loop vectorizes.

    That works if each array either runs straight through or repeats one row, which is then tiled.
    """
    if len(plan.shape) != 2 or not plan.shape[1] < _WIDE < plan.shape[0]:
        return plan
    (rows, width), pairs = plan.shape, list(zip(plan.steps[::2], plan.steps[1::2], strict=True))
    if (1, 0) in pairs:
        return plan
    count = 4 * _WIDE
    operands = [
        np.tile(x, count) if pair == (0, 1) else x
        for x, pair in zip(plan.operands, pairs, strict=True)
    ]
    steps = tuple(step for outer, inner in pairs for step in (outer * count, inner))
    return _Plan(plan.pattern, (-(-rows // count), width * count), steps, operands)


def _all_fortran(operands: Sequence[Any], shape: tuple[int, ...]) -> bool:
    """Whether the loop should run on transposes, which are then C-contiguous."""
    if len(shape) < 2:
        return False
    full = [x for x in operands if getattr(x, "shape", None) == shape and 0 not in x.strides]
    return bool(full) and all(x.flags.f_contiguous and not x.flags.c_contiguous for x in full)


def _transposed(operands: Sequence[Any], ndim: int) -> list[Any]:
    return [x if kind_of(x) is None else x[(None,) * (ndim - x.ndim) + (...,)].T for x in operands]


@rule
def _offset(position: Any, shape: Any, steps: Any, operand: int) -> int:
    """Where an operand keeps the element for a flat `position` of the result."""
    first, offset = operand * len(shape), 0
    for axis in range(len(shape) - 1, 0, -1):
        outer = np.int64(np.uint64(position) // np.uint64(shape[axis]))
        offset += (position - outer * shape[axis]) * steps[first + axis]
        position = outer
    return offset + position * steps[first]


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
_CUDA_MAP = """
def loop(n, shape, steps, out, {names}):
    for i in range(thread_index(), n, thread_count()):
        out[uint64(i)] = function({reads})
"""
_CUDA_SUM = """
def loop(n, shape, steps, totals, {names}):
    total = float64(0)
    for i in range(thread_index(), n, thread_count()):
        total += function({reads})
    total = block_sum(total, cuda.shared.array(WARP, float64))
    if cuda.threadIdx.x == 0:
        totals[cuda.blockIdx.x] = total
"""


def _generate(template: str, function: Callable[..., Any], pattern: str, **parts: str) -> Any:
    namespace = {
        "__name__": __name__,
        "function": function,
        "offset": _offset,
        "uint64": np.uint64,
        "float64": np.float64,
        "SUM_RUN": _SUM_RUN,
        "SUM_BLOCK": _SUM_BLOCK,
        "WARP": WARP,
        "cuda": cuda,
        "block_sum": block_sum,
        "thread_index": thread_index,
        "thread_count": thread_count,
    }
    names = ", ".join(f"x{k}" for k in range(len(pattern)))
    exec(template.format(names=names, **parts), namespace)
    return namespace["loop"]


@functools.cache
def _cpu_loop(template: str, function: Callable[..., Any], pattern: str) -> Kernel:
    start = {
        _VALUE: "at{k} = x{k}",
        _STEP: "at{k} = offset(lo, shape, steps, {k})",
        _HOLD: "at{k} = x{k}[offset(lo, shape, steps, {k})]",
    }
    starts = "; ".join(start[how].format(k=k) for k, how in enumerate(pattern))
    reads = ", ".join(
        f"x{k}[uint64(at{k} + j)]" if how == _STEP else f"at{k}" for k, how in enumerate(pattern)
    )
    loop = _generate(template, function, pattern, starts=starts, reads=reads)
    return kernel(fastmath=REORDER if template is _CPU_SUM else frozenset())(loop)


@functools.cache
def _cuda_loop(template: str, function: Callable[..., Any], pattern: str) -> CudaKernel:
    reads = ", ".join(
        f"x{k}" if how == _VALUE else f"x{k}[uint64(offset(i, shape, steps, {k}))]"
        for k, how in enumerate(pattern)
    )
    return cuda_kernel(_generate(template, function, pattern, reads=reads))


@Variants
def _fill(out: Array, plan: _Plan, function: Callable[..., Any], cost: int) -> None:
    loop, plan = _cpu_loop(_CPU_MAP, function, plan.pattern), _widened(plan)
    run_ranges(loop, out.size, out.size * cost, plan.shape, plan.steps, out, *plan.operands)


@_fill.defcuda
def _fill_cuda(out: Array, plan: _Plan, function: Callable[..., Any], cost: int) -> None:
    loop = _cuda_loop(_CUDA_MAP, function, plan.pattern)
    loop.launch(blocks_for(out.size), BLOCK, out.size, plan.shape, plan.steps, out, *plan.operands)


@Variants
def _total(like: Array, plan: _Plan, function: Callable[..., Any], dtype: Any, cost: int) -> Array:
    loop, n = _cpu_loop(_CPU_SUM, function, plan.pattern), math.prod(plan.shape)
    totals, plan = np.empty(-(-n // _SUM_BLOCK)), _widened(plan)
    args = n, plan.shape, plan.steps, dtype.type(0), totals, *plan.operands
    run_ranges(loop, totals.size, n * cost, *args)
    return np.array(totals.sum())


@_total.defcuda
def _total_cuda(
    like: Array, plan: _Plan, function: Callable[..., Any], dtype: Any, cost: int
) -> Array:
    loop, n = _cuda_loop(_CUDA_SUM, function, plan.pattern), math.prod(plan.shape)
    totals = array_module(like).empty(blocks_for(n), np.float64)
    loop.launch(totals.size, BLOCK, n, plan.shape, plan.steps, totals, *plan.operands)
    return totals.sum()


def _first_array(operands: Sequence[Any]) -> Array:
    return next((x for x in operands if kind_of(x) is not None), None)


def map_rule(
    function: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *operands: Any, cost: int = 1
) -> Array:
    """``function(*operands)`` for each element of `shape`, as a new array of `dtype`.

    `operands` are NumPy or CuPy arrays that broadcast to `shape`, and numbers or tuples of numbers,
    which are passed as they are. `cost` is the rule's work in simple operations.
    """
    size = math.prod(shape)
    if size <= _SMALL and (plain := _plain_plan(shape, operands)):
        pattern, flat = plain
        out = np.empty(shape, dtype)
        loop = _cpu_loop(_CPU_MAP, function, pattern)
        loop(0, size, (size,), (1,) * len(flat), out.ravel(), *flat)
        return out
    if _all_fortran(operands, shape):
        return map_rule(
            function, shape[::-1], dtype, *_transposed(operands, len(shape)), cost=cost
        ).T
    out = empty(_first_array(operands), shape, dtype)
    if out.size:
        _fill(out.ravel(), _plan(shape, operands), function, cost)
    return out


def sum_rule(
    function: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *operands: Any, cost: int = 1
) -> Array:
    """The sum of what `map_rule` would return, as a 0-d float64 array, with no temporary."""
    size = math.prod(shape)
    if size <= _SMALL and (plain := _plain_plan(shape, operands)):
        pattern, flat = plain
        loop = _cpu_loop(_CPU_SUM, function, pattern)
        total = np.empty(1)
        loop(0, 1, size, (size,), (1,) * len(flat), np.dtype(dtype).type(0), total, *flat)
        return total.reshape(())
    like = _first_array(operands)
    if 0 in shape:
        return array_module(like).zeros((), np.float64)
    if _all_fortran(operands, shape):
        shape, operands = shape[::-1], tuple(_transposed(operands, len(shape)))
    return _total(like, _plan(shape, operands), function, np.dtype(dtype), cost)
