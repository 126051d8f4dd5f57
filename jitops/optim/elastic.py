"""Elastic averaging between a worker's parameters and a central copy."""

from __future__ import annotations

from typing import Any

from jitops._core.arrays.kinds import Array, detach
from jitops._core.calls.updates import Pair, apply_all
from jitops._core.checks import as_int, as_real
from jitops._core.interrupts import uninterrupted
from jitops._core.loops.index import Each
from jitops.checkpoint.protocol import require_keys
from jitops.optim.paths import distinct


@Each
def _pull(i: int, x: Array, center: Array, alpha: float) -> None:
    move = type(x[i])(alpha) * (x[i] - center[i])
    x[i] -= move
    center[i] += move


@uninterrupted
def elastic_average(
    params: Any, center: Any, alpha: float | None = None, *, period: int = 10, num_workers: int = 1
) -> None:
    """Pull a worker's parameters and the central ones towards each other, both in place.

    This is the exchange of elastic averaging SGD (Zhang, Choromanska and LeCun, 2015): with
    ``d = alpha * (params - center)``, `params` loses `d` and `center` gains it, so their sum stays
    the same. Call it for one worker at a time, every `period` local steps. It is one kernel for
    each parameter, and never waits for the GPU.

    Parameters
    ----------
    params, center : Module, array, or nested lists and dicts of them
        Alike in paths, shapes, dtypes and devices.
    alpha : float, optional
        The moving rate, in [0, 1]. By default ``0.9 / (period * num_workers)``.
    period, num_workers : int
        Used only for the default `alpha`.

    Examples
    --------
    >>> worker, center = np.array([4.0, 0.0]), np.array([0.0, 0.0])
    >>> jo.optim.elastic_average(worker, center, 0.25)
    >>> worker, center
    (array([3., 0.]), array([1., 0.]))
    """
    exchanges = as_int("period", period, minimum=1) * as_int("num_workers", num_workers, minimum=1)
    alpha = 0.9 / exchanges if alpha is None else as_real("alpha", alpha, 0, 1)
    local, central = distinct("params", params), distinct("center", center)
    if central.keys() != local.keys():
        require_keys("center", central, local)
    jobs = []
    for path, x in local.items():
        names = ("params[{!r}]", "center[{!r}]") if path else ("params", "center")
        jobs.append((Pair(detach(x), detach(central[path]), names, path, True), (alpha,)))
    apply_all(_pull, jobs)
