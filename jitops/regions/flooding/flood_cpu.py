"""The watershed on the CPU.

Each thread lowers the times in its own strip. Sweeps through memory settle the slopes, and a
priority queue settles what they leave, mostly lakes and winding paths. What is still wrong then
lies along the seams, so it is mended in strips that straddle them, and at last by one thread.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import run_ranges, threads_for
from jitops.regions.bits.planes import I64, U
from jitops.regions.flooding.times import (
    FREE,
    NEVER,
    earliest_near,
    is_before,
    neighbour,
    offer,
    own_time,
    take_label,
    time_after,
)
from jitops.regions.grid.neighbours import OFFSET

_COST = 40  # for each element, in simple operations
_ELEMENTS_PER_ENTRY = 8  # of the queues, whose entries take 16 bytes
_LEAST_ENTRIES = 64  # for each strip
_SWEEPS = 2


@rule
def _pull(at: int, scene: Any, wide: Any) -> Any:
    """Lower an element's time to what its neighbours allow; say whether it changed."""
    times, states, image, links, coding = scene
    state, old = states[U(at)], times[U(at)]
    own = own_time(at, image, wide, coding)
    if (state & FREE == 0) | (old == own):
        return False
    new = time_after(earliest_near(at, state, times, links, wide, coding), own, wide, coding)
    lower = is_before(new, old, wide, coding)
    if lower:
        times[U(at)] = new
    return lower


@rule
def _sift_up(heap: Any, hole: int, time: Any, at: int, wide: Any, coding: Any) -> None:
    keys, places = heap
    while hole and is_before(time, keys[U((hole - 1) >> 1)], wide, coding):
        above = (hole - 1) >> 1
        keys[U(hole)], places[U(hole)], hole = keys[U(above)], places[U(above)], above
    keys[U(hole)], places[U(hole)] = time, at


@rule
def _drop_first(heap: Any, last: int, wide: Any, coding: Any) -> None:
    """Take the hole down to a leaf, which needs no branch on the keys, and refill it from there."""
    keys, places = heap
    hole, child = I64(0), I64(1)
    while child < last:
        child += I64(is_before(keys[U(child + 1)], keys[U(child)], wide, coding))
        if child == last:
            break
        keys[U(hole)], places[U(hole)] = keys[U(child)], places[U(child)]
        hole, child = child, 2 * child + 1
    _sift_up(heap, hole, keys[U(last)], I64(places[U(last)]), wide, coding)


@rule
def _drain(lo: int, hi: int, size: int, heap: Any, ring: Any, scene: Any, wide: Any) -> Any:
    """Spread from the heap's elements in the order of time; say whether all fitted the queues.

    Steps along one level come in order, so they wait in the `ring`, which costs less.
    """
    (times, states, _, links, coding), (keys, places) = scene, heap
    head = tail = waiting = I64(0)
    complete = True
    while size or waiting:
        at = I64(ring[U(head)]) if waiting else lo
        time = times[U(at)]
        if waiting and not (size and is_before(keys[0], time, wide, coding)):
            head, waiting = head + 1 if head + 1 < len(ring) else 0, waiting - 1
        else:
            at, time, size = I64(places[0]), keys[0], size - 1
            _drop_first(heap, size, wide, coding)
            if time != times[U(at)]:
                continue
        state = states[U(at)]
        for link in range(len(links)):
            other = neighbour(at, state, links, link)
            new = offer(time, other, scene, wide) if lo <= other < hi else NEVER
            if new != NEVER:
                times[U(other)] = new
                if new == time + U(1) and waiting < len(ring):
                    ring[U(tail)] = other
                    tail, waiting = tail + 1 if tail + 1 < len(ring) else 0, waiting + 1
                elif size < len(keys):
                    _sift_up(heap, size, new, other, wide, coding)
                    size += 1
                else:
                    complete = False
    return complete


