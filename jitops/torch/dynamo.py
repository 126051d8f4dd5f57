"""The part of the bridge that ``torch.compile`` reads instead of running.

It only decides whether a call can enter the graph. There it is one node, which torch then runs.
Some releases cannot read a union of types.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import numpy as np
import torch

from jitops._core.calls.declarations import DECLARED, Declaration, Values
from jitops._core.tracers import needs_one_graph
from jitops._core.untraced import eagerly
from jitops.torch import calls


@functools.cache
def _record_type(keys: tuple[str, ...]) -> Any:
    """Stands in for a dict, which no node can give."""
    record = collections.namedtuple("record", [f"x{k}" for k in range(len(keys))])  # type: ignore[misc]
    record.dict_keys = keys  # type: ignore[attr-defined]
    return record


def _call(operator: str, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    result = calls.call(DECLARED[operator], dict(zip(names, values, strict=True)))
    return _record_type(tuple(result))(*result.values()) if isinstance(result, dict) else result


@torch.compiler.allow_in_graph
def _node(operator: str, names: tuple[str, ...], *values: Any) -> Any:
    return eagerly(_call, operator, names, values)  # the graph may have been broken here


@torch.compiler.assume_constant_result
def _needs_one_graph() -> bool:
    return needs_one_graph()


@torch.compiler.assume_constant_result
def _dtype_name(dtype: Any) -> str:
    return str(np.dtype(dtype).name)


def _plain(x: Any, found: list[Any]) -> Any:
    """`x` as a node can take it. `found` gains True for a tensor, and the type of what cannot."""
    if isinstance(x, torch.Tensor):
        found.append(True)
    elif isinstance(x, (list, tuple)):
        items = [_plain(item, found) for item in x]
        return items if isinstance(x, list) else tuple(items)
    elif isinstance(x, np.ndarray):
        return torch.as_tensor(x)
    elif isinstance(x, (type, np.dtype)):
        return _dtype_name(x)
    elif not (x is None or isinstance(x, (bool, int, float, str))):
        found.append(type(x).__name__)
    return x


def compiled(op: Declaration, values: Values) -> Any:
    found: list[Any] = []
    plain = [_plain(x, found) for x in values.values()]
    foreign = [name for name in found if name is not True]
    if foreign or not found or not op.operator or (op.is_guess and not _needs_one_graph()):
        reason = f"it was given a {foreign[0]}" if foreign else "it needs concrete arrays here"
        torch._dynamo.graph_break(msg=f"{op.name} cannot run under torch.compile: {reason}")
        return eagerly(op.enter, values)
    result = _node(op.operator, tuple(values), *plain)
    if isinstance(result, tuple) and hasattr(type(result), "dict_keys"):
        return dict(zip(type(result).dict_keys, result, strict=True))  # type: ignore[attr-defined]
    return result
