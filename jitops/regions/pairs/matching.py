"""The one-to-one matching of two label images.

The pairs that overlap enough are the edges of a graph. Most share no label with another, and are
matched at once. In the rest, a label with a single edge is folded into its partner, again and
again, which solves every chain and tree. Each tangle that is left is a small assignment problem.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.checks import as_real
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops.boxes import linear_assignment
from jitops.regions.bits.planes import I64
from jitops.regions.measure.slots import slots_of
from jitops.regions.pairs.tables import overlap_results, overlaps

_FEW_EDGES = 32  # of a node whose edges are all looked at whenever its price rises


@rule
def _push(stack: Any, item: int) -> None:
    """The first entry of a `stack` counts the others."""
    stack[0] += 1
    stack[stack[0]] = item


@rule
def _cut(edge: int, ends: Any, live: Any, degrees: Any, leaves: Any) -> None:
    """Remove an edge, and list the nodes that this leaves with one."""
    live[edge] = False
    for node in (ends[edge], ends[len(live) + edge]):
        degrees[node] -= 1
        if degrees[node] == 1:
            _push(leaves, node)


@Each
def _fold_leaves(_: Any, live: Any, graph: Any, weights: Any, prices: Any, folded: Any) -> None:
    """A leaf's edge is worth taking if its partner stays free, so that becomes the partner's price.

    The first row of `folded` becomes a stack of those edges. The others are scratch.
    """
    (ends, edges, firsts), n = graph, len(live)
    taken, leaves, degrees = folded[0], folded[1], folded[2]
    for node in range(len(prices)):
        degrees[node] = firsts[node + 1] - firsts[node]
        if degrees[node] == 1:
            _push(leaves, node)
    while leaves[0]:
        leaf = leaves[leaves[0]]
        leaves[0] -= 1
        for edge in edges[firsts[leaf] : firsts[leaf + 1]]:
            if not live[edge]:
                continue
            partner = ends[edge] + ends[n + edge] - leaf
            _cut(edge, ends, live, degrees, leaves)
            gain = weights[edge] - prices[leaf] - prices[partner]
            if gain > 0:
                prices[partner] += gain
                _push(taken, edge)
            first, stop = firsts[partner], firsts[partner + 1]
            for other in edges[first : stop if stop - first <= _FEW_EDGES else first]:
                if live[other] and weights[other] <= prices[ends[other]] + prices[ends[n + other]]:
                    _cut(other, ends, live, degrees, leaves)


@Each
def _find_tangles(_: Any, live: Any, graph: Any, places: Any, sizes: Any, queue: Any) -> None:
    """Give each node its tangle's first node, and its place among that tangle's rows or columns."""
    (ends, edges, firsts), n = graph, len(live)
    for root in range(len(queue)):
        head = tail = I64(0)
        if places[0, root] < 0:
            places[0, root], queue[0], tail = root, root, I64(1)
        while head < tail:
            node, head = queue[head], head + 1
            side = I64(ends[edges[firsts[node]]] != node)
            places[1, node] = sizes[side, root]
            sizes[side, root] += 1
            for k in range(firsts[node], firsts[node + 1]):
                other = ends[edges[k]] + ends[n + edges[k]] - node
                if live[edges[k]] and places[0, other] < 0:
                    places[0, other], queue[tail], tail = root, other, tail + 1


@Each
def _unfold(_: Any, ends: Any, taken: Any, chosen: Any, busy: Any) -> None:
    n = len(chosen)
    for edge in range(n):
        if chosen[edge]:
            busy[ends[edge]] = busy[ends[n + edge]] = True
    for k in range(taken[0], 0, -1):
        edge = taken[k]
        if not (busy[ends[edge]] or busy[ends[n + edge]]):
            chosen[edge] = busy[ends[edge]] = busy[ends[n + edge]] = True


def _assign(graph: Any, live: Array, gains: Array) -> Array:
    """Which of the `live` edges give the highest total. Tangles of like size go together."""
    xp, n, nodes = array_module(live), len(live), len(graph[2]) - 1
    places, sizes = xp.full((2, nodes), -1, np.int64), xp.zeros((2, nodes), np.int64)
    chosen, (edges,) = xp.zeros(n, np.bool_), live.nonzero()
    if not len(edges):
        return chosen
    _find_tangles.run(1, 1, live, graph, places, sizes, xp.empty(nodes, np.int64))
    rows, columns = graph[0][edges], graph[0][n + edges]
    roots, rows, columns = places[0][rows], places[1][rows], places[1][columns]
    classes = xp.ceil(xp.log2(sizes.max(0)[roots]))
    for size in xp.unique(classes).tolist():
        (own,) = (classes == size).nonzero()
        tangles, problems = slots_of(roots[own])
        shape = (len(tangles), *sizes[:, tangles].max(1).tolist())
        cost = empty(
            live, shape, np.float64, "the costs of labels that compete (raise iou_threshold)"
        )
        cost.fill(np.inf)
        cost[problems, rows[own], columns[own]] = -gains[edges[own]]
        found = linear_assignment(cost, max_cost=0)
        partners = xp.full((shape[0], shape[1] + 1), -1, np.int64)  # the last is for the padding
        partners[xp.arange(shape[0])[:, None], found[0]] = found[1]
        chosen[edges[own]] = partners[problems, rows[own]] == columns[own]
    return chosen


def _best_of(a: Array, b: Array, iou: Array) -> Array:
    """Which of the edges from `a` to `b` are the most that share no end, and then the heaviest."""
    xp, n = array_module(a), len(a)
    (rows, a), (columns, b) = slots_of(a), slots_of(b)
    ends, nodes = xp.concatenate([a, b + len(rows)]), len(rows) + len(columns)
    order = xp.argsort(ends, kind="stable")
    graph = ends, order % n, xp.searchsorted(ends[order], xp.arange(nodes + 1))
    weights = iou + min(len(rows), len(columns))  # one more pair outweighs any total of the IoUs
    live, prices, folded = xp.ones(n, np.bool_), xp.zeros(nodes), xp.zeros((3, nodes + 1), np.int64)
    _fold_leaves.run(1, 1, live, graph, weights, prices, folded)
    gains = weights - prices[ends[:n]] - prices[ends[n:]]
    chosen = _assign(graph, live & (gains > 0), gains)
    _unfold.run(1, 1, ends, folded[0], chosen, xp.zeros(nodes, np.bool_))
    return chosen


def matches(table: dict[str, Array], slots: Sequence[Array], least: float) -> dict[str, Array]:
    """The matched rows of a table of overlaps, whose two labels have these `slots`."""
    xp = array_module(table["iou"])
    (rows,) = (table["iou"] >= least).nonzero()
    if len(rows):
        a, b = slots[0][rows], slots[1][rows]
        matched = (xp.bincount(a)[a] == 1) & (xp.bincount(b)[b] == 1)
        (rivals,) = xp.logical_not(matched).nonzero()
        if len(rivals):
            matched[rivals] = _best_of(a[rivals], b[rivals], table["iou"][rows[rivals]])
        rows = rows[matched]
    return {name: column[rows] for name, column in table.items()}


@op(a=Role.CONSTANT, b=Role.CONSTANT, narrow=None, cpu_plans=False, results=overlap_results)
def match_labels(a: Array, b: Array, iou_threshold: float = 0.5) -> dict[str, Array]:
    """Pair the regions of two label images, one to one.

    It takes as many pairs with an IoU of at least `iou_threshold` as it can, and among such
    matchings the one with the highest total IoU. Against a truth `a`, the rows are the true
    positives. It waits for the GPU.

    Above a threshold of 0.5 no two pairs compete, and the cost is that of `label_overlap`. Below
    it, each group of labels that compete in cycles needs a matrix of its own. Only a threshold near
    0 on regions that all touch makes such a group large.

    Parameters
    ----------
    a, b : array of integers
        Of one shape. 0 is background.
    iou_threshold : float
        From 0 to 1, inclusive. Regions that do not overlap are never paired.

    Returns
    -------
    dict of str to array
        The rows of `label_overlap` that are matched.

    Examples
    --------
    >>> jo.match_labels(np.array([1, 1, 1, 2, 0]), np.array([5, 5, 7, 7, 7]), 0.1)
    {'a': array([1, 2]), 'b': array([5, 7]), 'area': array([2, 1]),
     'iou': array([0.66666667, 0.33333333])}
    """
    least = as_real("iou_threshold", iou_threshold, 0, 1)
    return matches(*overlaps(a, b), least)
