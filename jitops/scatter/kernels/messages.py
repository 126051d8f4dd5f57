"""The edges of a graph, and the message that each carries in each column."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import plus, rounded_product
from jitops.scatter.slots import Slots

u64 = np.uint64


class Gate(NamedTuple):
    """Lets through only the messages that have won an earlier minimum or maximum."""

    x: Array
    weights: Array  # empty if there were none
    extrema: Array
    backwards: bool  # whether the edges have since been reversed


class Edges:
    """Where each edge starts and ends. One with either out of range carries nothing."""

    def __init__(self, sources: Slots, targets: Slots, gate: Gate | None = None) -> None:
        self.sources, self.targets, self.gate = sources, targets, gate

    @property
    def arrays(self) -> list[Array]:
        """What the tape must find unchanged."""
        return [self.sources.ids, self.targets.ids, *(self.gate or ())[:3]]

    def reversed(self) -> Edges:
        gate = self.gate and self.gate._replace(backwards=not self.gate.backwards)
        return Edges(self.targets, self.sources, gate)

    def check(self) -> None:
        self.sources.check()
        self.targets.check()

    def for_kernels(self) -> tuple[Any, Any]:
        """``(sources, targets, the nodes at each end, the width)``, and the gate or None."""
        sources, targets, gate = self.sources, self.targets, self.gate
        flat = gate and (*(dense(x).ravel() for x in gate[:3]), gate.backwards)
        return (sources.ids, targets.ids, sources.n, targets.n, sources.inner), flat


@rule
def ends_of(graph: Any, edge: Any) -> Any:
    """Its source, its target, and whether both exist."""
    source, target = np.int64(graph[0][u64(edge)]), np.int64(graph[1][u64(edge)])
    return source, target, (u64(source) < u64(graph[2])) & (u64(target) < u64(graph[3]))


@rule
def weighted(value: Any, weights: Any, edge: Any) -> Any:
    return type(value)(value * weights[u64(edge)]) if len(weights) else value


@rule
def _has_won(gate: Any, edge: Any, at_source: Any, at_target: Any) -> bool:
    x, weights, extrema, backwards = gate
    message = x[u64(at_target if backwards else at_source)]
    if len(weights):
        message = rounded_product(message, weights[u64(edge)])
    return (message == extrema[u64(at_source if backwards else at_target)]) | (message != message)


PASSES = rule(lambda gate, edge, at_source, at_target: True), _has_won
"""By whether there is a gate: whether an edge counts between these two elements."""


@functools.cache
def products(passes: Callable[..., bool]) -> Each:
    @takes_coded
    @Each
    def product(edge: Any, out: Any, graph: Any, gate: Any, a: Any, b: Any) -> None:
        """The dot product of the source's row of `a` and the target's row of `b`."""
        (source, target, exists), width, total = ends_of(graph, edge), graph[4], np.float64(0)
        for start in range(0, width if exists else 0, 64):
            run = out.dtype.type(0)
            for j in range(min(64, width - start)):
                here, there = source * width + start + j, target * width + start + j
                term = a[u64(here)] * b[u64(there)]
                run = plus(run, term if passes(gate, edge, here, there) else out.dtype.type(0))
            total += run
        out[edge] = total

    return product
