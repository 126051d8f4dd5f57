"""Fast array operations for NumPy, CuPy and torch, written once for the CPU and CUDA."""

import importlib as _importlib
import typing as _typing

from jitops import (
    _pickling,
    autodiff,
    boxes,
    losses,
    metrics,
    random,
    regions,
    rules,
    scatter,
    schedules,
    stats,
)
from jitops._core.calls.transfer import get_array_module, to_device
from jitops._core.jit.threads import get_num_threads, set_num_threads
from jitops._precompile import precompile
from jitops.autodiff import *  # noqa: F403
from jitops.boxes import *  # noqa: F403
from jitops.regions import *  # noqa: F403
from jitops.scatter import *  # noqa: F403
from jitops.stats import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from jitops import nn, optim, state
    from jitops.checkpoint import load, save

__version__ = "0.1.0"

__all__ = [
    "get_array_module",
    "get_num_threads",
    "load",
    "losses",
    "metrics",
    "nn",
    "optim",
    "precompile",
    "random",
    "rules",
    "save",
    "schedules",
    "set_num_threads",
    "state",
    "to_device",
]
__all__ += autodiff.__all__
__all__ += boxes.__all__
__all__ += regions.__all__
__all__ += scatter.__all__
__all__ += stats.__all__
_pickling.publish(__name__)
_pickling.keep_old_paths()


def __getattr__(name: str) -> object:
    # The kits built on the ops load on first use, which keeps `import jitops` short.
    if name in ("nn", "optim", "state"):
        return _importlib.import_module(f"jitops.{name}")
    if name in ("save", "load"):
        return getattr(_importlib.import_module("jitops.checkpoint"), name)
    raise AttributeError(f"module 'jitops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
