"""One LSTM layer in one direction over packed sequences, as one step of the tape.

Packed rows are ordered by time, then by sequence. The sequences are sorted from the longest, so
those still running at any time are the first rows of the state.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import require_memory
from jitops._core.arrays.kinds import Array, array_module, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.rules.scalar import sigmoid
from jitops.autodiff import primitive, vjp
from jitops.autodiff.reductions import total
from jitops.nn.gates import advance, retreat, run_step

Steps = tuple[tuple[int, int], ...]
"""For each time, in the order of visiting: its first packed row, and how many it has."""


@primitive
def _recur(
    x: Array, w_ih: Array, w_hh: Array, bias: Array, h: Array, c: Array, *, steps: Steps, kept: Any
) -> tuple[Array, Array, Array]:
    # What the backward pass needs goes in `kept`: as results, they would be given zero gradients.
    xp, width = array_module(x), w_hh.shape[1]
    require_memory("the gates", (len(x), 4 * width), x.dtype, x)
    gates, transposed = dense(x @ w_ih.T), dense(w_hh.T)
    out, old_h, old_c = (xp.empty((len(x), width), x.dtype) for _ in range(3))
    h, c = h.astype(x.dtype, order="C"), c.astype(x.dtype, order="C")
    recurrent = xp.empty((len(h), 4 * width), x.dtype)
    flat = [array.ravel() for array in (gates, recurrent, dense(bias), c, old_c, out)]
    for start, rows in steps:
        old_h[start : start + rows] = h[:rows]
        xp.matmul(h[:rows], transposed, out=recurrent[:rows])
        run_step(*flat, units=advance, rows=rows, start=start, width=width)
        h[:rows] = out[start : start + rows]
    kept[:] = gates, old_h, old_c
    return out, h, c


def _unrolled(
    x: Array, w_ih: Array, w_hh: Array, bias: Array, h: Array, c: Array, *, steps: Steps
) -> tuple[Array, Array, Array]:
    """`_recur` in ordinary operations, whose gradients can be differentiated again."""
    outs = {len(x): h[:0]}
    for start, rows in steps:
        gates = x[start : start + rows] @ w_ih.T + h[:rows] @ w_hh.T + bias
        i, f, g, o = np.split(gates, 4, axis=1)
        cell = sigmoid(f) * c[:rows] + sigmoid(i) * np.tanh(g)
        outs[start] = sigmoid(o) * np.tanh(cell)
        h, c = np.concatenate([outs[start], h[rows:]]), np.concatenate([cell, c[rows:]])
    return np.concatenate([outs[start] for start in sorted(outs)]), h, c


@_recur.defvjp_joint
def _recur_rule(needed: Any, g: Any, out: Any, *args: Array, steps: Steps, kept: Any) -> Any:
    if is_recorded(*g, *args):
        return vjp(partial(_unrolled, steps=steps), *args)[1](g)
    (x, w_ih, w_hh, *_), (gates, old_h, old_c) = args, kept
    xp, width = array_module(x), w_hh.shape[1]
    dh, dc = (state.astype(x.dtype, order="C") for state in g[1:])
    d_gates = xp.empty(gates.shape, x.dtype)
    flat = [array.ravel() for array in (gates, old_c, dense(g[0]), dh, dc, d_gates)]
    for start, rows in reversed(steps):
        run_step(*flat, units=retreat, rows=rows, start=start, width=width)
        xp.matmul(d_gates[start : start + rows], w_hh, out=dh[:rows])
    return (
        d_gates @ w_ih if needed[0] else None,
        d_gates.T @ x if needed[1] else None,
        d_gates.T @ old_h if needed[2] else None,
        total(d_gates, 0) if needed[3] else None,
        dh,
        dc,
    )


def recur(*args: Array, steps: Steps) -> tuple[Array, Array, Array]:
    """From ``x, w_ih, w_hh, bias, h, c``, all of one dtype: the packed outputs, `h` and `c`."""
    x, *rest = args
    (_, features), (batch, width) = x.shape, args[-1].shape
    gates, state = (4 * width,), (batch, width)
    expected = [(*gates, features), (*gates, width), gates, state, state]
    if (shapes := [array.shape for array in rest]) != expected:
        raise ValueError(f"a layer's parameters must have shapes {expected[:3]}, got {shapes[:3]}")
    return _recur(*args, steps=steps, kept=[])
