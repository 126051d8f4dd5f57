"""Telling torch's autograd that several tensors, each with its own version, share their memory."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any

from jitops._core.arrays.kinds import TORCH, Array, Kind, kind_of


@functools.cache
def _predecessors() -> Any:
    return importlib.import_module("torch.utils.weak").WeakTensorKeyDictionary()


def succeed(old: Array, new: Array) -> None:
    """Note that `new` takes the place of `old`, on the same memory."""
    if kind_of(old) is kind_of(new) is TORCH and sys.modules["torch"].is_grad_enabled():
        earlier = _predecessors()[new] = _predecessors().get(old, [])
        earlier.append(old.detach())  # it shares the version, and keeps no graph alive


def mark_predecessors_written(x: Array) -> None:
    """Make torch refuse the gradient of an op that kept one of the tensors that `x` succeeds."""
    if kind_of(x) is TORCH:
        for earlier in _predecessors().pop(x, ()):
            TORCH.mark_written(earlier)


def values_unneeded(kind: Kind) -> contextlib.AbstractContextManager[Any]:
    """A context for ops whose gradients stay right if their inputs, of `kind`, are overwritten."""
    if kind is not TORCH:
        return contextlib.nullcontext()
    # Torch compares no versions for a tensor that went through hooks.
    return sys.modules["torch"].autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
