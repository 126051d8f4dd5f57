"""Summaries: reductions whose running state is more than their result, as rules.

The state of a segment is its count and up to three numbers, of 64 bits each.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitops._core.jit.compile import rule
from jitops._core.rules.exponentials import below, joined_exponentials
from jitops._core.rules.moments import merged
from jitops._core.rules.scalar import exp, log


@dataclass(frozen=True, eq=False)
class Summary:
    width: int  # of the state, without the count
    of_item: Callable[..., Any]  # (value, position) -> state
    merge: Callable[..., Any]  # (earlier state, its count, later state, its count) -> state
    finish: Callable[..., Any]  # (state, count less the correction) -> result
    compares: bool = False  # whether integers stay integers; otherwise the state is float64


@rule
def exponential_below(top: Any, x: Any) -> Any:
    return exp(below(x, top))


@rule
def _merge_sums(a: Any, mine: Any, b: Any, theirs: Any) -> Any:
    return (a[0] + b[0],)


def _position_of(beats: Callable[[Any, Any], Any]) -> Summary:
    @rule
    def merge(a: Any, mine: Any, b: Any, theirs: Any) -> Any:
        wins = beats(b[0], a[0]) | ((b[0] != b[0]) & (a[0] == a[0]))
        return b[0] if wins else a[0], b[1] if wins else a[1]

    return Summary(2, rule(lambda x, i: (x, i)), merge, rule(lambda state, n: state[1]), True)


MEAN = Summary(1, rule(lambda x, i: (x,)), _merge_sums, rule(lambda state, n: state[0] / n))
VARIANCE = Summary(
    3,
    rule(lambda x, i: (x, np.float64(0), x - x)),  # NaN for an item that is not finite
    merged,
    rule(lambda state, n: state[2] / n),
)
LOGSUMEXP = Summary(
    2,
    rule(lambda x, i: (x, np.float64(1))),
    rule(lambda a, mine, b, theirs: joined_exponentials(a, b)),
    rule(lambda state, n: state[0] + log(state[1])),
)
ARGMIN, ARGMAX = _position_of(rule(lambda b, a: b < a)), _position_of(rule(lambda b, a: b > a))
