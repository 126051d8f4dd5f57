"""The watershed on CUDA: rounds in which each element that a neighbour has woken looks again.

The times settle first, and then the labels. A thread that wakes just one neighbour goes on with
that one itself, so a narrow path does not cost a launch for each step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import CudaKernel, cuda, cuda_kernel
from jitops._core.rules.warp import thread_count, thread_index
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

_FIRST_ROUNDS, _MOST_ROUNDS = 4, 64  # between two looks at whether any element is awake
_STEPS_PER_ROUND = 4  # that a thread may follow a path for, times the rounds so far
_MOST_STEPS = 4096


@rule
def _lower_time(at: int, scene: Any, wide: Any) -> Any:
    times, states, image, links, coding = scene
    source = earliest_near(at, states[at], times, links, wide, coding)
    new, old = time_after(source, own_time(at, image, wide, coding), wide, coding), times[at]
    while is_before(new, old, wide, coding):
        seen = cuda.atomic.cas(times, at, old, new)
        if seen == old:
            return True
        old = seen
    return False


@rule
def _can_be_lowered(at: int, other: int, scene: Any, wide: Any) -> Any:
    return offer(scene[0][at], other, scene, wide) != NEVER


@rule
def _find_label(at: int, scene: Any, wide: Any) -> Any:
    times, states, labels, links, coding = scene
    if labels[at] != 0 or times[at] == NEVER:
        return False
    return take_label(at, labels, times, states[at], links, wide, coding) < 0


@rule
def _lacks_label(at: int, other: int, scene: Any, wide: Any) -> Any:
    return scene[1][other] & FREE != 0 and scene[2][other] == 0


@functools.cache
def _round_of(update: Callable[..., Any], needs: Callable[..., Any]) -> CudaKernel:
    @cuda_kernel
    def one_round(awake: Any, woken: Any, latest: Any, number: int, scene: Any, wide: Any) -> None:
        states, links = scene[1], scene[3]
        for start in range(thread_index(), awake.size, thread_count()):
            at = I64(start)
            if not awake[at]:
                continue
            awake[at] = 0
            steps = min(number * _STEPS_PER_ROUND, _MOST_STEPS) if states[at] & FREE else 0
            while steps and update(at, scene, wide):
                count, ahead = 0, at
                for link in range(len(links)):
                    other = neighbour(at, states[U(at)], links, link)
                    if other != at and needs(at, other, scene, wide):
                        woken[other], count, ahead = 1, count + 1, other
                if count:
                    latest[0] = number
                at, steps = ahead, steps - 1 if count == 1 else 0

    return one_round


def _until_still(one_round: CudaKernel, scene: Any, wide: Array) -> None:
    times, xp = scene[0], array_module(scene[0])
    awake, woken = filled(times, times.shape, 1, np.uint8), xp.zeros(times.shape, np.uint8)
    latest, number = xp.zeros(1, np.int64), 0
    while number == 0 or int(latest[0]) == number:
        for _ in range(min(max(number // 2, _FIRST_ROUNDS), _MOST_ROUNDS)):
            number += 1
            one_round.cover(times.size, awake, woken, latest, number, scene, wide)
            awake, woken = woken, awake


def flood(labels: Array, scene: Any, wide: Array) -> None:
    """Fill in the `labels`, which begin as the markers."""
    _until_still(_round_of(_lower_time, _can_be_lowered), scene, wide)
    _until_still(_round_of(_find_label, _lacks_label), (*scene[:2], labels, *scene[3:]), wide)
