"""The Gumbel trick: the best of ``log(weight) - log(-log(u))`` is a draw by weight."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.randomness import new_key
from jitops._core.arrays.unwidened import seen_as
from jitops._core.arrays.variants import Variants
from jitops._core.checks import refuse_where
from jitops._core.jit.compile import kernel, rule
from jitops._core.jit.threads import map_ranges, run_ranges
from jitops._core.loops.elementwise import map_rule
from jitops._core.loops.index import Each
from jitops._core.rules.draws import exponential, uniform64
from jitops._core.rules.scalar import log, rounded_product

u64 = np.uint64


def _flat(x: Array) -> Array:
    return dense(seen_as(x)).ravel()


_grade = rule(lambda p: (p > 0) + 2 * (not 0 <= p < math.inf))


def _require_distributions(probs: Array) -> None:
    grades = map_rule(_grade, probs.shape, np.uint8, probs)
    refuse_where("probs", probs, grades > 1, "be finite and not negative")
    refuse_where("probs", probs[..., 0], ~grades.any(-1), "have a positive sum in each row")


@kernel
def _are_distributions(lo: int, hi: int, probs: Array, n: int) -> bool:
    for row in range(lo, hi):
        good, positive = 0, 0
        for k in range(row * n, row * n + n):
            good += (probs[u64(k)] >= 0) & (probs[u64(k)] < math.inf)
            positive += probs[u64(k)] > 0
        if good < n or not positive:
            return False
    return True


@kernel
def _pick_in_rows(lo: int, hi: int, out: Array, probs: Array, n: int, key: Any) -> None:
    """The best of ``probability / -log(u)``, which is the same class."""
    for row in range(lo, hi):
        top = 0.0
        for k in range(row * n, row * n + n):
            top = max(top, probs[u64(k)])
        best, chosen = 0.0, 0
        for k in range(row * n, row * n + n):
            u, share = uniform64(key, k), probs[u64(k)] / top  # so that nothing can overflow
            # Most classes lose even with 1 - u, which is less than the logarithm that they save.
            if share > best * (1 - u) and share > best * -math.log(u):
                best, chosen = share / -math.log(u), k - row * n
        out[row] = chosen


@Variants
def pick(probs: Array, rng: Any, check: bool) -> Array:
    """A class from each row. The generator advances only if the `check` passes."""
    out, flat, n = empty(probs, probs.shape[:-1], np.int64), _flat(probs), probs.shape[-1]
    if check and not all(map_ranges(_are_distributions, out.size, flat.size, flat, n)):
        _require_distributions(probs)
    run_ranges(_pick_in_rows, out.size, flat.size * 8, out.ravel(), flat, n, new_key(rng, probs))
    return out


@Each
def _perturb_probability(i: int, keys: Array, probs: Array, key: Any) -> None:
    keys[i] = log(probs[i]) - log(exponential(key, i, probs[i]))


@pick.defcuda
def _pick_cuda(probs: Array, rng: Any, check: bool) -> Array:
    if check:
        _require_distributions(probs)
    keys = empty(probs, probs.shape, float_dtype(probs.dtype))
    _perturb_probability.run(keys.size, 30, keys.ravel(), _flat(probs), new_key(rng, probs))
    return cast(keys.argmax(-1), np.int64)


@Each
def _perturb_score(i: int, keys: Array, scores: Array, key: Any, unit: float, heat: float) -> None:
    """Minus the sum of a score and its noise, then what rounding took from that (Knuth's TwoSum).

    Together they order the items exactly, even where a large score swallows the noise.
    """
    score = rounded_product(np.float64(scores[i]), -unit)
    noise = rounded_product(log(-log(uniform64(key, i))), heat)
    total = score + noise
    part = total - score
    lost = (score - (total - part)) + (noise - part)
    keys[i + i], keys[i + i + u64(1)] = total, lost if abs(total) < math.inf else noise


@Variants
def _argsort_pairs(keys: Array) -> Array:
    """Sort along the last axis but one by ``keys[..., 0]``, and ties by ``keys[..., 1]``."""
    order = keys[..., 0].argsort()
    if _has_ties(order.ravel(), keys.ravel(), order.shape[-1]):
        return keys.view(np.complex128)[..., 0].argsort()  # the order of complex numbers
    return order


@kernel
def _has_ties(order: Array, keys: Array, n: int) -> bool:
    for first in range(0, order.size, max(n, 1)):
        for k in range(first + 1, first + n):
            if keys[2 * (first + order[k])] == keys[2 * (first + order[k - 1])]:
                return True
    return False


@_argsort_pairs.defcuda
def _argsort_pairs_cuda(keys: Array) -> Array:
    first = np.argsort(keys[..., 1], axis=-1)
    second = np.argsort(np.take_along_axis(keys[..., 0], first, -1), axis=-1, kind="stable")
    return np.take_along_axis(first, second, -1)


def rank(scores: Array, temperature: float, key: Any) -> Array:
    """Every item of each row, in the order of picking."""
    # Scaled by a power of two, which rounds no score, so that the noise cannot overflow.
    unit = 2.0 ** -max(0, math.frexp(temperature)[1])
    heat = max(temperature * unit, 1e-300)  # colder noise would have too few bits to break ties
    keys = empty(scores, (*scores.shape, 2), np.float64)
    _perturb_score.run(scores.size, 30, keys.ravel(), _flat(scores), key, unit, heat)
    return cast(_argsort_pairs(keys), np.int64)
