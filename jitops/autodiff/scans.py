"""The running sums of exponentials as primitives, whose gradients are such sums again."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module, detach, is_recorded
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.scan import log_scan, weighted_scan
from jitops._core.rules.scalar import exp
from jitops.autodiff.primitive import primitive

_weighted_scan = primitive(weighted_scan)
_amended = rule(lambda g, residue: g * exp(-residue))


@primitive
def _logcumsumexp(x: Array, *, residue: Array, **how: Any) -> Array:
    return log_scan(x, residue, **how)


def exact_log_scan(x: Array, **how: Any) -> tuple[Array, Array]:
    """``log(cumsum(exp(x)))``, and as a constant what rounding it has lost.

    Beside a large offset that is the whole logarithm.
    """
    residue = array_module(x).empty(x.shape, x.dtype)
    return _logcumsumexp(x, residue=residue, **how), residue


def _backwards(exponent: Array, factor: Array, offset: Array, reverse: bool, **how: Any) -> Array:
    return _weighted_scan(exponent, factor, offset, reverse=not reverse, **how)


@_logcumsumexp.defvjp
def _log_scan_gradient(g: Array, y: Array, x: Array, *, residue: Array, **how: Any) -> Array:
    factor = (
        g * np.exp(-residue) if is_recorded(g) else map_rule(_amended, g.shape, g.dtype, g, residue)
    )
    return _backwards(np.where(detach(y) == -np.inf, y, -y), factor, x, **how)


@_weighted_scan.defvjp_joint
def _weighted_scan_gradients(
    needed: Any, g: Array, out: Array, exponent: Array, factor: Array, offset: Array, **how: Any
) -> Any:
    by_factor = _backwards(offset, g, exponent, **how)
    return np.where(exponent == -np.inf, 0, factor) * by_factor, by_factor, g * out
