"""The rows of the race. Each module registers its own with `row`, and imports peers inside them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

ROWS = []
HELD = ExitStack()  # what one row keeps open until it has been timed


def to_numpy(x):
    if hasattr(x, "detach"):
        return x.detach().cpu().numpy()
    return x.get() if hasattr(x, "__cuda_array_interface__") else np.asarray(x)


def close(ours, theirs, tolerance=1e-3):
    """The default check: arrays, or sequences of them, agree."""
    if isinstance(ours, tuple | list):
        return all(close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))
    ours, theirs = to_numpy(ours), to_numpy(theirs)
    if ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


@dataclass
class Heat:
    """Calls that take no arguments and do the same job."""

    ours: Callable
    peers: dict  # name -> call
    check: Callable = close  # (our result, a peer's result) -> whether they agree


def row(name, target, device="cpu", args=()):
    """Register ``function(*args) -> Heat``. `target` is the fastest peer's time over ours."""

    def register(function):
        ROWS.append((name, target, device, lambda: function(*args)))
        return function

    return register