@rule
def _lowers_another(at: int, scene: Any, wide: Any, later: bool) -> Any:
    """Whether an element can lower one of the neighbours before it, or any if `later`."""
    times, states, _, links, _ = scene
    for link in range(len(links) if later else len(links) // 2):
        other = neighbour(at, states[U(at)], links, link)
        if offer(times[U(at)], other, scene, wide) != NEVER:
            return True
    return False


@kernel
def _lower_times(
    first: int, last: int, strips: Any, zones: Any, sweeps: int, queues: Any, scene: Any, wide: Any
) -> None:
    """Settle each strip, in which only elements of the `zones` may be later than need be."""
    times, coding = scene[0], scene[4]
    for strip in range(first, last):
        lo, hi = strips[strip], strips[strip + 1]
        start = lo // _ELEMENTS_PER_ENTRY + strip * _LEAST_ENTRIES
        stop = hi // _ELEMENTS_PER_ENTRY + (strip + 1) * _LEAST_ENTRIES
        heap, ring = (queues[0][start:stop], queues[1][start:stop]), queues[2][start:stop]
        for sweep in range(sweeps):
            at, step = (hi - 1, -1) if (sweeps - sweep) & 1 else (lo, 1)
            for k in range(hi - lo):
                _pull(at + k * step, scene, wide)
        whole = sweeps > 0
        while True:  # an element that found no room in the queues is found again by a sweep
            size, complete = I64(0), True
            for zone in range(1 if whole else len(zones)):
                span = (lo, hi) if whole else (max(lo, zones[zone, 0]), min(hi, zones[zone, 1]))
                for at in range(span[0], span[1]):
                    if _pull(at, scene, wide) and _lowers_another(at, scene, wide, not whole):
                        if size < len(ring):
                            _sift_up(heap, size, times[U(at)], at, wide, coding)
                            size += 1
                        else:
                            complete = False
            if _drain(lo, hi, size, heap, ring, scene, wide) and complete:
                break
            whole = True


@kernel
def _spread_labels(
    first: int, last: int, strips: Any, stacks: Any, labels: Any, ground: Any, wide: Any
) -> bool:
    """Follow each element back to a label. One of several strips gives up if its stack fills.

    A single strip forgets the oldest entries instead, and comes back for them from the start.
    """
    times, states, links, coding = ground
    room = len(stacks) // (len(strips) - 1)
    for strip in range(first, last):
        stack = stacks[strip * room : (strip + 1) * room]
        for start in range(strips[strip], strips[strip + 1]):
            while labels[U(start)] == 0 and times[U(start)] != NEVER:
                at, top, depth = start, I64(0), I64(0)
                while True:
                    source = take_label(at, labels, times, states[U(at)], links, wide, coding)
                    if source >= 0:
                        if depth == room and len(strips) > 2:
                            return True
                        stack[U(top)], at, depth = at, source, min(depth + 1, room)
                        top = top + 1 if top + 1 < room else 0
                    elif depth:
                        top, depth = (top or room) - 1, depth - 1
                        at = I64(stack[U(top)])
                    else:
                        break
    return False


def flood(labels: np.ndarray, scene: Any, wide: np.ndarray | None) -> None:
    """Fill in the `labels`, which begin as the markers."""
    (times, states, _, links, coding), n = scene, labels.size
    reach, work = int(abs(links[:, OFFSET]).max(initial=1)), n * _COST
    parts = max(min(threads_for(work), n // (4 * reach)), 1)
    strips = [n * k // parts for k in range(parts + 1)]
    entries = n // _ELEMENTS_PER_ENTRY + parts * _LEAST_ENTRIES
    room = np.empty(4 * entries, np.uint32)
    queues = room[: 2 * entries].view(U), room[2 * entries : 3 * entries], room[3 * entries :]

    def settle(edges: list[int], seams: list[int], sweeps: int) -> None:
        zones = np.array([(seam - reach, seam + reach) for seam in seams], I64).reshape(-1, 2)
        arguments = np.array(edges, I64), zones, sweeps, queues, scene, wide
        run_ranges(_lower_times, len(edges) - 1, work, *arguments)

    settle(strips, [], _SWEEPS)
    middles = [(a + b) // 2 for a, b in itertools.pairwise(strips[1:-1])]
    if middles:
        settle([0, *middles, n], strips[1:-1], 0)
    if parts > 1:
        settle([0, n], middles or strips[1:-1], 0)
    rest = room, labels, (times, states, links, coding), wide
    if run_ranges(_spread_labels, parts, work, np.array(strips, I64), *rest):
        _spread_labels(0, 1, np.array([0, n], I64), *rest)
