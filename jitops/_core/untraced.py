"""Keeping ``torch.compile`` out of code that it would take for a part of the caller's model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_hidden: list[Callable[..., Any]] = []  # torch.compile warns of a ``functools.cache``


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` so that ``torch.compile`` breaks its graph instead of tracing into Numba."""
    if "torch._dynamo" not in sys.modules:
        return function(*args)
    if not _hidden:
        _hidden.append(sys.modules["torch"].compiler.disable(lambda call, *args: call(*args)))
    return _hidden[0](function, *args)
