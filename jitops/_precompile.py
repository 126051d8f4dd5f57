"""Filling the disk cache ahead of time."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitops._core.calls.host_plans import OFTEN
from jitops._core.calls.transfer import to_device
from jitops._core.checks import one_of
from jitops._core.devices import parse_device
from jitops._core.jit import crew

FAMILIES = ("boxes", "regions", "scatter", "stats", "schedules", "losses", "metrics", "random")


def precompile(
    families: str | Iterable[str] | None = None,
    *,
    dtypes: Iterable[Any] = ("float32",),
    device: str = "cpu",
) -> None:
    """Compile kernels into the disk cache now, say while building a container image.

    Each op is called once with its usual options, so rarer options and integer widths still compile
    on first use. A kernel is cached for one processor model: run this on the kind of machine that
    will use it.

    Parameters
    ----------
    families : str or iterable of str, optional
        Any of "boxes", "regions", "scatter", "stats", "schedules", "losses", "metrics" and
        "random". By default all.
    dtypes : iterable of dtype
        float32, which also serves half precision, float64, or both.
    device : str
        ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.

    Examples
    --------
    >>> jo.precompile("schedules")
    """
    names = FAMILIES if families is None else [families] if isinstance(families, str) else families
    chosen = [one_of("families", name, FAMILIES) for name in names]
    listed = [dtypes] if isinstance(dtypes, str | type | np.dtype) else dtypes
    floats = [one_of("dtypes", np.dtype(dtype).name, ("float32", "float64")) for dtype in listed]
    parse_device(device)
    if crew.AVAILABLE:
        crew.run_steps(crew.END, crew.END, 2)  # which compiles what the threads run
    for name in chosen:
        warm_up = importlib.import_module(f"jitops.{name}._warmup").warm_up
        for dtype in floats * (OFTEN if device == "cpu" else 2):  # the last call records a plan
            warm_up(functools.partial(to_device, device=device), np.dtype(dtype))
