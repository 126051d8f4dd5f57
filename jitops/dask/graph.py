"""Building task graphs."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from jitops._core.arrays.kinds import Array
from jitops._core.jit.threads import single_threaded
from jitops.dask.arguments import Chunks, blocks
from jitops.dask.reread import RIMS, SUMMARIES, first, rereading

FAN_IN = 4
Call = tuple[Any, ...]
"""A function, then its arguments. A `TaskRef` among them stands for that task's result."""


def _run(function: Callable[..., Any], *args: Any) -> Any:
    # Dask already has a task for each core.
    with single_threaded(), np.errstate(all="ignore"):
        return function(*args)


def _merge_all(merge: Callable[[Any, Any], Any], *parts: Any) -> Any:
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return merge(_merge_all(merge, *parts[:half]), _merge_all(merge, *parts[half:]))


def _nothing(*_: Any) -> None:
    return None


def _passes(x: da.Array) -> set[str]:
    """The first passes that must end before the chunks of `x` can be made."""
    return {name for name in x.dask.layers if name.startswith(SUMMARIES)}


class Graph:
    """The tasks of one call: summaries of the chunks, and the arrays that are made from them.

    `arguments` must hold all that the result depends on, as they name the tasks. With `rims`, the
    summaries are the rims of the chunks, and each chunk of an array waits only for those it takes.
    """

    def __init__(self, op: str, *arguments: Any, rims: bool = False) -> None:
        self._rims = rims
        self._op, self._token = op, tokenize(op, *arguments)
        self._inputs = [x for x in arguments if isinstance(x, da.Array)]
        self._tasks: dict[Any, Any] = {}
        self._counters: dict[str, Any] = defaultdict(itertools.count)

    def _name(self, stage: str) -> str:
        return f"{self._op}-{stage}-{self._token}"

    def add(self, stage: str, function: Callable[..., Any], *args: Any) -> TaskRef:
        """Add a task. `stage` groups it with others in Dask's progress bars."""
        key = (self._name(stage), next(self._counters[stage]))
        self._tasks[key] = Task(key, _run, function, *args)
        return TaskRef(key)

    def tree(self, stage: str, parts: Sequence[TaskRef], *call: Any) -> TaskRef:
        """Reduce `parts` to one by `call`, which takes a few neighbouring ones at a time."""
        while len(parts) > 1:
            groups = [parts[at : at + FAN_IN] for at in range(0, len(parts), FAN_IN)]
            parts = [self.add(stage, *call, *each) if each[1:] else each[0] for each in groups]
        return parts[0]

    def merged(self, parts: Sequence[TaskRef], merge: Callable[[Any, Any], Any]) -> TaskRef:
        """Reduce `parts` by an associative function of two, in an order that never varies."""
        return self.tree("merge", parts, _merge_all, merge)

    @functools.cached_property
    def _layers_read(self) -> set[str]:
        """The layers that the summaries take, once they read for themselves any early input.

        An image that is measured by its own labels would otherwise be held from their first pass.
        """
        late = max(self._inputs, key=lambda x: len(_passes(x)))
        early = {x.name: x.dask for x in self._inputs if _passes(late) - _passes(x)}
        needs = {x.name for x in self._inputs}
        if not early:
            return needs
        readers = {
            key: task
            for key, task in self._tasks.items()
            if any(each[0] in early for each in task.dependencies)
        }
        gate = self.add("wait", _nothing, next(blocks(late)).ref)
        graph = HighLevelGraph.merge(*early.values())
        tasks, more = rereading(readers, graph, gate, tokenize(self._token))
        # The wrapper hides the read, so that the scheduler runs the task beside its late chunk.
        self._tasks |= tasks | {key: Task(key, first, tasks[key], None) for key in readers}
        return needs | more

    def array(
        self,
        stage: str,
        chunks: Chunks,
        meta: Array,
        calls: Iterable[Call],
        reread_after: Sequence[TaskRef] = (),
    ) -> da.Array:
        """The array whose chunks, in C order, are the results of `calls`.

        With `reread_after`, the calls are a second pass over the input, which waits for those
        tasks. They get chunks that are computed anew, so that Dask need not hold the first ones.
        """
        name, summaries = self._name(stage), f"{RIMS if self._rims else SUMMARIES}-{self._token}"
        keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
        tasks = {key: Task(key, _run, *call) for key, call in zip(keys, calls, strict=True)}
        gate = self.add("gate", _nothing, *reread_after) if reread_after else None
        read, graph = self._layers_read, HighLevelGraph.merge(*(x.dask for x in self._inputs))
        layers = {**graph.layers, summaries: MaterializedLayer(self._tasks)}
        graph = HighLevelGraph(layers, {**graph.dependencies, summaries: read})
        if gate is None and not self._rims:
            needs = read
        else:
            tasks, needs = rereading(tasks, graph, gate, self._token)
        layers = {**graph.layers, name: MaterializedLayer(tasks)}
        graph = HighLevelGraph(layers, {**graph.dependencies, name: needs | {summaries}})
        return da.Array(graph, name, chunks, meta=meta)
