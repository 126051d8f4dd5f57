"""Forward-mode derivatives, from the gradient rules alone.

A backward pass is linear in its seeds. Recording it, and going back through that, transposes it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jitops._core.arrays.kinds import Array, detach
from jitops.autodiff.tape import Node, Probe, backpropagate, reachable, unshared
from jitops.autodiff.variable import Variable, recording, setting, source_of, traced


def push_forward(
    outputs: Sequence[Variable], calls: list[Node], tangents: dict[Node, Array], record: bool
) -> list[Array]:
    """The tangent of each of `outputs`, given those of the nodes that `calls` start from.

    With `record`, the results depend on those nodes as Variables.
    """
    probes, trace = [Probe() for _ in outputs], traced if record else None
    # Ones, since a seed of 0 may make a rule skip its work.
    seeds = [
        (y._source, traced(np.ones_like(y.array), (probe, 0)))
        for y, probe in zip(outputs, probes, strict=True)
        if y._source
    ]
    with setting(recording, True), np.errstate(all="ignore"):  # only its structure matters
        pulled = backpropagate(seeds, calls, tangents.keys(), trace=trace)
    for probe in probes:
        probe.live = False
    given = [(source, t) for node, t in tangents.items() if (source := source_of(pulled.get(node)))]
    transposed, _ = reachable([node for (node, _), _ in given], targets := set(probes))
    found = backpropagate(given, transposed, targets, trace=trace)
    results = [
        found[probe] if probe in found else np.zeros_like(y.array)
        for y, probe in zip(outputs, probes, strict=True)
    ]
    return unshared(results, map(detach, tangents.values()))
