"""When the flood reaches each element, and whose label it brings: the rules of both devices.

A *time* is one word: a level in the upper half, and the steps taken at that level in the lower.
An element's time follows from its earliest neighbour's, and never rises if that falls. So the times
can be lowered in any order until none changes, and always end the same. The labels come after.

A level of 64 bits does not fit, so the position of an element that has it stands in its place. The
rules then get the image as `wide`, which is otherwise None.
"""

from __future__ import annotations

from typing import Any

from jitops._core.jit.compile import rule
from jitops.regions.bits.planes import ALL, I64, ONE, ZERO, U
from jitops.regions.grid.neighbours import BLOCKERS, OFFSET

NEVER = ALL
MOST_ELEMENTS = 2**32 - 1
FREE = 1  # the bit of an element's state if it is to be flooded; its sides are above that
_HALF, _STEPS = U(32), U(2**32 - 1)


@rule
def level_of(bits: Any, coding: Any) -> Any:
    """An unsigned number in the order of the value with these `bits`.

    `coding` is the dtype's sign bit or 0, and whether it holds floats.
    """
    bits, sign = U(bits), U(coding[0])
    return sign - (bits - sign) if coding[1] and bits & sign else bits ^ sign


@rule
def is_before(a: Any, b: Any, wide: Any, coding: Any) -> Any:
    if wide is not None:
        if a >> _HALF != b >> _HALF and a != NEVER and b != NEVER:
            ours, theirs = level_of(wide[a >> _HALF], coding), level_of(wide[b >> _HALF], coding)
            return ours < theirs if ours != theirs else a & _STEPS < b & _STEPS
    return a < b


@rule
def own_time(at: int, image: Any, wide: Any, coding: Any) -> Any:
    """The earliest that an element can have."""
    if wide is not None:
        return U(at) << _HALF
    return level_of(image[U(at)], coding) << _HALF


@rule
def time_after(source: Any, own: Any, wide: Any, coding: Any) -> Any:
    """The time of an element whose earliest neighbour is reached at `source`."""
    if is_before(source, own, wide, coding):
        return own
    return source + (ZERO if source == NEVER else ONE)


@rule
def neighbour(at: int, state: Any, links: Any, link: int) -> int:
    """Where a link leads from an element with that `state`; to itself at a border."""
    return at + (0 if I64(state) >> 1 & links[U(link), BLOCKERS] else links[U(link), OFFSET])


@rule
def earliest_near(at: int, state: Any, times: Any, links: Any, wide: Any, coding: Any) -> Any:
    best = NEVER
    for link in range(len(links)):
        time = times[U(neighbour(at, state, links, link))]
        best = time if is_before(time, best, wide, coding) else best
        if wide is None and best == ZERO:  # rare, but it keeps LLVM from using slow vector gathers
            break
    return best


@rule
def offer(time: Any, to: int, scene: Any, wide: Any) -> Any:
    """What a neighbour reached at `time` would lower an element's time to, or else `NEVER`."""
    times, states, image, _, coding = scene
    old = times[U(to)]
    if states[U(to)] & FREE and is_before(time, old, wide, coding):
        new = time_after(time, own_time(to, image, wide, coding), wide, coding)
        if is_before(new, old, wide, coding):
            return new
    return NEVER


@rule
def take_label(
    at: int, labels: Any, times: Any, state: Any, links: Any, wide: Any, coding: Any
) -> int:
    """Label a reached element and return -1, or return an earliest neighbour that has no label.

    A label is written only in its final form, so threads may do each other's work.
    """
    best, source, ties = NEVER, at, False
    for link in range(len(links)):
        other = neighbour(at, state, links, link)
        time = times[U(other)]
        sooner = is_before(time, best, wide, coding)
        ties = (not sooner) & (ties | (not is_before(best, time, wide, coding)))
        best, source = time if sooner else best, other if sooner else source
    label = labels[U(source)]
    if label == 0:
        return source
    for link in range(len(links) if ties else 0):
        other = neighbour(at, state, links, link)
        if not is_before(best, times[U(other)], wide, coding):
            rival = labels[U(other)]
            if rival == 0:
                return other
            label = rival if rival < label else label
    labels[U(at)] = label
    return I64(-1)
