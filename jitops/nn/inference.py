"""`greedy_decode` and `early_exit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module, detach
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    Count,
    Spec,
)
from jitops._core.checks import as_int, as_real, require_integers
from jitops.autodiff import no_grad
from jitops.metrics import entropy
from jitops.scatter import gather


@op(start=Role.CONSTANT)
def _first_tokens(start: Array) -> Array:
    require_integers("start", start)
    if start.ndim != 1:
        raise ValueError(f"start must have shape (batch,), got shape {start.shape}")
    return start.astype(np.int64)


@op(logits=Role.CONSTANT, start=Role.CONSTANT)
def _next_tokens(logits: Array, start: Array, end: int, first: bool) -> tuple[Array, bool]:
    """Each row's best token, or `end` if its last one, `start`, was; and whether all are `end`."""
    if logits.ndim != 2 or len(logits) != len(start) or logits.shape[1] <= end:
        raise ValueError(
            f"step must return logits of shape ({len(start)}, classes), with more classes than "
            f"end={end}, got shape {logits.shape}"
        )
    best = logits.argmax(1).astype(np.int64, copy=False)
    tokens = best if first else np.where(start == end, end, best)
    return tokens, bool((tokens == end).all())


@op(start=Role.CONSTANT, columns=Role.SEQUENCE | Role.CONSTANT)
def _assemble(start: Array, columns: Any, end: int, pad: int, width: int) -> tuple[Array, Array]:
    tokens = empty(start, (len(start), width), np.int64, "the tokens")
    tokens.fill(end)
    if columns:
        tokens[:, : len(columns)] = array_module(start).stack(columns, axis=1)
    return np.where(tokens == end, pad, tokens), (tokens != end).sum(1, dtype=np.int64)


def greedy_decode(
    step: Callable[[Array, Any], tuple[Array, Any]],
    start: Array,
    state: Any = None,
    *,
    end: int,
    max_length: int,
    pad: int | None = None,
) -> tuple[Array, Array]:
    """Generate a batch of sequences, feeding each row its own likeliest token.

    A row stops at its first `end`, and the loop once all have, so each step waits for the GPU.
    Ties go to the lower token. `step` runs under `jitops.no_grad`.

    Parameters
    ----------
    step : callable
        ``step(tokens, state)`` returns ``(logits, state)``, for int64 `tokens` of shape (batch,)
        and logits of shape (batch, classes). Rows that have stopped are fed `end`.
    start : integers of shape (batch,)
        The first input, on the device of the logits. It may equal `end`.
    state : object
        The first state.
    end : int
    max_length : int
        The most steps to take.
    pad : int, optional
        Fills each row beyond its length. By default `end`.

    Returns
    -------
    tokens : int64 array of shape (batch, max_length)
    lengths : int64 array of shape (batch,)
        The tokens before `end`; `max_length` for a row that never reached it.

    Examples
    --------
    >>> def count_down(tokens, state):
    ...     return np.eye(9)[tokens - 1], state
    >>> jo.nn.greedy_decode(count_down, [3, 8], end=0, max_length=4, pad=-1)
    (array([[ 2,  1, -1, -1],
           [ 7,  6,  5,  4]]), array([2, 4]))
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {step!r}")
    end, max_length = as_int("end", end, minimum=0), as_int("max_length", max_length, minimum=0)
    pad = end if pad is None else as_int("pad", pad)
    tokens = _first_tokens(start)
    columns: list[Array] = []
    with no_grad():
        for position in range(max_length if len(tokens) else 0):
            result = step(tokens, state)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"step must return (logits, state), got {type(result).__name__}")
            logits, state = result
            tokens, finished = _next_tokens(logits, tokens, end, position == 0)
            columns.append(tokens)
            if finished:
                break
    return _assemble(tokens, columns, end, pad, max_length)


def _exit_results(logits: Spec, inputs: Spec) -> tuple[Spec, ...]:
    parts = [Spec((Count(), *x.shape[1:]), x.dtype) for x in (logits, inputs)]
    return *parts, Spec(logits.shape[:1], np.bool_)


@op("logits", "inputs", narrow=("logits", "inputs", None), cpu_plans=False, results=_exit_results)
def early_exit(logits: Array, inputs: Array, threshold: float) -> tuple[Array, Array, Array]:
    """Split a batch into the rows that a side classifier is sure of and those that must go on.

    A row leaves when the entropy of its softmax, divided by ``log(classes)``, is below `threshold`,
    as in BranchyNet (Teerapittayanon, McDanel and Kung, 2016). A row with a NaN goes on. Both parts
    keep their order and their gradients. It waits for the GPU.

    Parameters
    ----------
    logits : array of shape (n, classes)
    inputs : array of shape (n, ...)
        What the next layers take.
    threshold : float
        At 0 no row leaves, and above 1 all do.

    Returns
    -------
    logits : array
        ``logits[mask]``.
    inputs : array
        ``inputs[~mask]``.
    mask : bool array of shape (n,)
        True for the rows that leave.

    Examples
    --------
    >>> jo.nn.early_exit([[9.0, 0.0], [1.0, 1.0]], [10.0, 20.0], 0.5)
    (array([[9., 0.]]), array([20.]), array([ True, False]))
    """
    threshold = as_real("threshold", threshold, 0)
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"logits must have shape (n, classes), got shape {logits.shape}")
    if inputs.shape[:1] != logits.shape[:1]:
        raise ValueError(f"inputs must have {len(logits)} rows, got shape {inputs.shape}")
    mask = entropy(detach(logits), normalize=True) < np.float64(threshold)
    leaving, staying = np.flatnonzero(mask), np.flatnonzero(~mask)
    return gather(logits, leaving, mode="clip"), gather(inputs, staying, mode="clip"), mask
