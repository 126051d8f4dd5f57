"""Random numbers made inside kernels, on the device where they are needed.

Each op takes one 64-bit key from the caller's generator and hashes it with every element's
position (SplitMix64: Steele, Lea and Flood, 2014). So the generator's state stays on the host,
where it can be saved, and the thread count changes nothing.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.jit.compile import rule
from jitops._core.rules import scalar

u64 = np.uint64
_GAMMA, _MIX1, _MIX2 = u64(0x9E3779B97F4A7C15), u64(0xBF58476D1CE4E5B9), u64(0x94D049BB133111EB)


@rule
def _bits(key: Any, position: Any) -> Any:
    z = key + u64(position) * _GAMMA
    z = (z ^ (z >> u64(30))) * _MIX1
    z = (z ^ (z >> u64(27))) * _MIX2
    return z ^ (z >> u64(31))


# Each is the middle of a random one of equal intervals, so never 0 or 1.
@rule
def uniform32(key: Any, position: Any) -> Any:
    whole = np.float32(np.int32(_bits(key, position) >> u64(41)))
    return (whole + np.float32(0.5)) * np.float32(2.0**-23)


@rule
def uniform64(key: Any, position: Any) -> Any:
    return (np.float64(np.int64(_bits(key, position) >> u64(12))) + 0.5) * 2.0**-52


@rule
def exponential(key: Any, position: Any, like: Any) -> Any:
    """``-log(uniform64(key, position))``, computed in the float type of `like`.

    Near 0, where the winner of a race lies, it starts from ``1 - u`` and so keeps all its digits.
    """
    bits, real = _bits(key, position) >> u64(12), type(like)
    if bits >> u64(51):
        return -scalar.log1p((real(np.int64(bits) - 2**52) + real(0.5)) * real(2.0**-52))
    return -scalar.log((real(np.int64(bits)) + real(0.5)) * real(2.0**-52))


@rule
def normal(key: Any, position: Any, like: Any) -> Any:
    """A standard normal number in the float type of `like` (Box and Muller, 1958)."""
    first, real = u64(position) * u64(2), type(like)
    radius = scalar.sqrt(real(2) * exponential(key, first, like))
    turns = (real(np.int64(_bits(key, first + u64(1)) >> u64(12))) + real(0.5)) * real(2.0**-52)
    return radius * scalar.cos(real(2 * math.pi) * turns)
