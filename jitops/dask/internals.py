"""Every private part of Dask that is used. All serve `reread`, which can be done without."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import dask
from dask.task_spec import GraphNode, Task

TESTED = "2026.11"


def can_copy_tasks() -> bool:
    """Whether the functions below work. If not, it warns."""
    if (
        hasattr(getattr(dask, "_task_spec", None), "convert_legacy_graph")
        and hasattr(GraphNode, "block_fusion")
        and "_data_producer" in inspect.signature(Task).parameters
    ):
        return True
    warnings.warn(
        f"jitops is tested with Dask {TESTED}, and cannot copy the tasks of Dask "
        f"{dask.__version__}, so an op with two passes holds all its chunks in memory between them",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def as_nodes(tasks: dict[Any, Any], all_keys: Any) -> dict[Any, GraphNode]:
    """`tasks`, with nodes in place of those that are written as tuples."""
    return dask._task_spec.convert_legacy_graph(tasks, all_keys)


def is_barrier(node: GraphNode | None) -> bool:
    return node is not None and node.block_fusion


def wrapping(node: GraphNode, function: Any, *args: Any) -> Task:
    """The task ``function(node, *args)``, which the scheduler treats as it would `node`."""
    return Task(node.key, function, node, *args, _data_producer=node.data_producer)
