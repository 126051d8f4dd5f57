"""A second pass over an array that does not fit in memory.

Dask computes a chunk once and holds it until its last use. An op that must see every chunk before
it can finish the first would so hold them all. Here the second pass gets tasks of its own for its
input instead. ``dask.graph_manipulation.bind`` has the same aim, but it would also repeat the first
pass of every earlier op, and it cannot copy a layer that is made of `Task` objects.
"""

from __future__ import annotations

import graphlib
from collections import Counter, defaultdict
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef
from dask.utils import key_split

from jitops.dask.internals import as_nodes, can_copy_tasks, is_barrier, wrapping

SUMMARIES = "jitops-summaries"
"""How the names of the layers begin whose results are small, and so are never computed twice."""
RIMS = "jitops-rims"
"""Likewise for the rims of chunks, which are worth keeping for a moment, but not for a pass."""

_MOST_FUSED = 32  # a chunk that takes more tasks than this is worth spreading over workers
_SHARED = object()

Nodes = dict[Any, GraphNode]


def _is_pinned(name: str, layer: Layer, kept: tuple[str, ...]) -> bool:
    """Whether a layer's results are to be kept. A copy would lose its claim to certain workers."""
    return name.startswith(kept) or bool({"resources", "workers"} & {*(layer.annotations or ())})


def _is_repeatable(node: GraphNode | None, nearby: Nodes) -> bool:
    """Data and futures need no repeating, and the tasks of a peer-to-peer rechunk allow none."""
    if node is None or isinstance(node, DataNode):
        return False
    return not any(is_barrier(nearby.get(key)) for key in node.dependencies)


def _ancestors(
    wanted: set[Any], graph: HighLevelGraph, kept: tuple[str, ...]
) -> tuple[Nodes, set[str]]:
    """The tasks to repeat for the `wanted` keys, and the layers of what those take as it is."""
    repeated: Nodes = {}
    seen: Nodes = {}
    needs, all_keys = set(), graph.get_all_external_keys()
    for name in reversed([*graphlib.TopologicalSorter(graph.dependencies).static_order()]):
        layer = graph.layers[name]
        todo = [key for key in layer.get_output_keys() if key in wanted]
        if todo and _is_pinned(name, layer, kept):
            needs.add(name)
        elif todo:
            nodes = as_nodes(dict(layer.cull(set(todo), all_keys)[0]), all_keys)
            seen.update(nodes)
            for key in todo:  # which grows
                if not _is_repeatable(nodes.get(key), seen):
                    needs.add(name)
                    continue
                repeated[key] = nodes[key]
                new = nodes[key].dependencies - wanted
                wanted.update(new)
                todo += [each for each in new if each in layer]
    return repeated, needs


def _owners(tasks: Nodes, repeated: Nodes) -> dict[Any, Any]:
    """For each repeated task, the only one of `tasks` that it leads to, or `_SHARED`."""
    nodes = repeated | tasks
    users = Counter(key for node in nodes.values() for key in node.dependencies)
    owners: dict[Any, Any] = {key: key for key in tasks}
    ready = list(tasks)
    for user in ready:  # which grows
        for key in nodes[user].dependencies:
            if key in repeated:
                if owners.setdefault(key, owners[user]) != owners[user]:
                    owners[key] = _SHARED
                users[key] -= 1
                if not users[key]:
                    ready.append(key)
    sizes = Counter(owners.values())
    return {key: owners[key] if sizes[owners[key]] <= _MOST_FUSED else _SHARED for key in repeated}


def first(value: Any, _: None) -> Any:
    return value


def _renamed(node: GraphNode, key: Any, names: dict[Any, Any]) -> GraphNode:
    if isinstance(node, Alias):
        return Alias(key, names.get(node.target, node.target))
    return node.substitute({k: names[k] for k in node.dependencies if k in names}, key=key)


def rereading(
    tasks: Nodes, graph: HighLevelGraph, gate: TaskRef | None, token: str
) -> tuple[Nodes, set[str]]:
    """`tasks`, with copies of the tasks of `graph` that they need; and the layers still needed.

    What leads to one task alone becomes part of it, so that the chunk never travels. The other
    copies wait for `gate`, or idle workers would fill their memory with them. Without a `gate` the
    second pass follows close behind the first, and those others are not copied at all.
    """
    if not can_copy_tasks():
        return tasks, set(graph.layers)
    wanted = {key for task in tasks.values() for key in task.dependencies}
    repeated, needs = _ancestors(wanted, graph, (SUMMARIES, RIMS) if gate is None else (SUMMARIES,))
    owners = _owners(tasks, repeated)
    if gate is None and _SHARED in owners.values():
        repeated = {key: node for key, node in repeated.items() if owners[key] is not _SHARED}
        needs = set(graph.layers)
    shared = sorted((key for key in repeated if owners[key] is _SHARED), key=str)
    names = {key: (f"{key_split(key)}-again-{token}", n) for n, key in enumerate(shared)}
    result: Nodes = {}
    private = defaultdict(list)
    for key, node in repeated.items():
        node = _renamed(node, names.get(key, key), names)
        if key not in names:
            private[owners[key]].append(node)
        elif repeated.keys().isdisjoint(repeated[key].dependencies):
            result[node.key] = wrapping(node, first, gate)
        else:
            result[node.key] = node
    for key, task in tasks.items():
        result[key] = Task.fuse(*private[key], _renamed(task, key, names), key=key)
    return result, needs
