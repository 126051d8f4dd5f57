"""`logcumsumexp`."""

from __future__ import annotations

from typing import Any

from jitops._core.arrays.kinds import Array, is_recorded
from jitops._core.arrays.unwidened import seen_as
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
)
from jitops._core.checks import as_axis, as_bool
from jitops._core.loops.axes import in_memory_order
from jitops._core.loops.scan import log_scan
from jitops.autodiff.scans import exact_log_scan


def _logcumsumexp(x: Array, **how: Any) -> Array:
    return exact_log_scan(x, **how)[0] if is_recorded(x) else log_scan(x, None, **how)


@op("x", results=FLOATS, stacks=("x",))
def logcumsumexp(
    x: Array, axis: int = -1, *, reverse: bool = False, exclusive: bool = False
) -> Array:
    """Return ``log(cumsum(exp(x)))`` along an axis, with neither overflow nor underflow.

    An entry of -inf is masked, and gets a gradient of 0. It does not wait for the GPU.

    Parameters
    ----------
    x : array
    axis : int
    reverse : bool
        Sum from each element to the end.
    exclusive : bool
        Leave each element out of its own sum, so that the first is -inf.

    Examples
    --------
    >>> jo.logcumsumexp(np.array([120.0, 0.0, -1.0]), reverse=True).round(3)
    array([120.   ,   0.313,  -1.   ])
    >>> jo.logcumsumexp(np.array([2.0, -np.inf, 7.0]), exclusive=True)
    array([-inf,   2.,   2.])
    """
    return in_memory_order(
        _logcumsumexp,
        seen_as(x),
        axes=(as_axis(axis, x.ndim),),
        reverse=as_bool("reverse", reverse),
        exclusive=as_bool("exclusive", exclusive),
    )
