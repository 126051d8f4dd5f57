"""The LSTM's gate kernels: all the elementwise work of one time step, forwards and backwards.

Arrays are flat. A row of `gates` holds the input, forget, cell and output gates in turn, each
`width` long. The state arrays have a row for each sequence, the others one for each packed step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.variants import Variants
from jitops._core.jit.compile import FUSE, Kernel, kernel, rule, variant
from jitops._core.jit.cuda import CudaKernel, cuda_kernel
from jitops._core.rules.scalar import exp, f32, tanh
from jitops._core.rules.warp import thread_count, thread_index

u64 = np.uint64


@rule(fastmath=FUSE)
def _sigmoid(x: Any) -> Any:
    return type(x)(1) / (type(x)(1) + exp(-x))


@rule
def _tanh(x: Any) -> Any:
    return tanh(x)


@rule(fastmath=FUSE)
def _tanh32(x: Any) -> Any:
    """Unlike the C library's it vectorizes. The series takes over where the quotient cancels."""
    z = x * x
    tail = f32(2 / 15) + z * (f32(-17 / 315) + z * f32(62 / 2835))
    series = x + x * z * (f32(-1 / 3) + z * tail)
    quotient = f32(1) - f32(2) / (exp(x + x) + f32(1))
    return series if z < f32(0.09) else quotient


variant(_tanh, "cpu")(lambda x: (lambda x: _tanh32(x)) if x == types.float32 else None)


def _activation(squash: Callable[[Any], Any]) -> Callable[..., None]:
    @rule
    def activate(
        gate: int, row: int, first: int, end: int, start: int, width: int, arrays: Any
    ) -> None:
        gates, recurrent, bias = arrays[0], arrays[1], arrays[2]
        for k in range(gate * width + first, gate * width + end):
            at = u64((start + row) * 4 * width + k)
            gates[at] = squash(gates[at] + recurrent[u64(row * 4 * width + k)] + bias[u64(k)])

    return activate


_open_gate, _propose = _activation(_sigmoid), _activation(_tanh)


# These two take the units from `first` to `end` of one row. They are not inlined, and `advance` is
# several loops, because LLVM's tests for overlapping arrays otherwise choose the scalar code.
@rule(fastmath=FUSE, inline=False)
def advance(row: int, first: int, end: int, start: int, width: int, arrays: Any) -> None:
    """Activate the gates in place, and move the state on."""
    _open_gate(0, row, first, end, start, width, arrays)
    _open_gate(1, row, first, end, start, width, arrays)
    _propose(2, row, first, end, start, width, arrays)
    _open_gate(3, row, first, end, start, width, arrays)
    gates, _, _, c, old_c, out = arrays
    for j in range(first, end):
        w, at = u64(width), u64((start + row) * 4 * width + j)
        state, step = u64(row * width + j), u64((start + row) * width + j)
        before = c[state]
        cell = gates[at + w] * before + gates[at] * gates[at + w + w]
        old_c[step], c[state], out[step] = before, cell, gates[at + w + w + w] * _tanh(cell)


@rule(fastmath=FUSE, inline=False)
def retreat(row: int, first: int, end: int, start: int, width: int, arrays: Any) -> None:
    """Pull the gradients back to the gates' inputs and the earlier cell."""
    gates, old_c, d_out, dh, dc, d_gates = arrays
    for j in range(first, end):
        w, at = u64(width), u64((start + row) * 4 * width + j)
        state, step = u64(row * width + j), u64((start + row) * width + j)
        i, f, g, o = gates[at], gates[at + w], gates[at + w + w], gates[at + w + w + w]
        before, one = old_c[step], type(i)(1)
        squashed = _tanh(f * before + i * g)
        d_hidden = d_out[step] + dh[state]
        d_cell = dc[state] + d_hidden * o * (one - squashed * squashed)
        dc[state] = d_cell * f
        d_gates[at] = d_cell * g * i * (one - i)
        d_gates[at + w] = d_cell * before * f * (one - f)
        d_gates[at + w + w] = d_cell * i * (one - g * g)
        d_gates[at + w + w + w] = d_hidden * squashed * o * (one - o)


@functools.cache
def _cpu_loop(units: Callable[..., None]) -> Kernel:
    @kernel
    def step_rows(a: Array, b: Array, c: Array, d: Array, e: Array, f: Array, sizes: Any) -> None:
        rows, start, width = sizes
        for row in range(rows):
            units(row, np.int64(0), width, start, width, (a, b, c, d, e, f))

    return step_rows


@functools.cache
def _cuda_loop(units: Callable[..., None]) -> CudaKernel:
    @cuda_kernel
    def step_units(a: Array, b: Array, c: Array, d: Array, e: Array, f: Array, sizes: Any) -> None:
        rows, start, width = sizes
        for k in range(thread_index(), rows * width, thread_count()):
            row = np.int64(u64(k) // u64(width))
            j = k - row * width
            units(row, j, j + 1, start, width, (a, b, c, d, e, f))

    return step_units


@Variants
def run_step(*arrays: Array, units: Callable[..., None], rows: int, start: int, width: int) -> None:
    """Apply `advance` or `retreat` to the `rows` packed steps from `start`."""
    # In one thread: between two matrix products, the other cores belong to the BLAS's threads.
    _cpu_loop(units)(*arrays, (rows, start, width))


@run_step.defcuda
def _run_step_cuda(
    *arrays: Array, units: Callable[..., None], rows: int, start: int, width: int
) -> None:
    _cuda_loop(units).cover(rows * width, *arrays, (rows, start, width))
